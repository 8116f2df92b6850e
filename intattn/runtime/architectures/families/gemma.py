"""Gemma: GELU, norms on each branch's output, and sliding layers. Gemma 2 caps its scores, and 3 has a QK-norm."""

from ....checks import integer
from ...tables.limits import MAX_CONTEXT
from ..family import ATTENTION_BIASES, DEFAULTS, OUTPUT_NORM_NAMES, Family, Settings

_DEFAULTS = DEFAULTS | dict(
    vocab_size=256000, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, num_attention_heads=8,
    num_key_value_heads=4, head_dim=256, hidden_activation="gelu_pytorch_tanh", max_position_embeddings=8192,
    tie_word_embeddings=True, query_pre_attn_scalar=256, final_logit_softcapping=None, eos_token_id=1,
)  # fmt: skip
_KEYS = ATTENTION_BIASES | {
    "activation": "hidden_activation",
    "score_divisor": "query_pre_attn_scalar",
    "logit_softcap": "final_logit_softcapping",
}
_FIXED = {"output_norms": True, "gain_offset": True, "scale_embedding": True}


def _slides(settings: Settings, layer: int) -> bool:
    return (layer + 1) % integer(settings["sliding_window_pattern"], "sliding_window_pattern", 1, MAX_CONTEXT) > 0


GEMMA2 = Family(
    "gemma2",
    ("Gemma2ForCausalLM",),
    _DEFAULTS | dict(final_logit_softcapping=30.0, attn_logit_softcapping=50.0),
    keys=_KEYS | {"score_softcap": "attn_logit_softcapping"},
    fixed=_FIXED,
    names=OUTPUT_NORM_NAMES,
    slides=lambda settings, layer: layer % 2 == 0,
    predates_even8=True,
)
GEMMA3 = Family(
    "gemma3_text",
    ("Gemma3ForCausalLM",),
    _DEFAULTS
    | dict(vocab_size=262208, max_position_embeddings=131072, sliding_window_pattern=6)
    | dict(rope_theta=1e6, rope_local_base_freq=1e4),
    keys=_KEYS,
    fixed=_FIXED | {"qk_norm": True},
    names=OUTPUT_NORM_NAMES,
    slides=_slides,
    sliding_theta_key="rope_local_base_freq",
    refused=("attn_logit_softcapping",),  # transformers reads it but never applies it: the intent is unknown
    predates_even8=True,
)
