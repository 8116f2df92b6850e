"""LFM2: most layers are gated short convolutions, and the others attention with a QK-norm."""

import math
from fractions import Fraction

from ....checks import integer
from ...tables.limits import MAX_CONTEXT
from ..config import Mixer, real
from ..family import DEFAULTS, NAMES, Family, Settings, layer_count
from ..ropes import FULL


def _mlp_width(settings: Settings) -> int:
    width = integer(settings.get("block_ff_dim", settings["intermediate_size"]), "block_ff_dim", 1, MAX_CONTEXT)
    if not settings["block_auto_adjust_ff_dim"]:
        return width
    if settings["block_ffn_dim_multiplier"] is None:
        return 2 * width // 3
    multiplier = real(settings["block_ffn_dim_multiplier"], "block_ffn_dim_multiplier", 0, 1024)
    # transformers rounds the product to a double before it cuts it off.
    width = math.floor(float(Fraction(multiplier) * (2 * width // 3)))
    return width + -width % integer(settings["block_multiple_of"], "block_multiple_of", 1, MAX_CONTEXT)


def _derive(settings: Settings) -> Settings:
    layers = range(layer_count(settings))
    attending = list(layers) if settings["full_attn_idxs"] is None else settings["full_attn_idxs"]
    if not isinstance(attending, list):
        raise ValueError("full_attn_idxs must be a list of layers")
    return {
        "layer_types": settings.get("layer_types") or [FULL if layer in attending else "conv" for layer in layers],
        "intermediate_size": _mlp_width(settings),
        "tie_word_embeddings": settings.get("tie_embedding", settings["tie_word_embeddings"]),
    }


LFM2 = Family(
    "lfm2",
    ("Lfm2ForCausalLM",),
    DEFAULTS
    | dict(vocab_size=65536, hidden_size=2560, intermediate_size=12288, num_key_value_heads=8, norm_eps=1e-5)
    | dict(max_position_embeddings=128000, tie_word_embeddings=True, rope_theta=1e6, conv_bias=False, conv_L_cache=3)
    | dict(block_multiple_of=256, block_ffn_dim_multiplier=1.0, block_auto_adjust_ff_dim=True, full_attn_idxs=None),
    keys={"norm_eps": "norm_eps", "conv_taps": "conv_L_cache", "conv_bias": "conv_bias"},
    fixed={"qk_norm": True, "activation": "silu"},
    derive=_derive,
    mixers={"conv": Mixer.CONVOLUTION},
    names=NAMES.but(
        {"attention_norm": "operator_norm", "mlp_norm": "ffn_norm", "out": "self_attn.out_proj"}
        | {"q_norm": "self_attn.q_layernorm", "k_norm": "self_attn.k_layernorm"}
        | {"conv_in": "conv.in_proj", "filter": "conv.conv", "conv_out": "conv.out_proj"}
        | {"gate": "feed_forward.w1", "up": "feed_forward.w3", "down": "feed_forward.w2"}
    )._replace(ends=NAMES.ends | {"final_norm": "embedding_norm"}),
)
