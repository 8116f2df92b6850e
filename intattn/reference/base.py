"""Rounding, scale arithmetic, and the two ways a row changes its grid."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from ..backend import Vector

Array = np.ndarray
Pair = tuple[int, int]
Row = tuple[Array, Pair]


def vector_row(vector: Vector | None) -> Row:
    assert vector is not None
    return vector.codes.astype(np.int64), vector.scale


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles on first use, and keeps the result on disk where some folder can be written."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # numba found no such folder
        return numba.njit(function, nogil=True)


@kernel
def bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 0:
        bits += 1
    return bits


@kernel
def floor_shift(value: int, shift: int) -> int:
    return value >> min(shift, 63)


@kernel
def rnd_shift(value: int, shift: int) -> int:
    """rnd(value / 2^shift); a negative shift multiplies."""
    if shift <= 0:
        return value << -shift
    magnitude = (floor_shift(abs(value), shift - 1) + 1) >> 1
    return magnitude if value >= 0 else -magnitude


@kernel
def peak_of(x: Array) -> int:
    peak = 0
    for value in x:
        peak = max(peak, abs(value))
    return peak


@kernel
def make_scale(value: int, exponent: int) -> Pair:
    """The nearest scale to value * 2^exponent, for a positive value."""
    shift = bit_length(value) - 31
    mantissa = rnd_shift(value, shift)
    carry = mantissa >> 31
    return mantissa >> carry, exponent + shift + carry


@kernel
def power_of_two(exponent: int) -> Pair:
    return 1 << 30, exponent - 30


@kernel
def scale_mul(a: Pair, b: Pair) -> Pair:
    return make_scale(a[0] * b[0], a[1] + b[1])


@kernel
def scale_div(a: Pair, b: Pair) -> Pair:
    return make_scale((a[0] << 32) // b[0], a[1] - b[1] - 32)


@kernel
def scale_add(a: Pair, b: Pair) -> Pair:
    top = max(a[1], b[1])
    return make_scale(floor_shift(a[0] << 31, top - a[1]) + floor_shift(b[0] << 31, top - b[1]), top - 31)


@kernel
def floor_sqrt(square: int) -> int:
    """Of a value below 2^62."""
    root = 0
    for bit in range(30, -1, -1):
        trial = root | (1 << bit)
        if trial * trial <= square:
            root = trial
    return root


@kernel
def scale_sqrt(a: Pair) -> Pair:
    shift = 30 + (a[1] & 1)
    return make_scale(floor_sqrt(a[0] << shift), (a[1] - shift) >> 1)


@kernel
def rescale(x: Array, multiplier: int, shift: int) -> Array:
    out = np.empty(len(x), np.int64)
    for i in range(len(x)):
        out[i] = rnd_shift(x[i] * multiplier, shift)
    return out


@kernel
def land(x: Array, scale: Pair, bits: int) -> tuple[Array, int]:
    """The row on the finest power-of-two grid whose codes stay within 2^bits, and that grid's exponent."""
    shift = bit_length(max(peak_of(x), 1) * scale[0]) - bits
    return rescale(x, scale[0], shift), scale[1] + shift


@kernel
def to_q16(x: Array, scale: Pair, limit: int) -> Array:
    """The row's real values in Q16, saturated at `limit` (at most 2^30)."""
    mantissa, shift = scale[0], -scale[1] - 16
    if shift < 1:  # every code but zero saturates
        return np.sign(x) * limit
    return np.minimum(np.maximum(rescale(x, mantissa, shift), -limit), limit)
