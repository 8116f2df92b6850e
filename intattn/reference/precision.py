"""Which rows leave int8. A noisy one always does. A suspect one is measured at `auto`, and mostly not at `careful`."""

from typing import NamedTuple

import numpy as np

from ..backend import EXPONENT_LIMIT, STEP_BIAS, Array, Pair
from .attention import logits_of
from .base import Row, bit_length, floor_shift, kernel, land, peak_of
from .softmax import exponentials

KEY_SPIKE_STEPS, QUERY_SPIKE_STEPS = 64, 48  # a one-hot vector's peak is over 112 steps
SPIKE = 1 << 30  # a flag on a peak, which is packed like a step
PEAK_PRODUCT_LIMIT = 10  # doublings; each side's roundings can add up to 1/226 of the product
LARGE_LOGIT = 16 << 12  # a vector's roundings can change its length, and so its scores, by 1/150
MOVED_SHARE = 25  # a row is wrong once one part in this many of its probability has moved


class Keys(NamedTuple):
    """As they were read from floats: 30-bit codes, and the exponents of their grids."""

    codes: Array
    grids: Array


class Choice(NamedTuple):
    """How a call on whole tensors chooses the rows that it serves wide."""

    wide_rows: Array
    floats: Keys | None  # by slot and head, for `careful` alone


@kernel
def is_noisy(mantissa: int, exponent: int, width: int) -> bool:
    """On the product of two steps: its square times the width reaches 2^-14, about 0.1 nat of noise."""
    return bit_length(mantissa * mantissa * width) + 2 * exponent > -14


@kernel
def flagged_peak(codes: Array, scale: Pair, step: Pair, spike_steps: int) -> int:
    """The leading 15 bits of the largest magnitude, their exponent, and whether that makes the vector a spike."""
    if step == (1, -EXPONENT_LIMIT):  # it was quantised to zeros
        return 0
    size = peak_of(codes) * scale[0]
    drop = bit_length(size) - 15
    mantissa, exponent = size >> drop, scale[1] + drop
    spike = mantissa >> (step[1] - exponent) >= spike_steps * step[0]
    return SPIKE * spike | exponent + STEP_BIAS << 16 | mantissa


def query_peak(query: Row, step: Pair) -> int:
    stands_alone = (4 * np.abs(query[0]) > peak_of(query[0])).sum() == 1
    return int(flagged_peak(*query, step, QUERY_SPIKE_STEPS) | SPIKE * stands_alone)


@kernel
def roundings_may_add_up(peak: int, key_peaks: Array) -> bool:
    """A spike rotates into nearly equal magnitudes, which all round the same way."""
    for key_peak in key_peaks:
        exponent = (peak >> 16 & 0x3FF) + (key_peak >> 16 & 0x3FF) - 2 * STEP_BIAS
        product = floor_shift((peak & 0xFFFF) * (key_peak & 0xFFFF), max(-exponent, 0))
        if (peak | key_peak) & SPIKE and product >= PEAK_PRODUCT_LIMIT:
            return True
    return False


def exact_logits(query: Row, keys: Keys) -> Array:
    """From the query at 23 bits and the keys at 30, for a head of one block."""
    codes, grid = land(*query, 23)
    return logits_of(keys.codes @ codes, np.ones_like(keys.grids), keys.grids + grid, False)


def shares(gaps: Array, total: Pair) -> Array:
    """Probabilities in Q61, as `auto` measures them."""
    return exponentials(gaps, False) * (2**61 // total[0] >> total[1])


def moves_softmax(rounded: Array, exact: Array, bits: int) -> bool:
    """Between two rows of probabilities with that many bits after the point."""
    return int(np.abs(rounded - exact).sum()) >= 2**bits // MOVED_SHARE
