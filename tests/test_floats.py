from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from intattn import floats
from tests.reference import plain
from tests.rows.cases import integers

each_format = pytest.mark.parametrize("dtype", floats.dtypes(), ids=str)


def finite_patterns(dtype):
    """Random bit patterns, and the ends of the format."""
    info = ml_dtypes.finfo(dtype)
    ends = np.array([0.0, -0.0, info.smallest_subnormal, info.smallest_normal, info.max, info.min], dtype)
    x = np.concatenate([ends, np.frombuffer(np.random.default_rng(0).bytes(594 * dtype.itemsize), dtype)])
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(x), x, ends[2])


def fractions(x):
    return list(map(Fraction, x.astype(np.float64).tolist()))


def rounded(value, dtype):
    info = ml_dtypes.finfo(dtype)
    unit = max(plain.TWO ** (plain.top(abs(value)) - info.nmant - 1), Fraction(float(info.smallest_subnormal)))
    largest = Fraction(float(info.max))
    return min(max(plain.rnd(value / unit) * unit, -largest), largest)


@each_format
def test_reading_is_exact(dtype):
    x = finite_patterns(dtype)
    assert floats.to_fractions(x, "x") == fractions(x)
    assert floats.to_q24(x).tolist() == [min(max(plain.rnd(v * 2**24), -(2**61)), 2**61) for v in fractions(x)]


@each_format
def test_rows_land_on_30_bits(dtype):
    x = finite_patterns(dtype)
    x = np.concatenate([x, x[np.argsort(np.abs(x))]]).reshape(-1, 2)
    codes, exponents, finite = floats.to_codes(x)
    assert finite.all()
    for row, row_codes, exponent in zip(x, codes.tolist(), exponents.tolist(), strict=True):
        assert (row_codes, plain.TWO**exponent) == plain.from_floats(fractions(row))


@each_format
def test_values_that_are_not_finite_are_flagged(dtype):
    x = np.array([[1, np.nan], [1, -np.inf], [1, 2]], dtype)
    codes, _, finite = floats.to_codes(x)
    assert (finite.tolist(), codes.any(axis=1).tolist()) == ([False, False, True],) * 2
    assert floats.to_q24(x[1]).tolist() == [2**24, -(2**61)]
    with pytest.raises(ValueError, match="gain holds NaN"):
        floats.to_fractions(x[0], "gain")


@each_format
def test_writing_rounds_ties_away_and_saturates(dtype):
    rng, info = np.random.default_rng(1), ml_dtypes.finfo(dtype)
    ties = [sign * (2 ** (info.nmant + 1) + odd) for sign in (1, -1) for odd in (1, 3, 2 ** (info.nmant + 1) - 1)]
    for edge in (info.minexp - info.nmant, info.minexp, 0, info.maxexp):
        values = np.concatenate([ties, *(integers(rng, 20, np.int64) >> 1 for _ in range(10))])
        exponents = edge - floats.bit_lengths(np.abs(values)) + rng.integers(-3, 4, len(values))
        want = [rounded(n * plain.TWO**e, dtype) for n, e in zip(values.tolist(), exponents.tolist(), strict=True)]
        assert fractions(floats.from_fixed(values, exponents, dtype)) == want


@each_format
@pytest.mark.parametrize("source", floats.dtypes(), ids=str)
def test_conversion_rounds_once(source, dtype):
    x = finite_patterns(source)[:150]
    assert fractions(floats.convert(x, dtype)) == [rounded(value, dtype) for value in fractions(x)]


def test_bit_lengths_at_every_power_of_two():
    values = [2**bits + step for bits in range(63) for step in (-1, 0)] + [2**63 - 1]
    assert floats.bit_lengths(np.array(values)).tolist() == [value.bit_length() for value in values]


@pytest.mark.parametrize(
    ("error", "message", "read", "value"),
    [
        (ValueError, "k is not an array", floats.as_array, [[1.0], [1.0, 2.0]]),
        (TypeError, "k must be float32", floats.as_floats, np.ones(2, np.complex64)),
        (TypeError, "k must hold integers", floats.as_integers, [1.5]),
        (ValueError, "past int64", floats.as_integers, np.array([2**63], np.uint64)),
    ],
)
def test_bad_arrays_are_refused_by_name(error, message, read, value):
    with pytest.raises(error, match=message):
        read(value, "k")
