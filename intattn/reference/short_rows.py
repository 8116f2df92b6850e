"""A fast model's steps between products: see docs/arithmetic-fast-models.md. Every row stays within 2^30."""

import numpy as np

from ..fixed import INVERSE_ROOT_SLOPE, INVERSE_ROOT_START
from .base import (
    Array,
    Pair,
    bit_length,
    kernel,
    make_scale,
    peak_of,
    power_of_two,
    rescale,
    scale_add,
    scale_div,
    scale_mul,
)
from .encoder_rows import VANISHING_GRID, coarsened, grid_of
from .fast import mul_round
from .rotate import flip, hadamard, hadamard_stages, move_pairs, padded, rotate
from .tables import residual as landed_residual

STEP_BITS = 7  # of the mantissa of an input's scale
LEAST_SPREAD = 512  # a row with less has too few bits to be rounded once more


@kernel
def roomy_length(peak: int) -> int:
    """The bits of a peak, with room to spare: moved to 15 bits, it is 32,737 at most."""
    return bit_length(peak + (peak >> 10))


@kernel
def shifted(x: Array, lift: int) -> Array:
    return x << min(lift, 31) if lift > 0 else x >> min(-lift, 31)


@kernel
def spread_of(x: Array) -> int:
    """About a 64th of a bound on the sum of the magnitudes in any block."""
    sizes, columns = np.abs(x).reshape(-1, 4, 16), np.zeros(16, np.int64)
    for block in sizes:
        columns = np.maximum(columns, (block[0] + block[1] >> 6) + (block[2] + block[3] >> 6))
    return columns.sum()


@kernel
def rotate_shortly(x: Array, spread: int) -> tuple[Array, int]:
    """The rotated row, of which every stage fits 16 bits, and by how many bits its unit has grown."""
    drop = bit_length(spread + 32 + (spread >> 8)) - 9
    first = hadamard(flip(x + (1 << drop - 1) >> drop, 0), 64)
    lift = 15 - roomy_length(peak_of(first))
    eights = hadamard(mul_round(flip(move_pairs(first), 1) << lift, 4096), 8)
    return hadamard_stages(mul_round(eights, 4096), 8, 64), drop - lift


@kernel
def short_step(unit: Pair, peak: int, limit: int) -> Pair:
    """The finest step of STEP_BITS bits that is more than a peak over the limit."""
    least = unit[0] * peak // limit
    drop = bit_length(least) - STEP_BITS
    return make_scale((least >> drop) + 1, unit[1] + drop)


@kernel
def quantise_finely(x: Array, scale: Pair, limit: int) -> tuple[Array, Pair]:
    rotated, unit = rotate(x, scale)
    if peak_of(rotated) == 0:
        return rotated, power_of_two(VANISHING_GRID)
    step = short_step(unit, peak_of(rotated), limit)
    mantissa, exponent = scale_div(unit, step)
    return rescale(rotated, mantissa, -exponent), step


@kernel
def quantise(x: Array, scale: Pair, limit: int) -> tuple[Array, Pair]:
    """Rotated, and rounded to codes within +-limit."""
    spread = spread_of(padded(x, 64))
    if limit > 127 or spread < LEAST_SPREAD:
        return quantise_finely(x, scale, limit)
    rotated, growth = rotate_shortly(padded(x, 64), spread)
    unit = scale[0], scale[1] + growth
    step = short_step(unit, max(peak_of(rotated), 256), limit)
    mantissa, exponent = scale_div(unit, step)
    return mul_round(mul_round(rotated, mantissa >> 16), 1 << exponent + 46), step


@kernel
def scale_sums(sums: Array, shift: int, step: Pair, row_scales: Array, exponent: int) -> tuple[Array, Pair]:
    """A product's row, within 2^29, from sums below 2^shift."""
    stepped = shifted(sums, 24 - shift) * (step[0] >> 31 - STEP_BITS)
    return stepped * row_scales >> 32, power_of_two(step[1] + exponent + shift + 32)


@kernel
def add_bias(y: Array, scale: Pair, bias: Array, bias_scale: Pair, finest_grid: int) -> tuple[Array, Pair]:
    grid = max(grid_of(scale), grid_of(bias_scale) + 2, finest_grid)
    return coarsened(y, grid_of(scale), grid) + coarsened(bias, grid_of(bias_scale), grid), power_of_two(grid)


@kernel
def residual(a: Array, a_scale: Pair, b: Array, b_scale: Pair) -> tuple[Array, Pair]:
    if a_scale[0] != 1 << 30 or b_scale[0] != 1 << 30:
        return landed_residual(a, a_scale, b, b_scale)
    a_peak, b_peak = peak_of(a), peak_of(b)
    a_grid, b_grid = grid_of(a_scale) + bit_length(a_peak) - 29, grid_of(b_scale) + bit_length(b_peak) - 29
    if a_peak and b_peak:
        grid = max(a_grid, b_grid)
    elif a_peak or b_peak:
        grid = a_grid if a_peak else b_grid
    else:
        grid = grid_of(a_scale)
    return shifted(a, grid_of(a_scale) - grid) + shifted(b, grid_of(b_scale) - grid), power_of_two(grid)


@kernel
def inverse_sqrt(a: Pair) -> Pair:
    """To seven digits, with no division: a line, then three of Newton's steps."""
    odd = a[1] & 1
    square = a[0] << odd
    root = INVERSE_ROOT_START - (square * INVERSE_ROOT_SLOPE >> 30)
    for _ in range(3):
        root = root * ((3 << 30) - (square * (root * root >> 30) >> 30)) >> 31
    return make_scale(root, -45 - (a[1] - odd) // 2)


@kernel
def inverse_rms(tops: Array, unit: Pair, eps: Pair) -> Pair:
    """An epsilon of zero has the mantissa 0."""
    mean = scale_mul(make_scale((tops * tops).sum() // len(tops), 0), scale_mul(unit, unit))
    return inverse_sqrt(scale_add(mean, eps) if eps[0] != 0 else mean)


@kernel
def rmsnorm(x: Array, scale: Pair, gain: Array, gain_scale: Pair, eps: Pair) -> tuple[Array, Pair]:
    if peak_of(x) == 0:
        return x.copy(), gain_scale
    lift = 31 - bit_length(peak_of(x))
    top_unit = scale[0], scale[1] + 16 - lift
    gained_unit = scale_mul(top_unit, (gain_scale[0], gain_scale[1] + 16))
    return (x << lift) * gain >> 32, scale_mul(gained_unit, inverse_rms(x << lift >> 16, top_unit, eps))


@kernel
def layer_norm(
    x: Array, scale: Pair, gain: Array, gain_scale: Pair, bias: Array, bias_scale: Pair, eps: Pair
) -> tuple[Array, Pair]:
    if x.min() == x.max():
        return bias.copy(), bias_scale
    centred = x - x.sum() // len(x)
    lift = 31 - bit_length(peak_of(centred))
    tops, top_grid = centred << lift >> 16, grid_of(scale) - lift + 16
    mantissa, exponent = inverse_rms(tops, power_of_two(top_grid), eps)
    gained = mul_round(tops, mantissa >> 16) * (gain >> 16)
    gained_grid = top_grid + exponent + grid_of(gain_scale) + 47
    grid = max(gained_grid, grid_of(bias_scale) + 1)
    return coarsened(gained, gained_grid, grid) + coarsened(bias, grid_of(bias_scale), grid), power_of_two(grid)


@kernel
def activate(x: Array, scale: Pair, reach: int, root: tuple[int, ...]) -> tuple[Array, int]:
    """max(x, 0) - |x| * tail(|x|) in 16 bits, and its grid. `reach` and `root` are one of TAIL_CURVES."""
    drop = max(roomy_length(peak_of(x)) - 15, 0)
    short, grid = x >> drop, grid_of(scale) + drop
    lift = min(max(grid + 15 - reach, -15), 15)
    below_zero = np.maximum(shifted(-np.abs(short), lift), -32768)
    place = np.minimum(2 * below_zero + 32768, 32767)
    tail = np.zeros_like(x)
    for power in range(len(root) - 1, -1, -1):
        tail = mul_round(tail, place) + root[power]
    for _ in range(3):
        tail = mul_round(tail, tail)
    return np.maximum(short, 0) - mul_round(np.abs(short), tail), grid


@kernel
def times_up(active: Array, grid: int, up: Array, up_scale: Pair) -> tuple[Array, Pair]:
    lift = 31 - bit_length(peak_of(up))
    return active * (up << lift >> 16), power_of_two(grid + grid_of(up_scale) + 16 - lift)


@kernel
def rope(x: Array, scale: Pair, turn: Array) -> tuple[Array, Pair]:
    half = len(x) // 2
    first, second, cos, sin = x[:half], x[half:], turn[:half], turn[half:]
    real, imaginary = (first * cos >> 32) - (second * sin >> 32), (second * cos >> 32) + (first * sin >> 32)
    return np.concatenate((real, imaginary)), (scale[0], scale[1] + 2)
