"""Attention on whole tensors, with the semantics of ONNX's operator."""

from functools import lru_cache
from typing import Any

import numpy as np

from . import floats, tiers
from .backend import NO_SCORE, Array, Attended, Options, Span, Spans, arithmetic_of, entry_spans
from .checks import integer
from .options import MAX_KEYS, MAX_POSITION, MAX_WINDOW, check_heads, make_options
from .tiers.registry import MAX_HEAD_DIM

PRECISIONS = ("auto", "int8", "wide", "careful", "auto1", "fast")
SCORES = (None, "raw", "capped", "masked", "softmax")
MAX_OFFSET = MAX_POSITION // 2  # so that a window cut to MAX_POSITION still reaches every key


def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    q_offset: int | None = None,
    nonpad_kv_seqlen: Any = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Any = None,
    return_scores: str | None = None,
    precision: str = "auto",
    tier: str | None = None,
    threads: int | None = None,
) -> Any:
    """softmax(q k^T * scale + mask) v on [batch, heads, tokens, dim] arrays, with the same bits everywhere.

    Returns numpy in q's dtype: y, or (y, scores) with `return_scores`. docs/attention.md explains every option.
    """
    check_causal(is_causal, right_window_size)
    q, k, v = floats.as_floats(q, "q"), floats.as_floats(k, "k"), floats.as_floats(v, "v")
    check_shapes(q.shape, k.shape, v.shape)
    result = attend(
        q,
        k,
        v,
        attn_mask,
        q_offset=q_offset,
        lengths=nonpad_kv_seqlen,
        left=left_window_size,
        right=0 if is_causal else right_window_size,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        scores=return_scores,
        precision=precision,
        tier=tier,
        threads=threads,
        by_row=False,
    )
    return result.y if return_scores is None else (result.y, result.scores)


def check_causal(is_causal: bool, right_window_size: int) -> None:
    if getattr(is_causal, "ndim", 0) or is_causal not in (False, True):
        raise TypeError(f"is_causal must be True or False, not {is_causal!r:.40}")
    integer(right_window_size, "right_window_size", -1, MAX_WINDOW)  # even where is_causal overrides it


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")


@lru_cache(maxsize=256)
def check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    for name, shape in (("q", q), ("k", k), ("v", v)):
        if len(shape) != 4:
            raise ValueError(f"{name} must have rank 4, [batch, heads, tokens, dim], not shape {shape}")
        integer(shape[3], f"the head size of {name}", 1, MAX_HEAD_DIM)
    if k[:3] != v[:3]:
        raise ValueError(f"k and v must agree in batch, heads and tokens, not {k[:3]} and {v[:3]}")
    for axis, name in ((0, "batch size"), (3, "head size")):
        if q[axis] != k[axis]:
            raise ValueError(f"q and k must have the same {name}, not {q[axis]} and {k[axis]}")
    check_heads(q[1], k[1])
    integer(k[2], "the number of keys in k", 0, MAX_KEYS)


def attend(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Any = None,
    *,
    q_offset: int | None = None,
    lengths: Any = None,
    left: int = -1,
    right: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Any = None,
    scores: str | None = None,
    precision: str = "auto",
    tier: str | None = None,
    threads: int | None = None,
    by_row: bool = True,
) -> Attended:
    """`attention` on checked operands, for this package's own callers. It also says which rows were served finely."""
    check_precision(precision)
    if scores not in SCORES:
        raise ValueError(f"return_scores must be None or one of raw, capped, masked, softmax, not {scores!r}")
    if scores and precision == "fast":
        raise ValueError("return_scores does not go with precision 'fast', which keeps no row of scores")
    chosen, threads = tiers.select(tier), tiers.thread_count(threads)
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    shape = batch, heads, queries, keys
    mask = None if attn_mask is None else checked_mask(attn_mask, shape)
    try:
        offset, lengths = _checked_positions(shape, q_offset, lengths)
        options = make_options(
            chosen,
            q.dtype,
            heads,
            head_dim,
            arithmetic_of(precision),
            16,
            scale,
            softcap,
            left,
            right,
            sinks,
            None if mask is None else kernel_mask(mask),
            "capped" if scores == "masked" else scores,
        )
    except (TypeError, ValueError):
        floats.check_biases(mask)  # of two faults, the mask's is the one reported
        raise
    if not (batch and heads and queries):
        floats.check_biases(mask)
        y, wide_rows = np.zeros((*shape[:3], v.shape[3]), q.dtype), np.zeros(shape[:3], bool)
        return Attended(y, None if scores is None else np.zeros(shape, q.dtype), wide_rows)
    # A tier refuses what it reads, on all its threads. That is the whole mask, unless positions hide some of it.
    if mask is not None and (options.left >= 0 or options.right >= 0 or lengths is not None):
        floats.check_biases(mask)

    spans: Spans | int = offset  # whole entries need no list
    served = spans
    if lengths is not None:
        ends = np.broadcast_to(lengths, batch).tolist()
        served = spans = [(entry, 0, queries, end, end - queries, entry) for entry, end in enumerate(ends)]
        if scores in ("raw", "capped"):  # padding has scores too, so it is hidden by a mask
            served = [Span(*span)._replace(keys=keys) for span in spans]
            options = options._replace(mask=_without_padding(options.mask, lengths, keys))
    result = tiers.backend_of(chosen).attention(q, k, v, served, options, precision, threads, by_row)
    fixed_scores = result.scores
    if fixed_scores is None:
        return result
    if scores == "masked":
        spans = entry_spans(spans, batch, queries, keys)
        return result._replace(scores=_masked_scores(fixed_scores, mask, spans, options, q.dtype))
    out = floats.from_fixed(fixed_scores, -60 if scores == "softmax" else -24, q.dtype)
    out[fixed_scores == NO_SCORE] = np.nan
    return result._replace(scores=out)


def _checked_positions(shape: tuple[int, ...], q_offset: int | None, lengths: Any) -> tuple[int, Array | None]:
    if lengths is None:
        return 0 if q_offset is None else integer(q_offset, "q_offset", -MAX_OFFSET, MAX_OFFSET), None
    if q_offset is not None:
        raise ValueError("q_offset and nonpad_kv_seqlen cannot be given together: each sets the causal offset")
    batch, _, _, keys = shape
    lengths = floats.as_integers(lengths, "nonpad_kv_seqlen")
    if lengths.shape not in ((), (batch,)):
        raise ValueError(f"nonpad_kv_seqlen must have shape ({batch},), one for each entry, not {lengths.shape}")
    if ((lengths < 0) | (lengths > keys)).any():
        raise ValueError(f"nonpad_kv_seqlen must lie between 0 and the {keys} keys, not {lengths.tolist()!r:.80}")
    return 0, lengths


def checked_mask(attn_mask: Any, shape: tuple[int, ...]) -> Array:
    """With rank 4, and as bool, float32 or float64. Its values are not checked yet."""
    mask = floats.as_array(attn_mask, "attn_mask")
    missing_axes = _missing_axes(mask.dtype, mask.shape, shape)
    if 0 in mask.strides:  # undoes the caller's broadcast
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides[:-1])]
    if mask.itemsize == 2:
        halves, mask = mask, mask.astype(np.float32, order="C")
        if halves.dtype == np.float16:
            mask[mask == np.finfo(np.float16).min] = np.finfo(np.float32).min  # padding, though only -65504
    return mask[missing_axes]


@lru_cache(maxsize=256)
def _missing_axes(dtype: np.dtype, mask: tuple[int, ...], scores: tuple[int, ...]) -> tuple[None, ...]:
    """Checks a mask's type and shape, and returns the index that gives it rank 4."""
    if dtype.kind != "b" and not floats.is_float(dtype):
        raise TypeError(f"attn_mask must hold booleans or floats, not {dtype}")
    leading = zip(mask[-2::-1], scores[-2::-1], strict=False)
    if not 1 <= len(mask) <= 4 or mask[-1] > scores[3] or any(have not in (1, want) for have, want in leading):
        raise ValueError(f"attn_mask of shape {mask} does not broadcast to the scores' {scores}")
    if mask[-1] == 1 and scores[3] > 1:
        raise ValueError(
            f"attn_mask has a last dimension of 1 over {scores[3]} keys, which ONNX pads and torch repeats: expand it"
        )
    return (None,) * (4 - len(mask))


def kernel_mask(mask: Array) -> Array:
    if mask.itemsize == 8:
        with np.errstate(over="ignore", invalid="ignore"):
            single = mask.astype(np.float32, order="C")
        mask = single if np.array_equal(single, mask) else mask  # the same biases, on the quicker path
    return floats.readable(mask)


def _without_padding(mask: Array | None, lengths: Array, keys: int) -> Array:
    real = np.arange(keys if mask is None else mask.shape[3]) < lengths.reshape(-1, 1, 1, 1)
    if mask is not None:
        real = np.where(real, mask, False if mask.dtype == bool else -np.inf)
    return kernel_mask(real)


def _masked_scores(capped: Array, mask: Array | None, spans: Spans, options: Options, dtype: np.dtype) -> Array:
    """Capped scores plus the bias, and -inf where a key is hidden."""
    span = Span(*np.array(spans, np.int64).T.reshape(len(Span._fields), -1, 1, 1, 1))
    keys = np.arange(capped.shape[3])
    ahead = keys - np.arange(capped.shape[2])[:, None] - span.offset
    seen = (keys < span.keys) & ((options.left < 0) | (-ahead <= options.left))
    seen &= (options.right < 0) | (ahead <= options.right)
    bias = np.zeros(1)
    if mask is not None:
        bias = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, len(keys) - mask.shape[-1])]
        bias = np.pad(bias, padding, constant_values=-np.inf)
    nats = floats.to_q24(bias)
    out = floats.from_fixed(np.where(capped == NO_SCORE, 0, capped) + nats, -24, dtype)
    out[capped == NO_SCORE] = np.nan
    np.copyto(out, floats.convert(bias, dtype), where=np.abs(nats) == floats.Q24_LIMIT)  # it swallows the score
    np.copyto(out, dtype.type(-np.inf), where=~seen | (bias == -np.inf))
    return out
