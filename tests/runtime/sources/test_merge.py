from fractions import Fraction

import numpy as np
import pytest

from intattn.fixed import Scale, rnd
from intattn.runtime.sources.merge import merge
from tests.checkpoints import DTYPES

TWO = Fraction(2)


def exactly(x):
    return np.array([[Fraction(value) for value in row] for row in x.astype(np.float64).tolist()], object)


def top(values):
    """The least t with every |value| < 2^t."""
    peak = max(map(abs, values))
    guess = peak.numerator.bit_length() - peak.denominator.bit_length()
    return guess + (peak >= TWO**guess) if peak else -9999


def codes(values, grid):
    return np.array([rnd(value / TWO**grid) for value in values], object)


def nearest_float32(value):
    unit = TWO ** max(top([value]) - 24, -149)
    return float(rnd(value / unit) * unit)


def specified(weights, b, a, scale):
    """docs/adapters.md, in fractions."""
    bits = (61 - (len(a) - 1).bit_length()) // 2
    scale = Scale.from_float(abs(scale)).as_fraction() * (1 if scale > 0 else -1)
    a_grids = [top(row) - bits for row in exactly(a)]
    a_codes = np.array([codes(row, grid) for row, grid in zip(exactly(a), a_grids, strict=True)])
    rows = []
    for weight_row, b_row in zip(exactly(weights), exactly(b), strict=True):
        c = [scale * value * TWO**grid for value, grid in zip(b_row, a_grids, strict=True)]
        grid = max(top(weight_row) - 61, top(c) - bits)
        rows.append([nearest_float32(n * TWO**grid) for n in codes(weight_row, grid) + codes(c, grid) @ a_codes])
    return np.array(rows, np.float32)


def operands(rank, seed=0, rows=5, width=19):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in ((rows, width), (rows, rank), (rank, width))]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rank", "scale"), [(1, 2), (3, Fraction(-16, 3)), (64, Fraction(1, 7)), (65, 10**6)])
def test_the_bits_are_as_specified(dtype, rank, scale):
    rng = np.random.default_rng(rank)
    spread = [(x * 2.0 ** rng.integers(-30, 8, x.shape)).astype(DTYPES[dtype]) for x in operands(rank)]
    spread[0][0] = spread[1][1] = spread[2][1:2] = 0
    np.testing.assert_array_equal(merge(*spread, Fraction(scale)), specified(*spread, Fraction(scale)))


@pytest.mark.parametrize("sizes", [(-140, -70, -70), (-149, -80, -80), (120, 60, 60), (100, -100, -40), (-140, 50, 50)])
def test_subnormal_and_huge_values_follow_the_specification(sizes):
    scaled = [np.ldexp(x, size) for x, size in zip(operands(4), sizes, strict=True)]
    np.testing.assert_array_equal(merge(*scaled, Fraction(1)), specified(*scaled, Fraction(1)))


def test_bfloat16_of_ordinary_range_gives_the_exact_sum_rounded_once():
    weights, b, a = (x.astype(DTYPES["bfloat16"]) for x in operands(64))
    exact = exactly(weights) + exactly(b) @ exactly(a) / 4
    expected = [[nearest_float32(value) for value in row] for row in exact]
    np.testing.assert_array_equal(merge(weights, b, a, Fraction(1, 4)), np.array(expected, np.float32))


def test_lopsided_factors_are_as_close_as_float32_is():
    weights, b, a = operands(64, rows=40, width=300)
    shares = np.random.default_rng(1).integers(-60, 60, 64)
    merged = merge(weights, np.ldexp(b, shares), np.ldexp(a, -shares[:, None]), Fraction(1, 3))
    real = weights + b.astype(np.float64) @ a / 3
    assert (abs(merged - real).max(axis=1) < 2**-23 * abs(real).max(axis=1)).all()


@pytest.mark.parametrize("rank", [2, 32, 4096])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(rank, sign):
    below_one = np.float32(1 - 2**-24)
    weights, b, a = (np.full(shape, below_one) for shape in ((1, 2), (1, rank), (rank, 2)))
    for size in (rank, 2 * rank):
        np.testing.assert_allclose(merge(sign * size * weights, sign * b, a, Fraction(1)), sign * (size + rank), 1e-6)


def test_a_zero_update_keeps_the_weights_and_no_operand_is_changed():
    weights, b, a = operands(4)
    for zeroed in ((b * 0, a, Fraction(1)), (b, a * 0, Fraction(1)), (b, a, Fraction(0))):
        np.testing.assert_array_equal(merge(weights, *zeroed), weights)
    merge(weights, b, a, Fraction(1))
    np.testing.assert_array_equal(weights, operands(4)[0])


@pytest.mark.parametrize("spoilt", range(3))
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_what_is_not_finite_is_refused(spoilt, value):
    tensors = operands(2)
    tensors[spoilt][1, 1] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        merge(*tensors, Fraction(1))


def test_a_sum_beyond_float32_is_refused():
    with pytest.raises(ValueError, match="beyond float32"):
        merge(*(np.ldexp(x, 100) for x in operands(2)), Fraction(1))
