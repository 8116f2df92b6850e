"""The linear layer, and how packed weights become its int8 codes."""

import numpy as np

from ..backend import CODEBOOKS
from .base import Array, Pair, bit_length, kernel, rescale
from .requant import requant
from .rotate import rotate

_FOUR_BIT_CODES, _SIX_BIT_CODES = (np.array(CODEBOOKS[bits].codes, np.int8) for bits in (4, 6))


@kernel
def expand(stored: Array, bits: int) -> Array:
    """One row's int8 codes, from its bytes as int8."""
    if bits == 8:
        return stored
    codes = np.empty(len(stored) * 8 // bits, np.int8)
    for group in range(len(codes) // 64):
        packed, out = stored[group * 8 * bits :], codes[group * 64 :]
        if bits == 4:
            for i in range(32):
                out[i], out[32 + i] = _FOUR_BIT_CODES[packed[i] & 15], _FOUR_BIT_CODES[packed[i] >> 4 & 15]
        else:
            for i in range(48):
                out[i] = _SIX_BIT_CODES[packed[i] & 63]
            for i in range(16):
                index = (packed[i] >> 6 & 3) | (packed[16 + i] >> 6 & 3) << 2 | (packed[32 + i] >> 6 & 3) << 4
                out[48 + i] = _SIX_BIT_CODES[index]
    return codes


def fine_limit(width: int) -> int:
    """Twelve bits, or as many as keep a sum within int32."""
    return min(2047, (2**31 - 1) // (127 * width))


@kernel
def bare_sums(narrow: Array, stored: Array, bits: int, limit: int) -> tuple[Array, int]:
    """Of an input that is rotated, and quantised to +-limit; and the bits of the largest possible sum."""
    inputs = narrow.astype(np.int16)
    sums = np.empty(len(stored), np.int64)
    for r in range(len(stored)):
        codes, total = expand(stored[r], bits), np.int32(0)
        for d in range(len(inputs)):
            total = np.int32(total + np.int32(inputs[d]) * np.int32(codes[d]))
        sums[r] = total
    return sums, bit_length(127 * limit * len(inputs))


@kernel
def multiply(
    narrow: Array, scale: Pair, stored: Array, bits: int, row_scales: Array, exponent: int, limit: int
) -> tuple[Array, Pair]:
    """Those sums times their rows' scales, within 2^30."""
    sums, shift = bare_sums(narrow, stored, bits, limit)
    return rescale(sums * row_scales, 1, shift), (scale[0], scale[1] + exponent + shift)


@kernel
def linear(
    x: Array, scale: Pair, stored: Array, bits: int, row_scales: Array, exponent: int, limit: int
) -> tuple[Array, Pair]:
    """Row r of the weights is its codes * row_scales[r] * 2^exponent, rotated. The input is quantised to +-limit."""
    rotated, rotated_scale = rotate(x, scale)
    narrow, scale = requant(rotated, rotated_scale, limit)
    return multiply(narrow, scale, stored, bits, row_scales, exponent, limit)
