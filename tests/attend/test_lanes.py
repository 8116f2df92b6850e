"""The forms that work on many rows at once, and biases and softcaps in 32-bit lanes, against the numba reference."""

import numpy as np
import pytest

from intattn import attention
from intattn.attend import attend

from .formula import COMPILED, assert_same, normals, operands

each_tier = pytest.mark.parametrize("tier", COMPILED)


def assert_every_tier_agrees(*arguments, **settings):
    expected = attention(*arguments, **settings, tier="numba")
    for tier in COMPILED:
        assert_same(attention(*arguments, **settings, tier=tier), expected, tier)


@pytest.mark.parametrize("seed", range(40))
def test_biases_of_every_size(seed):
    rng = np.random.default_rng(seed)
    q, k, v = operands(seed, queries=int(rng.integers(1, 20)), keys=int(rng.integers(2, 70)))
    bias = rng.standard_normal((4, q.shape[2], k.shape[2])) * rng.choice([1e-7, 1e-3, 1, 30, 100, 200, 1e4, 3e6])
    bias += rng.choice([0, 0, 254, -254, -5000, 4.19e6])
    bias[rng.random(bias.shape) < rng.choice([0, 0.3])] = rng.choice([-np.inf, -255, -1e4, -1e7, -3e38])
    settings = {"softcap": rng.choice([0, 0, 4.0]), "scale": rng.choice([0.2, 0.2, 20]), "is_causal": seed % 3 == 0}
    assert_every_tier_agrees(q, k, v, bias.astype(np.float32), precision="int8", **settings)


@pytest.mark.parametrize("seed", range(20))
def test_softcaps_of_every_size(seed):
    rng = np.random.default_rng(seed)
    cap = float(10 ** rng.uniform(-4, 5))
    scale = cap * 10 ** rng.uniform(-2, 0.5)  # so that scores lie all along the table
    assert_every_tier_agrees(*operands(seed, keys=150), softcap=cap, scale=scale, precision="int8")


@pytest.mark.parametrize("precision", ["int8", "wide"])
@pytest.mark.parametrize("odd_one", [0.0, -0.0, 1e-30, 1e-39, 1e30])
def test_one_odd_vector_changes_no_other_lane(odd_one, precision):
    q, k, v = operands(heads=1, kv_heads=1, queries=35, keys=35)
    q[0, 0, 9] *= np.float32(min(odd_one, 1))
    k[0, 0, 18] *= np.float32(min(odd_one, 1))
    v[0, 0, 34] *= np.float32(odd_one)
    assert_every_tier_agrees(q, k, v, is_causal=True, precision=precision)


@each_tier
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("precision", ["auto", "careful"])
def test_slices_give_what_each_head_gives_alone(precision, threads, tier):
    """Twelve slices of one KV head, of which two have rows that go wide."""
    q, k, v = operands(batch=3, heads=8, kv_heads=4, queries=70, keys=400, dim=16)
    q[1, 2, 5] *= 100
    q[2, 7, ::3] *= 100
    bias, sinks = normals(1, (3, 8, 1, 400), 8)
    settings = {"scores": "softmax", "precision": precision, "tier": tier}
    whole = attend(q, k, v, bias, sinks=sinks, threads=threads, **settings)
    assert whole.wide_rows[1, 2, 5] and not whole.wide_rows.all()
    for b, head in np.ndindex(3, 8):
        own, shared = np.s_[b : b + 1, head : head + 1], np.s_[b : b + 1, head // 2 : head // 2 + 1]
        alone = attend(q[own], k[shared], v[shared], bias[own], sinks=sinks[head : head + 1], threads=1, **settings)
        for got, expected in zip(whole[:3], alone[:3], strict=True):
            assert_same(got[own], expected, (b, head))


@each_tier
@pytest.mark.parametrize("threads", [1, 2])
def test_the_error_does_not_depend_on_which_slice_finds_it(threads, tier):
    q, k, v = operands(batch=4, heads=2, kv_heads=2, queries=300, keys=300, dim=16)
    v[0, 0, 0, 0] = k[1, 1, 5, 0] = q[3, 1, 299, 0] = np.nan
    with pytest.raises(ValueError, match=r"^q holds NaN"):
        attention(q, k, v, tier=tier, threads=threads)
