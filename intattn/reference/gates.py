"""Gates of one number each, as scales, so that a tiny one keeps its digits. Their inputs are in Q16."""

from .base import Pair, floor_shift, kernel, make_scale, power_of_two, rnd_shift, scale_add, scale_div, scale_mul
from .softmax import LOG2E, polynomial_exp

FARTHEST_HALVING = 128


@kernel
def size_of_q16(x: int) -> Pair:
    return make_scale(max(abs(x), 1), -16)


@kernel
def exp_of_minus(x: Pair) -> Pair:
    mantissa, exponent = scale_mul(x, LOG2E)
    gap = FARTHEST_HALVING << 30 if exponent > -24 else rnd_shift(mantissa, -exponent - 30)
    return make_scale(polynomial_exp(gap, 30), -30 - (gap >> 30))


@kernel
def sigmoid(x: int) -> Pair:
    small, one = exp_of_minus(size_of_q16(x)), power_of_two(0)
    return scale_div(small if x < 0 else one, scale_add(one, small))


@kernel
def softplus(x: int) -> Pair:
    """max(x, 0) + ln(1 + t), where the logarithm is 2 atanh z, and z = t / (2 + t) is at most a third."""
    small = exp_of_minus(size_of_q16(x))
    z = scale_div(small, scale_add(power_of_two(1), small))
    square, series = floor_shift(z[0] * z[0], -2 * z[1] - 30), 0
    for odd in range(9, 0, -2):
        series = (1 << 30) // odd + (series * square >> 30)
    logarithm = scale_mul(z, make_scale(series, -29))
    return scale_add(logarithm, size_of_q16(x)) if x > 0 else logarithm


@kernel
def decay_of(step: int, rate_log: int) -> Pair:
    """exp(-exp(rate_log) * softplus(step))"""
    small = exp_of_minus(size_of_q16(rate_log))
    return exp_of_minus(scale_mul(softplus(step), small) if rate_log < 0 else scale_div(softplus(step), small))
