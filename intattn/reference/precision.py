"""Which rows leave int8: `auto`'s rule, and the one that `careful` adds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..backend import EXPONENT_LIMIT, Array, Pair
from .attention import logits_of
from .base import Row, bit_length, floor_shift, kernel, land, peak_of

KEY_SPIKE_STEPS, QUERY_SPIKE_STEPS = 64, 48  # a one-hot vector's peak is over 112 steps
PEAK_PRODUCT_LIMIT = 10  # doublings; each side's roundings can add up to 1/226 of the product
MOVED_LIMIT = 2**60 // 25  # of probability, in Q60


class Keys(NamedTuple):
    """As they were read from floats: 30-bit codes, and the exponents of their grids."""

    codes: Array
    grids: Array


@dataclass
class Choice:
    """One call's choice of rows. At `auto`, a row that meets only `careful`'s rule stays on int8, and is noted."""

    careful: bool
    keys: Keys  # by slot and head
    wide_rows: Array
    careful_differs: bool = False


@kernel
def is_noisy(mantissa: int, exponent: int, width: int) -> bool:
    """`auto`'s rule, on the product of two steps: its square times the width reaches 2^-14, about 0.1 nat of noise."""
    return bit_length(mantissa * mantissa * width) + 2 * exponent > -14


@kernel
def _peak(codes: Array, scale: Pair, step: Pair, spike_steps: int) -> tuple[int, int, bool]:
    """The leading 15 bits of the largest magnitude, their exponent, and whether that makes the vector a spike."""
    if step == (1, -EXPONENT_LIMIT):  # it was quantised to zeros
        return 0, 0, False
    size = peak_of(codes) * scale[0]
    drop = bit_length(size) - 15
    mantissa, exponent = size >> drop, scale[1] + drop
    return mantissa, exponent, mantissa >> (step[1] - exponent) >= spike_steps * step[0]


@kernel
def roundings_may_add_up(query: Row, step: Pair, keys: Keys, mantissas: Array, exponents: Array) -> bool:
    """A spike rotates into nearly equal magnitudes, which all round the same way. The arrays hold the keys' steps."""
    peak, exponent, spike = _peak(query[0], query[1], step, QUERY_SPIKE_STEPS)
    spike |= (4 * np.abs(query[0]) > peak_of(query[0])).sum() == 1  # one code stands alone
    for j in range(len(mantissas)):
        scale = 1 << 30, keys.grids[j] - 30
        key_peak, key_exponent, key_spike = _peak(keys.codes[j], scale, (mantissas[j], exponents[j]), KEY_SPIKE_STEPS)
        product = floor_shift(peak * key_peak, max(-exponent - key_exponent, 0))
        if (spike or key_spike) and product >= PEAK_PRODUCT_LIMIT:
            return True
    return False


def exact_logits(query: Row, keys: Keys) -> Array:
    """From the query at 23 bits and the keys at 30, for a head of one block."""
    codes, grid = land(*query, 23)
    return logits_of(keys.codes @ codes, np.ones_like(keys.grids), keys.grids + grid, False)


def moves_softmax(rounded: Array, exact: Array) -> bool:
    """Between two rows of probabilities."""
    return int(np.abs(rounded - exact).sum()) >= MOVED_LIMIT
