/* An encoder's steps between products: see docs/arithmetic.md. Every row stays within 2^30, and its grid
 * follows from that bound, so that a sum needs no pass to find a peak. */
#pragma once
#include "rotate.h"

#define VANISHING_GRID -2000 /* of a row of zeros, whose product then has no say in the grid of a sum */

/* The body for each vector of a row, from `i`, with `left` for v_load_upto: a constant, except in a short last one. */
#define ALONG_ROW(i, left, width, ...)                                                                                 \
    do {                                                                                                               \
        int64_t i = 0;                                                                                                 \
        _Pragma("GCC unroll 2") for (const int64_t left = LANES; i + LANES <= (width); i += LANES)                     \
            __VA_ARGS__ const int64_t left = (width) - i;                                                              \
        if (HAS_SIMD && left) __VA_ARGS__                                                                              \
    } while (0)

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

/* What brings a row less its mean to 31 bits. The lift is -1 if the row is constant. */
typedef struct {
    int32_t mean;
    int lift;
} centring;

static centring find_centre(const int32_t *x, int64_t width) {
    vi32 lows = v_splat(x[0]), highs = lows;
    lane_sum sum = {0};
    ALONG_ROW(i, left, width, {
        vi32 v = v_load_upto(x + i, left);
        add_lanes(&sum, (vu32)v + (1u << 30));
        if (left < LANES) v = v_select(v_iota() < (int32_t)left, v, lows); /* not the zeros past the end */
        lows = v_min(lows, v);
        highs = v_max(highs, v);
    });
    const int64_t low = -v_largest(-lows), high = v_largest(highs);
    if (low == high) return (centring){.lift = -1};
    const int64_t total = total_of(sum) - (round_up(width, LANES) << 30), mean = low + (total - low * width) / width;
    return (centring){(int32_t)mean, 31 - bit_length((uint64_t)max64(high - mean, mean - low))};
}

INLINE vu32 v_top_squares(vi32 x) { return (vu32)v_madd(x & ~0xFFFF, x); }

/* Returns the sum of the squares of the top halves. */
static int64_t centre(int32_t *out, const int32_t *x, int64_t width, centring by) {
    lane_sum squares = {0};
    ALONG_ROW(i, left, width, {
        vi32 centred = (vi32)v_shift_all_left((vu32)v_load_upto(x + i, left) - (uint32_t)by.mean, by.lift);
        v_store_upto(out + i, centred, left);
        if (left < LANES) centred &= v_iota() < (int32_t)left;
        add_lanes(&squares, v_top_squares(centred));
    });
    return total_of(squares);
}

static scale layer_norm(int32_t *out, row x, row gain, row bias, scale eps, int64_t width) {
    const centring by = find_centre(x.codes, width);
    if (by.lift < 0) {
        memcpy(out, bias.codes, width * sizeof *out);
        return bias.scale;
    }
    const int64_t squares = centre(out, x.codes, width, by);
    const int centred_grid = grid_of(x) - by.lift;
    const scale variance = scale_div(make_scale(squares, 2 * centred_grid + 32), make_scale(width, 0));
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
