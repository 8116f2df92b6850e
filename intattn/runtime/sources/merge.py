"""W + scale * B * A in integers, on the bit patterns of float32. docs/adapters.md specifies the bits."""

from fractions import Fraction

import numpy as np

from ...fixed import scale_pair
from ...reference.base import Array, Pair, kernel, rnd_shift

_WEIGHT_BITS = 61  # a row of W and its update each stay within 2^61, so that their sum fits int64
_NO_TOP = -(1 << 20)  # of a row of zeros
_INFINITY = 0x7F800000


def merge(weights: Array, b: Array, a: Array, scale: Fraction) -> Array:
    """float32 [rows, width], from `weights` of that shape, `b` [rows, rank] and `a` [rank, width]."""
    merged, b_bits, a_bits = map(_float32_bits, (weights, b, a))
    factor_bits = (_WEIGHT_BITS - (len(a) - 1).bit_length()) // 2
    _merge_rows(merged, b_bits, a_bits, scale_pair(scale), factor_bits)
    if _any_infinite(merged):
        raise ValueError("the sum is beyond float32")
    return merged.view(np.float32)


def _float32_bits(x: Array) -> Array:
    """A copy. float32 holds every float16 and bfloat16, so nothing is rounded."""
    bits = x.astype(np.float32, order="C").view(np.int32)
    if _any_infinite(bits):
        raise ValueError("it holds NaN or infinity")
    return bits


@kernel
def _any_infinite(bits: Array) -> bool:
    fields = 0
    for word in bits.ravel():
        fields = max(fields, word & _INFINITY)
    return fields == _INFINITY


@kernel
def _bit_length(magnitude: int) -> int:
    """By bisection, since it runs for every weight."""
    bits = 0
    for span in (32, 16, 8, 4, 2, 1):
        bits += span * (magnitude >> (bits + span) > 0)
    return bits + (magnitude > 0)


@kernel
def _decode(bits: int) -> Pair:
    """A finite float32 as a signed significand and an exponent."""
    field = bits >> 23 & 0xFF
    significand = bits & 0x7FFFFF | (field > 0) << 23
    return -significand if bits < 0 else significand, max(field, 1) - 150


@kernel
def _encode(value: int, exponent: int) -> int:
    """The float32 nearest to value * 2^exponent, ties away from zero; infinity if there is none."""
    if value == 0:
        return 0
    magnitude = abs(value)
    field = max(_bit_length(magnitude) + exponent + 126, 1)
    # The significand's leading bit, or its carry, completes the exponent field.
    bits = min(((field - 1) << 23) + rnd_shift(magnitude, field - 150 - exponent), _INFINITY)
    return bits - ((value < 0) << 31)  # the sign bit of an int32


@kernel
def _top(value: int, exponent: int) -> int:
    """The least t with |value| * 2^exponent < 2^t."""
    return _bit_length(abs(value)) + exponent if value else _NO_TOP


@kernel
def _row_top(row: Array) -> int:
    peak = 0
    for bits in row:
        peak = max(peak, bits & 0x7FFFFFFF)  # magnitudes order as their bits do
    return _top(*_decode(peak))


@kernel
def _on_grid(value: int, exponent: int, grid: int) -> int:
    return rnd_shift(value, grid - exponent) if value else 0


@kernel
def _row_on_grid(row: Array, grid: int, codes: Array) -> None:
    for j in range(len(row)):
        significand, exponent = _decode(row[j])
        codes[j] = _on_grid(significand, exponent, grid)


@kernel
def _merge_rows(weights: Array, b: Array, a: Array, scale: Pair, factor_bits: int) -> None:
    rank, width = a.shape
    a_codes, a_grids = np.empty((rank, width), np.int32), np.empty(rank, np.int64)
    for k in range(rank):
        a_grids[k] = _row_top(a[k]) - factor_bits
        _row_on_grid(a[k], a_grids[k], a_codes[k])

    values, exponents, sums = np.empty(rank, np.int64), np.empty(rank, np.int64), np.empty(width, np.int64)
    for i in range(len(weights)):
        # B's row takes on the scale and A's grids exactly, so the factors need not be of like size.
        grid = _row_top(weights[i]) - _WEIGHT_BITS
        for k in range(rank):
            significand, exponent = _decode(b[i, k])
            values[k] = significand * scale[0]
            exponents[k] = exponent + scale[1] + a_grids[k]
            grid = max(grid, _top(values[k], exponents[k]) - factor_bits)

        _row_on_grid(weights[i], grid, sums)
        for k in range(rank):
            b_code = np.int32(_on_grid(values[k], exponents[k], grid))
            for j in range(width):
                sums[j] += np.int64(b_code) * np.int64(a_codes[k, j])
        for j in range(width):
            weights[i, j] = _encode(sums[j], grid)
