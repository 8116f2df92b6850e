/* An encoder's steps between products: see docs/arithmetic.md. Every row stays within 2^30, and its grid
 * follows from that bound, so that a sum needs no pass to find a peak. */
#pragma once
#include "rotate.h"

#define VANISHING_GRID -2000 /* of a row of zeros, whose product then has no say in the grid of a sum */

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
    vi32 lows = v_splat(x[0]), highs = lows;
    lane_sum sum = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        add_lanes(&sum, (vu32)v_load_upto(x + i, width - i) + (1u << 30));
        /* Not the zeros past the end, which are no part of the row. */
        vi32 v = width < LANES ? v_select(v_iota() < (int32_t)width, v_load_upto(x, width), lows)
                               : v_load(x + min64(i, width - LANES));
        lows = v_min(lows, v);
        highs = v_max(highs, v);
    }
    const int64_t low = -v_largest(-lows), high = v_largest(highs);
    if (low == high) return -1;
    const int64_t total = total_of(sum) - (round_up(width, LANES) << 30), mean = low + (total - low * width) / width;
    const int lift = 31 - bit_length((uint64_t)max64(high - mean, mean - low));
    for (int64_t i = 0; i < width; i += LANES) {
        vu32 centred = (vu32)v_load_upto(x + i, width - i) - (uint32_t)mean;
        v_store_upto(out + i, (vi32)v_shift_all_left(centred, lift), width - i);
    }
    return lift;
}

static scale layer_norm(int32_t *out, row x, row gain, row bias, scale eps, int64_t width) {
    const int lift = centre(out, x.codes, width);
    if (lift < 0) {
        memcpy(out, bias.codes, width * sizeof *out);
        return bias.scale;
    }
    lane_sum squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 centred = v_load_upto(out + i, width - i);
        add_lanes(&squares, (vu32)v_madd(centred & ~0xFFFF, centred));
    }
    const int centred_grid = grid_of(x) - lift;
    const scale variance = scale_div(make_scale(total_of(squares), 2 * centred_grid + 32), make_scale(width, 0));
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

/* A pair of vectors shares 16-bit lanes. Several go stage by stage, so that their long chains of products overlap. */
#define GELU_PAIRS 4
#define GELU_RUN (2 * GELU_PAIRS * LANES)
#define EACH_PAIR(i) UNROLLED for (int i = 0; i < GELU_PAIRS; i++)

/* From sizes in Q13 to the normal distribution's tails in Q16: the eighth power of a quartic. */
INLINE void to_normal_tails(vu16 sizes[GELU_PAIRS]) {
    vu16 x[GELU_PAIRS];
    EACH_PAIR(i) x[i] = GELU_ROOT[3] + v_mul_high16(sizes[i], (vu16){0} + GELU_ROOT[4]);
    EACH_PAIR(i) x[i] = GELU_ROOT[2] - v_mul_high16(sizes[i], x[i]);
    EACH_PAIR(i) x[i] = GELU_ROOT[1] + v_mul_high16(sizes[i], x[i]);
    EACH_PAIR(i) x[i] = GELU_ROOT[0] - (v_mul_high16(sizes[i], x[i] << 1) << 1);
    EACH_PAIR(i) x[i] = v_mul_high16(x[i], x[i]);
    EACH_PAIR(i) x[i] = v_mul_high16(x[i], x[i]);
    EACH_PAIR(i) sizes[i] = v_mul_high16(x[i], x[i]);
}

INLINE vu32 v_gelu_size(vi32 x, int grid, const bool coarse) {
    const vi32 reach = v_splat(GELU_REACH);
    if (!coarse) return (vu32)v_min(v_shift_all((vi32)v_abs(x), drop_between(grid, -13)), reach);
    return (vu32)v_min((vi32)v_shift_all_left((vu32)v_min((vi32)v_abs(x), reach), (int)min64(grid + 13, 15)), reach);
}

INLINE vi32 v_gelu(vi32 x, vu32 tail_q32) { return v_max(x, v_splat(0)) - (vi32)v_mul_high(v_abs(x), tail_q32); }

INLINE void gelu_run(int32_t *out, biased_row sum, int64_t first, int64_t count, const bool coarse) {
    vi32 x[2 * GELU_PAIRS];
    vu16 tails[GELU_PAIRS];
    UNROLLED for (int i = 0; i < 2 * GELU_PAIRS; i++) x[i] =
        i * LANES < count ? v_biased(sum, first + i * LANES, count - i * LANES) : v_splat(0);
    EACH_PAIR(i)
    tails[i] = (vu16)v_low_halves(v_gelu_size(x[2 * i], sum.grid, coarse), v_gelu_size(x[2 * i + 1], sum.grid, coarse));
    to_normal_tails(tails);
    UNROLLED for (int i = 0; i < 2 * GELU_PAIRS; i++) {
        if (i * LANES >= count) break;
        vu32 tail = i % 2 ? (vu32)tails[i / 2] & 0xFFFF0000 : (vu32)tails[i / 2] << 16;
        v_store_upto(out + first + i * LANES, v_gelu(x[i], tail), count - i * LANES);
    }
}

static scale gelu(int32_t *out, row y, row bias, int64_t width) {
    const biased_row sum = plan_bias(y, bias, INT32_MIN);
    int64_t i = 0;
    for (; sum.grid <= -13 && i + GELU_RUN <= width; i += GELU_RUN) gelu_run(out, sum, i, GELU_RUN, false);
    for (; i < width; i += GELU_RUN) gelu_run(out, sum, i, min64(width - i, GELU_RUN), sum.grid > -13);
    return power_of_two(sum.grid);
}

/* ---- A product's input ---- */

/* What `rotate` and `requant` do, for a row on a grid: shifts land it, and one short product rounds each code. */
static scale quantise_grid(int32_t *scratch, row x, int64_t width, int limit) {
    const int64_t padded = round_up(width, 64), peak = peak_of(x.codes, width);
    if (!peak) {
        memset(scratch, 0, padded * sizeof *scratch);
        return power_of_two(VANISHING_GRID);
    }
    const int lift = 31 - bit_length(peak);
    int32_t *landed = scratch + padded;
    for (int64_t i = 0; i < padded; i += LANES) {
        vu32 codes = (vu32)(i < width ? v_load_upto(x.codes + i, width - i) : v_splat(0));
        v_store(landed + i, (vi32)v_shift_all_left(codes, lift) >> 14);
    }
    rotate_landed(scratch, padded);

    const int64_t top = peak_of(scratch, padded); /* at least 2^14, for a width up to 2^16 */
    const int drop = bit_length(top) - 15, shift = 29 - bit_length(limit);
    const int32_t multiplier = (limit << shift) / (int32_t)((top >> drop) + 1);
    for (int64_t i = 0; i < padded; i += LANES) {
        vi32 product = v_madd(v_shift_all(v_load(scratch + i), drop), v_splat(multiplier));
        v_store(scratch + i, v_shift_all(product + (1 << (shift - 1)), shift));
    }
    return scale_inverse(make_scale(multiplier, lift - 8 - drop - shift - grid_of(x)));
}
