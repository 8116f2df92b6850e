"""Small inputs with known answers, each of a kind that attention kernels get wrong."""

import ml_dtypes
import numpy as np
import pytest

from intattn import KVCache, attention

from .formula import COMPILED, PRECISIONS, TIERS, assert_same, formula, normals, operands, relative_error

each_precision = pytest.mark.parametrize("precision", PRECISIONS)
each_tier = pytest.mark.parametrize("tier", TIERS)


def column(values):
    return np.asarray(values, np.float32).reshape(1, 1, -1, 1)


@each_precision
@pytest.mark.parametrize("tier", COMPILED)
def test_many_small_weights_keep_their_mass(tier, precision):
    k, v = column([12] + [0] * 32767), column([-1] + [1] * 32767)
    y = attention(column([1]), k, v, precision=precision, tier=tier)
    assert y.item() == pytest.approx(-0.665, rel=0.02)


@pytest.mark.parametrize("precision", ["int8", "wide"])
@pytest.mark.parametrize("keys", [516, 517, 131073, 2**20 + 1])
def test_equal_weights_overflow_no_lane(keys, precision):
    tensors = column([0]), column(np.zeros(keys)), column(np.full(keys, 127))
    for tier in COMPILED[:1] if keys > 2**20 else COMPILED:
        assert attention(*tensors, precision=precision, tier=tier).item() == pytest.approx(127, rel=0.001)


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("outlier", [500, -500, 5000])
def test_an_outlier_key_channel(outlier, dim):
    q, k, v = operands(queries=16, keys=256, dim=dim)
    expected = formula(q, k, v, is_causal=True, q_offset=240).y
    k[..., 5] += outlier
    assert relative_error(attention(q, k, v, is_causal=True, q_offset=240), expected) < 0.05
    assert relative_error(attention(q, k, v, is_causal=True, q_offset=240, precision="int8"), expected) > 0.05
    cache = KVCache(2, dim, precision="wide")
    cache.append(k[0], v[0])
    assert relative_error(cache.attend(q[0]), expected[0]) < 0.02


@each_tier
@each_precision
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0.5]),
        ({"nonpad_kv_seqlen": [5]}, [1.5, 2]),
        ({"nonpad_kv_seqlen": [0]}, [0, 0]),
        ({"q_offset": 2, "left_window_size": 1}, [1.5, 2.5]),
        ({"q_offset": 2**40, "left_window_size": 2**40 - 3}, [3.5, 4]),
        ({"q_offset": -(2**40)}, [0, 0]),
        ({"q_offset": 2**60, "left_window_size": 2**63 - 1}, [2, 2]),
        ({"q_offset": 2, "sinks": [0.0]}, [0.75, 1.2]),
        ({"q_offset": 2, "sinks": [-np.inf]}, [1, 1.5]),
    ],
)
def test_causal_alignment(options, expected, precision, tier):
    tensors = column([0, 0]), column([1] * 5), column(range(5))
    y = attention(*tensors, is_causal=True, precision=precision, tier=tier, **options)
    np.testing.assert_allclose(y.ravel(), expected, rtol=0.002)


@each_tier
def test_rows_before_the_first_key_are_zeros(tier):
    y, p = attention(*operands(queries=4), is_causal=True, nonpad_kv_seqlen=[2], return_scores="softmax", tier=tier)
    assert not y[:, :, :2].any() and not p[:, :, :2].any()
    assert y[:, :, 2:].any(axis=-1).all()


HIDING_THE_LAST_KEY = [
    {"attn_mask": np.arange(40) < 39},
    {"attn_mask": np.ones(39, bool)},
    {"attn_mask": np.float32([0.5, -1, 0] * 13 + [-np.inf]), "softcap": 2.0},
    {"attn_mask": np.float64([0] * 39 + [-1e9])},
    {"nonpad_kv_seqlen": [39]},
    {"is_causal": True, "q_offset": 36},
    {"right_window_size": 36},
]


@each_precision
@pytest.mark.parametrize("hiding", HIDING_THE_LAST_KEY)
@pytest.mark.parametrize("junk", [1000, 1e10, 3e38, np.nan, -np.inf])
def test_hidden_keys_and_values_never_reach_the_result(junk, hiding, precision):
    q, k, v = operands(queries=3, heads=2, kv_heads=1)
    expected = attention(q, k, v, precision=precision, **hiding)
    v[:, :, 39] = junk
    for _ in ("the value alone", "its key too"):
        _, raw = attention(q, k, v, precision=precision, return_scores="raw", tier="numba", **hiding)
        assert np.isnan(raw).any() == (not np.isfinite(k).all())
        for tier in TIERS:
            assert_same(attention(q, k, v, precision=precision, tier=tier, **hiding), expected, tier)
            y, scores = attention(q, k, v, precision=precision, return_scores="raw", tier=tier, **hiding)
            assert_same(y, expected, tier)
            assert_same(scores, raw, tier)
        k[:, :, 39] = junk


LOWEST = [ml_dtypes.finfo(dtype).min for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]


@each_precision
@pytest.mark.parametrize("padding", [np.float32(-1e9), np.float64(-(2**24)), *LOWEST], ids=repr)
def test_padding_biases_hide_keys(padding, precision):
    q, k, v = operands(queries=3, keys=160)
    k[:, :, 100:] *= 1e9  # a mere bias would lose to these
    expected = attention(q, k[:, :, :100], v[:, :, :100], precision=precision)
    mask = np.array([0] * 100 + [padding] * 60, padding.dtype)
    for tier in TIERS:
        assert_same(attention(q, k, v, mask, precision=precision, tier=tier), expected, tier)


@each_tier
@pytest.mark.parametrize("bias", [np.float32(-40000), np.float32(-1e9), np.float32(3e38), *LOWEST], ids=repr)
def test_a_row_of_equal_biases_is_unmasked(bias, tier):
    tensors = operands(queries=2)
    assert_same(attention(*tensors, np.full(40, bias), tier=tier), attention(*tensors))


@each_tier
@pytest.mark.parametrize("bias", [40000, 2**24 - 1])
def test_a_bias_inside_the_hiding_gap_can_be_outweighed(bias, tier):
    y = attention(column([1]), column([0, 2 * bias]), column([1, 7]), np.float32([0, -bias]), tier=tier)
    assert y.item() == pytest.approx(7, rel=1e-3)


@each_precision
@pytest.mark.parametrize("dim", [1, 6, 24, 80, 100, 256, 512, 513, 576, 577, 2048])
def test_head_sizes(dim, precision):
    tensors = operands(queries=5, dim=dim)
    expected = attention(*tensors, precision=precision, tier="numba")
    assert relative_error(expected, formula(*tensors).y) < (1e-4 if precision == "wide" else 0.02)
    for tier in COMPILED:
        assert_same(attention(*tensors, precision=precision, tier=tier), expected, tier)


@each_precision
@pytest.mark.parametrize("dim", [64, 512, 576, 32768])
def test_keys_parallel_to_the_query_overflow_nothing(dim, precision):
    """One-hot blocks rotate to codes that are all +-127, and constants fill every plane of a wide code."""
    for vector in (np.arange(dim) % 64 == 0, np.full(dim, 0.9999999)):
        q = np.float32(vector).reshape(1, 1, 1, dim)
        k, scale = q * column([1, -1, 0.9]), 1 / float(np.vdot(q, q))
        expected = attention(q, k, k, scale=scale, precision=precision, tier="numba")
        assert relative_error(expected, formula(q, k, k, scale=scale).y) < 0.02
        for tier in COMPILED:
            assert_same(attention(q, k, k, scale=scale, precision=precision, tier=tier), expected, tier)


def _read_only(x):
    return np.broadcast_to(x, x.shape)


def _misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "transposed": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "fortran": np.asfortranarray,
    "sliced": lambda x: np.repeat(x, 2, axis=3)[..., ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "read-only": _read_only,
    "misaligned": _misaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


@each_tier
@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layouts(layout, tier):
    tensors = [*operands(batch=2, queries=3), *normals(1, (2, 4, 3, 40))]
    assert_same(attention(*map(LAYOUTS[layout], tensors), tier=tier), attention(*tensors))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_torch_tensors_through_dlpack(dtype):
    torch = pytest.importorskip("torch")
    arrays = [x.astype(dtype) for x in (*operands(batch=2), *normals(1, (9, 40), (4,)))]
    q, k, v, mask, sinks = (torch.from_numpy(x.astype(np.float64)).to(getattr(torch, dtype)) for x in arrays)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    k = torch.cat([k, k], dim=2)[:, :, 40:]
    assert_same(attention(q, k, v, mask.expand(2, 4, 9, 40), sinks=sinks), attention(*arrays[:4], sinks=arrays[4]))
    assert attention(q[:0], k[:0], v[:0]).shape == (0, 4, 9, 32)
    with pytest.raises(TypeError, match="q cannot be read through DLPack"):
        attention(q.requires_grad_(), k, v)


@each_tier
@each_precision
@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"heads": 0, "kv_heads": 0}])
def test_empty_inputs(empty, precision, tier):
    q, k, v = operands(**empty)
    for kind in ("raw", "masked", "softmax"):
        mask = np.zeros(k.shape[2], np.float32)
        y, scores = attention(q, k, v, mask, is_causal=True, return_scores=kind, precision=precision, tier=tier)
        assert (y.shape, scores.shape) == (q.shape, (*q.shape[:3], k.shape[2]))
        assert not y.any()


@each_tier
def test_the_output_saturates_in_the_format_of_q(tier):
    y = attention(column([1]).astype(np.float16), column([1]), column([-1e30]), tier=tier)
    assert y.dtype == np.float16 and y.item() == -65504
