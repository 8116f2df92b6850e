/* Quantising queries, keys and values, a head's vector in each lane. A batch goes stage by stage, so that the long
 * chains of scale arithmetic of its sets overlap. */
#pragma once
#include "across.h"
#include "../floats.h"

#define KEY_BITS 4 /* of a query's or key's step, so that dot * step * step fits 32 bits */
#define VALUE_BITS 15
#define KEY_SPIKE_STEPS 64
#define QUERY_SPIKE_STEPS 48
#define PAIR_BIAS 0x00800080u
#define RESIDUAL_BIAS 0x8080u /* makes each byte a plane's code plus 128 */

typedef struct {
    int64_t dim;
    const scale *factor; /* null, or what the vectors are multiplied by; it may be 0 */
    int step_bits; /* to which an int8 step is rounded up; a wide one is a power of two */
    bool wide, rotated;
    bool fast; /* the requant site may take its fast path */
    bool finds_lone, keeps_residuals; /* see head_set */
} head_form;

/* LANES vectors. Wide codes have a word each. Int8 codes end as pairs, in the first half: the halves of word i hold
 * channels 2i and 2i + 1, plus 128. */
typedef struct {
    vi32 *codes; /* [width] */
    vi32 mantissa, exponent; /* of the step; until the codes are int8, of the landing's grid */
    vi32 peak; /* the largest magnitude before the rotation, packed like a step; 0 for a vector of zeros */
    vi32 not_finite; /* a mask: these became zeros */
    vi32 lone; /* a mask, if asked for: one channel is at least four times each of the others */
    vi32 *residuals; /* null, or [width / 2]: pairs too, plus RESIDUAL_BIAS */
} head_set;

/* The spare lanes of the last set repeat its first. */
typedef struct {
    head_set set[MAX_SETS];
    int sets;
    int64_t width;
    const head_vectors *from;
    int64_t bytes; /* of each vector there, or 0 if none lie ahead */
} head_sets;

/* Each of four stages asks for a quarter of the vectors that lie ahead, so that the memory is never idle. */
INLINE void prefetch_quarter(const head_sets *h, int set, int quarter) {
    const char *const *rows = h->from->data + (quarter * h->sets + set) * (LANES / 4);
    for (int64_t at = h->from->ahead, end = at + h->bytes; at < end; at += 64) {
        UNROLLED for (int i = 0; i < LANES / 4; i++) prefetch(rows[i], at);
    }
}

INLINE vi32 v_pack_step(vi32 mantissa, vi32 exponent) { return (vi32)((vu32)(exponent + STEP_BIAS) << 16) | mantissa; }
INLINE vi32 v_step_exponent(vi32 step) { return (step >> 16 & 0x3FF) - STEP_BIAS; }

/* The peak of a one-hot vector is over 112 steps, and that of a normal one of 64 channels about 15. */
INLINE vi32 v_is_spike(const head_set *h, int steps) {
    return (vi32)v_shift_right((vu32)h->peak & 0xFFFF, h->exponent - v_step_exponent(h->peak)) >= steps * h->mantissa;
}

/* Two pairs as four unsigned bytes, in the order of a stored quad. */
INLINE vu32 v_biased_quad(const vi32 pairs[2]) { return (vu32)pairs[0] | (vu32)pairs[1] << 8; }

/* Of codes, or of the bits of normal floats, before they land. */
INLINE vi32 v_is_lone(const vi32 *channels, int64_t width, vi32 peaks, const bool floats) {
    const vi32 quarter = floats ? peaks - (2 << 23) : peaks >> 2;
    vi32 above = {0};
    for (const vi32 *x = channels; x < channels + width; x += 8) {
        UNROLLED for (int i = 0; i < 8; i++) above -= v_size_of(x[i], floats) > quarter;
    }
    return above == 1;
}

/* ---- Landing ---- */

INLINE int landed_bits(const head_form *form) { return form->wide ? 22 : 23; }

INLINE void note_landing(head_set *h, const landing *plan, vi32 exponent, vi32 is_zero, int bits) {
    h->mantissa = v_splat(1);
    h->exponent = exponent + plan->length - bits;
    h->peak = v_pack_step((vi32)(plan->leading_bits >> 16), exponent + plan->length - 15) & ~is_zero;
}

/* Guard: each lane is all zeros, or finite with a peak so large that subnormal numbers round to nothing. */
INLINE bool floats_are_usual(const vi32 *peaks, int sets) {
    vi32 unusual = {0};
    for (int s = 0; s < sets; s++) unusual |= ((peaks[s] < 32 << 23) & (peaks[s] != 0)) | (peaks[s] >= 255 << 23);
    return !v_sign_bits(unusual);
}

/* From float32 to the 30-bit codes and on to the landed ones, with both roundings but without the pass between. */
INLINE void land_floats(head_sets *h, const vi32 *peaks, const head_form *form, const bool scaled) {
    const int bits = landed_bits(form);
    const scale factor = scaled ? *form->factor : power_of_two(0);
    vi32 fields[MAX_SETS];
    vu32 mantissas[MAX_SETS];
    for (int s = 0; s < h->sets; s++) {
        vu32 lifted_peak = (vu32)peaks[s] << 8 | 0x80000000;
        landing plan = scaled ? plan_lifted(lifted_peak, v_splat(2), v_splat(factor.mantissa))
                              : (landing){.length = v_splat(60), .leading_bits = lifted_peak >> 1};
        fields[s] = v_max(peaks[s] >> 23, v_splat(32));
        mantissas[s] = plan.mantissa;
        vi32 is_zero = (peaks[s] == 0) | -!factor.mantissa;
        note_landing(&h->set[s], &plan, fields[s] - (127 + 29) + factor.exponent, is_zero, bits);
        if (scaled && form->finds_lone) h->set[s].lone = v_is_lone(h->set[s].codes, h->width, peaks[s], true);
    }
    for (int s = 0; s < h->sets; s++) {
        const vi32 top = scaled ? fields[s] : fields[s] + 1;
        const vu32 mantissa = mantissas[s];
        prefetch_quarter(h, s, 1);
        EACH_CHANNEL(x, h->set[s].codes, h->width) {
            vu32 significand = (vu32)*x << 8 | 0x80000000;
            vu32 aligned = v_shift_right(significand, v_fields_below(top, *x));
            vu32 size = scaled ? v_land((aligned + 2) & ~3u, mantissa, bits) /* four times a code */
                               : v_shift_right(aligned + (1 + (1u << (30 - bits))), v_splat(31 - bits)); /* twice one */
            *x = v_with_sign(size, *x);
        }
    }
}

/* Both arrays cover whole sets. */
static void land_codes(head_sets *h, const char *const *rows, const scale *scales, const head_form *form) {
    const int bits = landed_bits(form);
    int32_t mantissas[MAX_HEAD_BATCH], exponents[MAX_HEAD_BATCH];
    for (int i = 0; i < h->sets * LANES; i++) {
        scale unit = form->factor ? scale_mul(scales[i], *form->factor) : scales[i];
        mantissas[i] = unit.mantissa;
        exponents[i] = unit.exponent;
    }
    vi32 peaks[MAX_SETS];
    landing plans[MAX_SETS];
    for (int s = 0; s < h->sets; s++)
        peaks[s] = load_codes_across(h->set[s].codes, rows + s * LANES, form->dim, h->width);
    for (int s = 0; s < h->sets; s++) {
        vi32 mantissa = v_load(mantissas + s * LANES);
        plans[s] = plan_landing(peaks[s], mantissa);
        note_landing(&h->set[s], &plans[s], v_load(exponents + s * LANES), (peaks[s] == 0) | (mantissa == 0), bits);
        if (form->finds_lone) h->set[s].lone = v_is_lone(h->set[s].codes, h->width, peaks[s], false);
    }
    for (int s = 0; s < h->sets; s++) {
        const landing plan = plans[s];
        EACH_CHANNEL(x, h->set[s].codes, h->width) {
            *x = v_with_sign(v_land(v_shift_left(v_abs(*x), plan.lift), plan.mantissa, bits), *x);
        }
    }
}

/* Any other floats become codes one vector at a time, in the rows of `room`. */
static void land_other_floats(head_sets *h, const head_vectors *from, int count, const head_form *form, int32_t *room) {
    const char *rows[MAX_HEAD_BATCH];
    scale scales[MAX_HEAD_BATCH];
    for (int i = 0; i < count; i++, room += h->width) {
        rows[i] = (const char *)room;
        scales[i] = read_floats(room, from->data[i], from->dtype, form->dim);
        if (scales[i].mantissa) continue;
        h->set[i / LANES].not_finite |= v_iota() == i % LANES;
        scales[i] = power_of_two(0);
        memset(room, 0, form->dim * sizeof *room);
    }
    FILL_LAST_SET(rows, count);
    FILL_LAST_SET(scales, count);
    land_codes(h, rows, scales, form);
}

/* ---- From landed codes to int8: rnd(x / (mantissa * 2^shift)) + 128, as the floor of a positive quotient ---- */

typedef struct {
    vi32 shift;
    vu32 step, bias, reciprocal;
} divisor;

typedef enum { ANY_STEP, SHORT_STEP, LONG_STEP } division;

/* Each reciprocal is rounded up, by so little that no dividend reaches the next quotient: a short step's dividend has
 * 12 bits and its error 4, of 16; a long one's have 30 and 15, of 45. */
INLINE vu32 v_reciprocals(vi32 mantissa, const division form) {
#define RECIPROCAL(m) [m] = 0xFFFF / m + 1
    static const uint32_t SHORT[] = {RECIPROCAL(8),  RECIPROCAL(9),  RECIPROCAL(10), RECIPROCAL(11),
                                     RECIPROCAL(12), RECIPROCAL(13), RECIPROCAL(14), RECIPROCAL(15)};
    vu32 reciprocal = {0};
    if (form == SHORT_STEP) EACH_LANE(i) reciprocal[i] = SHORT[mantissa[i]];
    if (form == LONG_STEP) EACH_LANE(i) reciprocal[i] = (uint32_t)((1ull << 45) / (uint32_t)mantissa[i] + 1);
    return reciprocal;
}

INLINE divisor choose_step(head_set *h, vi32 peaks, int step_bits, const division form) {
    vu32 needed = ((vu32)v_max(peaks, v_splat(1 << 22)) + 126) / 127; /* only zeros are below 2^22 */
    vi32 shift = 32 - v_leading_zeros(needed) - step_bits;
    vi32 mantissa = (vi32)v_shift_right(needed - 1, shift) + 1;
    vi32 carries = mantissa == 1 << step_bits; /* -1 where true */
    h->mantissa = mantissa - (carries & 1 << (step_bits - 1));
    shift -= carries;
    h->exponent += shift;
    vu32 step = v_shift_left((vu32)h->mantissa, shift);
    return (divisor){shift, step, (step << 7) + (step >> 1), v_reciprocals(h->mantissa, form)};
}

/* The second term sends ties away from zero. */
INLINE vu32 v_dividend(vi32 x, divisor by) { return (vu32)(x + (x >> 31)) + by.bias; }

INLINE vu32 v_biased_pair(const vi32 x[2], divisor by, const division form) {
    vu32 parts[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        vu32 dividend = v_dividend(x[i], by);
        if (form == ANY_STEP) parts[i] = dividend / by.step;
        if (form == SHORT_STEP) parts[i] = v_shift_right(dividend, by.shift);
        if (form == LONG_STEP) parts[i] = v_shift_right(v_mul_high(dividend, by.reciprocal), by.shift + 13);
    }
    vu32 pair = v_low_halves(parts[0], parts[1]);
    if (form != SHORT_STEP) return pair;
    return (vu32)v_mul_high16((vu16)pair, (vu16)v_low_halves(by.reciprocal, by.reciprocal));
}

/* For a short step. A remainder has 16 bits in units of 2^(shift - 12), so those halves may wrap on the way. */
INLINE void requantise_with_residuals(head_set *h, int64_t width, divisor by, const division form) {
#define SHARE(m) [m] = ((1 << 19) - 1) / m
    static const uint32_t SHARES[] = {SHARE(8),  SHARE(9),  SHARE(10), SHARE(11),
                                      SHARE(12), SHARE(13), SHARE(14), SHARE(15)};
    vu32 share = {0};
    EACH_LANE(i) share[i] = SHARES[h->mantissa[i]];
    const vu16 shares = (vu16)v_low_halves(share, share),
               steps = (vu16)v_low_halves((vu32)h->mantissa, (vu32)h->mantissa) << 12;
    const vi32 shift = by.shift - 12;
    for (vi32 *x = h->codes, *end = x + width, *pairs = x, *residuals = h->residuals; x < end;
         x += 8, pairs += 4, residuals += 4) {
        UNROLLED for (int i = 0; i < 4; i++) {
            vu32 first = v_shift_right(v_dividend(x[2 * i], by), shift),
                 second = v_shift_right(v_dividend(x[2 * i + 1], by), shift);
            vu32 pair = v_biased_pair(x + 2 * i, by, form);
            vu16 remainders = (vu16)v_low_halves(first, second) - (vu16)pair * steps;
            residuals[i] = (vi32)(v_mul_high16(remainders, shares) + (uint16_t)(RESIDUAL_BIAS - 16383));
            pairs[i] = (vi32)pair;
        }
    }
}

INLINE void requantise(head_sets *h, const vi32 *peaks, int step_bits, const division form) {
    const int64_t width = h->width;
    divisor divisors[MAX_SETS];
    for (int s = 0; s < h->sets; s++) divisors[s] = choose_step(&h->set[s], peaks[s], step_bits, form);
    for (int s = 0; s < h->sets; s++) {
        const divisor by = divisors[s];
        prefetch_quarter(h, s, 3);
        if (form != LONG_STEP && h->set[s].residuals) {
            requantise_with_residuals(&h->set[s], width, by, form);
            continue;
        }
        vi32 *codes = h->set[s].codes;
        for (vi32 *x = codes, *pairs = codes; x < codes + width; x += 8, pairs += 4) {
            UNROLLED for (int i = 0; i < 4; i++) pairs[i] = (vi32)v_biased_pair(x + 2 * i, by, form);
        }
    }
}

static void to_int8(head_sets *h, const head_form *form, int count) {
    vi32 peaks[MAX_SETS];
    for (int s = 0; s < h->sets; s++) {
        prefetch_quarter(h, s, 2);
        peaks[s] = form->rotated ? spread_across(h->set[s].codes, h->width) : peaks_across(h->set[s].codes, h->width);
    }
    count_rows(INTATTN_SITE_REQUANT, form->fast, count);
    if (!form->fast)
        requantise(h, peaks, form->step_bits, ANY_STEP);
    else if (form->step_bits == KEY_BITS)
        requantise(h, peaks, KEY_BITS, SHORT_STEP);
    else
        requantise(h, peaks, VALUE_BITS, LONG_STEP);
}

/* Zeros, and vectors too small for a step, get the least step. */
INLINE void limit_step(head_set *h, int64_t width, bool wide) {
    vi32 too_small = (h->exponent < -EXPONENT_LIMIT) & (h->peak != 0), vanishes = too_small | (h->peak == 0);
    for (int64_t d = 0; v_sign_bits(too_small) && d < width; d++)
        h->codes[d] = v_select(too_small, v_splat(wide ? 0 : PAIR_BIAS), h->codes[d]);
    for (int64_t d = 0; h->residuals && v_sign_bits(too_small) && d < width / 2; d++)
        h->residuals[d] = v_select(too_small, v_splat((int32_t)(RESIDUAL_BIAS * 0x10001)), h->residuals[d]);
    h->mantissa = v_select(vanishes, v_splat(1), h->mantissa);
    h->exponent = v_select(vanishes, v_splat(-EXPONENT_LIMIT), v_min(h->exponent, v_splat(EXPONENT_LIMIT)));
    h->peak &= ~vanishes;
}

/* Keys that arrive as int8 have the step 1. */
static void take_int8(head_sets *h, const head_vectors *from, int count, int64_t dim, int32_t *room) {
    const char *rows[MAX_HEAD_BATCH];
    for (int i = 0; i < count; i++, room += h->width) {
        rows[i] = (const char *)room;
        widen(room, (const int8_t *)from->data[i], dim);
    }
    FILL_LAST_SET(rows, count);
    for (int s = 0; s < h->sets; s++) {
        vi32 *codes = h->set[s].codes;
        load_codes_across(codes, rows + s * LANES, dim, h->width);
        for (int64_t d = 0; d < h->width; d += 2)
            codes[d / 2] = (vi32)v_low_halves((vu32)codes[d] + 128, (vu32)codes[d + 1] + 128);
        h->set[s] = (head_set){.codes = codes, .mantissa = v_splat(8), .exponent = v_splat(-3)};
    }
}

/* The scratch has HEAD_SCRATCH_ROWS rows, and holds the codes. After them it leaves a quarter of a set
 * free, and then come the residuals. */
static void land_heads(head_sets *h, head_vectors *from, int count, const head_form *form, int32_t *scratch) {
    h->width = round_up(form->dim, BLOCK);
    h->sets = sets_of(count);
    h->from = from;
    h->bytes = is_float(from->dtype) ? form->dim * float_bytes(from->dtype) : 0;
    for (int s = 0; s < h->sets; s++) {
        h->set[s].codes = (vi32 *)scratch + s * h->width;
        h->set[s].not_finite = h->set[s].lone = v_splat(0);
        h->set[s].residuals =
            form->keeps_residuals ? (vi32 *)scratch + (4 * h->sets + 1 + 2 * s) * (h->width / 4) : NULL;
    }
    int32_t *room = scratch + h->sets * LANES * h->width;
    if (from->dtype == INTATTN_INT8) {
        take_int8(h, from, count, form->dim, room);
        return;
    }
    FILL_LAST_SET(from->data, count);
    const bool singles = from->dtype == INTATTN_FLOAT32;
    vi32 peaks[MAX_SETS];
    for (int s = 0; singles && s < h->sets; s++) {
        prefetch_quarter(h, s, 0);
        peaks[s] = load_floats_across(h->set[s].codes, from->data + s * LANES, form->dim, h->width);
    }
    if (from->dtype == INTATTN_INT32) {
        FILL_LAST_SET(from->scales, count);
        land_codes(h, from->data, from->scales, form);
    } else if (!singles || !floats_are_usual(peaks, h->sets)) {
        land_other_floats(h, from, count, form, room);
    } else if (form->factor) {
        land_floats(h, peaks, form, true);
    } else {
        land_floats(h, peaks, form, false);
    }
}

static void quantise_heads(head_sets *h, head_vectors *from, int count, const head_form *form, int32_t *scratch) {
    land_heads(h, from, count, form, scratch);
    if (from->dtype == INTATTN_INT8) return;
    if (!form->wide) to_int8(h, form, count);
    for (int s = 0; s < h->sets; s++) limit_step(&h->set[s], h->width, form->wide);
}
