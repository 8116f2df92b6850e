import itertools

import numpy as np
import pytest

from intattn import attention

from .formula import COMPILED, DTYPES, PRECISIONS, TIERS, normals, operands

Q, K, V = operands(queries=3, keys=20)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "q must have rank 4"),
        ({"v": V[None]}, ValueError, "v must have rank 4"),
        ({"q": None}, TypeError, "q must be float32"),
        ({"k": K.astype(np.int8)}, TypeError, "k must be float32"),
        ({"v": [[1.0], [1.0, 2.0]]}, ValueError, "v is not an array"),
        ({"v": V[:, :, 1:]}, ValueError, "k and v must agree"),
        ({"q": Q[..., 1:]}, ValueError, "same head size"),
        ({"q": Q[:0]}, ValueError, "same batch size"),
        ({"q": Q[:, :3]}, ValueError, "q has 3 heads"),
        ({"k": K[:, :0], "v": V[:, :0]}, ValueError, "q has 4 heads"),
        ({"v": V[..., :0]}, ValueError, "head size of v"),
        ({"v": np.broadcast_to(V[..., :1], (1, 2, 20, 32769))}, ValueError, "head size of v"),
        (dict.fromkeys("kv", np.broadcast_to(K[:, :, :1], (1, 2, 2**26 + 1, 32))), ValueError, "number of keys"),
        ({"attn_mask": np.ones(20, int)}, TypeError, "attn_mask must hold"),
        ({"attn_mask": np.ones(21, bool)}, ValueError, "attn_mask of shape"),
        ({"attn_mask": np.ones((2, 20), bool)}, ValueError, "attn_mask of shape"),
        ({"attn_mask": np.ones((1,) * 4 + (20,), bool)}, ValueError, "attn_mask of shape"),
        ({"attn_mask": True}, ValueError, "attn_mask of shape"),
        ({"attn_mask": np.ones((3, 1), bool)}, ValueError, "attn_mask has a last dimension of 1"),
        ({"attn_mask": np.float16([0] * 19 + [np.nan]), "is_causal": True}, ValueError, "attn_mask holds NaN"),
        ({"attn_mask": np.float64([0] * 19 + [np.inf])}, ValueError, "attn_mask holds NaN"),
        ({"nonpad_kv_seqlen": [21]}, ValueError, "nonpad_kv_seqlen must lie"),
        ({"nonpad_kv_seqlen": [-1]}, ValueError, "nonpad_kv_seqlen must lie"),
        ({"nonpad_kv_seqlen": [1, 2]}, ValueError, "nonpad_kv_seqlen must have shape"),
        ({"nonpad_kv_seqlen": [1.5]}, TypeError, "nonpad_kv_seqlen must hold integers"),
        ({"nonpad_kv_seqlen": [1], "q_offset": 0}, ValueError, "q_offset and nonpad_kv_seqlen"),
        ({"q_offset": 2**60 + 1}, ValueError, "q_offset must be between"),
        ({"q_offset": 1.0}, TypeError, "q_offset must be an integer"),
        ({"is_causal": "no"}, TypeError, "is_causal"),
        ({"is_causal": np.ones(20, bool)}, TypeError, "is_causal"),
        ({"left_window_size": -2}, ValueError, "left_window_size"),
        ({"right_window_size": -2, "is_causal": True}, ValueError, "right_window_size"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 2.0**64}, ValueError, "scale must be below"),
        ({"scale": "1"}, TypeError, "scale must be a real number"),
        ({"softcap": -1.0}, ValueError, "softcap must be between"),
        ({"softcap": 2.0**31}, ValueError, "softcap must be between"),
        ({"sinks": [0.0]}, ValueError, "sinks must have shape"),
        ({"sinks": [0, 0, 0, np.nan]}, ValueError, "sinks must be"),
        ({"sinks": [0, 0, 0, 2**24]}, ValueError, "sinks must be"),
        ({"return_scores": True}, ValueError, "return_scores"),
        ({"precision": "int4"}, ValueError, "precision"),
        ({"tier": "gpu"}, ValueError, "tier 'gpu' is unknown"),
        ({"threads": 0}, ValueError, "threads"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message) as caught:
        attention(**{"q": Q, "k": K, "v": V} | change)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", "qkv")
def test_visible_values_must_be_finite(name, precision, tier):
    for junk in (np.float16(np.nan), np.float32(np.inf), np.float32(-np.inf), np.float64(2.0**256)):
        tensors = {"q": Q, "k": K, "v": V}
        tensors[name] = tensors[name].astype(junk.dtype)
        tensors[name][0, 1, 2, 31] = junk
        with pytest.raises(ValueError, match=f"^{name} holds NaN, infinity"):
            attention(**tensors, is_causal=True, precision=precision, tier=tier)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_the_range_are_refused_unless_capped(sign, precision, tier):
    q, k = np.full_like(Q, 1e6), np.full_like(K, sign * 1e6)
    with pytest.raises(ValueError, match="best score is past the limit"):
        attention(q, k, V, precision=precision, tier=tier)
    y = attention(q, k, V, softcap=30.0, precision=precision, tier=tier)
    np.testing.assert_allclose(y[0, 0, 0], V[0, 0].mean(axis=0), atol=0.01)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "change",
    [
        *({"precision": precision} for precision in PRECISIONS),
        {"return_scores": "masked", "softcap": 2.0},
        # Entries that no kernel reads.
        {"is_causal": True},
        {"left_window_size": 0},
        {"right_window_size": 1},
        {"nonpad_kv_seqlen": [0]},
        {"q": Q[:, :, :0]},
        # Other faults, which the mask's comes before.
        {"q": Q * np.nan},
        {"k": K * np.nan},
        {"scale": "1"},
        {"q_offset": 2**62},
    ],
)
def test_nan_or_infinity_anywhere_in_a_mask_is_refused(change, dtype, tier):
    for junk, rest in itertools.product((np.nan, -np.nan, np.inf), (0.0, -np.inf)):
        for entry in ((0, 0, 0), (1, 0, 16), (3, 0, 19)):
            mask = np.full((4, 1, 20), rest, dtype)
            mask[entry] = junk
            with pytest.raises(ValueError, match=r"^attn_mask holds NaN or \+inf$"):
                attention(**{"q": Q, "k": K, "v": V} | change, attn_mask=mask, tier=tier)


@pytest.mark.parametrize("tier", COMPILED)
def test_the_kernel_finds_every_bad_entry_of_a_mask(tier):
    q, k, v = operands(batch=2, queries=5, keys=37, dim=16)
    (mask,) = normals(1, (2, 4, 5, 35))
    for entry in np.ndindex(mask.shape):
        spoilt = mask.copy()
        spoilt[entry] = (np.nan, -np.nan, np.inf)[sum(entry) % 3]
        with pytest.raises(ValueError, match="attn_mask holds NaN"):
            attention(q, k, v, spoilt, tier=tier)
