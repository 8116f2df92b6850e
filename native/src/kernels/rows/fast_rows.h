/* The steps between products at the fast precision: see docs/arithmetic-fast-models.md. Every row stays within 2^30.
 * Shifts round down, and what only one product reads is cut to 16 bits. */
#pragma once
#include "../linear/linear.h"
#include "decoder_rows.h"
#include "fast_input.h"

INLINE bool is_on_grid(scale unit) { return unit.mantissa == 1 << 30; }

/* Times 2^lift, which may be negative. What is shifted left must fit, or be zero. */
typedef struct {
    int left, right;
} shifts;

INLINE shifts shifts_for(int64_t lift) { return (shifts){(int)clamp64(lift, 0, 31), (int)clamp64(-lift, 0, 31)}; }
INLINE vi32 v_shifted(vi32 x, shifts by) { return v_shift_all((vi32)v_shift_all_left((vu32)x, by.left), by.right); }

/* ---- A product's row, from its bare sums ---- */

typedef struct {
    const int32_t *sums, *row_scales;
    int drop, grid;
    int32_t factor;
} sum_scaling;

/* A sum is cut to 24 bits, which leaves room for the mantissa of the input's step. */
INLINE sum_scaling plan_scaling(const product_row *y) {
    return (sum_scaling){.sums = y->codes,
                         .row_scales = y->matrix->row_scales,
                         .drop = (int)max64(y->shift - 24, 0),
                         .grid = y->scale.exponent + 32,
                         .factor = y->scale.mantissa >> (31 - STEP_BITS) << max64(24 - y->shift, 0)};
}

/* Within 2^29. Both arrays have room for the padded rows. */
INLINE vi32 v_scaled_sums(sum_scaling plan, int64_t i) {
    const vu32 stepped = (vu32)v_shift_all(v_load(plan.sums + i), plan.drop) * (uint32_t)plan.factor;
    return v_mul_high_signed((vi32)stepped, v_load(plan.row_scales + i));
}

static row fast_product(int32_t *room, const product_row *y) {
    const sum_scaling plan = plan_scaling(y);
    const int64_t width = y->matrix->rows;
#pragma GCC unroll 2
    for (int64_t i = 0; i < width; i += LANES) v_store(room + i, v_scaled_sums(plan, i));
    return int32_row(room, power_of_two(plan.grid));
}

static scale fast_add_bias(int32_t *out, const product_row *y, row stream) {
    const sum_scaling plan = plan_scaling(y);
    const row bias = vector_row(y->matrix->bias);
    const int64_t width = y->matrix->rows;
    const int grid = (int)max64(max64(plan.grid, grid_of(bias) + 2), stream.codes ? grid_of(stream) + 2 : INT32_MIN);
    const int drop = drop_between(plan.grid, grid), bias_drop = drop_between(grid_of(bias), grid);
    const int stream_drop = drop_between(grid_of(stream), grid);
    ALONG_ROW(i, left, width, {
        vi32 sum = v_shift_all(v_scaled_sums(plan, i), drop);
        sum += v_shift_all(v_load_upto(bias.codes + i, left), bias_drop);
        if (stream.codes) sum += v_shift_all(v_load_upto(stream.codes + i, left), stream_drop);
        v_store(out + i, sum);
    });
    return power_of_two(grid);
}

/* ---- Rows that move to one grid, by shifts unless a scale is no power of two ---- */

static scale fast_residual(int32_t *out, row a, row b, int64_t width) {
    if (!is_on_grid(a.scale) || !is_on_grid(b.scale)) return residual(out, a, b, width);
    const int64_t a_peak = peak_of(a.codes, width), b_peak = peak_of(b.codes, width);
    const int a_grid = grid_of(a) + bit_length(a_peak) - 29, b_grid = grid_of(b) + bit_length(b_peak) - 29;
    const int grid = a_peak || b_peak ? common_grid(a_peak, a_grid, b_peak, b_grid) : grid_of(a);
    const shifts a_by = shifts_for(grid_of(a) - grid), b_by = shifts_for(grid_of(b) - grid);
    ALONG_ROW(i, left, width, {
        const vi32 first = v_shifted(v_load_upto(a.codes + i, left), a_by);
        v_store_upto(out + i, first + v_shifted(v_load_upto(b.codes + i, left), b_by), left);
    });
    return power_of_two(grid);
}

static scale fast_join_heads(int32_t *x, const scale *scales, int64_t heads, int64_t width) {
    scale coarsest = scales[0];
    for (int64_t head = 0; head < heads; head++) {
        if (!is_on_grid(scales[head])) return join_heads(x, scales, heads, width);
        coarsest.exponent = (int32_t)max64(coarsest.exponent, scales[head].exponent);
    }
    for (int64_t head = 0; head < heads; head++, x += width) {
        const int drop = drop_between(scales[head].exponent, coarsest.exponent);
        ALONG_ROW(i, left, width, { v_store_upto(x + i, v_shift_all(v_load_upto(x + i, left), drop), left); });
    }
    return coarsest;
}

/* ---- Norms ---- */

/* To seven digits, with no division: a line, then three of Newton's steps, on a number from 1 to 4 in Q30. */
static scale inverse_sqrt(scale a) {
    const int odd = a.exponent & 1;
    const uint64_t square = (uint64_t)a.mantissa << odd;
    uint64_t root = INVERSE_ROOT_START - (square * INVERSE_ROOT_SLOPE >> 30);
    UNROLLED for (int step = 0; step < 3; step++) root =
        root * ((3ull << 30) - (square * (root * root >> 30) >> 30)) >> 31;
    return make_scale(root, -45 - (a.exponent - odd) / 2);
}

/* 1 / sqrt(mean + eps), where the mean is that of `width` squares in this unit. */
INLINE scale inverse_rms(int64_t squares, scale unit, scale eps, int64_t width) {
    const scale mean = scale_mul(make_scale((uint64_t)(squares / width), 0), scale_mul(unit, unit));
    return inverse_sqrt(eps.mantissa ? scale_add(mean, eps) : mean);
}

/* The divisor goes into the scale, and touches no element. */
static scale fast_rmsnorm(int32_t *out, row x, row gain, scale eps, int64_t width) {
    const int64_t peak = peak_of(x.codes, width);
    if (!peak) {
        memset(out, 0, width * sizeof *out);
        return gain.scale;
    }
    const int lift = 31 - bit_length(peak);
    lane_sum squares = {0};
    ALONG_ROW(i, left, width, {
        const vi32 lifted = (vi32)v_shift_all_left((vu32)v_load_upto(x.codes + i, left), lift);
        add_lanes(&squares, v_top_squares(lifted));
        v_store_upto(out + i, v_mul_high_signed(lifted, v_load_upto(gain.codes + i, left)), left);
    });
    const scale top_unit = scale_shift(x.scale, 16 - lift);
    const scale factor = inverse_rms(total_of(squares), top_unit, eps, width);
    return scale_mul(scale_mul(top_unit, scale_shift(gain.scale, 16)), factor);
}

static scale fast_layer_norm(int32_t *out, row x, row gain, row bias, scale eps, int64_t width) {
    const centring by = find_centre(x.codes, width);
    if (by.lift < 0) {
        memcpy(out, bias.codes, width * sizeof *out);
        return bias.scale;
    }
    const int64_t squares = centre(out, x.codes, width, by);
    const int top_grid = grid_of(x) - by.lift + 16;
    const scale factor = inverse_rms(squares, power_of_two(top_grid), eps, width);

    const int gained_grid = top_grid + factor.exponent + grid_of(gain) + 47;
    const int grid = (int)max64(gained_grid, grid_of(bias) + 1);
    const int drop = drop_between(gained_grid, grid), bias_drop = drop_between(grid_of(bias), grid);
    const vi16 top_factor = (vi16)v_splat(factor.mantissa & ~0xFFFF); /* which clears the low halves */
    ALONG_ROW(i, left, width, {
        const vi16 normed = v_mul_round16((vi16)v_load_upto(out + i, left), top_factor);
        const vi32 gained = v_shift_all(v_madd((vi32)normed, v_load_upto(gain.codes + i, left)), drop);
        v_store_upto(out + i, gained + v_shift_all(v_load_upto(bias.codes + i, left), bias_drop), left);
    });
    return power_of_two(grid);
}

/* ---- Activations: max(x, 0) - |x| * tail(|x|), in 16-bit lanes ---- */

/* Several vectors go stage by stage, so that their long chains of products overlap. */
#define ACTIVE_VECTORS 4
#define ACTIVE_RUN (ACTIVE_VECTORS * HALVES)
#define EACH_ACTIVE(j) UNROLLED for (int j = 0; j < ACTIVE_VECTORS; j++)

/* The tail is the eighth power of a polynomial, and 0 from 2^reach on. See intattn/fixed.py. */
typedef struct {
    const int16_t *root;
    int degree, reach;
} tail_curve;

#define CURVE(name) ((tail_curve){name##_TAIL_ROOT, sizeof name##_TAIL_ROOT / sizeof(int16_t) - 1, name##_TAIL_REACH})

/* How a row is cut to 16 bits, and how those become minus their size, as a Q15 share of the reach. */
typedef struct {
    int drop, size_drop;
    int16_t most, size_factor;
} short_cut;

INLINE short_cut plan_cut(row x, int64_t width, tail_curve curve) {
    const int drop = (int)max64(roomy_length(peak_of(x.codes, width)) - 15, 0);
    const int lift = grid_of(x) + drop + 15 - curve.reach, left = (int)clamp64(lift, 0, 15);
    return (short_cut){.drop = drop,
                       .size_drop = (int)clamp64(-lift, 0, 15),
                       .most = (int16_t)min64(32768 >> left, INT16_MAX),
                       .size_factor = (int16_t)-(1 << left)};
}

INLINE vi32 v_load_within(const int32_t *x, int64_t at, int64_t count) {
    return at < count ? v_load_upto(x + at, count - at) : v_splat(0);
}

/* Up to a run of codes, in zip order. */
INLINE void activate_run(vi16 active[ACTIVE_VECTORS], const int32_t *codes, int64_t count, short_cut cut,
                         const tail_curve curve) {
    vi16 x[ACTIVE_VECTORS], place[ACTIVE_VECTORS], tail[ACTIVE_VECTORS];
    EACH_ACTIVE(j) {
        const vi32 front = v_load_within(codes, j * HALVES, count),
                   back = v_load_within(codes, j * HALVES + LANES, count);
        x[j] = v_narrow(v_shift_all(front, cut.drop), v_shift_all(back, cut.drop));
        const vi16 below_zero = v_min16(v_abs16(x[j]), v_splat16(cut.most)) * cut.size_factor;
        const vi16 centred = (below_zero >> cut.size_drop) + 16384;
        place[j] = v_adds16(centred, centred);
        tail[j] = v_splat16(curve.root[curve.degree]);
    }
    UNROLLED for (int power = curve.degree - 1; power >= 0; power--) {
        EACH_ACTIVE(j) tail[j] = v_mul_round16(tail[j], place[j]) + curve.root[power];
    }
    UNROLLED for (int squaring = 0; squaring < 3; squaring++) {
        EACH_ACTIVE(j) tail[j] = v_mul_round16(tail[j], tail[j]);
    }
    EACH_ACTIVE(j) active[j] = v_max16(x[j], v_splat16(0)) - v_mul_round16(v_abs16(x[j]), tail[j]);
}

INLINE void gate_run(int32_t *out, const int32_t *gate, const int32_t *up, int64_t count, short_cut cut, int up_lift,
                     const tail_curve curve) {
    vi16 active[ACTIVE_VECTORS];
    activate_run(active, gate, count, cut, curve);
    UNROLLED for (int i = 0; i < 2 * ACTIVE_VECTORS; i++) {
        if (i * LANES >= count) break;
        const vi32 lifted = (vi32)v_shift_all_left((vu32)v_load_within(up, i * LANES, count), up_lift);
        v_store_upto(out + i * LANES, v_madd(v_zip(v_splat16(0), active[i / 2], i % 2), lifted), count - i * LANES);
    }
}

INLINE scale gate_row(int32_t *out, row gate, row up, int64_t width, const tail_curve curve) {
    const short_cut cut = plan_cut(gate, width, curve);
    const int up_lift = 31 - bit_length(peak_of(up.codes, width));
    int64_t i = 0;
    for (; i + ACTIVE_RUN <= width; i += ACTIVE_RUN)
        gate_run(out + i, gate.codes + i, up.codes + i, ACTIVE_RUN, cut, up_lift, curve);
    if (i < width) gate_run(out + i, gate.codes + i, up.codes + i, width - i, cut, up_lift, curve);
    return power_of_two(grid_of(gate) + cut.drop + grid_of(up) + 16 - up_lift);
}

/* Of rows on grids. */
static scale fast_swiglu(int32_t *out, row gate, row up, bool gelu, int64_t width) {
    return gelu ? gate_row(out, gate, up, width, CURVE(GELU_TANH)) : gate_row(out, gate, up, width, CURVE(SILU));
}

INLINE void fast_gelu_run(int32_t *x, int64_t count, short_cut cut) {
    vi16 active[ACTIVE_VECTORS];
    activate_run(active, x, count, cut, CURVE(GELU));
    UNROLLED for (int i = 0; i < 2 * ACTIVE_VECTORS; i++) {
        if (i * LANES >= count) break;
        v_store_upto(x + i * LANES, v_zip(v_splat16(0), active[i / 2], i % 2) >> 1, count - i * LANES);
    }
}

static scale fast_gelu(int32_t *out, const product_row *y) {
    const int64_t width = y->matrix->rows;
    const row x = int32_row(out, fast_add_bias(out, y, (row){0}));
    const short_cut cut = plan_cut(x, width, CURVE(GELU));
    int64_t i = 0;
    for (; i + ACTIVE_RUN <= width; i += ACTIVE_RUN) fast_gelu_run(out + i, ACTIVE_RUN, cut);
    if (i < width) fast_gelu_run(out + i, width - i, cut);
    return scale_shift(x.scale, cut.drop - 15);
}

/* ---- RoPE ---- */

static scale fast_rope(int32_t *x, scale unit, const int32_t *turn, int64_t width) {
    const int64_t half = width / 2;
    ALONG_ROW(i, left, half, {
        const vi32 first = v_load_upto(x + i, left), second = v_load_upto(x + half + i, left);
        const vi32 cos = v_load_upto(turn + i, left), sin = v_load_upto(turn + half + i, left);
        v_store_upto(x + i, v_mul_high_signed(first, cos) - v_mul_high_signed(second, sin), left);
        v_store_upto(x + half + i, v_mul_high_signed(second, cos) + v_mul_high_signed(first, sin), left);
    });
    return scale_shift(unit, 2);
}
