"""What a transformers model's code asks of attention besides its tensors: causality, keywords, the kind of mask."""

import ast
import inspect
import sys
import textwrap
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

# Eager attention reads none of these, although layers name them.
HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "use_cache",
    }
)


def is_causal_without_mask(layer: torch.nn.Module, is_causal: bool | None) -> bool:
    """transformers' own layers put causality in the mask, whatever their flags say. Others are taken at their word."""
    if type(layer).__module__.startswith("transformers.models."):
        return False
    return bool(getattr(layer, "is_causal", False) if is_causal is None else is_causal)


def check_keywords(layer: torch.nn.Module, keywords: dict[str, Any], mask: torch.Tensor | None, keys: int) -> None:
    """Refuses each keyword that might ask for something which the mask does not hold."""
    for name, value in keywords.items():
        if value is None or name in HARMLESS:
            continue
        if name == "sliding_window":
            served = mask is not None or value >= keys
        elif name == "indices":  # each query's chosen keys, which the layer also writes into its mask
            served = mask is not None
        elif name in ("cu_seq_lens_q", "cu_seq_lens_k"):
            served = _separates(mask, value)
        else:
            served = _only_passes_through(type(layer), name)
        if not served:
            raise ValueError(f"intattn cannot apply {name}, which {type(layer).__name__} passes to its attention")


def _separates(mask: torch.Tensor | None, boundaries: torch.Tensor) -> bool:
    """Whether the first token of each packed sequence is kept from the token before it."""
    starts = boundaries[1:-1].long()
    if not len(starts):
        return True
    if mask is None or starts.max() >= min(mask.shape[-2:]):
        return False
    across = mask[..., starts, starts - 1]
    shown = across > torch.finfo(mask.dtype).min if mask.is_floating_point() else across
    return not shown.any()


# torch.compile cannot trace the next three, and need not: the same arguments always give the same answer.


@torch.compiler.assume_constant_result
def _only_passes_through(layer_class: type, keyword: str) -> bool:
    """Models hand their callers' spare arguments down to attention, where eager attention ignores them."""
    named = _named_keywords(layer_class)
    return named is not None and keyword not in named


@torch.compiler.assume_constant_result
def has_own_attention(config_module: str) -> bool:
    """Older architectures accept any registered name, but never call the function behind it."""
    names = _modeling_names(config_module)
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names)


@torch.compiler.assume_constant_result
def takes_boolean_masks(config_module: str) -> bool:
    """Models that cannot run on sdpa may add the mask to scores of their own."""
    classes: list[Any] = [value for value in _modeling_names(config_module).values() if isinstance(value, type)]
    models = [model for model in classes if issubclass(model, PreTrainedModel) and model is not PreTrainedModel]
    return bool(models) and all(model._supports_sdpa for model in models)


def _modeling_names(config_module: str) -> dict[str, Any]:
    modeling = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    return vars(modeling) if modeling else {}


@cache
def _named_keywords(layer_class: type) -> frozenset[str] | None:
    """What a layer could pass and its eager attention could read, or None if their source cannot be found."""
    classes = [base for base in layer_class.__mro__ if base not in torch.nn.Module.__mro__]
    beside = [item for base in classes for item in vars(sys.modules[base.__module__]).items()]
    eager = [function for name, function in beside if name.endswith("eager_attention_forward")]
    if not eager:
        return None
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(part))) for part in (*classes, *eager)]
    except (OSError, TypeError):
        return None
    functions = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    nodes = [node for function in functions for statement in function.body for node in ast.walk(statement)]
    passed = [node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg]
    quoted = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    read = [name for function in eager for name in inspect.signature(function).parameters]
    return frozenset(passed + quoted + read)
