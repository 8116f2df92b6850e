"""Drawing a token from logits. docs/generation.md specifies it."""

import numpy as np

from ..backend import Array, DrawRule, Pair
from .softmax import exponentials, score_gaps


def token_weights(logits: Array, scale: Pair) -> Array:
    return exponentials(score_gaps(logits.astype(np.int64), scale, True), True)


def choose(logits: Array, rule: DrawRule, bits: int) -> int:
    ids = np.sort(_falling(logits)[: rule.top_k or None])
    weights = token_weights(logits[ids], rule.scale).astype(np.int64)
    needed = -(-int(weights.sum()) * rule.top_p >> 30)
    ranked = _falling(weights)
    kept = np.sort(ranked[: weights[ranked].cumsum().searchsorted(needed) + 1])
    kept = kept[weights[kept] >= rule.min_weight]
    sums = weights[kept].cumsum()
    return int(ids[kept[sums.searchsorted(bits * int(sums[-1]) >> 64, "right")]])


def _falling(values: Array) -> Array:
    """Indices by falling value. Lower ones win ties."""
    return np.argsort(-values.astype(np.int64), kind="stable")
