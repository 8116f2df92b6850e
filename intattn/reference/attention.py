"""One row of attention: a query against the keys that it can see."""

import numpy as np

from .. import fixed
from ..backend import EXPONENT_LIMIT
from .base import (
    Array,
    Pair,
    bit_length,
    floor_shift,
    kernel,
    land,
    make_scale,
    peak_of,
    power_of_two,
    rescale,
    rnd_shift,
    scale_div,
)
from .prob_v import prob_v, wide_prob_v
from .requant import quantise
from .rotate import flip, hadamard, head_block, padded
from .softmax import FAR, exp_mantissa, exponentials, logit_bits, mass_shift

KEY_BITS = 4  # of a query's or key's step, so that dot * step * step fits 32 bits
VALUE_BITS = 15

_LOG2E_Q30 = fixed.LOG2E_Q30
_LN2_Q31 = fixed.LN2_Q31


@kernel
def quantise_head(x: Array, scale: Pair, step_bits: int, wide: bool, rotated: bool) -> tuple[Array, int, int]:
    """Codes padded to a multiple of 16, and their step as a short mantissa and an exponent."""
    codes, exponent = land(padded(x, 16), scale, 22 if wide else 23)
    mantissa = 1
    if not wide and peak_of(codes) > 0:
        if rotated:
            codes = hadamard(flip(codes, 0), head_block(len(codes)))
        needed = (peak_of(codes) + 126) // 127
        shift = bit_length(needed) - step_bits
        mantissa = (needed + (1 << shift) - 1) >> shift
        codes = quantise(codes, 127 * mantissa << shift, 127)
        carry = mantissa >> step_bits
        mantissa, exponent = mantissa >> carry, exponent + shift + carry
    if peak_of(codes) == 0 or exponent < -EXPONENT_LIMIT:
        return np.zeros_like(codes), 1, -EXPONENT_LIMIT
    return codes, mantissa, min(exponent, EXPONENT_LIMIT)


@kernel
def logits_of(dots: Array, mantissas: Array, exponents: Array, wide: bool) -> Array:
    """floor(dot * mantissa * 2^exponent) in the logit format, saturated at 2^36."""
    bits = logit_bits(wide)
    out = np.empty(len(dots), np.int64)
    for j in range(len(dots)):
        product, shift = dots[j] * mantissas[j], exponents[j] + bits
        if shift <= 0:
            out[j] = floor_shift(product, -shift)
        else:
            shift = min(shift, 36 + bits)
            bound = 1 << (36 + bits - shift)
            out[j] = min(max(product, -bound), bound) << shift
    return out


@kernel
def nats_to_logit(nats: int, wide: bool) -> int:
    """From Q24 nats, whose magnitude is cut to 2^24 nats, rounding toward zero."""
    size = min(abs(nats), 1 << 48)
    size = ((size >> 16) * _LOG2E_Q30 + ((size & 0xFFFF) * _LOG2E_Q30 >> 16)) >> (38 - logit_bits(wide))
    return size if nats >= 0 else -size


@kernel
def biased(logits: Array, nats: Array, wide: bool) -> Array:
    out = logits.copy()
    for j in range(len(out)):
        out[j] += nats_to_logit(nats[j], wide)
    return out


@kernel
def logits_to_nats(logits: Array, wide: bool) -> Array:
    """To Q24 nats, rounding down."""
    lifted = logits << (24 - logit_bits(wide))
    return (lifted >> 31) * _LN2_Q31 + ((lifted & 0x7FFFFFFF) * _LN2_Q31 >> 31)


@kernel
def gaps_of(logits: Array, wide: bool) -> Array:
    return np.minimum(logits.max() - logits, FAR << logit_bits(wide))


@kernel
def denominator(gaps: Array, sink_gaps: Array, wide: bool) -> Pair:
    """The sum of the Q30 exponentials. A sink's gap is negative where it beats every key."""
    total, lift = exponentials(gaps, wide).sum(), 0
    for gap in sink_gaps:
        whole = gap >> logit_bits(wide)
        lift = min(max(-whole, 0), FAR)
        total = floor_shift(total, lift) + floor_shift(exp_mantissa(gap, wide), max(whole, 0))
    return make_scale(total, lift)


@kernel
def probabilities(gaps: Array, total: Pair, wide: bool) -> Array:
    """In Q60."""
    mantissa, exponent = scale_div(power_of_two(0), total)
    out = np.empty(len(gaps), np.int64)
    for j in range(len(gaps)):
        out[j] = rnd_shift(exp_mantissa(gaps[j], wide) * mantissa, (gaps[j] >> logit_bits(wide)) - exponent - 60)
    return out


@kernel
def mix(gaps: Array, total: Pair, values: Array, mantissas: Array, exponents: Array, wide: bool) -> tuple[Array, Pair]:
    """The output row. Each exponential takes on its value's step, and the division comes last."""
    orders = exponents - (gaps >> logit_bits(wide))
    top = orders.max()
    amounts = np.empty(len(gaps), np.int64)
    for j in range(len(gaps)):
        mantissa = exp_mantissa(gaps[j], wide)
        amounts[j] = floor_shift(mantissa if wide else (mantissa >> 16) * mantissas[j], top - orders[j])
    shift = mass_shift(amounts)
    if wide:
        fraction_bits = min(shift, 15)
        sums = wide_prob_v(rescale(amounts, 1, shift - fraction_bits), fraction_bits, values)
    else:
        sums = prob_v(rescale(amounts, 1, shift), values)
    drop = bit_length(peak_of(sums)) - (30 if wide else 23)
    codes, exponent = rescale(sums, 1, drop), top + shift + drop
    if not wide:
        block = head_block(len(codes))
        codes = flip(hadamard(codes, block), 0)
        exponent += 16 - (bit_length(block) - 1)
    return codes, scale_div(power_of_two(exponent), total)
