"""Granite with experts in every layer."""

from dataclasses import replace

from ..family import NAMES
from ..names import Modules
from .granite import GRANITE


def _experts(router: str, gate_up: str, down: str) -> Modules:
    modules = {"router": router, "experts.*.gate": gate_up, "experts.*.up": gate_up, "experts.*.down": down}
    return {role: f"block_sparse_moe.{module}" for role, module in modules.items()}


GRANITE_MOE = replace(
    GRANITE,
    model_type="granitemoe",
    architectures=("GraniteMoeForCausalLM",),
    defaults=GRANITE.defaults | dict(num_local_experts=8, num_experts_per_tok=2),
    keys=GRANITE.keys
    | {"experts": "num_local_experts", "active_experts": "num_experts_per_tok", "expert_mlp": "intermediate_size"},
    fixed={"mlp_bias": False},
    names=NAMES.but(
        _experts("router.layer", "input_linear", "output_linear"),
        _experts("router", "experts.gate_up_proj", "experts.down_proj"),
    ),
)
