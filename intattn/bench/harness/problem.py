"""One attention call, as every contestant is given it, and its true result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...backend import Array

Operands = tuple[Array, Array, Array]  # q, k and v as [batch, heads, tokens, dim]
CHECKED_QUERIES = 64  # of each head: all of a long call's, in float64, would take longer than its race


class Problem(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array | None = None  # bool, or a float bias; of four axes, which broadcast to [batch, heads, queries, keys]
    causal: bool = False  # only with as many queries as keys
    softcap: float = 0.0
    window: int = -1  # the keys that a causal query sees before its own

    def options(self) -> dict[str, Any]:
        """For `intattn.attention`."""
        return {
            "attn_mask": self.mask,
            "is_causal": self.causal,
            "softcap": self.softcap,
            "left_window_size": self.window,
        }

    def needs_bias(self) -> bool:
        """Whether a library's causal flag is too little to say which keys count."""
        return self.mask is not None or self.window >= 0

    def bias(self) -> Array:
        """The mask and all that is hidden, as float32 to add to the scores. It broadcasts as a mask does."""
        bias, hidden = np.zeros((1, 1, 1, 1), np.float32), np.float32(-np.inf)
        if self.mask is not None:
            bias = np.where(self.mask, bias, hidden) if self.mask.dtype == bool else self.mask
        if self.causal:
            shown = np.tri(self.q.shape[2], dtype=bool)
            if self.window >= 0:
                shown &= ~np.tri(len(shown), k=-self.window - 1, dtype=bool)
            bias = np.where(shown, bias, hidden)
        return bias

    def multiply_adds(self) -> int:
        """Of both products, over the keys that are seen."""
        bias = self.bias()
        scores = self.q[..., 0].size * self.k.shape[2] * np.count_nonzero(bias > -np.inf) // bias.size
        return int(scores * (self.k.shape[3] + self.v.shape[3]))

    def error_meter(self) -> Callable[[Array], float]:
        """Gives a result's distance from the float64 one, over that one's norm, on evenly spaced queries."""
        batch, heads, queries, dim = self.q.shape
        count, kv_heads, keys = min(queries, CHECKED_QUERIES), *self.k.shape[1:3]
        rows = (2 * np.arange(count) + 1) * queries // (2 * count)
        grouped = self.q[:, :, rows].astype(float).reshape(batch, kv_heads, -1, dim)
        scores = (grouped @ self.k.swapaxes(2, 3)).reshape(batch, heads, count, keys) / np.sqrt(dim)
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        scores += np.broadcast_to(self.bias(), (batch, heads, queries, keys))[:, :, rows]
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        weights /= weights.sum(axis=3, keepdims=True)
        expected = (weights.reshape(batch, kv_heads, -1, keys) @ self.v).reshape(batch, heads, count, dim)

        def error(result: Array) -> float:
            found = result.reshape(self.q.shape)[:, :, rows].astype(float)
            return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))

        return error


def random_operands(heads: int, kv_heads: int, dim: int, queries: int, keys: int, batch: int = 1) -> Operands:
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, batch, kv_heads, keys, dim), np.float32)
    return rng.standard_normal((batch, heads, queries, dim), np.float32), k, v
