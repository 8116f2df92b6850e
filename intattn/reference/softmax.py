"""S4: exponentials, weights scaled by mass, and the softcap. Logits count in powers of two, not in nats."""

import numpy as np

from .. import fixed
from .base import Array, Pair, bit_length, floor_shift, kernel, rescale, rnd_shift, scale_mul

LOG2E = (fixed.LOG2E_Q30, -30)
FAR = 1024  # a key this many halvings below the best has no weight, whatever its value's scale

_TABLE = np.array(fixed.exp_table(), np.int64)
_DROP = fixed.EXP_DROP_Q16
_POLYNOMIAL = np.array(fixed.exp_polynomial(), np.int64)
_SOFTCAP = np.array(fixed.softcap_table(), np.int64)


@kernel
def logit_bits(wide: bool) -> int:
    return 20 if wide else 12


@kernel
def polynomial_exp(gap: int, bits: int) -> int:
    """2^-f in Q30, where f is the gap's lowest `bits`, as a fraction."""
    fraction, value = gap & (1 << bits) - 1, _POLYNOMIAL[5]
    for i in range(4, -1, -1):
        value = _POLYNOMIAL[i] - (value * fraction >> bits)
    return value


@kernel
def exp_mantissa(gap: int, wide: bool) -> int:
    """2^-f in Q30, for the fraction f of a gap."""
    if wide:
        return polynomial_exp(gap, 20)
    entry = _TABLE[gap >> 8 & 15]
    return (entry - (entry * ((gap & 255) * _DROP >> 8) >> 16)) << 16


@kernel
def exponentials(gaps: Array, wide: bool) -> Array:
    """2^-gap in Q30."""
    out = np.empty(len(gaps), np.int64)
    for j in range(len(gaps)):
        out[j] = floor_shift(exp_mantissa(gaps[j], wide), gaps[j] >> logit_bits(wide))
    return out


@kernel
def mass_shift(amounts: Array) -> int:
    """The right shift that brings the sum under 2^S, with S = 15 + max(0, ceil(log2 n) - 4)."""
    count = np.count_nonzero(amounts)
    return max(bit_length(amounts.sum()) - 15 - max(bit_length(count - 1) - 4, 0), 0)


@kernel
def score_gaps(scores: Array, scale: Pair, wide: bool) -> Array:
    """How far each score * scale (in nats) lies below the largest, as a logit."""
    mantissa, exponent = scale_mul(scale, LOG2E)
    far, shift = FAR << logit_bits(wide), -exponent - logit_bits(wide)
    gaps = np.empty(len(scores), np.int64)
    best = scores.max()
    for j in range(len(scores)):
        distance = best - scores[j]  # wraps past 2^63, so its halves are read as unsigned
        low = (distance & 0xFFFFFFFF) * mantissa
        high = (distance >> 32 & 0xFFFFFFFF) * mantissa + (low >> 32)
        if shift >= 32:
            gaps[j] = min(floor_shift(high, shift - 32), far)
        elif high >> 31 != 0:
            gaps[j] = far
        else:
            gaps[j] = min((high << 32 | low & 0xFFFFFFFF) >> max(shift, 0), far)
    return gaps


@kernel
def softmax(scores: Array, scale: Pair) -> Array:
    amounts = exponentials(score_gaps(scores, scale, False), False)
    return rescale(amounts, 1, mass_shift(amounts))


@kernel
def softcap(logits: Array, cap: int) -> Array:
    """cap * tanh(logits / cap), by quadratic interpolation. The cap is in the logits' units."""
    reach = 12 * cap
    drop = max(bit_length(reach) - 32, 0)
    inverse = (12 << 56) // (reach >> drop)
    out = np.empty(len(logits), np.int64)
    for j in range(len(logits)):
        size = min(abs(logits[j]), reach)
        x = (size >> drop) * inverse >> 32  # size / cap in Q24
        i, f = x >> 18, x & 0x3FFFF
        slope, bend = _SOFTCAP[i + 1] - _SOFTCAP[i], _SOFTCAP[i + 2] - 2 * _SOFTCAP[i + 1] + _SOFTCAP[i]
        loss = _SOFTCAP[i] + (f * (slope + ((f - (1 << 18)) * bend >> 19)) >> 18)
        size -= ((size >> drop) * loss >> 30) << drop
        out[j] = size if logits[j] >= 0 else -size
    return out


@kernel
def cap_in_units(cap: Pair, bits: int) -> int:
    return max(rnd_shift(cap[0], -cap[1] - bits), 1)
