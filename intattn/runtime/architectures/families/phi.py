"""Phi-3, Phi-3.5 and Phi-4: fused projections, and RoPE that may be partial or long."""

from ..family import DEFAULTS, NAMES, Family, has_window

PHI3 = Family(
    "phi3",
    ("Phi3ForCausalLM",),
    DEFAULTS
    | dict(vocab_size=32064, hidden_size=3072, intermediate_size=8192, rms_norm_eps=1e-5, eos_token_id=32000)
    | dict(max_position_embeddings=4096, original_max_position_embeddings=4096, sliding_window=None),
    names=NAMES.but(dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")),
    slides=has_window,
    has_partial_rope=True,
    rope_aliases={"su": "longrope", "yarn": "longrope"},
    refused=("layer_types",),  # transformers would pass over it
)
