"""From a classifier's logits to float32 probabilities, in integers. docs/arithmetic-encoders.md specifies them."""

from fractions import Fraction

import numpy as np

from ... import fixed, floats
from ...backend import Array, Backend, Rows

_SIGMOID_REACH = 128  # past which a float32 holds only 0 or 1
_LOGIT_BITS, _SHARE_BITS = 16, 30
_MOST_LOGIT = 1 << 29  # so that any two differ by 2^30 at most


def exact_sigmoids(logits: Rows) -> Rows:
    """Of one logit a row. It is slow, but keeps the order of scores that are far below zero."""
    shares = []
    for (code,), (_, exponent) in zip(logits.codes.tolist(), logits.scales.tolist(), strict=True):
        logit = min(max(code * Fraction(2) ** (exponent + 30), -_SIGMOID_REACH), _SIGMOID_REACH)
        shares.append(fixed.scale_pair(1 / (1 + fixed.exp(Fraction(-logit)))))
    codes, grids = [[code] for code, _ in shares], [(1 << 30, exponent - 30) for _, exponent in shares]
    return Rows(np.array(codes, np.int32), np.array(grids, np.int32))


def softmax(backend: Backend, logits: Rows) -> Rows:
    nats = _nats(logits)
    weights = _weights(backend, nats - nats.max(axis=1, keepdims=True))
    return _shares(weights, weights.sum(axis=1, keepdims=True))


def sigmoids(backend: Backend, logits: Rows) -> Rows:
    """Each is the softmax of its logit and 0."""
    nats = _nats(logits)
    own, other = _weights(backend, np.array([np.minimum(nats, 0), np.minimum(-nats, 0)]))
    return _shares(own, own + other)


def _nats(logits: Rows) -> Array:
    codes, shifts = logits.codes.astype(np.int64), -_LOGIT_BITS - 30 - logits.scales[:, 1:].astype(np.int64)
    return np.sign(codes) * np.minimum(floats.rnd_shift(np.abs(codes), np.maximum(shifts, -30)), _MOST_LOGIT)


def _weights(backend: Backend, gaps: Array) -> Array:
    """exp of each, in one call: the kernel subtracts the largest, which is 0."""
    weights, _ = backend.token_weights(gaps.ravel(), fixed.scale_pair(Fraction(1, 1 << _LOGIT_BITS)))
    return weights.astype(np.int64).reshape(gaps.shape)


def _shares(weights: Array, totals: Array) -> Rows:
    codes = ((weights << _SHARE_BITS) + totals // 2) // totals
    return Rows(codes.astype(np.int32), np.array([(1 << 30, -30 - _SHARE_BITS)] * len(codes), np.int32))
