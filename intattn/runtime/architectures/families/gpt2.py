"""GPT-2: LayerNorm, learned positions, a plain MLP, and matrices that are stored transposed."""

from ....checks import integer
from ...tables.limits import MAX_HIDDEN
from ..family import Family, Settings
from ..names import Names

_OWN_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def _usual_keys(settings: Settings) -> Settings:
    usual = {key: settings.get(key, settings[own]) for key, own in _OWN_KEYS.items()}
    mlp = settings["n_inner"] or 4 * integer(usual["hidden_size"], "n_embd", 1, MAX_HIDDEN)
    if not settings["scale_attn_weights"]:
        raise ValueError("unsupported setting scale_attn_weights = False")
    return usual | dict(intermediate_size=mlp, num_key_value_heads=None, head_dim=None)


GPT2 = Family(
    "gpt2",
    ("GPT2LMHeadModel",),
    dict(vocab_size=50257, n_positions=1024, n_embd=768, n_layer=12, n_head=12, n_inner=None, eos_token_id=50256)
    | dict(activation_function="gelu_new", layer_norm_epsilon=1e-5, scale_attn_weights=True, tie_word_embeddings=True),
    keys={"activation": "activation_function", "norm_eps": "layer_norm_epsilon"},
    fixed=dict.fromkeys(("layer_norm", "learned_positions", "plain_mlp", "qkv_bias", "out_bias", "mlp_bias"), True),
    derive=_usual_keys,
    names=Names(
        ends={"embedding": "wte", "positions": "wpe", "head": "lm_head", "final_norm": "ln_f"},
        layer="h.{}.",
        spellings=(
            dict.fromkeys("qkv", "attn.c_attn")
            | {"attention_norm": "ln_1", "out": "attn.c_proj"}
            | {"mlp_norm": "ln_2", "gate": "mlp.c_fc", "down": "mlp.c_proj"},
        ),
        prefixes=("transformer.", ""),
        is_transposed=True,
    ),
    turns=lambda settings, layer: False,
    refused=("scale_attn_by_inverse_layer_idx", "add_cross_attention"),
)
