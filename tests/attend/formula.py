"""Attention in float64, the documented error bounds, and the helpers that the attention tests share."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import intattn

TIERS = intattn.available_tiers()
COMPILED = [tier for tier in TIERS if tier != "numba"]
PRECISIONS = ["int8", "wide", "auto", "careful", "auto1"]
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]


class Exact(NamedTuple):
    y: np.ndarray
    raw: np.ndarray
    capped: np.ndarray
    masked: np.ndarray
    softmax: np.ndarray


def normals(seed, *shapes, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def operands(seed=0, *, batch=1, heads=4, kv_heads=2, queries=9, keys=40, dim=32):
    return normals(seed, (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2)


def assert_same(got, expected, note=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"), str(note))


def relative_error(got, expected):
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)


def widened(q, k, v):
    """In float64, with a key and value head for each query head."""
    return q.astype(np.float64), *(np.repeat(x.astype(np.float64), q.shape[1] // k.shape[1], axis=1) for x in (k, v))


def formula(
    q,
    k,
    v,
    attn_mask=None,
    *,
    is_causal=False,
    q_offset=0,
    nonpad_kv_seqlen=None,
    left_window_size=-1,
    right_window_size=-1,
    scale=None,
    softcap=0.0,
    sinks=None,
):
    q, k, v = widened(q, k, v)
    raw = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    capped = softcap * np.tanh(raw / softcap) if softcap else raw
    key, seen, bias = np.arange(k.shape[2]), np.ones(raw.shape, bool), np.zeros(raw.shape)
    if nonpad_kv_seqlen is not None:
        lengths = np.reshape(nonpad_kv_seqlen, (-1, 1, 1, 1))
        seen, q_offset = seen & (key < lengths), lengths - q.shape[2]
    position = np.arange(q.shape[2])[:, None] + q_offset
    seen &= (key <= position) | (not is_causal)
    seen &= (key >= position - left_window_size) | (left_window_size < 0)
    seen &= (key <= position + right_window_size) | (right_window_size < 0)
    if attn_mask is not None:
        width = attn_mask.shape[-1]
        bias[..., :width] = np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
        bias[..., width:] = -np.inf
    masked = np.where(seen, capped + bias, -np.inf)
    sink = np.reshape(-np.inf if sinks is None else sinks, (-1, 1, 1))
    best = np.maximum(masked.max(axis=-1, keepdims=True, initial=-1e300), sink)
    weights = np.exp(masked - best)
    softmax = weights / np.maximum(weights.sum(axis=-1, keepdims=True) + np.exp(sink - best), 1e-300)
    return Exact(softmax @ v, raw, capped, masked, softmax)


def _padded(dim):
    return -(-dim // 16) * 16


def score_bound(q, k, scale, wide):
    """docs/attention.md's bound on each score's error in nats, [batch, heads, queries, keys]."""
    q, k, _ = widened(q, k, k)
    size = np.linalg.norm(q, axis=-1)[..., None] * np.linalg.norm(k, axis=-1)[..., None, :]
    size *= q.shape[3] ** -0.5 if scale is None else abs(scale)
    width = _padded(q.shape[3])
    step = width**0.5 / 225
    return np.where(wide[..., None], size * width / 2**18 + 2**-16, size * (2 * step + step**2) + 2**-9)


def output_bound(q, k, v, scale, wide, seen, fast=False):
    """Its bound on each output row's L2 error, before the rounding to the output's format."""
    scores = np.where(seen, score_bound(q, k, scale, wide), 0).max(axis=-1, initial=0)
    largest = np.where(seen, np.linalg.norm(widened(q, k, v)[2], axis=-1)[..., None, :], 0).max(axis=-1, initial=0)
    values = _padded(v.shape[3]) ** 0.5 * (np.where(wide, 2**-15, 1 / 220) + seen.sum(axis=-1) / 2**26)
    return largest * (1.5 * scores + values + 0.05 if fast else scores + values)


def rounding(exact, dtype):
    info = ml_dtypes.finfo(dtype)
    return np.abs(exact) * float(info.eps) + float(info.smallest_subnormal)
