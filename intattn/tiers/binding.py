"""From numpy to the C API's structs. A struct holds bare addresses, so its arrays must outlive the call."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from intattn._native import ffi, lib

from ..backend import ROW_MULTIPLE, SCORE_KINDS, SITES, Array, Matrix, Norm, Options, Rows, Vector, padded_width

__all__ = ["ffi", "lib"]

SPANS, PAGE_TABLE = map(ffi.typeof, ("intattn_span[]", "intattn_page_table *"))
_VOID, _FORM, _EXTRAS = map(ffi.typeof, ("void *", "intattn_form *", "intattn_extras *"))
_NULL, _from_buffer = ffi.NULL, ffi.from_buffer

Sizes = tuple[int, ...]
Settings = tuple[float, float, int, int]  # the first four Options


@cache
def dtype_code(dtype: np.dtype) -> int:
    return getattr(lib, f"INTATTN_{dtype.name.upper()}")


def check(status: int) -> None:
    if status:
        message = ffi.string(lib.intattn_status_message(status)).decode()
        raise MemoryError(message) if status == lib.INTATTN_NO_MEMORY else ValueError(message)


def pointer(array: Array | None) -> Any:
    """Through the buffer protocol, which is many times quicker than `array.ctypes`."""
    if array is None:
        return _NULL
    try:
        return _from_buffer(_VOID, array)
    except (ValueError, BufferError):  # strided, but its first element alone is not
        return _from_buffer(_VOID, array[(slice(1),) * array.ndim])


def token_tensor(array: Array) -> tuple[Any, ...]:
    """[tokens, heads, dim]"""
    token_stride, head_stride, _ = array.strides
    return pointer(array), dtype_code(array.dtype), 0, head_stride, token_stride


def rows(x: Rows) -> Any:
    return ffi.new("intattn_rows *", (pointer(x.codes), pointer(x.scales), dtype_code(x.codes.dtype)))


def hidden_fields(hidden: Rows) -> tuple[Any, ...]:
    return pointer(hidden.codes), pointer(hidden.scales), len(hidden.codes)


def part_fields(part: Any, kept: list[Array]) -> Any:
    """A vector, matrix, norm, expert or dense layer, as its struct. A matrix's padded row scales join `kept`."""
    if part is None:
        return ()
    if isinstance(part, int):
        return part
    if isinstance(part, Vector):
        return pointer(part.codes), part.scale
    if not isinstance(part, Matrix):
        return tuple(part_fields(member, kept) for member in part)
    count, (codes, energies, bits) = len(part.row_scales), part.packed
    kept.append(np.pad(part.row_scales, (0, padded_width(count, ROW_MULTIPLE) - count)))
    stored = pointer(codes), pointer(energies), bits, pointer(kept[-1]), count, part.exponent
    return *stored, part_fields(part.bias, kept), part.outputs


def record_fields(record: Any, kept: list[Array]) -> dict[str, Any]:
    """The parts and the whole numbers of a layer or a network, which have the same names in its struct."""
    fields = {name: value for name, value in vars(record).items() if isinstance(value, int)}
    return fields | {n: part_fields(v, kept) for n, v in vars(record).items() if isinstance(v, Vector | Matrix | Norm)}


@cache
def site_bits(sites: frozenset[str]) -> int:
    return sum(1 << SITES.index(site) for site in sites)


def extras(options: Options, scores: Array | None = None, wide_rows: Array | None = None) -> Any:
    mask, sinks = options.mask, options.sinks
    if mask is None and sinks is None and scores is None and wide_rows is None:
        return _NULL
    fields = pointer(sinks), pointer(scores), pointer(wide_rows)
    if mask is None:
        return ffi.new(_EXTRAS, fields)
    (batch, heads, queries, keys), (batch_stride, head_stride, query_stride, _) = mask.shape, mask.strides
    strides = batch_stride * (batch > 1), head_stride * (heads > 1), query_stride * (queries > 1)  # 0 broadcasts
    return ffi.new(_EXTRAS, (*fields, (pointer(mask), dtype_code(mask.dtype), *strides), keys))


# Filling in a struct takes longer than a small call runs, so forms are kept, and never written to.


@lru_cache(maxsize=256)
def attention_form(
    dtypes: tuple[np.dtype, ...],
    strides: tuple[Sizes, ...],
    q_shape: Sizes,
    v_shape: Sizes,
    settings: Settings,
    sites: frozenset[str],
    precision: str,
    scores: str | None,
    threads: int,
    tokens_first: bool = False,
) -> Any:
    """`dtypes` and `strides` are those of q, k and v, which are [batch, heads, tokens, dim].

    So is y, or with `tokens_first` [batch, tokens, heads, dim].
    """
    q, k, v = (_tensor_form(dtype, *steps[:3]) for dtype, steps in zip(dtypes, strides, strict=True))
    (batch, heads, queries, head_dim), (_, kv_heads, keys, v_head_dim) = q_shape, v_shape
    row_bytes = v_head_dim * dtypes[0].itemsize
    y_strides = (row_bytes, heads * row_bytes) if tokens_first else (queries * row_bytes, row_bytes)
    y = _tensor_form(dtypes[0], heads * queries * row_bytes, *y_strides)
    kinds = getattr(lib, f"INTATTN_PRECISION_{precision.upper()}"), SCORE_KINDS.index(scores)
    request = q, y, batch, heads, queries, *_request_tail(settings, sites, threads)
    return ffi.new(_FORM, (request, (k, v, kv_heads, keys, head_dim, v_head_dim, *kinds)))


@lru_cache(maxsize=256)
def write_form(k_dtype: np.dtype, k_strides: Sizes, v_dtype: np.dtype, v_strides: Sizes) -> Any:
    """k and v are [tokens, heads, dim]."""
    k = _tensor_form(k_dtype, 0, k_strides[1], k_strides[0])
    v = _tensor_form(v_dtype, 0, v_strides[1], v_strides[0])
    return ffi.new(_FORM, ((), (k, v)))


@lru_cache(maxsize=256)
def attend_form(
    dtype: np.dtype,
    q_strides: Sizes,
    y_shape: Sizes,
    token_axis: int,
    settings: Settings,
    sites: frozenset[str],
    threads: int,
) -> Any:
    """q and y have tokens and heads as their first two axes, in either order."""
    head_axis, row_bytes = 1 - token_axis, y_shape[2] * dtype.itemsize
    y_strides = y_shape[1] * row_bytes, row_bytes
    q, y = (_tensor_form(dtype, 0, steps[head_axis], steps[token_axis]) for steps in (q_strides, y_strides))
    request = q, y, 1, y_shape[head_axis], y_shape[token_axis], *_request_tail(settings, sites, threads)
    return ffi.new(_FORM, (request,))


def _tensor_form(dtype: np.dtype, batch_stride: int, head_stride: int, token_stride: int) -> tuple[Any, ...]:
    return _NULL, dtype_code(dtype), batch_stride, head_stride, token_stride


def _request_tail(settings: Settings, sites: frozenset[str], threads: int) -> tuple[Any, ...]:
    """Its fields from the spans on."""
    scale, softcap, left, right = settings
    return _NULL, 0, left, right, scale, softcap, _NULL, (), 0, site_bits(sites), threads
