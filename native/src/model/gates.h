/* Gates of one number each, as scales, so that a tiny one keeps its digits. docs/arithmetic-recurrent.md specifies
 * them. */
#pragma once
#include "../fixed.h"

#define FARTHEST_HALVING 128

/* The size of a Q16 number, or for zero the least there is. */
INLINE scale size_of_q16(int64_t x) { return make_scale((uint64_t)max64((int64_t)magnitude(x), 1), -16); }

static inline scale exp_of_minus(scale x) {
    const scale halvings = scale_mul(x, LOG2E);
    const int64_t gap = halvings.exponent > -24 ? (int64_t)FARTHEST_HALVING << 30
                                                : rnd_shift(halvings.mantissa, -halvings.exponent - 30);
    return make_scale((uint64_t)polynomial_exp(gap, 30), -30 - (int)(gap >> 30));
}

static inline scale sigmoid(int64_t x_q16) {
    const scale small = exp_of_minus(size_of_q16(x_q16)), one = power_of_two(0);
    return scale_div(x_q16 < 0 ? small : one, scale_add(one, small));
}

/* max(x, 0) + ln(1 + t), where the logarithm is 2 atanh z, and z = t / (2 + t) is at most a third. */
static inline scale softplus(int64_t x_q16) {
    const scale small = exp_of_minus(size_of_q16(x_q16)), z = scale_div(small, scale_add(power_of_two(1), small));
    const int64_t square = floor_shift((int64_t)z.mantissa * z.mantissa, -2 * z.exponent - 30);
    int64_t series = 0;
    for (int odd = 9; odd > 0; odd -= 2) series = (1 << 30) / odd + (series * square >> 30);
    const scale logarithm = scale_mul(z, make_scale((uint64_t)series, -29));
    return x_q16 > 0 ? scale_add(logarithm, size_of_q16(x_q16)) : logarithm;
}

/* exp(-exp(rate_log) * softplus(step)) */
static inline scale decay_of(int64_t step_q16, int64_t rate_log_q16) {
    const scale small = exp_of_minus(size_of_q16(rate_log_q16)), step = softplus(step_q16);
    return exp_of_minus(rate_log_q16 < 0 ? scale_mul(step, small) : scale_div(step, small));
}
