"""What describes a family of decoders: how its config.json is read, and what its tensors are called."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...checks import integer
from ..tables.limits import MAX_LAYERS
from .config import Mixer
from .names import Names

Settings = dict[str, Any]

# What transformers assumes, in most families, for a key that config.json leaves out.
DEFAULTS: Settings = dict(
    vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=None, head_dim=None, max_position_embeddings=2048, hidden_act="silu", rms_norm_eps=1e-6,
    tie_word_embeddings=False, rope_theta=1e4, attention_bias=False, mlp_bias=False, sliding_window=4096,
    eos_token_id=2,
)  # fmt: skip
ATTENTION_BIASES = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
ALL_BIASES = ATTENTION_BIASES | {"mlp_bias": "mlp_bias"}

NAMES = Names(
    ends={"embedding": "embed_tokens", "head": "lm_head", "final_norm": "norm"},
    layer="layers.{}.",
    spellings=(
        {
            "attention_norm": "input_layernorm",
            "q": "self_attn.q_proj",
            "k": "self_attn.k_proj",
            "v": "self_attn.v_proj",
            "out": "self_attn.o_proj",
            "q_norm": "self_attn.q_norm",
            "k_norm": "self_attn.k_norm",
            "mlp_norm": "post_attention_layernorm",
            "gate": "mlp.gate_proj",
            "up": "mlp.up_proj",
            "down": "mlp.down_proj",
        },
    ),
)
OUTPUT_NORM_NAMES = NAMES.but(
    {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
)


@dataclass(frozen=True)
class Family:
    """It says only how it differs from a llama without biases."""

    model_type: str
    architectures: tuple[str, ...]  # the classes that config.json may name
    defaults: Settings
    keys: dict[str, str] = field(default_factory=dict)  # Config field -> its key, beyond the common ones
    fixed: Settings = field(default_factory=dict)  # Config fields that no key changes
    derive: Callable[[Settings], Settings] = lambda settings: {}  # further keys, from those of config.json
    names: Names = NAMES
    slides: Callable[[Settings, int], bool] | None = None  # is this layer windowed, absent `layer_types`?
    mixers: dict[str, Mixer] = field(default_factory=dict)  # the entries of `layer_types` that are not attention
    window_switch: str | None = None  # a key without which no layer may slide
    turns: Callable[[Settings, int], bool] = lambda settings, layer: True  # has this layer RoPE?
    sliding_theta_key: str | None = None  # sliding layers have their own RoPE
    has_partial_rope: bool = False  # transformers applies `partial_rotary_factor`
    has_proportional_rope: bool = False
    rope_aliases: dict[str, str] = field(default_factory=dict)
    refused: tuple[str, ...] = ()  # keys that must be unset, beyond the common ones
    predates_even8: bool = False  # its defaults are the int8 weights and precision, for the sake of its released bits


def has_window(settings: Settings, layer: int) -> bool:
    return settings["sliding_window"] is not None


def layer_count(settings: Settings) -> int:
    return integer(settings["num_hidden_layers"], "num_hidden_layers", 1, MAX_LAYERS)
