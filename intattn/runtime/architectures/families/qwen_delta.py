"""Qwen3.5: most layers are gated delta nets, and the others gated attention. One form has experts, and a shared one."""

from dataclasses import replace

from ....checks import integer
from ...tables.limits import MAX_LAYERS
from ..config import Mixer
from ..family import ATTENTION_BIASES, NAMES, Family, Settings, layer_count
from ..ropes import FULL, choose
from .qwen import QWEN_DEFAULTS
from .qwen_moe import EXPERT_KEYS, EXPERT_SPELLINGS

_LINEAR = "linear_attention"
_DELTA_MODULES = dict(
    delta_in="in_proj_qkv", delta_gate="in_proj_z", steps="in_proj_a", strengths="in_proj_b", filter="conv1d",
    step_offsets="dt_bias", rate_logs="A_log", delta_norm="norm", delta_out="out_proj",
)  # fmt: skip
_SHARED_MODULES = {f"shared.{role}": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")}
_SHARED_MODULES |= {"shared.router": "mlp.shared_expert_gate"}


def _layer_types(settings: Settings) -> Settings:
    choose("activation", settings["hidden_act"], dict.fromkeys(("silu", "swish")))  # which the convolution takes too
    layers = range(1, layer_count(settings) + 1)
    interval = integer(settings["full_attention_interval"], "full_attention_interval", 1, MAX_LAYERS)
    return {"layer_types": settings.get("layer_types") or [_LINEAR if layer % interval else FULL for layer in layers]}


def _with_experts(settings: Settings) -> Settings:
    if (width := settings["shared_expert_intermediate_size"]) != settings["moe_intermediate_size"]:
        raise ValueError(
            f"unsupported setting shared_expert_intermediate_size = {width!r:.40}: it must equal moe_intermediate_size"
        )
    return _layer_types(settings)


QWEN3_5 = Family(
    "qwen3_5_text",
    ("Qwen3_5ForCausalLM",),
    QWEN_DEFAULTS
    | dict(vocab_size=248320, intermediate_size=12288, num_attention_heads=16, num_key_value_heads=4, head_dim=256)
    | dict(partial_rotary_factor=0.25, full_attention_interval=4, linear_conv_kernel_dim=4)
    | dict(linear_num_key_heads=16, linear_key_head_dim=128, linear_num_value_heads=32, linear_value_head_dim=128),
    keys=ATTENTION_BIASES
    | dict(conv_taps="linear_conv_kernel_dim", delta_key_heads="linear_num_key_heads")
    | dict(
        delta_key_dim="linear_key_head_dim", delta_heads="linear_num_value_heads", delta_dim="linear_value_head_dim"
    ),
    fixed={"qk_norm": True, "gain_offset": True, "gated_attention": True},
    derive=_layer_types,
    mixers={_LINEAR: Mixer.DELTA_NET},
    names=NAMES.but({role: f"linear_attn.{module}" for role, module in _DELTA_MODULES.items()})._replace(
        prefixes=("model.", "", "model.language_model.")  # transformers saves a text half under its wrapper's names
    ),
    has_partial_rope=True,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architectures=("Qwen3_5MoeForCausalLM",),
    defaults=QWEN3_5.defaults
    | dict(hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    | dict(moe_intermediate_size=512, shared_expert_intermediate_size=512),
    keys=QWEN3_5.keys | EXPERT_KEYS,
    fixed=QWEN3_5.fixed | {"shared_expert": True},
    derive=_with_experts,
    names=QWEN3_5.names.but(*(spelling | _SHARED_MODULES for spelling in EXPERT_SPELLINGS)),
)
