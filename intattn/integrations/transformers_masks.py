"""Masks, from the one that a transformers model asks for to the arguments of `attention`."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from transformers.masking_utils import eager_mask, sdpa_mask

from ..backend import Array
from .transformers_layers import has_own_attention, takes_boolean_masks


def make_mask(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """Eager attention's mask. A causal one is never left out: models slice it, and their `is_causal` can be wrong."""
    config: Any = kwargs.get("config")
    if has_own_attention(type(config).__module__):
        name = config._attn_implementation
        raise ValueError(f"attn_implementation {name!r} cannot serve {config.model_type}, which has its own attention")
    make = sdpa_mask if takes_boolean_masks(type(config).__module__) else eager_mask  # booleans are the smaller
    return make(*args, **{**kwargs, "allow_is_causal_skip": False})


def joined_mask(mask: torch.Tensor | None, bias: torch.Tensor | None, keys: int) -> Any:
    """One mask over exactly `keys` keys, or None if there is neither mask nor bias."""
    if mask is not None and mask.is_floating_point():
        # Here the lowest value means hidden, even in a row that holds nothing else.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if mask is None:
        mask = bias
    elif bias is not None:
        mask = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
    if mask is None:
        return None
    return mask.expand(*mask.shape[:-1], keys) if mask.shape[-1] == 1 else mask[..., :keys]


def engine_mask(mask: torch.Tensor | None, queries: int, keys: int) -> dict[str, Any]:
    """The quickest arguments of `attention` that say what `mask` says. All of them give the same bits."""
    if mask is None:
        return {}
    if mask.is_floating_point() and _only_hides(mask[..., -1:, :]) and _only_hides(mask):  # one row settles most biases
        mask = mask == 0
    offset = _causal_offset(mask.numpy(), queries, keys) if mask.dtype == torch.bool else None
    return {"attn_mask": mask.detach()} if offset is None else {"is_causal": True, "q_offset": offset}


def _only_hides(mask: torch.Tensor) -> bool:
    return bool(((mask == 0) | mask.isneginf()).all())


def _causal_offset(shown: Array, queries: int, keys: int) -> int | None:
    """The n for which every query i sees just the keys up to i + n, if there is one."""
    if shown.shape[-2:] != (queries, keys) or not shown.size:
        return None
    planes = [shown[index] for index in np.ndindex(shown.shape[:-2])]
    offset = int(np.count_nonzero(planes[0][0])) - 1
    diagonals = np.arange(1 - queries, keys) <= offset
    causal = sliding_window_view(diagonals, keys)[::-1]  # a triangle that takes no memory
    return offset if all(np.array_equal(plane, causal) for plane in planes) else None
