/* S1: the residual landing, the RMSNorm divide and the gate. Each maps every code through one formula; for a long
 * int8 row the formula runs on the 256 possible codes instead, and the row is looked up. */
#pragma once
#include "../base.h"

#define MIN_TABLE_WIDTH 512

INLINE bool tabulates(bool fits_int8, int64_t width) {
    return takes_fast_path(INTATTN_SITE_TABLES, fits_int8 && width >= MIN_TABLE_WIDTH);
}

/* Entries past the row's peak may wrap; nothing reads them. */
static int32_t *every_code(int32_t table[256]) {
    for (int i = 0; i < 256; i += LANES) v_store(table + i, v_iota() + (i - 128));
    return table;
}

static void look_up(int32_t *out, const int32_t *x, int64_t width, const int32_t table[256]) {
    for (int64_t i = 0; i < width; i++) out[i] = table[x[i] + 128];
}

/* A row of zeros has no say in the grid. */
INLINE int common_grid(int64_t a_peak, int a_grid, int64_t b_peak, int b_grid) {
    if (!a_peak) return b_grid;
    if (!b_peak) return a_grid;
    return (int)max64(a_grid, b_grid);
}

static scale residual(int32_t *out, row a, row b, int64_t width) {
    int64_t a_peak = peak_of(a.codes, width), b_peak = peak_of(b.codes, width);
    int a_grid = a.scale.exponent + landing_shift(a_peak, a.scale, 29);
    int b_grid = b.scale.exponent + landing_shift(b_peak, b.scale, 29);
    int grid = common_grid(a_peak, a_grid, b_peak, b_grid);
    int a_shift = (int)clamp64(grid - a.scale.exponent, 1, 63);
    int b_shift = (int)clamp64(grid - b.scale.exponent, 1, 63);
    if (tabulates(a.narrow && b.narrow, width)) {
        int32_t a_table[256], b_table[256];
        rescale(a_table, every_code(a_table), 256, a.scale.mantissa, a_shift);
        rescale(b_table, every_code(b_table), 256, b.scale.mantissa, b_shift);
        for (int64_t i = 0; i < width; i++) out[i] = a_table[a.codes[i] + 128] + b_table[b.codes[i] + 128];
    } else {
        for (int64_t i = 0; i < width; i += LANES) {
            vi32 first = v_mul_rnd(v_load_upto(a.codes + i, width - i), v_splat(a.scale.mantissa), a_shift);
            vi32 second = v_mul_rnd(v_load_upto(b.codes + i, width - i), v_splat(b.scale.mantissa), b_shift);
            v_store_upto(out + i, first + second, width - i);
        }
    }
    return a_peak || b_peak ? power_of_two(grid) : a.scale;
}

/* x *= factors, shifted right until the product of the two peaks would fit 30 bits. Returns the shift. */
static int multiply(int32_t *x, const int32_t *factors, int64_t width) {
    int shift = (int)max64(bit_length(peak_of(x, width) * peak_of(factors, width)) - 30, 0);
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 product = v_mul_rnd_signed(v_load_upto(x + i, width - i), v_load_upto(factors + i, width - i), shift);
        v_store_upto(x + i, product, width - i);
    }
    return shift;
}

static scale apply_gains(int32_t *out, row x, row gain, int64_t width) {
    memmove(out, x.codes, width * sizeof *out);
    return scale_shift(scale_mul(x.scale, gain.scale), multiply(out, gain.codes, width));
}

static uint64_t sum_of_squares(const int32_t *x, int64_t width, int drop) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < width; i++) {
        uint32_t size = x[i] < 0 ? -(uint32_t)x[i] : (uint32_t)x[i];
        uint32_t rounded = (size + (1u << drop >> 1)) >> drop;
        sum += (uint64_t)rounded * rounded;
    }
    return sum;
}

static scale rmsnorm(int32_t *out, row x, row gain, scale eps, int64_t width) {
    bool tabulated = tabulates(x.narrow, width);
    int64_t peak = peak_of(x.codes, width);
    if (!peak) {
        memset(out, 0, width * sizeof *out);
        return gain.scale;
    }
    int drop = (int)max64(bit_length(peak) - 23, 0); /* so that 2^16 squares sum within 2^62 */
    scale squares = make_scale(sum_of_squares(x.codes, width, drop), 2 * drop);
    scale mean_of_codes = scale_div(squares, make_scale(width, 0));
    scale mean = scale_mul(mean_of_codes, scale_mul(x.scale, x.scale));
    scale rms = scale_sqrt(eps.mantissa ? scale_add(mean, eps) : mean);
    scale factor = scale_div(x.scale, rms);
    int shift = landing_shift(peak, factor, 30);
    if (tabulated) {
        int32_t table[256];
        rescale(table, every_code(table), 256, factor.mantissa, shift);
        look_up(out, x.codes, width, table);
    } else {
        rescale(out, x.codes, width, factor.mantissa, shift);
    }
    int gain_shift = multiply(out, gain.codes, width);
    return scale_shift(gain.scale, factor.exponent + shift + gain_shift);
}

/* out = rnd(x * 2^lift * the gate's share), which is interpolated between two neighbours that one load fetches. */
static void apply_shares(int32_t *out, const int32_t *x, const int32_t *gate, int64_t width, scale unit, int lift,
                         const uint16_t *table) {
    enum { RUN = 64 }; /* the look-ups of a run go through memory, which beats both gathers and lane inserts */
    q16_map map = map_to_q16(unit, 1 << 20);
    for (int64_t start = 0; start < width; start += RUN, x += RUN, gate += RUN, out += RUN) {
        int64_t count = min64(width - start, RUN);
        int32_t distances[RUN], pairs[RUN];
        for (int i = 0; i < RUN; i += LANES)
            v_store(distances + i, i < count ? v_q16_size(v_load_upto(gate + i, count - i), map) : v_splat(0));
#pragma GCC unroll 4
        for (int i = 0; i < RUN; i++) {
            memcpy(&pairs[i], table + ((uint32_t)distances[i] >> 11), 4);
            KEEP_LOOP;
        }
        for (int64_t i = 0; i < count; i += LANES) {
            vi32 codes = v_load_upto(x + i, count - i), is_negative = v_load_upto(gate + i, count - i) >> 31;
            vi32 pair = v_load(pairs + i);
            vi32 near = pair & 0xFFFF, far = (vi32)((vu32)pair >> 16);
            vi32 fraction = v_load(distances + i) & 2047;
            vi32 negative_share = (near << 11) - v_madd(near - far, fraction);
            vi32 share = v_select(is_negative, negative_share, (1 << 27) - negative_share);
            v_store_upto(out + i, v_mul_rnd((vi32)((vu32)codes << lift), share, 27), count - i);
        }
    }
}

static scale swiglu(int32_t *out, row gate, row up, bool gelu, int64_t width) {
    const uint16_t *shares = gelu ? GELU_TABLE : SILU_TABLE;
    int lift = (int)max64(30 - bit_length(peak_of(gate.codes, width)), 0);
    if (tabulates(gate.narrow, width)) {
        int32_t table[256];
        apply_shares(table, table, every_code(table), 256, gate.scale, lift, shares);
        look_up(out, gate.codes, width, table);
    } else {
        apply_shares(out, gate.codes, gate.codes, width, gate.scale, lift, shares);
    }
    int up_shift = multiply(out, up.codes, width);
    return scale_shift(scale_mul(gate.scale, up.scale), up_shift - lift);
}

static scale sigmoid_gate(int32_t *out, row x, row gate, int64_t width) {
    const int lift = (int)max64(30 - bit_length(peak_of(x.codes, width)), 0);
    apply_shares(out, x.codes, gate.codes, width, gate.scale, lift, SILU_TABLE);
    return scale_shift(x.scale, -lift);
}
