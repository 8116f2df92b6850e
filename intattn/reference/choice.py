"""Choosing by logits: a token, as docs/generation.md specifies, or a token's experts."""

import numpy as np

from ..backend import Array, DrawRule, Pair
from .base import make_scale, power_of_two, scale_div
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


def route(logits: Array, active: int, softmax_of_all: bool) -> tuple[Array, list[Pair]]:
    """From Q16 logits: the best experts, by rising number, and each one's share."""
    chosen, weights = np.sort(_falling(logits)[:active]), token_weights(logits, power_of_two(-16)).astype(np.int64)
    total = make_scale(int((weights if softmax_of_all else weights[chosen]).sum()), 0)
    return chosen, [scale_div(make_scale(max(weight, 1), 0), total) for weight in weights[chosen].tolist()]


def _falling(values: Array) -> Array:
    """Indices by falling value. Lower ones win ties."""
    return np.argsort(-values.astype(np.int64), kind="stable")
