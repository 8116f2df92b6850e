from itertools import pairwise

import numpy as np
import pytest

import intattn
from intattn.attend import PRECISIONS, attend

from .formula import COMPILED, DTYPES, TIERS, assert_same, formula, normals, relative_error


def packed(query_lens, key_lens, dtype=np.float32, heads=4):
    q, k, v = normals(0, (sum(query_lens), heads, 24), (sum(key_lens), 2, 24), (sum(key_lens), 2, 10), dtype=dtype)
    return q, k, v, np.cumsum([0, *query_lens], dtype=np.int32), np.cumsum([0, *key_lens])


def one_by_one(function, q, k, v, query_starts, key_starts, **options):
    parts = []
    for (a, b), (c, d) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        alone = (x.swapaxes(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d]))
        parts.append(function(*alone, q_offset=int(d - c - b + a), **options)[0].swapaxes(0, 1))
    return np.concatenate(parts)


MIXED = [3, 0, 70, 1, 5, 2, 0], [3, 4, 70, 130, 2, 0, 0]
OPTIONS = [
    {},
    {"is_causal": True},
    {"left_window_size": 9, "right_window_size": 2, "scale": 0.3, "softcap": 4.0, "sinks": [0.0, 1.0, -np.inf, 2.0]},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_it_is_near_the_formula(options):
    expected = one_by_one(lambda *arrays, **more: formula(*arrays, **more).y, *packed(*MIXED), **options)
    assert relative_error(intattn.attention_varlen(*packed(*MIXED), **options), expected) < 0.015


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("tier", COMPILED)
def test_each_sequence_has_the_bits_that_it_has_alone(tier, precision, options):
    q, *rest = packed(*MIXED)
    q[::7] *= 100
    expected = one_by_one(intattn.attention, q, *rest, precision=precision, **options)
    assert_same(intattn.attention_varlen(q, *rest, precision=precision, tier=tier, **options), expected)
    assert attend(*(x.swapaxes(0, 1)[None] for x in (q, *rest[:2]))).wide_rows.any()


@pytest.mark.parametrize("tier", TIERS)
def test_every_tier_agrees(tier):
    arguments = packed([2, 0, 3, 1], [5, 1, 2, 0])
    expected = one_by_one(intattn.attention, *arguments, is_causal=True)
    assert_same(intattn.attention_varlen(*arguments, is_causal=True, tier=tier), expected)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_many_short_sequences_among_long_ones(threads):
    lengths = np.random.default_rng(0).integers(0, 12, 600)
    lengths[[7, 400]] = 500, 300
    arguments = packed(lengths, lengths)
    expected = one_by_one(intattn.attention, *arguments, is_causal=True, threads=1)
    assert_same(intattn.attention_varlen(*arguments, is_causal=True, threads=threads), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_float_and_any_layout(dtype):
    q, k, v, *starts = packed(*MIXED, dtype)
    expected = one_by_one(intattn.attention, q, k, v, *starts)
    q, k, v = np.asfortranarray(q), k[::-1].copy()[::-1], np.concatenate([v, v], axis=1)[:, :2]
    assert_same(intattn.attention_varlen(q, k, v, *(x.tolist() for x in starts)), expected)


def test_empty_calls():
    assert intattn.attention_varlen(*packed([], [])).shape == (0, 4, 10)
    assert intattn.attention_varlen(*packed([3], [3], heads=0)).shape == (3, 0, 10)
    assert_same(intattn.attention_varlen(*packed([3], [0])), np.zeros((3, 4, 10), np.float32))


def test_only_keys_that_are_seen_must_be_finite():
    q, k, v, *starts = packed([2, 0, 2], [2, 1, 2])
    expected = intattn.attention_varlen(q, k, v, *starts)
    k[2] = np.nan
    assert_same(intattn.attention_varlen(q, k, v, *starts), expected)
    k[3] = np.nan
    with pytest.raises(ValueError, match="k holds NaN"):
        intattn.attention_varlen(q, k, v, *starts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [1, 2, 5]}, "cu_seqlens_q must run from 0 to the 5 tokens of q"),
        ({"cu_seqlens_k": [0, 3, 8]}, "cu_seqlens_k must run from 0 to the 7 tokens of k"),
        ({"cu_seqlens_q": [0, 9, 5]}, "5 follows 9"),
        ({"cu_seqlens_k": [0, -(2**63), 7]}, "must not decrease"),
        ({"cu_seqlens_q": [0, 5]}, "equally long"),
        ({"cu_seqlens_q": []}, "must list where"),
        ({"cu_seqlens_q": [[0, 2, 5]]}, "must list where"),
        ({"cu_seqlens_q": [0.0, 2.0, 5.0]}, "must hold integers"),
        ({"q": np.zeros((1, 5, 4, 24))}, "q must have rank 3"),
        ({"q": np.zeros((5, 3, 24))}, "not a multiple"),
        ({"q": np.zeros((5, 4, 8))}, "same head size"),
        ({"v": np.zeros((6, 2, 10))}, "k and v must agree"),
        ({"precision": "int4"}, "precision must be"),
        ({"is_causal": "yes"}, "is_causal must be"),
        ({"sinks": [0.0]}, "sinks must have shape"),
    ],
)
def test_refusals(change, message):
    arguments = dict(zip(("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"), packed([2, 3], [3, 4]), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        intattn.attention_varlen(**arguments | change)
