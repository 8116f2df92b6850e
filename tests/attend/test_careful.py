"""Roundings that add up: `careful` serves their rows wide, and `auto` keeps its bits and warns."""

import os
import warnings

import numpy as np
import pytest

from intattn import attention
from intattn.attend import attend

from .formula import COMPILED, DTYPES, TIERS, assert_same, formula, operands, relative_error

pytestmark = pytest.mark.filterwarnings("error")
ADVICE = 'precision="careful"'
FULL = bool(os.environ.get("INTATTN_TEST_FULL"))
DIMS = range(1, 257) if FULL else [1, 2, 3, 4, 8, 15, 16, 17, 32, 48, 64, 80, 128, 256]


def two_close_keys(dim=64):
    q, k = np.zeros((1, 1, 1, dim), np.float32), np.zeros((1, 1, 2, dim), np.float32)
    q[..., 0], k[..., 0] = 3.2, (802, 803)
    return q, k, np.float32([1, -1]).reshape(1, 1, 2, 1)


def nearly_one_hot(rng, dim, batch, queries, keys):
    """Scores of 2 to 2,000 nats that nearly tie, with the keys on the query's channel or on another."""

    def between(low, high, *shape):
        return np.exp(rng.uniform(np.log(low), np.log(high), (batch, 1, *shape)))

    entries, (channel, other) = np.arange(batch), rng.integers(dim, size=(2, batch))
    other = np.where(rng.random(batch) < 0.7, channel, other)
    q, k = (rng.standard_normal((batch, 1, tokens, dim)) * between(1e-5, 0.05, 1, 1) for tokens in (queries, keys))
    size, query_size = between(2, 2000, 1, 1), between(0.1, 30, 1, 1)
    q[entries, 0, :, channel] += rng.uniform(0.7, 1, (batch, queries))
    k[entries, 0, :, other] += np.where((other == channel)[:, None], 1, rng.choice([-1, 1], (batch, keys)))
    k[entries, 0, :, channel] += (rng.standard_normal((batch, 1, 1, keys)) * between(0.03, 2, 1, 1) / size)[:, 0, 0]
    v = rng.choice([-1, 1], (batch, 1, keys, 1))
    return [np.float32(x) for x in (q * query_size, k * size / query_size * dim**0.5, v)]


@pytest.mark.parametrize("tier", TIERS)
def test_two_close_keys(tier):
    assert attention(*two_close_keys(), precision="careful", tier=tier).item() == pytest.approx(-0.197, abs=5e-4)
    with pytest.warns(RuntimeWarning, match=ADVICE):
        y = attention(*two_close_keys(), tier=tier)
    assert y.item() == pytest.approx(-0.861, abs=5e-4)
    assert_same(y, attention(*two_close_keys(), precision="int8", tier=tier))


@pytest.mark.parametrize("seed", range(5))
def test_an_offset_channel_among_small_ones(seed):
    q, k, v = operands(seed, keys=256, dim=64)
    offsets = 500 + k[..., 0]
    q, k = q * 0.03, k * 0.03
    q[..., 0], k[..., 0] = 3, offsets
    exact = formula(q, k, v).y
    assert relative_error(attention(q, k, v, precision="careful"), exact) < 0.001
    with pytest.warns(RuntimeWarning, match=ADVICE):
        assert relative_error(attention(q, k, v), exact) > 0.2


def test_the_warning_comes_once_and_points_at_the_caller():
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(3):
            attention(*two_close_keys())
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.parametrize("dim", DIMS)
def test_search_over_nearly_one_hot_vectors(dim):
    """The values are 1 or -1, so errors are shares of their norm."""
    rng, worst = np.random.default_rng(dim), {"auto": 0, "careful": 0}
    for keys in (2, 2, 3, 20) * (10 if FULL else 1):
        tensors = nearly_one_hot(rng, dim, 150, 8, keys)
        exact = formula(*tensors).y
        for precision in worst:
            worst[precision] = max(worst[precision], np.abs(attend(*tensors, precision=precision).y - exact).max())
    print(f"dim {dim}: auto {worst['auto']:.3f}, careful {worst['careful']:.3f}")
    assert worst["careful"] < 0.05 < worst["auto"]


@pytest.mark.parametrize("dim", [17, 64, 256])
def test_one_channel_at_four_times_the_others(dim):
    """Too broad to rotate into equal magnitudes, yet `auto`'s noise parts two keys that should tie."""
    rng = np.random.default_rng(dim)
    q, k = (np.clip(rng.normal(0, 0.08, (2000, 1, tokens, dim)), -0.24, 0.24) for tokens in (1, 2))
    q[..., 0] = k[..., 0] = 1
    k[:, :, 1, 0] += ((k[:, :, 0] - k[:, :, 1]) * q[:, :, 0]).sum(axis=-1)
    k *= 2 ** rng.uniform(1, 8, (2000, 1, 1, 1)) * dim**0.5
    v = np.broadcast_to([[1.0], [-1.0]], (2000, 1, 2, 1))
    assert np.abs(attend(q, k, v, precision="careful").y).max() < 0.05 < np.abs(attend(q, k, v).y).max()


@pytest.mark.parametrize("dim", DIMS)
def test_unit_normals_stay_on_int8_without_a_warning(dim):
    tensors = operands(dim, heads=8, queries=256, keys=256, dim=dim)
    assert_same(attention(*tensors, is_causal=True), attention(*tensors, is_causal=True, precision="int8"))


def spiked_request(seed):
    rng = np.random.default_rng(seed)
    dim, keys = int(rng.choice([1, 2, 7, 16, 17, 64, 80])), int(rng.choice([2, 5, 35]))
    q, k, v = nearly_one_hot(rng, dim, 3, 4, keys)
    k[:, :, ::3] += rng.standard_normal(dim) * np.abs(k).max(axis=(2, 3), keepdims=True) * rng.choice([0, 0.1, 0.3])
    q += rng.standard_normal(q.shape) * np.abs(q).max(axis=3, keepdims=True) * rng.choice([0, 0.1])
    options = {
        "attn_mask": np.where(rng.random((4, keys)) < 0.8, rng.standard_normal((4, keys)), -np.inf),
        "right": 1,
        "left": 20,
        "scale": -(dim**-0.5),
        "softcap": 100.0,
        "sinks": [rng.uniform(-20, 20)],
        "scores": str(rng.choice(["raw", "capped", "softmax"])),
    }
    dtype = DTYPES[seed % 4]
    tensors = [(x / 8).astype(dtype) if x is k else (x * 8).astype(dtype) for x in (q, k, v)]
    return tensors, {name: value for name, value in options.items() if rng.random() < 0.4}


@pytest.mark.parametrize("first", range(0, 2000 if FULL else 100, 50))
def test_every_tier_chooses_the_reference_rows_and_warns_where_careful_differs(first):
    outcomes = set()
    for seed in range(first, first + 50):
        tensors, options = spiked_request(seed)
        careful, auto = (attend(*tensors, **options, precision=name, tier="numba") for name in ("careful", "auto"))
        assert (careful.wide_rows >= auto.wide_rows).all() and not careful.careful_differs
        assert auto.careful_differs == (careful.wide_rows != auto.wide_rows).any()
        outcomes.add(auto.careful_differs)
        int8, wide = (attend(*tensors, **options, precision=name) for name in ("int8", "wide"))
        assert_same(careful.y, np.where(careful.wide_rows[..., None], wide.y, int8.y))
        for tier in COMPILED:
            for precision, expected in (("careful", careful), ("auto", auto)):
                got = attend(*tensors, **options, precision=precision, tier=tier)
                for part, expected_part in zip(got, expected, strict=True):
                    np.testing.assert_array_equal(part, expected_part, f"{seed}, {tier}, {precision}")
    assert outcomes == {False, True}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dim", [4, 64])
def test_a_hidden_spike_decides_nothing(dim, tier):
    q, k, v = operands(queries=3, keys=20, dim=dim)
    k[:, :, 18:] = np.eye(dim)[0] * 90
    q[..., 0], shown = 2, np.arange(20) < 18
    k[:, :, 19, 0] += 0.4
    assert attend(q, k, v, tier=tier).careful_differs
    assert not attend(q, k, v, shown, tier=tier).careful_differs
    assert not attend(q, k, v, shown, precision="careful", tier=tier).wide_rows.any()


@pytest.mark.parametrize("dim", [2, 64])
def test_a_row_is_chosen_alike_alone_and_with_its_keys_shared_by_threads(dim):
    q, k, v = nearly_one_hot(np.random.default_rng(1), dim, 12, 3, 1100)
    together = attend(q, k, v, precision="careful", threads=1)
    assert 0 < together.wide_rows.mean() < 1
    for entry, query in np.ndindex(12, 3):
        one = slice(entry, entry + 1)
        alone = attend(q[one, :, query, None], k[one, :, ::-1], v[one, :, ::-1], precision="careful", threads=3)
        assert_same(alone.y[0, 0, 0], together.y[entry, 0, query])
