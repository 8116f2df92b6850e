"""Room for codes, padded and aligned as the kernels read it."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .types import Array, Rows

_HUGE_PAGE = 2 << 20
_ALIGNED_FROM = 256 << 10  # bytes


def padded_width(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple


def empty_rows(count: int, width: int) -> Rows:
    """Room for int32 codes and their scales."""
    return Rows(np.empty((count, width), np.int32), np.empty((count, 2), np.int32))


def empty_result(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A large one starts on a cache line, so that no vector's store is split between two."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED_FROM:
        return np.empty(shape, dtype)
    room = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)


def aligned_zeros(sizes: Sequence[int]) -> list[Array]:
    """Runs of zero bytes in one allocation, in order. Each starts on a cache line; large ones get huge pages."""
    starts = list(accumulate((padded_width(size, 64) for size in sizes), initial=0))
    alignment = _HUGE_PAGE if starts[-1] >= _HUGE_PAGE else 64  # numpy asks for them from twice that size
    room = np.zeros(starts[-1] + alignment, np.uint8)
    room = room[-room.ctypes.data % alignment :]
    return [room[start : start + size] for start, size in zip(starts, sizes, strict=False)]
