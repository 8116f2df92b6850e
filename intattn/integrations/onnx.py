"""ONNX's Attention operator, opsets 23 to 25: ReferenceEvaluator(model, new_ops=[Attention])."""

import numpy as np
from onnx.reference.op_run import OpRun

from ..attend import attention
from ..backend import Array
from ..checks import integer

__all__ = ["Attention"]

_SCORE_MODES = ("raw", "capped", "masked", "softmax")


class Attention(OpRun):
    """Runs at precision "wide". INTATTN_TIER and INTATTN_THREADS choose the tier and the threads."""

    op_domain = ""

    def _run(
        self,
        q: Array,
        k: Array,
        v: Array,
        attn_mask: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        nonpad_kv_seqlen: Array | None = None,
        *,
        is_causal: int = 0,
        q_num_heads: int | None = None,
        kv_num_heads: int | None = None,
        qk_matmul_output_mode: int = 0,
        scale: float | None = None,
        softcap: float = 0.0,
        softmax_precision: int | None = None,  # the integer softmax has one precision
        left_window_size: int = -1,
        right_window_size: int = -1,
    ) -> tuple[Array, ...]:
        if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim:
            raise ValueError(f"Q, K and V must all have rank 3 or all rank 4, not {q.ndim}, {k.ndim} and {v.ndim}")
        if (past_key is None) != (past_value is None):
            raise ValueError("past_key and past_value must be given together")
        if past_key is not None and nonpad_kv_seqlen is not None:
            raise ValueError("nonpad_kv_seqlen cannot be given with past_key and past_value")
        score_kind = _SCORE_MODES[integer(qk_matmul_output_mode, "qk_matmul_output_mode", 0, 3)]
        wants_scores = any(self.output[3:])
        keys = _after(past_key, _by_head(k, kv_num_heads, "K", "kv_num_heads"), "past_key")
        values = _after(past_value, _by_head(v, kv_num_heads, "V", "kv_num_heads"), "past_value")
        result = attention(
            _by_head(q, q_num_heads, "Q", "q_num_heads"),
            keys,
            values,
            None if attn_mask is None else _library_mask(attn_mask, keys.shape[2]),
            is_causal=bool(is_causal),
            q_offset=None if past_key is None else past_key.shape[2],
            nonpad_kv_seqlen=nonpad_kv_seqlen,
            left_window_size=left_window_size,
            right_window_size=right_window_size,
            scale=scale,
            softcap=softcap,
            return_scores=score_kind if wants_scores else None,
            precision="wide",
        )
        y, *scores = result if wants_scores else (result,)
        if q.ndim == 3:
            y = y.swapaxes(1, 2).reshape(*q.shape[:2], y.shape[1] * y.shape[3])
        return (y, keys, values, *scores)[: len(self.output)]


def _by_head(x: Array, heads: int | None, name: str, attribute: str) -> Array:
    """[batch, heads, tokens, dim], from that or from [batch, tokens, heads * dim]."""
    if x.ndim == 4:
        if heads not in (None, x.shape[1]):
            raise ValueError(f"{attribute} is {heads}, but {name} has {x.shape[1]} heads")
        return x
    if heads is None or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{attribute} must be given and divide the {x.shape[2]} channels of {name}, not {heads}")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _after(past: Array | None, new: Array, name: str) -> Array:
    if past is None:
        return new
    if past.ndim != 4 or (*past.shape[:2], past.shape[3]) != (*new.shape[:2], new.shape[3]):
        raise ValueError(f"{name} must be [{new.shape[0]}, {new.shape[1]}, tokens, {new.shape[3]}], not {past.shape}")
    if past.dtype != new.dtype:
        raise TypeError(f"{name} must be {new.dtype}, as the new tokens are, not {past.dtype}")
    return np.concatenate([past, new], axis=2)


def _library_mask(mask: Array, keys: int) -> Array:
    """ONNX allows two things that `attention` refuses: integer biases, and a last dimension of 1, which it pads."""
    if mask.dtype.kind in "iu":
        mask = mask.astype(np.float64)
    if mask.shape[-1:] == (1,) and keys > 1:
        return np.concatenate([mask, np.full_like(mask, False if mask.dtype == bool else -np.inf)], axis=-1)
    return mask
