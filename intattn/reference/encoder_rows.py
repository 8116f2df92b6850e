"""An encoder's steps between products: a bias, LayerNorm, GELU and the next input. Rows lie on grids, within 2^30."""

import numpy as np

from ..fixed import GELU_REACH, GELU_ROOT
from .base import (
    Array,
    Pair,
    bit_length,
    kernel,
    make_scale,
    peak_of,
    power_of_two,
    scale_add,
    scale_div,
    scale_sqrt,
)
from .rotate import padded, rotate_landed

NO_GRID = -(1 << 20)
VANISHING_GRID = -2000  # of a row of zeros, whose product then has no say in the grid of a sum


@kernel
def grid_of(power: Pair) -> int:
    return power[1] + 30


@kernel
def coarsened(x: Array, grid: int, coarser: int) -> Array:
    return x >> min(coarser - grid, 31)


@kernel
def add_bias(y: Array, scale: Pair, bias: Array, bias_scale: Pair, finest_grid: int) -> tuple[Array, Pair]:
    y_grid = scale[1] + 32
    grid = max(y_grid, grid_of(bias_scale) + 2, finest_grid)
    return coarsened(y * scale[0] >> 32, y_grid, grid) + coarsened(bias, grid_of(bias_scale), grid), power_of_two(grid)


@kernel
def layer_norm(
    x: Array, scale: Pair, gain: Array, gain_scale: Pair, bias: Array, bias_scale: Pair, eps: Pair
) -> tuple[Array, Pair]:
    """An epsilon of zero has the mantissa 0."""
    if x.min() == x.max():
        return bias.copy(), bias_scale
    centred = x - x.sum() // len(x)
    lift = 31 - bit_length(peak_of(centred))
    centred, centred_grid = centred << lift, grid_of(scale) - lift
    variance = scale_div(make_scale(((centred >> 16) ** 2).sum(), 2 * centred_grid + 32), make_scale(len(x), 0))
    if eps[0] != 0:
        variance = scale_add(variance, eps)
    mantissa, exponent = scale_div(power_of_two(0), scale_sqrt(variance))
    gained, gained_grid = (centred * mantissa >> 32) * gain >> 32, centred_grid + exponent + grid_of(gain_scale) + 64
    grid = max(gained_grid, grid_of(bias_scale) + 1)
    return coarsened(gained, gained_grid, grid) + coarsened(bias, grid_of(bias_scale), grid), power_of_two(grid)


@kernel
def normal_tail(size: Array) -> Array:
    """In Q16, at sizes in Q13."""
    x = GELU_ROOT[3] + (size * GELU_ROOT[4] >> 16)
    x = GELU_ROOT[2] - (size * x >> 16)
    x = GELU_ROOT[1] + (size * x >> 16)
    x = GELU_ROOT[0] - 2 * (size * 2 * x >> 16)
    for _ in range(3):
        x = x * x >> 16
    return x


@kernel
def gelu(x: Array, scale: Pair) -> tuple[Array, Pair]:
    grid, size = grid_of(scale), np.abs(x)
    in_q13 = coarsened(size, grid, -13) if grid <= -13 else size << min(grid + 13, 15)
    return np.maximum(x, 0) - (size * normal_tail(np.minimum(in_q13, GELU_REACH)) >> 16), scale


@kernel
def quantise_grid(x: Array, scale: Pair, limit: int) -> tuple[Array, Pair]:
    """Rotated, and rounded to codes within +-limit."""
    if peak_of(x) == 0:
        return padded(x, 64), power_of_two(VANISHING_GRID)
    lift = 31 - bit_length(peak_of(x))
    rotated = rotate_landed(padded(x << lift >> 14, 64))
    drop, shift = bit_length(peak_of(rotated)) - 15, 29 - bit_length(limit)
    multiplier = (limit << shift) // ((peak_of(rotated) >> drop) + 1)
    codes = ((rotated >> drop) * multiplier + (1 << shift - 1)) >> shift
    return codes, scale_div(power_of_two(0), make_scale(multiplier, lift - 8 - drop - shift - grid_of(scale)))
