"""The int8 linear layer."""

import numpy as np

from .base import Array, Pair, bit_length, kernel, rnd_shift
from .requant import requant
from .rotate import rotate


@kernel
def linear(x: Array, scale: Pair, codes: Array, row_scales: Array, exponent: int, limit: int) -> tuple[Array, Pair]:
    """Row r of the weights is codes[r] * row_scales[r] * 2^exponent, rotated. The input is quantised to +-limit."""
    rotated, rotated_scale = rotate(x, scale)
    narrow, scale = requant(rotated, rotated_scale, limit)
    inputs = narrow.astype(np.int16)
    shift = bit_length(127 * limit * len(inputs))  # the largest possible sum, so results stay within 2^30
    out = np.empty(len(codes), np.int64)
    for r in range(len(codes)):
        total = np.int32(0)
        for d in range(len(inputs)):
            total = np.int32(total + np.int32(inputs[d]) * np.int32(codes[r, d]))
        out[r] = rnd_shift(np.int64(total) * row_scales[r], shift)
    return out, (scale[0], scale[1] + exponent + shift)
