"""S2: the weighted sum of values."""

import numpy as np

from .base import Array, kernel
from .score import top_byte


@kernel
def prob_v(weights: Array, values: Array) -> Array:
    out = np.zeros(values.shape[1], np.int64)
    for j in range(len(weights)):
        for d in range(len(out)):
            out[d] += weights[j] * values[j, d]
    return out


@kernel
def wide_prob_v(weights: Array, fraction_bits: int, values: Array) -> Array:
    """The weights' low `fraction_bits` meet only each value's top byte."""
    fractions = weights & ((1 << fraction_bits) - 1)
    return prob_v(weights >> fraction_bits, values) + (prob_v(fractions, top_byte(values)) << (16 - fraction_bits))
