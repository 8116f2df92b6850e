"""One attention call, as every contestant is given it."""

from typing import Any, NamedTuple

import numpy as np

from ..backend import Array

Operands = tuple[Array, Array, Array]  # q, k and v as [batch, heads, tokens, dim]


class Problem(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array | None = None  # bool padding as [batch, 1, 1, keys], or a float bias as [1, heads, queries, keys]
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

    def bias(self) -> Array | None:
        """The mask and all that is hidden, as float32 [..., queries, keys] to add to the scores."""
        if self.mask is None and not self.causal:
            return None
        distance = np.arange(self.q.shape[2])[:, None] - np.arange(self.k.shape[2])
        shown = np.ones(distance.shape, bool)
        if self.causal:
            shown &= distance >= 0
        if self.window >= 0:
            shown &= distance <= self.window
        if self.mask is not None and self.mask.dtype != bool:
            return np.where(shown, self.mask, np.float32(-np.inf))
        if self.mask is not None:
            shown = shown & self.mask
        return np.where(shown, np.float32(0), np.float32(-np.inf))


def random_operands(heads: int, kv_heads: int, dim: int, queries: int, keys: int, batch: int = 1) -> Operands:
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, batch, kv_heads, keys, dim), np.float32)
    return rng.standard_normal((batch, heads, queries, dim), np.float32), k, v
