"""Every tier gives the reference's bits, and known answers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from intattn import rows
from intattn.rows import Row, Scale
from tests.rows import cases
from tests.rows.cases import ONE

each_tier = pytest.mark.parametrize("tier", cases.TIERS)
needs_library = pytest.mark.skipif(not cases.COMPILED, reason="the C library is not built")


def assert_tiers_agree(site, args):
    want = cases.run(site, args, "numba")
    for tier in cases.COMPILED:
        assert cases.run(site, args, tier) == want, tier


@needs_library
@pytest.mark.parametrize("site", cases.SITES)
def test_tiers_equal_the_reference_on_seeded_rows(site):
    rng = np.random.default_rng(3)
    for width in 20 * (*cases.WIDTHS, 896, 4864):
        assert_tiers_agree(site, cases.arguments(site, rng, width))


@st.composite
def searched_arguments(draw, site):
    width, other = draw(st.sampled_from(cases.WIDTHS)), draw(st.integers(0, 35))
    scales = st.builds(Scale, st.integers(2**30, 2**31 - 1), st.integers(-110, 10))

    def row(*dtypes):
        return Row(draw(arrays(st.sampled_from(dtypes), width)), draw(scales))

    def within(dtype, length, *ranges):
        return draw(arrays(dtype, length, elements=st.integers(*draw(st.sampled_from(ranges)))))

    if site == "score":
        ratios = within(np.int64, width, (0, 2**32 - 1), (-(2**63), 2**63 - 1))
        return draw(arrays(np.int8, width)), draw(arrays(np.int8, (other, width))), ratios
    if site == "softmax":
        return within(np.int64, width, (-(2**31), 2**31), (-(2**63), 2**63 - 1)), draw(scales)
    if site == "prob_v":
        return within(np.int32, width, (0, 2**15), (0, 2**31 - 1)), draw(arrays(np.int8, (width, other + 1)))
    if site == "requant":
        return (row(np.int8, np.int32, np.int64),)
    return row(np.int8, np.int32), row(np.int8, np.int32), *([draw(st.just(0) | scales)] if site == "rmsnorm" else [])


@needs_library
@pytest.mark.parametrize("site", cases.SITES)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_tiers_equal_the_reference_on_searched_rows(site, data):
    assert_tiers_agree(site, data.draw(searched_arguments(site)))


@each_tier
@pytest.mark.parametrize(("code", "score"), [(127, 2_064_512), (-128, 2_097_152)])
def test_largest_codes_do_not_saturate_a_score(tier, code, score):
    q = np.full(128, code, np.int8)
    assert rows.score_row(q, np.tile(q, (17, 1)), np.full(128, 2**31), tier=tier).tolist() == [score] * 17


@each_tier
def test_score_ties_round_away_from_zero(tier):
    keys = np.array([[-3], [-1], [1], [3]], np.int8)
    assert rows.score_row(np.ones(1, np.int8), keys, [2**30], tier=tier).tolist() == [-2, -1, 1, 2]


@each_tier
@pytest.mark.parametrize(("dtype", "half_step"), [(np.int32, 1), (np.int32, 8454660), (np.int64, 2**63 // 254)])
def test_requant_ties_of_both_signs_in_every_lane(tier, dtype, half_step):
    for length in range(1, 34):
        for sign, nudge in ((1, 0), (-1, 0), (1, -1), (-1, -1)):
            codes = [sign * (-1) ** i * ((2 * (37 * i % 127) + 1) * half_step + nudge) for i in range(length - 1)]
            args = (Row(np.array([*codes, 254 * half_step], dtype), ONE),)
            assert cases.run("requant", args, tier) == cases.expected("requant", args)


@each_tier
@pytest.mark.parametrize("keys", [516, 517, 131_073, 2**20 + 1])
def test_equal_scores_average_the_largest_value(tier, keys):
    weights, total = rows.softmax_row(np.zeros(keys, np.int64), ONE, tier=tier)
    assert total > 0
    assert rows.prob_v_row(weights, np.full((keys, 1), 127, np.int8), tier=tier).tolist() == [127 * total]


@each_tier
def test_many_small_weights_keep_their_mass(tier):
    scores, values = np.zeros(32768, np.int64), np.ones((32768, 1), np.int8)
    scores[100], values[100] = 12, -1
    weights, total = rows.softmax_row(scores, ONE, tier=tier)
    assert rows.prob_v_row(weights, values, tier=tier)[0] / total == pytest.approx(-0.665, rel=0.02)


@each_tier
def test_the_widest_rows_of_the_largest_codes_do_not_overflow(tier):
    q, ratios = np.full(rows.MAX_WIDTH, -128, np.int8), np.full(rows.MAX_WIDTH, -(2**63))
    assert rows.score_row(q, q[None], ratios, tier=tier).tolist() == [-(2**62)]
    x = Row(np.full(rows.MAX_WIDTH, 2**31 - 1, np.int32), ONE)
    assert rows.rmsnorm_row(x, x, 0, tier=tier).to_floats() == pytest.approx(2**31, rel=1e-8)
