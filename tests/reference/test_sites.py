"""Two separate claims for each site: the reference is its formula, and the formula is near the real function."""

import numpy as np
import pytest

from intattn import rows
from intattn.rows import Row, Scale
from tests.rows import cases


@pytest.mark.parametrize("site", cases.SITES)
def test_reference_equals_big_integers(site):
    rng = np.random.default_rng(1)
    for width in cases.WIDTHS + 4 * cases.WIDTHS[:14]:
        args = cases.arguments(site, rng, width)
        assert cases.run(site, args, "numba") == cases.expected(site, args)


@pytest.fixture(params=[np.int8, np.int32])
def pair(request):
    rng = np.random.default_rng(2)
    return [Row.from_floats(size * rng.standard_normal(700), dtype=request.param) for size in (6, 0.3)]


def assert_near(row, real, share_of_peak):
    assert np.abs(row.to_floats() - real).max() <= share_of_peak * np.abs(real).max()


def test_residual_is_near_the_sum(pair):
    assert_near(rows.residual_row(*pair, tier="numba"), pair[0].to_floats() + pair[1].to_floats(), 2**-27)


@pytest.mark.parametrize("eps", [0, 1e-6, 50.0])
def test_rmsnorm_is_near_the_real_norm(pair, eps):
    x, gain = (row.to_floats() for row in pair)
    assert_near(rows.rmsnorm_row(*pair, eps, tier="numba"), x / np.sqrt(np.mean(x * x) + eps) * gain, 2**-22)


def test_swiglu_is_near_the_real_gate(pair):
    gate, up = (row.to_floats() for row in pair)
    assert_near(rows.swiglu_row(*pair, tier="numba"), gate / (1 + np.exp(-gate)) * up, 2**-15)


def test_requant_is_within_half_a_step(pair):
    assert_near(rows.requant_row(pair[0], tier="numba"), pair[0].to_floats(), 0.5001 / 127)


@pytest.mark.parametrize("length", [1, 16, 1000, 40000])
def test_softmax_is_near_the_real_softmax(length):
    scores = np.random.default_rng(length).integers(-50000, 50000, length)
    weights, total = rows.softmax_row(scores, Scale.from_float(1e-4), tier="numba")
    real = np.exp(scores * 1e-4) / np.exp(scores * 1e-4).sum()
    assert (np.abs(weights / total - real) <= 6e-4 * real + 0.6 / total).all()
