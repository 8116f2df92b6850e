import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from intattn import fixed
from intattn.fixed import Scale
from tests.reference import plain


def test_ties_round_away_from_zero():
    assert [fixed.rnd(Fraction(n, 4)) for n in range(-6, 7)] == [-2, -1, -1, -1, -1, 0, 0, 0, 1, 1, 1, 1, 2]


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(5e-324, 1e308) | st.fractions(Fraction(1, 10**9), 10**30))
@example(2**31 - 0.5)
@example(2**30 + 0.5)
def test_a_scale_is_the_nearest_with_31_bits(value):
    scale = Scale.from_float(value)
    assert scale.as_fraction() == plain.nearest(Fraction(value))
    assert Scale.from_float(float(scale)) == scale
    assert fixed.scale_pair(-value) == (-scale.mantissa, scale.exponent)


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (ValueError, "mantissa must be between", lambda: Scale(2**30 - 1, 0)),
        (ValueError, "mantissa must be between", lambda: Scale(2**31, 0)),
        (ValueError, "exponent must be between", lambda: Scale(2**30, 4097)),
        (TypeError, "exponent must be an integer", lambda: Scale(2**30, 1.0)),
        (TypeError, "exponent must be an integer", lambda: Scale(2**30, True)),
        (ValueError, "must be positive", lambda: Scale.from_float(0.0)),
        (ValueError, "must be finite", lambda: Scale.from_float(math.inf)),
        (TypeError, "must be a real number", lambda: Scale.from_float("1")),
    ],
)
def test_bad_scales_are_refused(error, message, make):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("value", [Fraction(2), Fraction(1, 3), Fraction(10**40 + 1, 7)])
def test_square_root_is_just_below(value):
    assert value * (1 - Fraction(1, 2**100)) < fixed.square_root(value) ** 2 <= value


def test_tables_and_constants_are_their_functions_rounded():
    x, caps = -np.arange(514) / 32, np.arange(1, 771) / 64
    for table, real in [
        (fixed.exp_table(), 2 ** (14 - np.arange(16) / 16)),
        (fixed.gate_table("silu"), 2**16 / (1 + np.exp(-x))),
        (fixed.gate_table("gelu_tanh"), 2**15 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        (fixed.softcap_table(), [0, *(2**30 * (1 - np.tanh(caps) / caps))]),
        ([fixed.LOG2E_Q30, fixed.LN2_Q31], [2**30 / math.log(2), 2**31 * math.log(2)]),
        ([fixed.EXP_DROP_Q16], [2**16 * (1 - 2 ** (-1 / 16))]),
    ]:
        assert np.abs(np.array(table) - real).max() <= 0.50001


def test_rotation_signs_are_balanced_and_differ_by_round():
    signs = np.reshape(fixed.rotation_signs(), (2, 64))
    assert set(signs.flat) == {-1, 1}
    assert max(*np.abs(signs.sum(axis=1)), abs(signs[0] @ signs[1])) <= 24
