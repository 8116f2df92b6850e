"""Hadamard rotations, which spread an outlier over the row before it is quantised, and RoPE."""

import numpy as np

from .. import fixed
from .base import Array, Pair, kernel, land, power_of_two, rescale

_SIGNS = np.array(fixed.rotation_signs(), np.int64).reshape(2, 64)


@kernel
def padded(x: Array, multiple: int) -> Array:
    out = np.zeros(-(-len(x) // multiple) * multiple, np.int64)
    out[: len(x)] = x
    return out


@kernel
def hadamard_stages(x: Array, half: int, block: int) -> Array:
    """The sums and differences of codes `half` apart, then twice as far apart, and so on within each block."""
    out = x.copy()
    while half < block:
        for start in range(0, len(x), 2 * half):
            for i in range(start, start + half):
                out[i], out[i + half] = out[i] + out[i + half], out[i] - out[i + half]
        half *= 2
    return out


@kernel
def hadamard(x: Array, block: int) -> Array:
    """Sylvester's matrix on each block, not normalised."""
    return hadamard_stages(x, 1, block)


@kernel
def flip(x: Array, stage: int) -> Array:
    return x * _SIGNS[stage][np.arange(len(x)) & 63]


@kernel
def head_block(width: int) -> int:
    """The largest of 64, 32 and 16 that divides a padded head."""
    return min(width & -width, 64)


@kernel
def _sources(width: int) -> Array:
    """The stride permutation: pair p of every block, then pair p + 1 of every block."""
    pair = np.arange(width) >> 1
    return pair % (width // 64) * 64 + pair // (width // 64) * 2 + (np.arange(width) & 1)


@kernel
def move_pairs(x: Array) -> Array:
    return x[_sources(len(x))]


@kernel
def rotate_landed(codes: Array) -> Array:
    """Two rounds of signs and Hadamard blocks. It is exact, and 64 times an orthogonal map."""
    first = hadamard(flip(codes, 0), 64)
    return hadamard(flip(move_pairs(first), 1), 64)


@kernel
def rotate(x: Array, scale: Pair) -> tuple[Array, Pair]:
    codes, exponent = land(padded(x, 64), scale, 18)
    return rotate_landed(codes), power_of_two(exponent - 6)


@kernel
def unrotate(codes: Array) -> Array:
    """64 times the inverse of the orthogonal map."""
    first = np.empty_like(codes)
    first[_sources(len(codes))] = flip(hadamard(codes, 64), 1)
    return flip(hadamard(first, 64), 0)


@kernel
def rope(x: Array, scale: Pair, turn: Array) -> tuple[Array, Pair]:
    """`turn` holds cosines, then sines, in Q30. The codes are halved so that they keep their range."""
    half = len(x) // 2
    first, second, cos, sin = x[:half], x[half:], turn[:half], turn[half:]
    real = rescale(first * cos, 1, 31) - rescale(second * sin, 1, 31)
    imaginary = rescale(second * cos, 1, 31) + rescale(first * sin, 1, 31)
    return np.concatenate((real, imaginary)), (scale[0], scale[1] + 1)
