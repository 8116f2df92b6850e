"""From numpy to the C API's structs. A struct holds bare addresses, so its arrays must outlive the call."""

from functools import cache
from typing import Any

import numpy as np

from intattn._native import ffi, lib

from ..backend import SITES, Array, Layout, Options, Rows

__all__ = ["ffi", "lib"]

_VOID, _BYTES, _REQUEST = (ffi.typeof(name) for name in ("void *", "char[]", "intattn_request *"))


@cache
def dtype_code(dtype: np.dtype) -> int:
    return getattr(lib, f"INTATTN_{dtype.name.upper()}")


def check(status: int) -> None:
    if status:
        message = ffi.string(lib.intattn_status_message(status)).decode()
        raise MemoryError(message) if status == lib.INTATTN_NO_MEMORY else ValueError(message)


def pointer(array: Array | None) -> Any:
    if array is None:
        return ffi.NULL
    try:  # four times quicker than asking numpy
        return ffi.cast(_VOID, ffi.from_buffer(_BYTES, array))
    except (ValueError, BufferError):  # strided, or bfloat16
        return ffi.cast(_VOID, array.ctypes.data)


def readable(array: Array) -> Array:
    """The array with an aligned, contiguous last axis; other strides are free."""
    if array.flags.aligned and (array.strides[-1] == array.itemsize or array.shape[-1] <= 1):
        return array
    return np.array(array, order="C")


def tensor(array: Array) -> tuple[Any, ...]:
    """[batch, heads, tokens, dim]"""
    return pointer(array), dtype_code(array.dtype), *array.strides[:3]


def token_tensor(array: Array) -> tuple[Any, ...]:
    """[tokens, heads, dim]"""
    token_stride, head_stride, _ = array.strides
    return pointer(array), dtype_code(array.dtype), 0, head_stride, token_stride


def rows(x: Rows) -> Any:
    return ffi.new("intattn_rows *", (pointer(x.codes), pointer(x.scales), dtype_code(x.codes.dtype)))


def page_table(layout: Layout) -> tuple[Any, ...]:
    return pointer(layout.pages), len(layout.pages), layout.page_size


@cache
def site_bits(sites: frozenset[str]) -> int:
    return sum(1 << SITES.index(site) for site in sites)


def request(
    q: tuple[Any, ...], y: tuple[Any, ...], extents: tuple[int, ...], spans: Array, options: Options, threads: int
) -> Any:
    """`extents` are batch, heads and queries."""
    mask = options.mask
    settings = options.left, options.right, options.scale, options.softcap, pointer(options.sinks)
    masking = ((), 0) if mask is None else (tensor(mask), mask.shape[3])
    fields = q, y, *extents, pointer(spans), len(spans), *settings, *masking, site_bits(options.scalar_sites), threads
    return ffi.new(_REQUEST, fields)
