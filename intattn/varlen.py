"""Attention on packed sequences, which lie end to end with no padding."""

from typing import Any

import numpy as np

from . import floats, tiers
from .attend import check_causal, check_precision, check_shapes
from .backend import Array, arithmetic_of
from .checks import integer
from .options import MAX_KEYS, make_options

MAX_TOKENS = 2**31 - 1


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    is_causal: bool = False,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Any = None,
    precision: str = "auto",
    tier: str | None = None,
    threads: int | None = None,
) -> Array:
    """`attention` on each sequence of [tokens, heads, dim] arrays, with the bits that it would have alone.

    Sequence i has the queries from cu_seqlens_q[i] up to cu_seqlens_q[i + 1], and its keys likewise. Its last query
    stands at its last key. Returns numpy in q's dtype, [tokens, heads, v's dim].
    """
    check_causal(is_causal, right_window_size)
    check_precision(precision)
    q, k, v = floats.as_floats(q, "q"), floats.as_floats(k, "k"), floats.as_floats(v, "v")
    _check_packed_shapes(q.shape, k.shape, v.shape)
    query_starts = _checked_starts(cu_seqlens_q, "cu_seqlens_q", len(q), "q")
    key_starts = _checked_starts(cu_seqlens_k, "cu_seqlens_k", len(k), "k")
    if len(query_starts) != len(key_starts):
        sizes = f"{len(query_starts)} and {len(key_starts)}"
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must be equally long, not {sizes}")
    if len(k) > MAX_KEYS:
        integer(np.diff(key_starts).max(), "the number of keys in a sequence", 0, MAX_KEYS)

    chosen, threads = tiers.select(tier), tiers.thread_count(threads)
    tokens, heads, head_dim = q.shape
    arithmetic = arithmetic_of(precision)
    window = left_window_size, 0 if is_causal else right_window_size
    options = make_options(chosen, q.dtype, heads, head_dim, arithmetic, 16, scale, softcap, *window, sinks)
    if not (tokens and heads):
        return np.zeros((tokens, heads, v.shape[2]), q.dtype)
    return tiers.backend_of(chosen).attention_packed(q, k, v, query_starts, key_starts, options, precision, threads)


def _check_packed_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    for name, shape in (("q", q), ("k", k), ("v", v)):
        if len(shape) != 3:
            raise ValueError(f"{name} must have rank 3, [tokens, heads, dim], not shape {shape}")
        integer(shape[0], f"the number of tokens in {name}", 0, MAX_TOKENS)
    if k[:2] != v[:2]:
        raise ValueError(f"k and v must agree in tokens and heads, not {k[:2]} and {v[:2]}")
    check_shapes(*((1, heads, 0, dim) for _, heads, dim in (q, k, v)))


def _checked_starts(cu_seqlens: Any, name: str, tokens: int, tensor: str) -> Array:
    starts = floats.as_integers(cu_seqlens, name).copy()  # C trusts them, so no other thread may change them
    if starts.ndim != 1 or not len(starts):
        raise ValueError(f"{name} must list where each sequence starts, and then the end, not shape {starts.shape}")
    if starts[0] != 0 or starts[-1] != tokens:
        raise ValueError(f"{name} must run from 0 to the {tokens} tokens of {tensor}, not {starts[0]} to {starts[-1]}")
    falls = starts[1:] < starts[:-1]
    if falls.any():
        at = falls.argmax()
        raise ValueError(f"{name} must not decrease, but {starts[at + 1]} follows {starts[at]}")
    return starts
