"""Room for codes, padded and aligned as the kernels read it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .types import Array, Rows

_HUGE_PAGE = 2 << 20


def padded_width(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple


def empty_rows(count: int, width: int) -> Rows:
    """Room for int32 codes and their scales."""
    return Rows(np.empty((count, width), np.int32), np.empty((count, 2), np.int32))


def aligned_zeros(sizes: Sequence[int]) -> list[Array]:
    """Runs of zero bytes in one allocation, in order. Each starts on a cache line; large ones get huge pages."""
    starts = list(accumulate((padded_width(size, 64) for size in sizes), initial=0))
    alignment = _HUGE_PAGE if starts[-1] >= _HUGE_PAGE else 64  # numpy asks for them from twice that size
    room = np.zeros(starts[-1] + alignment, np.uint8)
    room = room[-room.ctypes.data % alignment :]
    return [room[start : start + size] for start, size in zip(starts, sizes, strict=False)]
