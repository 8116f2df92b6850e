/* From dot products to byte weights, score by score, whichever way the lanes run. */
#pragma once
#include "../../rows/softcap.h"
#include "../rows.h"
#include "../scores.h"
#include "heads.h"

#define FLOOR (-496 * 64) /* the least that a band's maxima can be, so that hidden keys get no weight */
#define HIDDEN INT16_MIN
#define DITHERED_GAP (5 * 64) /* past this a weight is under 8, and many that are equal must not all round alike */
#define LEAST_SHIFT -14 /* of a dot product, less the two steps' exponents */
#define QUAD_WORDS (HAS_DOT4 ? 1 : 2) /* four operands are bytes for a dot instruction, and else int16 */

#ifndef v_weigh4_add
#define VALUE_BIAS 0
#define v_weigh4_add v_dot4_add
#endif

/* Adds unsigned weights times signed values, each value plus VALUE_BIAS. */
INLINE vi32 v_weigh_add(vi32 sum, vi32 weights, vi32 values) {
#ifdef v_dot4_add
    return v_weigh4_add(sum, weights, values);
#else
    return v_madd_add(sum, weights, values);
#endif
}

/* What is kept for each band and row: the best logit before any softcap or bias, and after; the largest heft, which
 * is a logit plus the logarithm of its value's step; and the exponentials' sum. */
enum { RAW_BEST, BEST, TOP, MASS };

INLINE int64_t bands_of(const tile *t) { return t->blocks / BAND_BLOCKS; }
INLINE int64_t first_band_of(const tile *t, int64_t part) { return bands_of(t) * part / t->parts; }
INLINE int32_t *summary_of(const tile *t, int64_t band, int field) {
    return t->bands.summaries + (band * BAND_FIELDS + field) * t->bands.padded_rows;
}

/* A band's steps, unpacked. Keys that are not finite get any exponent: they are hidden, or refused. */
INLINE vi32 v_key_exponents(vi32 steps) { return steps >> 16; }
INLINE vi32 v_key_factors(vi32 steps) { return (steps & 15) << 7; }
INLINE vi32 v_value_logs(vi32 steps) { return steps - LOG_BIAS; }
INLINE vi32 v_query_shifts(vi32 exponents) { return LEAST_SHIFT + STEP_BIAS - exponents; }

/* The factors are the products of the steps' mantissas, times 128. A logit saturates at 128 doublings or more. */
INLINE vi16 v_short_logits(const vi32 dots[2], vi32 first_shifts, vi32 second_shifts, vi16 factors) {
    return v_mul_round16(
        v_narrow(v_shift_right_signed(dots[0], first_shifts), v_shift_right_signed(dots[1], second_shifts)), factors);
}

/* From int8's logits. */
INLINE vi16 v_shortened(const int32_t *logits) {
    return v_narrow((v_load(logits) + 32) >> 6, (v_load(logits + LANES) + 32) >> 6);
}

/* For up to a band's vectors. */
static void cap_short_logits(const tile *t, vi16 *logits, int count) {
    int32_t fine[BLOCK * HALVES > BAND ? BLOCK * HALVES : BAND];
    for (int i = 0; i < count; i++) {
        UNROLLED for (int s = 0; s < 2; s++) v_store(fine + i * HALVES + s * LANES, v_widen(logits[i], s) * 64);
    }
    const softcap_plan plan = plan_softcap(t->call->softcap);
    if (softcap_fits_lanes(plan))
        softcap_in_lanes(fine, count * HALVES, plan);
    else
        for (int i = 0; i < count * HALVES; i++) fine[i] = (int32_t)softcap(fine[i], plan);
    for (int i = 0; i < count; i++) logits[i] = v_shortened(fine + i * HALVES);
}

INLINE vi16 v_whole_above(vi16 logits) { return (vi16)((vu16)logits + 63) & -64; }

/* 65280 * 2^-f, for the fraction f of a gap. */
INLINE vu16 v_byte_mantissa(vu16 gap) {
#ifdef v_look_up_64
    return v_look_up_64(BYTE_EXP_TABLE, gap);
#else
    const vu16 f = gap << (16 - SHORT_LOGIT_BITS);
    return BYTE_EXP[0] - v_mul_high16(f, BYTE_EXP[1] - v_mul_high16(f, (vu16){0} + BYTE_EXP[2]));
#endif
}

INLINE vu16 v_byte_exp(vu16 gap) { return v_shift_right16(v_byte_mantissa(gap), gap >> SHORT_LOGIT_BITS); }

/* Two more halvings, so that four exponentials sum within 16 bits. */
INLINE vu16 v_mass_origin(vi16 best) { return (vu16)v_whole_above(best) + (2 << SHORT_LOGIT_BITS); }
INLINE vu16 v_exponential(vi16 logit, vu16 origin) { return v_byte_exp(origin - (vu16)logit); }

/* In the high byte. A gap that reads as negative is so large that neither rounding gives a weight. */
INLINE vu16 v_weight(vi16 heft, vi16 top, vi16 dither) {
    const vu16 gap = (vu16)top - (vu16)heft;
    return v_byte_exp(gap) + (vu16)v_select_above16((vi16)gap, v_splat16(DITHERED_GAP), dither, v_splat16(128));
}

/* How a band's sums join their rows' totals. */
typedef struct {
    vi32 factor, half, shift;
} band_share;

INLINE band_share share_of(const tile *t, int64_t band, int first_row) {
    const vi32 gap = v_load(t->bands.top + first_row) - v_load(summary_of(t, band, TOP) + first_row);
    const vi32 shift = (gap >> SHORT_LOGIT_BITS) + v_load(t->bands.room + first_row), kept = v_min(shift, v_splat(25));
    const vu32 mantissa = (vu32)v_byte_mantissa((vu16)gap) & 0xFFFF;
    const vu32 product = mantissa * (vu32)v_load(t->bands.reciprocal + first_row);
    return (band_share){(vi32)(v_shift_right(product, 20 + shift - kept) + 1) >> 1,
                        (vi32)v_shift_right((vu32)v_splat(1 << 24), 25 - kept), kept};
}

/* Sums are below 2^21 - 2^14 and factors at most 2^10, so that a half up to 2^24 fits too. */
INLINE void add_share(vi32 *total, vi32 sums, band_share share) {
    const vi32 scaled = (vi32)((vu32)sums * (vu32)share.factor + (vu32)share.half);
    *total = (vi32)((vu32)*total + (vu32)v_shift_right_signed(scaled, share.shift));
}
