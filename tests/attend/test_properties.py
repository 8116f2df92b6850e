"""Random requests: the reference stays within the documented bound of float64, and every tier has its bits."""

import ml_dtypes
import numpy as np
import pytest

from intattn import attention
from intattn.attend import attend

from .formula import (
    COMPILED,
    DTYPES,
    PRECISIONS,
    assert_same,
    formula,
    operands,
    output_bound,
    relative_error,
    rounding,
    score_bound,
)

SCORES = ["raw", "capped", "masked", "softmax"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_tensor(rng, shape):
    x = rng.standard_normal(shape)
    return pick(
        rng,
        x,
        -np.abs(x),
        np.sign(x),
        x + 3,
        x * (rng.random(shape) < 0.1),
        x * 2.0 ** rng.integers(-8, 3, (*shape[:3], 1)),
        x * 2.0 ** rng.integers(-8, 3, shape[3]),
    )


def random_magnitudes(rng, dtype):
    """Powers of two for q, k and v. Those of q and k nearly cancel, or the softmax would have nothing to weigh."""
    info = ml_dtypes.finfo(dtype)
    top, subnormal = min(info.maxexp, 250) - 7, max(info.minexp - 2, -300)
    extreme = pick(rng, 0, 0, top, -top, int(rng.integers(-top, top)))
    query, key = pick(rng, (extreme, -extreme), (extreme, -extreme), (subnormal, top), (top, subnormal), (3, 2))
    return query, key, pick(rng, 0, top, subnormal, int(rng.integers(-top, top)))


def random_mask(rng, shape):
    width = pick(rng, shape[3], shape[3], int(rng.integers(min(2, shape[3]), shape[3] + 1)))
    shape = (*(pick(rng, n, 1) for n in shape[:3]), width)[rng.integers(4) :]
    shown = rng.random(shape) < pick(rng, 0.03, 0.5, 0.9, 1)
    if rng.random() < 0.4:
        return shown
    bias = rng.standard_normal(shape) * pick(rng, 0, 1, 30) + pick(rng, 0, 0, -40000, 1000)
    return np.where(shown, bias, -np.inf).astype(pick(rng, *DTYPES))


def random_request(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 1, 1, 3)
    queries, keys = pick(rng, 1, 2, 5, 17), pick(rng, 1, 2, 15, 16, 17, 33, 70, 130)
    dim, v_dim = (pick(rng, 1, 2, 6, 16, 17, 32, 48, 64, 64, 100, 128) for _ in range(2))
    shapes = (batch, kv_heads * group, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, v_dim)
    dtype = pick(rng, *DTYPES)
    powers = random_magnitudes(rng, dtype)
    tensors = [(random_tensor(rng, s) * 2.0**power).astype(dtype) for s, power in zip(shapes, powers, strict=True)]
    options = {
        "attn_mask": random_mask(rng, (*shapes[0][:3], keys)),
        "is_causal": True,
        "left_window_size": pick(rng, 0, 3, 16, 40),
        "right_window_size": pick(rng, 0, 2, 20),
        "scale": pick(rng, 0.0, -0.2, 1.0, 0.01, 1e-9),
        "softcap": pick(rng, 1e-3, 0.5, 2.0, 50.0, 1e6),
        "sinks": rng.standard_normal(kv_heads * group) * pick(rng, 1, 20),
    }
    offset = {"q_offset": int(rng.integers(-3, keys + 3))}
    options |= pick(rng, offset, {"nonpad_kv_seqlen": rng.integers(0, keys + 1, batch)})
    return tensors, {name: value for name, value in options.items() if rng.random() < 0.4}


@pytest.mark.parametrize("precision", ["int8", "wide"])
@pytest.mark.parametrize("seed", range(200))
def test_within_the_documented_bound(seed, precision):
    (q, k, v), options = random_request(seed)
    exact, kind = formula(q, k, v, **options), SCORES[seed % 4]
    y, scores = attention(q, k, v, **options, precision=precision, return_scores=kind)
    assert y.dtype == scores.dtype == q.dtype
    wide, seen, scale = np.full(q.shape[:3], precision == "wide"), exact.masked > -np.inf, options.get("scale")
    allowed = output_bound(q, k, v, scale, wide, seen) + np.linalg.norm(rounding(exact.y, q.dtype), axis=-1)
    assert (np.linalg.norm(y.astype(np.float64) - exact.y, axis=-1) <= allowed).all()
    assert not y[~seen.any(axis=-1)].any()

    scores, bound = scores.astype(np.float64), score_bound(q, k, scale, wide)
    if kind in ("masked", "softmax"):
        assert (scores[~seen] == (0 if kind == "softmax" else -np.inf)).all()
    if kind == "softmax":
        bound = np.broadcast_to(np.where(seen, bound, 0).max(axis=-1, keepdims=True), seen.shape)
    largest = float(ml_dtypes.finfo(q.dtype).max)
    expected = np.clip(getattr(exact, kind), -largest, largest)
    assert (np.abs(scores - expected) <= bound + rounding(expected, q.dtype))[seen | (kind != "masked")].all()


@pytest.mark.parametrize("seed", range(1000, 1180))
def test_every_tier_has_the_reference_bits(seed):
    tensors, options = random_request(seed)
    options["precision"], kind = PRECISIONS[seed // 4 % 4], SCORES[seed % 4]
    y, scores = attention(*tensors, **options, return_scores=kind, tier="numba")
    for tier in COMPILED:
        got = attention(*tensors, **options, return_scores=kind, tier=tier, threads=1)
        assert_same(got[0], y, tier)
        assert_same(got[1], scores, tier)
        assert_same(attention(*tensors, **options, tier=tier, threads=3), y, f"{tier}, with no scores")


@pytest.mark.parametrize("seed", range(40))
def test_auto_gives_each_row_the_bits_of_one_precision(seed):
    q, k, v = operands(seed, queries=20)
    q *= 2.0 ** np.random.default_rng(seed).integers(-2, 8, (1, 4, 20, 1))
    result = attend(q, k, v, right=0)
    assert 0 < result.wide_rows.mean() < 1
    int8, wide = (attend(q, k, v, right=0, precision=precision).y for precision in ("int8", "wide"))
    assert_same(result.y, np.where(result.wide_rows[..., None], wide, int8))


@pytest.mark.parametrize("dim", [16, 64, 128])
@pytest.mark.parametrize("keys", [64, 1024, 8192])
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.02), ("auto", 0.02), ("fast", 0.016), ("wide", 1e-4)])
def test_error_on_unit_normals(precision, limit, keys, dim):
    tensors = operands(queries=32, keys=keys, dim=dim)
    error = relative_error(attention(*tensors, precision=precision), formula(*tensors).y)
    print(f"{precision}, {keys} keys, dim {dim}: {error:.2g}")
    assert error < limit


def test_unit_normals_stay_on_int8():
    assert not attend(*operands(queries=64, keys=1024, dim=64)).wide_rows.any()
