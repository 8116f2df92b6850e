"""torch's `scaled_dot_product_attention`, in integers. docs/torch.md says where the two differ."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from .. import floats
from ..attend import attend, check_precision, check_shapes
from ..backend import Array
from ..tiers.selection import MAX_THREADS
from .torch_tensors import needs_operator, to_numpy, to_torch

__all__ = ["scaled_dot_product_attention"]

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "auto",
) -> torch.Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, with the bits of `intattn.attention` at `precision`.

    It runs on the CPU, and has no dropout and no backward pass.
    """
    if dropout_p:
        raise ValueError(f"intattn has no dropout, but dropout_p is {dropout_p}")
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be True or False, not {type(is_causal).__name__}")
    check_precision(precision)
    _check_tensor(query, "query")
    _check_tensor(key, "key")
    _check_tensor(value, "value")
    offset = 0 if is_causal else None
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # its module takes seconds to import
        offset, attn_mask = _offset_of(attn_mask, query, key, is_causal), None
    if attn_mask is not None:
        _check_tensor(attn_mask, "attn_mask")
    if torch.is_autocast_enabled("cpu"):
        query, key, value, attn_mask = _autocast(query), _autocast(key), _autocast(value), _autocast(attn_mask)
    _check_dtypes(query, key, value, attn_mask)
    run = _operator if needs_operator(query, key, value, attn_mask) else _run
    return run(query, key, value, attn_mask, offset, scale, enable_gqa, precision)


def _check_tensor(tensor: Any, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ValueError(f"intattn runs on the CPU, but {name} is on {tensor.device}")
    if tensor.is_nested:
        raise TypeError(f"{name} is nested: give its values and offsets to intattn.attention_varlen")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, not {tensor.layout}")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"intattn has no derivatives, but {name} has a tangent")


def _offset_of(bias: Any, query: torch.Tensor, key: torch.Tensor, is_causal: bool) -> int:
    """The keys before the first query, under a CausalBias."""
    if is_causal:
        raise ValueError("a CausalBias in attn_mask cannot be given with is_causal")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ValueError(f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, unlike query and key")
    return bias.seq_len_kv - bias.seq_len_q


def _autocast(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu"))


def _check_dtypes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> None:
    dtype = query.dtype
    if dtype not in _FLOATS:
        raise TypeError(f"query must be float32, float16, bfloat16 or float64, not {dtype}")
    if key.dtype != dtype or value.dtype != dtype:
        raise TypeError(f"query, key and value must have one dtype, not {dtype}, {key.dtype} and {value.dtype}")
    if mask is not None and mask.dtype != torch.bool and mask.dtype not in _FLOATS:
        raise TypeError(f"attn_mask must hold booleans or floats, not {mask.dtype}")


def _result_shape(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], mask: Sequence[int] | None, grouped: bool
) -> tuple[int, ...]:
    """Checks the shapes, whose sizes may be symbolic."""
    for name, shape in (("query", q), ("key", k), ("value", v)):
        if len(shape) < (3 if grouped else 2):
            axes = "[..., heads, tokens, dim] with enable_gqa" if grouped else "[..., tokens, dim]"
            raise ValueError(f"{name} must be {axes}, not {tuple(shape)}")
        if grouped and (q[-3] % shape[-3] if shape[-3] else q[-3]):
            raise ValueError(f"query has {q[-3]} heads, which is not a multiple of the {shape[-3]} of {name}")
    if q[-1] != k[-1]:
        raise ValueError(f"query and key must have the same head size, not {q[-1]} and {k[-1]}")
    if k[-2] != v[-2]:
        raise ValueError(f"key has {k[-2]} tokens, but value has {v[-2]}")
    try:
        batch = torch.broadcast_shapes(*((*x[:-3], q[-3]) if grouped else x[:-2] for x in (q, k, v)))
    except RuntimeError:
        shapes = f"{tuple(q)}, {tuple(k)} and {tuple(v)}"
        hint = "" if grouped else "; grouped heads need enable_gqa"
        raise ValueError(f"query, key and value of shapes {shapes} do not broadcast{hint}") from None
    scores = (*batch, q[-2], k[-2])
    if mask is not None:
        sizes = zip(reversed(mask), reversed(scores), strict=False)
        if len(mask) > len(scores) or any(have != want and have != 1 for have, want in sizes):
            raise ValueError(f"attn_mask of shape {tuple(mask)} does not broadcast to the scores' {scores}")
    return (*batch, q[-2], v[-1])


_known_result_shape = lru_cache(maxsize=256)(_result_shape)


def _run(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    causal_offset: int | None,
    scale: float | None,
    enable_gqa: bool,
    precision: str,
) -> torch.Tensor:
    q, k, v = to_numpy(query, "query"), to_numpy(key, "key"), to_numpy(value, "value")
    mask = None if attn_mask is None else to_numpy(attn_mask, "attn_mask")
    shape = _known_result_shape(q.shape, k.shape, v.shape, None if mask is None else mask.shape, bool(enable_gqa))
    if 0 in shape or not k.shape[-2]:
        return query.new_zeros(shape)
    if not q.shape[-1]:  # every score is an empty sum
        q, k = (np.zeros((*x.shape[:-1], 1), x.dtype) for x in (q, k))
    hidden_rows = None
    if mask is not None and (not mask.ndim or mask.shape[-1] == 1 or not mask.strides[-1]):
        hidden_rows, mask = _hidden_rows(np.atleast_1d(mask)[..., :1]), None

    def attend_batch(q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
        check_shapes(q.shape, k.shape, v.shape)
        right, threads = -1 if causal_offset is None else 0, min(torch.get_num_threads(), MAX_THREADS)
        return attend(
            q,
            k,
            v,
            mask,
            q_offset=causal_offset,
            right=right,
            scale=scale,
            precision=precision,
            threads=threads,
            by_row=False,
        ).y

    if _is_usual(shape, q, k, v):
        y = attend_batch(q, k, v, mask)
    else:
        calls = [attend_batch(*arrays) for arrays in _in_rank_4(shape, q, k, v, mask)]
        y = (calls[0] if len(calls) == 1 else np.stack(calls)).reshape(shape)
    if hidden_rows is not None:
        np.copyto(y, y.dtype.type(0), where=hidden_rows)
    return to_torch(y)


def _hidden_rows(mask: Array) -> Array:
    """A mask with one value for each row hides that row, or changes nothing."""
    if mask.dtype == bool:
        return ~mask
    biases = mask.astype(np.float64)
    floats.check_biases(biases)
    return biases == -np.inf


def _is_usual(result: tuple[int, ...], q: Array, k: Array, v: Array) -> bool:
    """Whether the engine takes them as they are."""
    if not q.ndim == k.ndim == v.ndim == 4:
        return False
    return q.shape[:2] == result[:2] and k.shape[:2] == v.shape[:2] and len(k) == len(q) and k.strides[1] != 0


def _in_rank_4(result: tuple[int, ...], q: Array, k: Array, v: Array, mask: Array | None) -> list[list[Array]]:
    """The arguments of calls whose results, end to end, are the whole. It is one call if views can join the batch."""
    leading = (1, 1, *result[:-2])
    batch, heads = leading[:-1], leading[-1]
    q, k, v = (x[(None,) * (len(batch) + 3 - x.ndim)] for x in (q, k, v))
    k, v = (x if x.strides[-3] else x[..., :1, :, :] for x in (k, v))  # an expanded head is quantised once
    kv_heads = math.lcm(k.shape[-3], v.shape[-3])
    k, v = (x if x.shape[-3] in (1, kv_heads) else x.repeat(kv_heads // x.shape[-3], -3) for x in (k, v))
    arrays = [
        np.broadcast_to(x, (*batch, count, *x.shape[-2:])) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    ]
    if mask is not None:
        arrays.append(np.broadcast_to(mask, (*batch, heads, q.shape[-2], k.shape[-2])))
    outer = next(axis for axis in range(len(batch)) if all(_can_join(x, axis, len(batch)) for x in arrays))
    return [[x[index].reshape(-1, *x.shape[-3:]) for x in arrays] for index in np.ndindex(batch[:outer])]


def _can_join(x: Array, first: int, end: int) -> bool:
    """Whether one stride can stand for those axes."""
    axes = [axis for axis in range(first, end) if x.shape[axis] > 1]
    return all(x.strides[axis] == x.strides[inner] * x.shape[inner] for axis, inner in pairwise(axes))


_operator = torch.library.custom_op("intattn::scaled_dot_product_attention", _run, mutates_args=())


@_operator.register_fake
def _result(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, *options: Any) -> torch.Tensor:
    _, _, enable_gqa, _ = options
    mask_shape = None if mask is None else mask.shape
    return query.new_empty(_result_shape(query.shape, key.shape, value.shape, mask_shape, enable_gqa))


@torch.library.custom_op("intattn::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """An operator, because torch.compile traces the backward pass of a model that only ever runs forward."""
    raise RuntimeError("intattn's attention has no backward pass: train with torch's, or detach its inputs")


@_refuse_gradient.register_fake
def _gradient(gradient: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return gradient.new_empty(shape)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shapes = [x.shape if isinstance(x, torch.Tensor) and x.requires_grad else None for x in inputs]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if shape is None else _refuse_gradient(gradient, shape) for shape in ctx.shapes)


_operator.register_autograd(_backward, setup_context=_note_inputs)
