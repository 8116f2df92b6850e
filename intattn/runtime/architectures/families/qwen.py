"""Qwen2 has Q, K and V biases, and Qwen3 a norm on each query and key."""

from ....checks import integer
from ...tables.limits import MAX_CONTEXT
from ..family import ATTENTION_BIASES, DEFAULTS, Family, Settings, has_window

QWEN_DEFAULTS = DEFAULTS | dict(
    vocab_size=151936, intermediate_size=22016, num_key_value_heads=32, max_position_embeddings=32768,
    use_sliding_window=False, max_window_layers=28, eos_token_id=None,
)  # fmt: skip


def _slides(settings: Settings, layer: int) -> bool:
    first = integer(settings["max_window_layers"], "max_window_layers", 0, MAX_CONTEXT)
    return has_window(settings, layer) and layer >= first


QWEN2 = Family(
    "qwen2",
    ("Qwen2ForCausalLM",),
    QWEN_DEFAULTS,
    fixed={"qkv_bias": True},
    slides=_slides,
    window_switch="use_sliding_window",
    predates_even8=True,
)
QWEN3 = Family(
    "qwen3",
    ("Qwen3ForCausalLM",),
    QWEN_DEFAULTS | dict(head_dim=128),
    keys=ATTENTION_BIASES,
    fixed={"qk_norm": True},
    slides=_slides,
    window_switch="use_sliding_window",
    predates_even8=True,
)
