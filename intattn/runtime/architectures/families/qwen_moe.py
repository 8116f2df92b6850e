"""Qwen3 with experts, in all its layers or in some."""

from ....checks import integer
from ...tables.limits import MAX_LAYERS
from ..family import ATTENTION_BIASES, NAMES, Family, Settings, has_window, layer_count
from .qwen import QWEN_DEFAULTS

# One module for each expert, or all of them stacked.
EXPERT_SPELLINGS = (
    {"router": "mlp.gate"} | {f"experts.*.{role}": f"mlp.experts.*.{role}_proj" for role in ("gate", "up", "down")},
    {"router": "mlp.gate", "experts.*.down": "mlp.experts.down_proj"}
    | dict.fromkeys(("experts.*.gate", "experts.*.up"), "mlp.experts.gate_up_proj"),
)
EXPERT_KEYS = {"experts": "num_experts", "active_experts": "num_experts_per_tok", "expert_mlp": "moe_intermediate_size"}


def _experts(settings: Settings) -> Settings:
    step = integer(settings["decoder_sparse_step"], "decoder_sparse_step", 1, MAX_LAYERS)
    layers = range(layer_count(settings))
    listed = settings["mlp_only_layers"] or []
    if not isinstance(listed, list):
        raise ValueError("mlp_only_layers must be a list of layers")
    return {
        "num_experts": settings.get("num_local_experts", settings["num_experts"]),  # transformers saves either
        "dense_layers": tuple(i for i in layers if i in listed or (i + 1) % step),
        "softmax_of_all": not settings["norm_topk_prob"],
    }


QWEN3_MOE = Family(
    "qwen3_moe",
    ("Qwen3MoeForCausalLM",),
    QWEN_DEFAULTS
    | dict(hidden_size=2048, intermediate_size=6144, num_hidden_layers=24, num_key_value_heads=4)
    | dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=False)
    | dict(decoder_sparse_step=1, mlp_only_layers=None),
    keys=ATTENTION_BIASES | EXPERT_KEYS | {"dense_layers": "dense_layers", "softmax_of_all": "softmax_of_all"},
    fixed={"qk_norm": True},
    derive=_experts,
    names=NAMES.but(*EXPERT_SPELLINGS),
    slides=has_window,
    window_switch="use_sliding_window",
    refused=("layer_types",),  # transformers would pass over it
)
