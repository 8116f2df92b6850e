"""S5: scores of one query against many keys."""

import numpy as np

from .base import Array, kernel


@kernel
def q31_scores(q: Array, keys: Array, ratios: Array) -> Array:
    """rnd(sum(q * k * ratios) / 2^31), with the sum held as whole units and a remainder."""
    out = np.empty(len(keys), np.int64)
    for j in range(len(keys)):
        whole, rest = 0, 0
        for d in range(len(q)):
            product = q[d] * np.int64(keys[j, d])
            whole += product * (ratios[d] >> 31)
            rest += product * (ratios[d] & 0x7FFFFFFF)
        whole, rest = whole + (rest >> 31), rest & 0x7FFFFFFF
        out[j] = whole + (rest > 1 << 30 or (rest == 1 << 30 and whole >= 0))
    return out


@kernel
def dots(q: Array, keys: Array) -> Array:
    out = np.zeros(len(keys), np.int64)
    for j in range(len(keys)):
        for d in range(len(q)):
            out[j] += q[d] * keys[j, d]
    return out


@kernel
def top_byte(codes: Array) -> Array:
    """The highest of a wide code's three signed bytes."""
    return (codes + 0x8080) >> 16


@kernel
def wide_dots(q: Array, keys: Array) -> Array:
    """q . k / 256, less the product of q's low byte with k's two low bytes, which is below the codes' own error."""
    high = (q + 128) >> 8
    return dots(high, keys) + (dots(q - (high << 8), top_byte(keys)) << 8)
