"""Follows the tensors of transformers' caches from step to step, and proves that their earlier keys are unchanged.

A layer's attention gets only the new, longer tensors, so the caches' `update` is wrapped to pass the codes on to them.
Codes belong to the keys' storage, and are freed with it. A cache that is copied or reordered has new storage, and no
codes.

The proof is a seal: torch's copy-on-write flag, on storage that has no copy. Anything that asks for the memory in order
to write clears it. A tensor's version would miss writes in inference mode, and through `.data` or numpy.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from transformers import cache_utils

from .transformers_codes import KeptCodes

_CAN_SEAL = hasattr(torch, "_lazy_clone") and all(
    hasattr(torch._C, f) for f in ("_is_cow_tensor", "_storage_Use_Count")
)
_SOLE_USER = 2  # the count of a storage that one tensor holds, while Python looks at it
_SOLE_REFERENCE = 2  # likewise, of a tensor that one attribute holds

Tensors = tuple[torch.Tensor, torch.Tensor]


@dataclass(slots=True)
class Trail:
    """What is known of the storage of some cached keys, and of their values'."""

    values: ref
    form: tuple[Any, ...]
    users: int  # the most that either storage may have, if no alias from before the seal can write to it
    sealed: bool = False
    codes: KeptCodes | None = None
    first: int = 0  # the token of the storage that is the codes' first key
    room: int = 0  # the tokens that both storages can hold, if they were made here


# Whoever uses a trail takes it out, so two threads never share codes.
_trails: WeakKeyDictionary[Any, Trail] = WeakKeyDictionary()


def _form(keys: torch.Tensor, values: torch.Tensor) -> tuple[Any, ...]:
    """All but the range of tokens."""
    (batch, heads, _, dim), (v_batch, v_heads, _, v_dim) = keys.shape, values.shape
    return batch, heads, dim, v_batch, v_heads, v_dim, keys.dtype, values.dtype, keys.stride(), values.stride()


def _users(keys: torch.Tensor, values: torch.Tensor) -> int:
    count = torch._C._storage_Use_Count
    return max(count(keys.untyped_storage()._cdata), count(values.untyped_storage()._cdata))


def _is_sealed(keys: torch.Tensor, values: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(keys) and torch._C._is_cow_tensor(values)


def _seal(keys: torch.Tensor, values: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(keys)  # the clone is dropped at once, so a later write copies nothing
        torch._lazy_clone(values)
    except RuntimeError:  # the memory is not torch's own
        return False
    return True


def _are_plain(keys: Any, values: Any) -> bool:
    return (
        type(keys) is type(values) is torch.Tensor and keys.is_cpu and values.is_cpu and keys.ndim == values.ndim == 4
    )


def take_trail(keys: torch.Tensor, values: torch.Tensor) -> Trail | None:
    """The trail of these tensors, if they are a range of a cache's tokens. Its codes are cut to that range.

    It has codes only from the second use of the same keys, so a single pass and beam search keep none.
    """
    trail = _trails.pop(keys.untyped_storage(), None) if _are_plain(keys, values) else None
    if trail is None or trail.values() is not values.untyped_storage() or trail.form != _form(keys, values):
        return None
    if not trail.sealed:
        return trail
    first, astray = divmod(keys.storage_offset(), keys.stride(2) or 1)
    if astray or values.storage_offset() != first * values.stride(2) or not _is_sealed(keys, values):
        return None
    trail.codes = trail.codes or KeptCodes()
    trail.codes.keep(first - trail.first, min(keys.shape[2], values.shape[2]))
    trail.first = first
    return trail


def leave_trail(trail: Trail, keys: torch.Tensor, values: torch.Tensor) -> None:
    """After attention has read them."""
    trail.sealed = trail.sealed and _is_sealed(keys, values)
    if trail.sealed or (_users(keys, values) <= trail.users and _seal(keys, values)):
        trail.sealed = True
        _trails[keys.untyped_storage()] = trail


def _can_extend(layer: Any, new_keys: Any = None, new_values: Any = None, *_: Any) -> bool:
    """Whether the layer would only join these to its tensors, and nobody could tell if those grew in place."""
    if type(layer) is not cache_utils.DynamicLayer or not _are_plain(new_keys, new_values):
        return False
    if sys.getrefcount(layer.keys) > _SOLE_REFERENCE or sys.getrefcount(layer.values) > _SOLE_REFERENCE:
        return False
    keys, values = layer.keys, layer.values
    if _users(keys, values) > _SOLE_USER or keys._use_count() > 1 or values._use_count() > 1:
        return False
    same_lengths = keys.shape[2] == values.shape[2] and new_keys.shape[2] == new_values.shape[2]
    return same_lengths and _can_join(keys, new_keys) and _can_join(values, new_values)


def _can_join(old: torch.Tensor, new: torch.Tensor) -> bool:
    (batch, heads, _, dim), (new_batch, new_heads, _, new_dim) = old.shape, new.shape
    alike = (batch, heads, dim, old.dtype) == (new_batch, new_heads, new_dim, new.dtype)
    writable = old.is_inference() == torch.is_inference_mode_enabled()
    return alike and writable and not (old.requires_grad or new.requires_grad or old.storage_offset())


def _extend(layer: Any, trail: Trail, new_keys: torch.Tensor, new_values: torch.Tensor, *_: Any) -> Tensors:
    """A dynamic layer's `update`, which copies every key at every step, done in spare room."""
    start = layer.keys.shape[2]
    end = start + new_keys.shape[2]
    if end > trail.room:
        trail.room = end + end // 4
        layer.keys, layer.values = _with_room(layer.keys, trail.room), _with_room(layer.values, trail.room)
        trail.values, trail.form = ref(layer.values.untyped_storage()), _form(layer.keys, layer.values)
    for tensor, new in ((layer.keys, new_keys), (layer.values, new_values)):
        (batch, heads, _tokens, dim), strides = new.shape, tensor.stride()
        tensor.as_strided(new.shape, strides, start * dim).copy_(new)
        tensor.as_strided_((batch, heads, end, dim), strides)
    trail.users, trail.sealed = _SOLE_USER, _seal(layer.keys, layer.values)
    if trail.sealed:
        _trails[layer.keys.untyped_storage()] = trail
    return layer.keys, layer.values


def _with_room(tensor: torch.Tensor, tokens: int) -> torch.Tensor:
    batch, heads, _, dim = tensor.shape
    larger = tensor.new_zeros(batch, heads, tokens, dim)
    return larger.as_strided_(tensor.shape, larger.stride()).copy_(tensor)


def _following(update: Callable[..., Tensors], in_place: bool) -> Callable[..., Tensors]:
    """`update` either joins the new tokens to the layer's in new storage, or writes them at `cumulative_length`."""

    @wraps(update)
    def followed(layer: Any, *args: Any, **kwargs: Any) -> Tensors:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return update(layer, *args, **kwargs)
        before = take_trail(layer.keys, layer.values)
        codes = before.codes if before else None
        if before and codes and _can_extend(layer, *args):
            return _extend(layer, before, *args)
        if codes and in_place:
            codes.keep(0, int(getattr(layer, "cumulative_length", 0)))
        keys, values = result = update(layer, *args, **kwargs)
        if _are_plain(keys, values):
            users = _SOLE_USER if in_place else _users(keys, values)
            trail = Trail(ref(values.untyped_storage()), _form(keys, values), users)
            # Until intattn has served a cache, it is not sealed: other models' tensors are left as they are.
            if codes and not (in_place and keys.storage_offset()) and _seal(keys, values):
                trail.sealed, trail.codes = True, codes
            _trails[keys.untyped_storage()] = trail
        return result

    return followed


def follow_caches() -> None:
    """Where torch or transformers is too old for this, every step quantises all its keys."""
    for name, in_place in (("DynamicLayer", False), ("DynamicSlidingWindowLayer", False), ("StaticLayer", True)):
        layer = getattr(cache_utils, name, None)
        if _CAN_SEAL and layer is not None:
            layer.update = _following(layer.update, in_place)
