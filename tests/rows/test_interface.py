"""Batches, layouts, floats and refusals."""

from fractions import Fraction

import numpy as np
import pytest

from intattn import floats, rows
from intattn.rows import Row, Scale
from tests.reference import plain
from tests.rows import cases
from tests.rows.cases import ONE

each_tier = pytest.mark.parametrize("tier", cases.TIERS)
BYTES, MATRIX, RATIOS = np.ones(4, np.int8), np.ones((3, 4), np.int8), np.ones(4, np.int64)
X = Row(BYTES, ONE)


def pick(row, index):
    return Row(row.codes[index], row.scale[index])


@each_tier
@pytest.mark.parametrize("site", ["requant", "rmsnorm", "swiglu", "residual"])
def test_a_batch_of_rows_broadcasts_and_equals_its_rows(site, tier):
    rng, kernel = np.random.default_rng(0), getattr(rows, f"{site}_row")
    a = Row.from_floats(rng.standard_normal((2, 3, 513)) * [[1], [100], [0]], dtype=np.int8)
    b = Row.from_floats(rng.standard_normal((3, 513)) * [[1], [9], [0.01]])

    def call(first, second):
        return kernel(*{"requant": [first], "rmsnorm": [first, second, 1e-5]}.get(site, [first, second]), tier=tier)

    whole = call(a, b)
    assert (whole.codes.dtype, whole.scale.shape) == (np.int8 if site == "requant" else np.int32, (2, 3))
    for at in np.ndindex(2, 3):
        assert cases.as_plain(pick(whole, at)) == cases.as_plain(call(pick(a, at), pick(b, at[1])))
    assert call(pick(a, slice(0)), b).to_floats().shape == (0, 3, 513)


@each_tier
def test_a_batch_of_heads_broadcasts_and_equals_its_rows(tier):
    rng = np.random.default_rng(0)
    q, keys = rng.integers(-128, 128, (2, 3, 24), np.int8), rng.integers(-128, 128, (2, 1, 19, 24), np.int8)
    ratios, scales = rng.integers(0, 2**32, (3, 24)), [Scale(2**30, -44 - i) for i in range(3)]
    scores = rows.score_row(q, keys, ratios, tier=tier)
    weights, sums = rows.softmax_row(scores, scales, tier=tier)
    out = rows.prob_v_row(weights, keys, tier=tier)
    assert (scores.dtype, weights.dtype, out.dtype) == (np.int64, np.int32, np.int64)
    for i, j in np.ndindex(2, 3):
        assert scores[i, j].tolist() == cases.expected("score", (q[i, j], keys[i, 0], ratios[j]))
        assert weights[i, j].tolist() == cases.expected("softmax", (scores[i, j], scales[j]))
        assert out[i, j].tolist() == cases.expected("prob_v", (weights[i, j], keys[i, 0]))
    assert np.array_equal(sums, weights.sum(axis=-1))


@each_tier
def test_no_keys_and_no_rows(tier):
    assert rows.score_row(BYTES, MATRIX[:0], RATIOS, tier=tier).shape == (0,)
    assert rows.prob_v_row(np.ones(0, np.int32), MATRIX[:0], tier=tier).tolist() == [0] * 4
    assert rows.score_row(MATRIX[:0], MATRIX, RATIOS, tier=tier).shape == (0, 3)
    assert rows.prob_v_row(np.ones((0, 3), np.int32), MATRIX, tier=tier).shape == (0, 4)
    assert [part.shape for part in rows.softmax_row(np.ones((0, 3), np.int64), ONE, tier=tier)] == [(0, 3), (0,)]


LAYOUTS = {
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned and read-only": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@each_tier
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("site", cases.SITES)
def test_memory_layout_changes_nothing(site, layout, tier):
    def moved(x):
        if isinstance(x, Row):
            return Row(moved(x.codes), x.scale)
        return LAYOUTS[layout](x) if isinstance(x, np.ndarray) else x

    args = cases.arguments(site, np.random.default_rng(4), 33)
    assert cases.run(site, list(map(moved, args)), tier) == cases.expected(site, args)


@pytest.mark.parametrize("dtype", floats.dtypes(), ids=str)
def test_from_floats_is_its_formula(dtype):
    x = (np.random.default_rng(0).standard_normal(50) * np.logspace(-9, 3, 50)).astype(dtype)
    want = plain.from_floats(x.astype(np.float64).tolist())
    assert cases.as_plain(Row.from_floats(x)) == want
    assert cases.as_plain(Row.from_floats(x, dtype=np.int8)) == plain.requant(want)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_to_floats_rounds_once(dtype):
    rng = np.random.default_rng(0)
    for _ in range(20):
        row = cases.row(rng, 20, [dtype])
        want = [plain.nearest(abs(c) * row.scale.as_fraction(), 53) * (-1 if c < 0 else 1) for c in row.codes.tolist()]
        assert list(map(Fraction, row.to_floats())) == want


def test_to_floats_saturates_and_underflows():
    codes, largest = np.array([-1, 0, 1], np.int8), np.finfo(np.float64).max
    assert Row(codes, Scale(2**30, 4096)).to_floats().tolist() == [-largest, 0, largest]
    assert not Row(codes, Scale(2**30, -4096)).to_floats().any()


WIDE = np.ones(rows.MAX_WIDTH + 1, np.int8)
HUGE = Row(BYTES, Scale(2**30, 4096))
REFUSALS = [
    (TypeError, "q must be int8, not int32", "score", (BYTES.astype(np.int32), MATRIX, RATIOS)),
    (TypeError, "ratios must be int64", "score", (BYTES, MATRIX, np.ones(4))),
    (ValueError, "keys must have at least 2 axes", "score", (BYTES, BYTES, RATIOS)),
    (ValueError, "ratios has 3 channels", "score", (BYTES, MATRIX, RATIOS[:3])),
    (ValueError, "batch axes do not broadcast", "score", (MATRIX, MATRIX, [RATIOS] * 2)),
    (ValueError, "channels of keys", "score", (WIDE, WIDE[None], WIDE.astype(np.int64))),
    (ValueError, "length of keys", "score", (BYTES, np.broadcast_to(BYTES, (2**24 + 1, 4)), RATIOS)),
    (TypeError, "scores must be int64", "softmax", (np.ones(4), ONE)),
    (ValueError, "length of scores", "softmax", (RATIOS[:0], ONE)),
    (TypeError, "scale must be a Scale", "softmax", (RATIOS, 0.5)),
    (ValueError, "scale has shape", "softmax", (RATIOS, [ONE, ONE])),
    (ValueError, "p holds a negative", "prob_v", (np.array([1, -1, 1], np.int32), MATRIX)),
    (ValueError, "p has 4 weights", "prob_v", (np.ones(4, np.int32), MATRIX)),
    (TypeError, "values must be int8", "prob_v", (np.ones(3, np.int32), MATRIX.astype(np.uint8))),
    (TypeError, "x must be a Row", "requant", (BYTES,)),
    (TypeError, "b must have int8 or int32", "residual", (X, Row(RATIOS, ONE))),
    (ValueError, "gate 4, up 3", "swiglu", (X, Row(BYTES[:3], ONE))),
    (ValueError, "scale", "swiglu", (HUGE, HUGE)),
    (ValueError, "eps must not be negative", "rmsnorm", (X, X, -1e-6)),
    (ValueError, "eps must be finite", "rmsnorm", (X, X, float("nan"))),
    (ValueError, "eps", "rmsnorm", (X, X, 2**5000)),
    (TypeError, "eps must be a real number", "rmsnorm", (X, X, "1e-6")),
    (ValueError, "width of x", "rmsnorm", (Row(WIDE, ONE), Row(WIDE, ONE), 0)),
]


@each_tier
@pytest.mark.parametrize(("error", "message", "site", "args"), REFUSALS, ids=[case[1] for case in REFUSALS])
def test_kernels_refuse_by_name(error, message, site, args, tier):
    with pytest.raises(error, match=message):
        cases.run(site, args, tier)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("codes must be int8", lambda: Row(np.ones(4, np.int16), ONE)),
        ("width of codes", lambda: Row(BYTES[:0], ONE)),
        ("scale has shape", lambda: Row(MATRIX, [ONE, ONE])),
        ("x holds NaN", lambda: Row.from_floats([1.0, np.inf])),
        ("x must be float32", lambda: Row.from_floats([1, 2])),
        ("x must have at least 1 axis", lambda: Row.from_floats(1.0)),
        ("dtype must be int8", lambda: Row.from_floats([1.0], dtype=np.int64)),
        ("dtype must be float32", lambda: X.to_floats(dtype=np.int32)),
        ("tier 'mmx' is unknown", lambda: rows.requant_row(X, tier="mmx")),
    ],
)
def test_rows_refuse_by_name(message, make):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
