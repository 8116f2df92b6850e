"""Attention on whole tensors, with the semantics of ONNX's operator."""

import warnings
from typing import Any

import numpy as np

from . import floats, tiers
from .backend import NO_SCORE, Array, Attended, Options, Span
from .checks import integer
from .options import MAX_KEYS, MAX_POSITION, check_heads, make_options, window
from .tiers.registry import MAX_HEAD_DIM

PRECISIONS = ("auto", "int8", "wide", "careful")
SCORES = (None, "raw", "capped", "masked", "softmax")
MAX_OFFSET = MAX_POSITION // 2  # so that a window cut to MAX_POSITION still reaches every key
_ADVICE = (
    'q or k has a channel so much larger than the rest that int8 roundings may add up: precision="careful" serves '
    "those rows wide"
)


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
    if getattr(is_causal, "ndim", 0) or is_causal not in (False, True):
        raise TypeError(f"is_causal must be True or False, not {is_causal!r:.40}")
    right = window(right_window_size, "right_window_size")
    result = attend(
        *check_operands(q, k, v),
        attn_mask,
        q_offset=q_offset,
        lengths=nonpad_kv_seqlen,
        left=left_window_size,
        right=0 if is_causal else right,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        scores=return_scores,
        precision=precision,
        tier=tier,
        threads=threads,
    )
    if result.careful_differs:
        warnings.warn(_ADVICE, RuntimeWarning, stacklevel=2)
    return result.y if return_scores is None else (result.y, result.scores)


def check_operands(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    q, k, v = floats.as_floats(q, "q"), floats.as_floats(k, "k"), floats.as_floats(v, "v")
    for name, array in (("q", q), ("k", k), ("v", v)):
        if array.ndim != 4:
            raise ValueError(f"{name} must have rank 4, [batch, heads, tokens, dim], not shape {array.shape}")
        integer(array.shape[3], f"the head size of {name}", 1, MAX_HEAD_DIM)
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"k and v must agree in batch, heads and tokens, not {k.shape[:3]} and {v.shape[:3]}")
    for axis, name in ((0, "batch size"), (3, "head size")):
        if q.shape[axis] != k.shape[axis]:
            raise ValueError(f"q and k must have the same {name}, not {q.shape[axis]} and {k.shape[axis]}")
    check_heads(q.shape[1], k.shape[1])
    integer(k.shape[2], "the number of keys in k", 0, MAX_KEYS)
    return q, k, v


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
) -> Attended:
    """`attention` on checked operands, for this package's own callers. It says which rows went wide, and is silent."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if scores not in SCORES:
        raise ValueError(f"return_scores must be None or one of raw, capped, masked, softmax, not {scores!r}")
    chosen, threads = tiers.select(tier), tiers.thread_count(threads)
    shape = (*q.shape[:3], k.shape[2])
    mask = None if attn_mask is None else _checked_mask(attn_mask, shape)
    spans = _spans(shape, q_offset, lengths)
    options = make_options(
        chosen,
        q,
        "wide" if precision == "wide" else "int8",
        16,
        scale=scale,
        softcap=softcap,
        left=left,
        right=right,
        sinks=sinks,
        mask=None if mask is None else _kernel_mask(mask, shape),
        scores="capped" if scores == "masked" else scores,
    )
    if 0 in shape[:3]:
        y, wide_rows = np.zeros((*shape[:3], v.shape[3]), q.dtype), np.zeros(shape[:3], bool)
        return Attended(y, None if scores is None else np.zeros(shape, q.dtype), wide_rows)

    served = spans
    if scores in ("raw", "capped") and lengths is not None:  # padding has scores too, so it is hidden by a mask
        served, options = spans.copy(), options._replace(mask=_without_padding(options.mask, spans, shape))
        served[:, Span._fields.index("keys")] = shape[3]
    result = tiers.backend(chosen.name).attention(q, k, v, served, options, precision, threads)
    fixed_scores = result.scores
    if fixed_scores is None:
        return result
    if scores == "masked":
        return result._replace(scores=_masked_scores(fixed_scores, mask, spans, options, q.dtype))
    out = floats.from_fixed(fixed_scores, -60 if scores == "softmax" else -24, q.dtype)
    out[fixed_scores == NO_SCORE] = np.nan
    return result._replace(scores=out)


def _spans(shape: tuple[int, ...], q_offset: int | None, lengths: Any) -> Array:
    batch, _, queries, keys = shape
    if q_offset is not None and lengths is not None:
        raise ValueError("q_offset and nonpad_kv_seqlen cannot be given together: each sets the causal offset")
    offsets: int | Array = 0 if q_offset is None else integer(q_offset, "q_offset", -MAX_OFFSET, MAX_OFFSET)
    if lengths is not None:
        lengths = floats.as_integers(lengths, "nonpad_kv_seqlen")
        if lengths.shape not in ((), (batch,)):
            raise ValueError(f"nonpad_kv_seqlen must have shape ({batch},), one for each entry, not {lengths.shape}")
        if ((lengths < 0) | (lengths > keys)).any():
            raise ValueError(f"nonpad_kv_seqlen must lie between 0 and the {keys} keys, not {lengths.tolist()!r:.80}")
        offsets = lengths - queries
    spans, entries = np.empty((batch, len(Span._fields)), np.int64), np.arange(batch)
    for column, value in enumerate((entries, 0, queries, keys if lengths is None else lengths, offsets, entries)):
        spans[:, column] = value
    return spans


def _checked_mask(attn_mask: Any, shape: tuple[int, ...]) -> Array:
    mask = floats.as_array(attn_mask, "attn_mask")
    if mask.dtype != bool and not floats.is_float(mask.dtype):
        raise TypeError(f"attn_mask must hold booleans or floats, not {mask.dtype}")
    leading = zip(mask.shape[-2::-1], shape[-2::-1], strict=False)
    if not 1 <= mask.ndim <= 4 or mask.shape[-1] > shape[3] or any(have not in (1, want) for have, want in leading):
        raise ValueError(f"attn_mask of shape {mask.shape} does not broadcast to the scores' {shape}")
    if mask.shape[-1] == 1 and shape[3] > 1:
        raise ValueError(
            f"attn_mask has a last dimension of 1 over {shape[3]} keys, which ONNX pads and torch repeats: expand it"
        )
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides[:-1])]  # undoes the caller's broadcast
    if mask.dtype != bool and mask.itemsize == 2:
        lowest = mask == np.finfo(np.float16).min if mask.dtype == np.float16 else False
        mask = np.where(lowest, np.finfo(np.float32).min, mask.astype(np.float32))  # padding, though only -65504
    if mask.dtype != bool and not mask.max(initial=0) < np.inf:
        raise ValueError("attn_mask holds NaN or +inf")
    return mask


def _kernel_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    if mask.dtype == np.float64:
        with np.errstate(over="ignore"):
            single = mask.astype(np.float32)
        mask = single if np.array_equal(single, mask) else mask  # the same biases, on the quicker path
    return np.broadcast_to(np.require(mask, requirements=["C", "A"]), (*shape[:3], mask.shape[-1]))


def _without_padding(mask: Array | None, spans: Array, shape: tuple[int, ...]) -> Array:
    width = shape[3] if mask is None else mask.shape[3]
    real = np.arange(width) < spans[:, Span._fields.index("keys")].reshape(-1, 1, 1, 1)
    if mask is not None:
        real = np.where(real, mask, False if mask.dtype == bool else -np.inf)
    return _kernel_mask(real, shape)


def _masked_scores(capped: Array, mask: Array | None, spans: Array, options: Options, dtype: np.dtype) -> Array:
    """Capped scores plus the bias, and -inf where a key is hidden."""
    span = Span(*spans.T.reshape(len(Span._fields), -1, 1, 1, 1))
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
