"""An encoder's row kernels, against the real mathematics."""

import math

import numpy as np
import pytest

from intattn.fixed import scale_pair
from intattn.reference.base import power_of_two
from intattn.reference.encoder_rows import (
    NO_GRID,
    add_bias,
    coarsened,
    gelu,
    grid_of,
    layer_norm,
    normal_tail,
    quantise_grid,
)
from intattn.reference.rotate import unrotate

erf = np.vectorize(math.erf)


def real(codes, scale):
    assert abs(codes).max() <= 2**30
    return codes * math.ldexp(*scale)


def on_grid(values, bits=30):
    grid = math.frexp(abs(values).max() or 1)[1] - bits
    return np.round(values / 2.0**grid).astype(np.int64), power_of_two(grid)


@pytest.mark.parametrize("grid", [-40, -27, -20, -14, -13, -12, -6, 0, 1, 2, 3, 90])
def test_gelu_is_near_the_erf_form(grid):
    reach = min(max(round(8 / 2.0**grid), 9), 2**30)
    codes = np.concatenate([np.linspace(-reach, reach, 200_001).astype(np.int64), [-(2**30), 2**30]])
    x = real(codes, power_of_two(grid))
    error = real(*gelu(codes, power_of_two(grid))) - x * (1 + erf(x / math.sqrt(2))) / 2
    assert abs(error).max() <= 1.5e-4 + 2.0**grid
    assert (abs(error) <= 2e-3 * abs(x) + 2.0**grid).all()


def test_the_tail_fits_unsigned_16_bits_and_ends_at_zero():
    tails = normal_tail(np.arange(5 * 2**13 + 1))
    assert tails.min() == tails[-1] == 0 and tails.max() == tails[0] < 2**15


@pytest.mark.parametrize("seed", range(40))
def test_layer_norm_is_near_the_real_one(seed):
    rng = np.random.default_rng(seed)
    width, eps, size = rng.choice([2, 3, 26, 384, 8192]), rng.choice([0, 1e-12, 1e-5]), 2.0 ** rng.integers(-20, 20)
    values = rng.standard_normal(width) + rng.choice([0, 1000])
    values[0] += rng.choice([0, 300])
    x, gain, bias = on_grid(size * values), on_grid(rng.standard_normal(width)), on_grid(rng.standard_normal(width))
    centred = real(*x) - real(*x).mean()
    expected = centred / np.sqrt(centred.var() + eps) * real(*gain) + real(*bias)
    assert abs(real(*layer_norm(*x, *gain, *bias, scale_pair(eps))) - expected).max() < 1e-4 * abs(expected).max()


def test_layer_norm_takes_the_widest_row_and_a_constant_one():
    ones, bias, x = on_grid(np.ones(8192)), on_grid(np.full(8192, 0.25)), np.full(8192, -(2**30))
    assert (real(*layer_norm(x, power_of_two(0), *ones, *bias, (0, 0))) == 0.25).all()
    x[0] = 2**30
    assert real(*layer_norm(x, power_of_two(0), *ones, *bias, (0, 0)))[0] == pytest.approx(8191**0.5 + 0.25, 1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_sums_are_right_to_a_few_steps_of_the_largest_term(seed):
    rng = np.random.default_rng(seed)
    ends = np.array([-(2**30), 2**30])
    y, bias, x = (np.concatenate([ends, rng.integers(-(2**30), 2**30, 50)]) for _ in range(3))
    y = y, (int(rng.integers(2**30, 2**31)), int(rng.integers(-70, -30)))
    bias, x = ((codes, power_of_two(int(rng.integers(-40, 0)))) for codes in (bias, x))
    codes, unit = add_bias(*y, *bias, grid_of(x[1]) + 2)
    with_stream = codes + coarsened(x[0], grid_of(x[1]), grid_of(unit)), unit
    for total, terms in ((add_bias(*y, *bias, NO_GRID), (y, bias)), (with_stream, (y, bias, x))):
        reals = np.array([real(*term) for term in terms])
        assert abs(real(*total) - reals.sum(axis=0)).max() < 2**-26 * abs(reals).max()


@pytest.mark.parametrize("limit", [104, 258, 2047])
@pytest.mark.parametrize("width", [1, 26, 384, 65536])
def test_an_input_is_its_rotation_to_about_half_a_step(width, limit):
    rng = np.random.default_rng(width)
    for values in (rng.standard_normal(width), -np.ones(width), np.eye(1, width)[0]):
        x = on_grid(values, bits=int(rng.choice([3, 17, 30, 31 if abs(values).max() == 1 else 29])))
        codes, scale = quantise_grid(*x, limit)
        assert limit // 2 <= abs(codes).max() <= limit
        error = real(unrotate(codes), scale)[:width] / 64 - real(*x)
        assert np.linalg.norm(error) < 0.6 * math.ldexp(*scale) * len(codes) ** 0.5
