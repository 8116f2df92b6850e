/* An encoder's steps between products: see docs/arithmetic-encoder.md. Every row stays within 2^30, and its grid
 * follows from that bound, so that no sum needs a pass to find a peak. */
#pragma once
#include "base.h"

INLINE int grid_of(row on_grid) { return on_grid.scale.exponent + 30; }
INLINE int drop_between(int grid, int coarser) { return (int)min64(coarser - grid, 31); }

/* A product's row plus its bias. */
typedef struct {
    row y, bias;
    int grid, y_drop, bias_drop;
} biased_row;

INLINE biased_row plan_bias(row y, row bias, int finest_grid) {
    const int y_grid = y.scale.exponent + 32, grid = (int)max64(max64(y_grid, grid_of(bias) + 2), finest_grid);
    return (biased_row){y, bias, grid, drop_between(y_grid, grid), drop_between(grid_of(bias), grid)};
}

INLINE vi32 v_biased(biased_row sum, int64_t i, int64_t left) {
    vi32 y = v_mul_high_signed(v_load_upto(sum.y.codes + i, left), v_splat(sum.y.scale.mantissa));
    return v_shift_all(y, sum.y_drop) + v_shift_all(v_load_upto(sum.bias.codes + i, left), sum.bias_drop);
}

static scale add_bias(int32_t *out, row y, row bias, row stream, int64_t width) {
    const biased_row sum = plan_bias(y, bias, stream.codes ? grid_of(stream) + 2 : INT32_MIN);
    if (!stream.codes) {
        for (int64_t i = 0; i < width; i += LANES) v_store_upto(out + i, v_biased(sum, i, width - i), width - i);
        return power_of_two(sum.grid);
    }
    const int drop = drop_between(grid_of(stream), sum.grid);
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 before = v_shift_all(v_load_upto(stream.codes + i, width - i), drop);
        v_store_upto(out + i, before + v_biased(sum, i, width - i), width - i);
    }
    return power_of_two(sum.grid);
}

/* ---- LayerNorm ---- */

/* x less its mean, lifted to 31 bits. Returns the lift, or -1 if the row is constant. */
static int centre(int32_t *out, const int32_t *x, int64_t width) {
    int32_t low = x[0], high = x[0];
    int64_t total = 0;
    for (int64_t i = 0; i < width; i++) {
        low = x[i] < low ? x[i] : low;
        high = x[i] > high ? x[i] : high;
        total += x[i];
    }
    if (low == high) return -1;
    const int32_t mean = (int32_t)(low + (total - low * width) / width);
    const int lift = 31 - bit_length((uint64_t)max64((int64_t)high - mean, (int64_t)mean - low));
    for (int64_t i = 0; i < width; i++) out[i] = (int32_t)(((uint32_t)x[i] - (uint32_t)mean) << lift);
    return lift;
}

static scale layer_norm(int32_t *out, row x, row gain, row bias, scale eps, int64_t width) {
    const int lift = centre(out, x.codes, width);
    if (lift < 0) {
        memcpy(out, bias.codes, width * sizeof *out);
        return bias.scale;
    }
    int64_t squares = 0;
    for (int64_t i = 0; i < width; i++) squares += (int64_t)(out[i] >> 8) * (out[i] >> 8);
    const int centred_grid = grid_of(x) - lift;
    const scale variance = scale_div(make_scale(squares, 2 * centred_grid + 16), make_scale(width, 0));
    const scale factor = scale_inverse(scale_sqrt(eps.mantissa ? scale_add(variance, eps) : variance));

    const int gained_grid = centred_grid + factor.exponent + grid_of(gain) + 64;
    const int grid = (int)max64(gained_grid, grid_of(bias) + 1);
    const int drop = drop_between(gained_grid, grid), bias_drop = drop_between(grid_of(bias), grid);
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 unit = v_mul_high_signed(v_load_upto(out + i, width - i), v_splat(factor.mantissa));
        vi32 gained = v_shift_all(v_mul_high_signed(unit, v_load_upto(gain.codes + i, width - i)), drop);
        v_store_upto(out + i, gained + v_shift_all(v_load_upto(bias.codes + i, width - i), bias_drop), width - i);
    }
    return power_of_two(grid);
}

/* ---- GELU ---- */

/* The normal distribution's tail in Q16, at sizes in Q13: the eighth power of a quartic. */
INLINE vu16 v_normal_tail(vu16 size) {
    vu16 x = GELU_ROOT[3] + v_mul_high16(size, (vu16){0} + GELU_ROOT[4]);
    x = GELU_ROOT[2] - v_mul_high16(size, x);
    x = GELU_ROOT[1] + v_mul_high16(size, x);
    x = v_mul_high16(size, x + x);
    x = GELU_ROOT[0] - (x + x);
    UNROLLED for (int i = 0; i < 3; i++) x = v_mul_high16(x, x);
    return x;
}

INLINE vu32 v_gelu_size(vi32 x, int grid, const bool coarse) {
    const vi32 reach = v_splat(GELU_REACH);
    if (!coarse) return (vu32)v_min(v_shift_all((vi32)v_abs(x), drop_between(grid, -13)), reach);
    return (vu32)v_min((vi32)v_shift_all_left((vu32)v_min((vi32)v_abs(x), reach), (int)min64(grid + 13, 15)), reach);
}

INLINE vi32 v_gelu(vi32 x, vu32 tail_q32) { return v_max(x, v_splat(0)) - (vi32)v_mul_high(v_abs(x), tail_q32); }

/* Two vectors, which share the 16-bit lanes of the tail. */
INLINE void gelu_pair(int32_t *out, biased_row sum, int64_t i, int64_t left, const bool coarse) {
    const vi32 first = v_biased(sum, i, left);
    const vi32 second = left > LANES ? v_biased(sum, i + LANES, left - LANES) : v_splat(0);
    const vu32 sizes = v_low_halves(v_gelu_size(first, sum.grid, coarse), v_gelu_size(second, sum.grid, coarse));
    const vu32 tails = (vu32)v_normal_tail((vu16)sizes);
    v_store_upto(out + i, v_gelu(first, tails << 16), left);
    if (left > LANES) v_store_upto(out + i + LANES, v_gelu(second, tails & 0xFFFF0000), left - LANES);
}

static scale gelu(int32_t *out, row y, row bias, int64_t width) {
    const biased_row sum = plan_bias(y, bias, INT32_MIN);
    int64_t i = 0;
    for (; sum.grid <= -13 && i + 2 * LANES <= width; i += 2 * LANES) gelu_pair(out, sum, i, 2 * LANES, false);
    for (; i < width; i += 2 * LANES) gelu_pair(out, sum, i, width - i, sum.grid > -13);
    return power_of_two(sum.grid);
}
