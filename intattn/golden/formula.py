"""Inputs from an integer formula, so that they are the same on every machine and with every version of numpy."""

import math
import zlib
from typing import Any

import numpy as np

from .. import floats
from ..backend import Array
from ..fixed import Scale

Shape = int | tuple[int, ...]


def around(*edges: int) -> list[int]:
    """Each edge, and one either side."""
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


class Formula:
    """SplitMix64 of a counter that starts from the label's CRC-32."""

    def __init__(self, label: str) -> None:
        self._counter = zlib.crc32(label.encode()) << 32

    def integers(self, shape: Shape, low: int, high: int, dtype: Any = np.int64) -> Array:
        """From low to high, both included."""
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        words = (np.arange(count, dtype=np.uint64) + self._counter) * 0x9E3779B97F4A7C15
        self._counter += count
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            words = (words ^ words >> shift) * multiplier
        if high - low < 2**64 - 1:
            words %= high - low + 1
        return (words + low % 2**64).view(np.int64).astype(dtype).reshape(shape)

    def codes(self, shape: Shape, dtype: Any = np.int8) -> Array:
        """Over the dtype's whole range."""
        return self.integers(shape, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)

    def reals(self, shape: Shape, exponent: int | Array = 1, dtype: Any = np.float32) -> Array:
        """Spread evenly within 2^exponent of zero."""
        return floats.from_fixed(self.integers(shape, -(2**40), 2**40), exponent - 40, np.dtype(dtype))

    def scale(self, exponent: int) -> Scale:
        """Between 2^exponent and twice that."""
        return Scale(int(self.integers(1, 2**30, 2**31 - 1)[0]), exponent - 30)
