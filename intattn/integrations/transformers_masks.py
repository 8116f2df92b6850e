"""Masks, from the one that a transformers model asks for to the arguments of `attention`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.masking_utils import eager_mask, sdpa_mask

from ..attend import checked_mask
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
    if mask is None or mask.shape[-1] == keys:
        return mask
    return mask.expand(*mask.shape[:-1], keys) if mask.shape[-1] == 1 else mask[..., :keys]


class Sight(NamedTuple):
    """Which keys each query sees: by a mask, by a causal offset, or with neither all of them."""

    mask: Array | None = None  # of rank 4
    offset: int | None = None

    def arguments(self) -> dict[str, Any]:
        """For `attention`."""
        return {"attn_mask": self.mask} if self.offset is None else {"is_causal": True, "q_offset": self.offset}

    def reach(self, queries: int, keys: int) -> tuple[int, Array | None]:
        """The end of the keys that any query sees; and under a mask, which of those each entry sees."""
        if self.mask is None:
            return keys if self.offset is None else min(max(self.offset + queries, 0), keys), None
        seen = seen_keys(self.mask)
        end = int(np.flatnonzero(seen.any(axis=0)).max(initial=-1)) + 1
        return end, seen[:, :end]

    def after(self, hidden: int, queries: int, keys: int) -> "Sight":
        """The same, once that many hidden keys come first."""
        mask = self.mask
        if mask is None:
            mask = np.tri(queries, keys, keys if self.offset is None else self.offset, bool)[None, None]
        return Sight(np.concatenate([_hiding(mask, (*mask.shape[:3], hidden)), mask], axis=3))

    def among(self, seen: Array) -> "Sight":
        """The same, once each entry has only its `seen` keys."""
        mask = self.mask
        if mask is None or (mask.dtype == bool and mask.shape[1:3] == (1, 1)):
            return Sight(None, self.offset)
        mask = np.broadcast_to(mask, (len(seen), *mask.shape[1:]))[..., : seen.shape[1]]
        closed_up = _hiding(mask, mask.shape)
        for target, source, keys in zip(closed_up, mask, seen, strict=True):
            target[..., : np.count_nonzero(keys)] = source.compress(keys, axis=2)
        return Sight(closed_up)


def sight_of(mask: Array | None, scores: tuple[int, ...]) -> Sight:
    """The quickest way to say what `mask` says of scores of that shape. All of them give the same bits."""
    if mask is None:
        return Sight()
    mask, (_, _, queries, keys) = checked_mask(mask, scores), scores
    if mask.dtype != bool and _only_hides(mask[..., -1:, :]) and _only_hides(mask):  # one row settles most biases
        mask = mask == 0
    if mask.dtype != bool or mask.shape[3] != keys or not mask.size:
        return Sight(mask)
    if mask.item(keys - 1) and np.count_nonzero(mask) == mask.size:  # one entry settles a causal mask
        return Sight()
    offset = _causal_offset(mask, queries, keys)
    return Sight(mask) if offset is None else Sight(None, offset)


def seen_keys(mask: Array) -> Array:
    """bool [batch or 1, keys]: whether any query of any head sees each."""
    return np.logical_or.reduce(mask if mask.dtype == bool else mask != -np.inf, axis=(1, 2))


def _hiding(like: Array, shape: tuple[int, ...]) -> Array:
    return np.full(shape, False if like.dtype == bool else -np.inf, like.dtype)


def _only_hides(mask: Array) -> bool:
    return bool(((mask == 0) | (mask == -np.inf)).all())


def _causal_offset(shown: Array, queries: int, keys: int) -> int | None:
    """The n for which every query i sees just the keys up to i + n, if there is one."""
    if shown.shape[2] != queries:
        return None
    first, last = int(np.count_nonzero(shown[0, 0, 0])), int(np.count_nonzero(shown[0, 0, -1]))
    offset = first - 1 if first else last - queries
    diagonals = np.arange(1 - queries, keys) <= offset
    causal = np.ndarray((queries, keys), bool, diagonals, queries - 1, (-1, 1))  # a triangle that takes no memory
    return offset if all(np.array_equal(plane, causal) for entry in shown for plane in entry) else None
