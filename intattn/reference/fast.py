"""The kernels of the `fast` precision, for one row. docs/arithmetic-fast.md specifies them."""

import numpy as np

from .. import fixed
from ..backend import BAND, EXPONENT_LIMIT
from .base import Array, Pair, bit_length, floor_shift, kernel, land, peak_of, rescale
from .rotate import flip, hadamard, hadamard_stages, head_block, padded

LOGIT_BITS = 6
LANDED_BITS = 12
RESIDUAL_BITS = 12  # a residual counts 2^-12 of a step, since the codes can be a few steps off
LOG_BIAS = 1 << 15  # of a value's stored step
LEAST_LOG, GREATEST_LOG = -384, 400  # of a value's step, in doublings
FLOOR = -496 << LOGIT_BITS  # the least that a band's maxima can be
DITHERED_GAP = 5 << LOGIT_BITS  # past this a weight is under 8, and many that are equal must not all round alike

_EXP = np.array(fixed.byte_exp_table(), np.int64)
_DITHER = np.array(fixed.dither_table(), np.int64)
_LOGS = np.array(fixed.step_logs(), np.int64)
_RECIPROCALS = np.array(fixed.step_reciprocals(), np.int64)
_HALF_LOG2E_Q15 = fixed.HALF_LOG2E_Q15


@kernel
def mul_round(a: Array, b: Array | int) -> Array:
    return (a * b + (1 << 14)) >> 15


@kernel
def saturated(x: Array) -> Array:
    return np.minimum(np.maximum(x, -32768), 32767)


@kernel
def land_codes(x: Array) -> tuple[Array, int]:
    """A model's 32-bit codes as odd halves, and the doublings between their unit and that of 12-bit codes."""
    lift = 31 - bit_length((x ^ (x >> 63)).max())
    return (x << lift) >> 16 | 1, 19 - lift


@kernel
def _rotated(landed: Array) -> tuple[Array, int]:
    """With its signs already applied. Also returns the doublings that were dropped on the way, to fit 16 bits."""
    eights = head_block(len(landed)) // 8
    near = mul_round(hadamard(landed, 8), 32768 // eights - 1)  # ties that all rose would add up over many values
    return hadamard_stages(near, 8, 8 * eights), bit_length(eights) - 1


@kernel
def quantise(landed: Array, unit: Pair, is_value: bool) -> tuple[Array, int, int]:
    """Codes and a step. A value's step is its logarithm alone, which takes the mantissa's place."""
    rotated, dropped = _rotated(landed)
    short_unit = unit[0] >> 15
    needed = (max(peak_of(rotated) * short_unit, 1 << 22) + 126) // 127
    shift = bit_length(needed) - 4
    mantissa = ((needed - 1) >> shift) + 1
    mantissa, shift = mantissa >> (mantissa >> 4), shift + (mantissa >> 4)
    exponent = unit[1] + 15 + dropped + shift
    vanishes = peak_of(rotated) * short_unit == 0 or exponent < (LEAST_LOG - 3 if is_value else -EXPONENT_LIMIT)
    if vanishes:
        return np.zeros_like(rotated), (LEAST_LOG << LOGIT_BITS) + LOG_BIAS if is_value else 1, -EXPONENT_LIMIT
    factor = (short_unit * _RECIPROCALS[int(is_value), mantissa - 8] + (4 << shift)) >> (shift + 3)
    if is_value:
        factor -= factor % 16 == 0  # with which ties would be common, and all rise
        mantissa = (min(exponent + 3, GREATEST_LOG) << LOGIT_BITS) + _LOGS[mantissa - 8] + LOG_BIAS
    return mul_round(rotated, factor), mantissa, min(exponent, EXPONENT_LIMIT)


@kernel
def in_steps(x: Array, scale: Pair, step: Pair, bits: int) -> Array:
    """The vector, finely rotated, in units of 2^-bits of the step."""
    codes, grid = land(padded(x, 16), scale, 23)
    rotated = hadamard(flip(codes, 0), head_block(len(codes)))
    return rescale(rotated, 2**33 // step[0], 33 + step[1] - grid - bits)


@kernel
def logits_of(dots: Array, mantissas: Array, exponents: Array) -> Array:
    """From the products of both steps. They saturate at 128 doublings or more."""
    return mul_round(saturated(dots >> np.minimum(-14 - exponents, 31)), mantissas << 7)


@kernel
def shortened(logits: Array) -> Array:
    """From int8's Q12."""
    return saturated((logits + 32) >> 6)


@kernel
def biased(logits: Array, gaps: Array) -> Array:
    """The gaps are Q7 nats below the row's largest bias."""
    return saturated(logits + mul_round(saturated(gaps), -_HALF_LOG2E_Q15))


@kernel
def _exp(gap: int) -> int:
    return floor_shift(_EXP[gap & 63], gap >> LOGIT_BITS)


@kernel
def _whole_above(logit: int) -> int:
    return (logit + 63) & -64


@kernel
def _reciprocal(x: int) -> int:
    """Just under 2^29 / x, for x of 15 bits. It gains the exponential's 256 / 255."""
    estimate = 46261 - (x * 30840 >> 15)
    for _ in range(2):
        estimate = estimate * (((1 << 30) - x * estimate) >> 14) >> 15
    return estimate + (estimate >> 8)


@kernel
def _weigh_band(logits: Array, logs: Array, places: Array, values: Array) -> tuple[int, int, int, Array]:
    """Its best logit in whole doublings, its mass under that, its heaviest key's logarithm, and the weighted sum."""
    heft = saturated(logits + logs)
    best, top = _whole_above(max(logits.max(), FLOOR)), max(heft.max(), FLOOR)
    mass, sums = 0, np.zeros(values.shape[1], np.int64)
    for j in range(len(logits)):
        mass += _exp(best - logits[j]) >> 2
        rounding = _DITHER[places[j]] if top - heft[j] > DITHERED_GAP else 128
        sums += ((_exp(top - heft[j]) + rounding) >> 8) * values[j].astype(np.int64)
    return best, mass, top, sums


@kernel
def mix(logits: Array, positions: Array, values: Array, steps: Array, sinks: Array) -> tuple[Array, int]:
    """The output's codes and their exponent. `sinks` holds one Q12 logit, or none."""
    bands = []
    for band in np.unique(positions // BAND):
        first, end = np.searchsorted(positions, band * BAND), np.searchsorted(positions, (band + 1) * BAND)
        logs, places = steps[first:end] - LOG_BIAS, positions[first:end] % BAND
        bands.append(_weigh_band(logits[first:end], logs, places, values[first:end]))
    best, top = max([band[0] for band in bands]), _whole_above(max([band[2] for band in bands]))
    total = bound = lift = 0
    for band_best, mass, band_top, _ in bands:
        total += floor_shift(mass << 11, (best - band_best) >> LOGIT_BITS)
        bound += floor_shift(1 << 30, (top - band_top) >> LOGIT_BITS)
    for sink in sinks:
        gap = best - (sink >> 6)
        lift = min(max(-(gap >> LOGIT_BITS), 0), 1024)
        total = floor_shift(total, lift) + floor_shift(_EXP[gap & 63] << 9, max(gap >> LOGIT_BITS, 0))

    dropped, room = bit_length(total) - 15, bit_length(bound) - 30
    reciprocal = _reciprocal(total >> dropped)
    out = np.full(values.shape[1], 64, np.int64)
    for _, _, band_top, sums in bands:
        gap = top - band_top
        shift = (gap >> LOGIT_BITS) + room
        factor = (floor_shift(_EXP[gap & 63] * reciprocal, 20 + max(shift - 25, 0)) + 1) >> 1
        out += (sums * factor + (1 << min(shift, 25) >> 1)) >> min(shift, 25)
    block = head_block(len(out))
    exponent = room - dropped - lift + ((top - best) >> LOGIT_BITS) - (bit_length(block) - 1)
    return flip(hadamard(out >> 7, block), 0), exponent
