/* S4: exponentials, and weights scaled by mass. Logits count in powers of two, not in nats. */
#pragma once
#include "../base.h"

#define FAR 1024 /* a key this many halvings below the best has no weight, whatever its value's step */
#define MASS_RUN 65536 /* keys, which are summed in pairs: see lane_sum */
#define LOGIT_PADDING 32 /* rows of logits come in whole pairs of the longest vectors */

/* 2^-f in Q30, for the fraction f of a gap. */
INLINE int64_t exp_mantissa(int64_t gap, bool wide) {
    if (wide) return polynomial_exp(gap, 20);
    int64_t entry = EXP_WORDS[gap >> 8 & 15];
    int64_t drop_q16 = (gap & 255) * EXP_DROP_Q16 >> 8;
    return (entry - (entry * drop_q16 >> 16)) << 16;
}

/* The same in Q30, for the wide form. */
INLINE vu32 v_wide_mantissa(vu32 gap) {
    vu32 mantissa = (vu32)v_splat((int32_t)EXP_POLYNOMIAL[5]), fraction_q32 = gap << 12;
    UNROLLED for (int i = 4; i >= 0; i--) mantissa = EXP_POLYNOMIAL[i] - v_mul_high(mantissa, fraction_q32);
    return mantissa;
}

/* And in Q14 for two vectors at once: the first's in the low half of each lane. */
INLINE vu32 v_paired_mantissas(vu32 first_gap, vu32 second_gap) {
    vu16 both = (vu16)v_low_halves(first_gap, second_gap);
#ifdef v_look_up_words
    vu16 entry = v_look_up_words(EXP_WORDS, both >> 8); /* which reads the index modulo 16 */
#else
    vu16 index = both >> 8 & 15;
    vu16 entry = v_look_up(EXP_LOW_BYTES, index) | v_look_up(EXP_HIGH_BYTES, index) << 8; /* low byte 0 is zero */
#endif
    vu16 drop_q16 = v_mul_high16(both << 8, (vu16){0} + EXP_DROP_Q16);
    return (vu32)(entry - v_mul_high16(entry, drop_q16));
}

/* base + factor * the biased exponent of each step. One instruction, with VNNI. */
INLINE vi32 v_add_exponents(vi32 base, vi32 steps, int16_t factor) {
    return v_madd_add(base, steps, v_splat((int32_t)((uint32_t)factor << 16)));
}

typedef struct {
    int64_t exponentials, amounts, count; /* two sums, and how many amounts are not zero */
} mass;

/* The right shift that brings the amounts' sum under 2^S, with S = 15 + max(0, ceil(log2 n) - 4). */
INLINE int mass_shift(mass m) {
    int64_t extra_bits = max64(bit_length(m.count - 1) - 4, 0);
    return (int)max64(bit_length(m.amounts) - 15 - extra_bits, 0);
}

/* The steps of a row's values, by block; `top` is the largest biased exponent less its key's whole gap. */
typedef struct {
    const int32_t *steps;
    const int64_t *group;
    int32_t top;
} value_steps;

INLINE const int32_t *steps_at(const int32_t *steps, const int64_t *group, int64_t key) {
    return steps + group[(uint64_t)key / BLOCK] * BLOCK + (uint64_t)key % BLOCK;
}

/* The steps of vector v of a pair that starts at `key`. A pair of short vectors lies within one block. */
INLINE vi32 v_load_steps(value_steps values, int64_t key, int v) {
    if (LANES < BLOCK) return v_load(steps_at(values.steps, values.group, key) + v * LANES);
    return v_load(steps_at(values.steps, values.group, key + v * LANES));
}

/* 1 in each lane that is positive, for lanes that are not negative. SSE2 has no minimum. */
INLINE vi32 v_count_positive(vi32 v) { return LANES < 8 ? -(v > 0) : v_min(v, v_splat(1)); }

/* A run's mass, lane by lane. */
typedef struct {
    lane_sum exponentials, amounts;
    vi32 count;
} lane_mass;

/* Turns padded logits into amounts, in place: each key's exponential, times its value's step if `stepped`. Takes the
 * run of up to MASS_RUN keys from `start` on. */
INLINE lane_mass exponentiate_run(int32_t *x, int64_t start, int64_t length, int32_t best, value_steps values,
                                  const bool stepped, const bool wide) {
    lane_mass total = {0};
    for (int64_t j = start, end = min64(length, start + MASS_RUN); j < end; j += 2 * LANES) {
        vu32 gaps[2], exponentials[2], amounts[2];
        UNROLLED for (int v = 0; v < 2; v++) gaps[v] = (uint32_t)best - (vu32)v_load(x + j + v * LANES);
        vu32 pair = wide ? (vu32){0} : v_paired_mantissas(gaps[0], gaps[1]);
        vu32 short_mantissas[2] = {pair & 0xFFFF, pair >> 16}, long_mantissas[2] = {pair << 16, pair & 0xFFFF0000};
        UNROLLED for (int v = 0; v < 2; v++) {
            vi32 whole = (vi32)(gaps[v] >> logit_bits(wide));
            vu32 mantissa = wide ? v_wide_mantissa(gaps[v]) : long_mantissas[v];
            exponentials[v] = v_shift_right(mantissa, whole);
            amounts[v] = exponentials[v];
            if (stepped) {
                vi32 step = v_load_steps(values, j, v);
                vu32 weighted = wide ? mantissa : (vu32)v_madd((vi32)short_mantissas[v], step);
                amounts[v] = v_shift_right(weighted, v_add_exponents(whole + values.top, step, -1));
            }
            total.count += v_count_positive((vi32)amounts[v]);
            v_store(x + j + v * LANES, (vi32)amounts[v]);
        }
        add_lanes(&total.exponentials, exponentials[0] + exponentials[1]);
        add_lanes(&total.amounts, amounts[0] + amounts[1]);
    }
    return total;
}

/* The same for a whole row that has no values. */
INLINE mass exponentiate(int32_t *x, int64_t length, int32_t best, const bool wide) {
    mass total = {0, 0, 0};
    for (int64_t start = 0; start < length; start += MASS_RUN) {
        lane_mass run = exponentiate_run(x, start, length, best, (value_steps){0}, false, wide);
        total.amounts += total_of(run.amounts);
        total.count += v_total(run.count);
    }
    total.exponentials = total.amounts;
    return total;
}

/* From a distance below the best score to a gap: floor(distance * mantissa / 2^shift), at most `far`. */
typedef struct {
    uint32_t mantissa;
    int shift;
    int32_t far;
} gap_map;

INLINE gap_map map_to_gaps(scale unit, bool wide) {
    scale factor = scale_mul(unit, LOG2E);
    int shift = (int)clamp64(-factor.exponent - logit_bits(wide), 0, 127);
    return (gap_map){.mantissa = factor.mantissa, .shift = shift, .far = FAR << logit_bits(wide)};
}

INLINE int32_t gap_of(uint64_t distance, gap_map map) {
    unsigned __int128 gap = (unsigned __int128)distance * map.mantissa >> map.shift;
    return gap < (unsigned)map.far ? (int32_t)gap : map.far;
}

/* Turns distances below 2^32 into padded logits whose best is 0, in place. */
static void logits_from_distances(int32_t *x, int64_t length, gap_map map) {
    int shift = (int)min64(map.shift, 63);
    /* Clamping a distance to just past `far` keeps the product inside its lane. */
    uint64_t reach = shift + bit_length(map.far) < 64 ? ((uint64_t)map.far << shift) / map.mantissa + 1 : UINT32_MAX;
    vu32 limit = (vu32){0} + (uint32_t)min64((int64_t)reach, UINT32_MAX);
    vu32 far = (vu32)v_splat(map.far);
    for (int64_t j = 0; j < length; j += LANES) {
        vu32 distance = (vu32)v_load_upto(x + j, length - j);
        distance = (vu32)v_select(distance < limit, (vi32)distance, (vi32)limit);
        vu32 gap = v_mul_shift(distance, (vu32){0} + map.mantissa, 0, shift);
        v_store(x + j, -v_select(gap < far, (vi32)gap, (vi32)far));
    }
    for (int64_t j = length; j % LOGIT_PADDING; j++) x[j] = -map.far;
}

/* Guard: the scores span less than 2^32, so that each distance fits a lane. Returns the weights' sum. */
static int64_t softmax_row(const int64_t *scores, int64_t length, scale unit, int32_t *weights, int32_t *amounts) {
    int64_t low = INT64_MAX, best = INT64_MIN, sum = 0;
    for (int64_t j = 0; j < length; j++) {
        low = min64(low, scores[j]);
        best = max64(best, scores[j]);
    }
    gap_map map = map_to_gaps(unit, false);
    mass total = {0, 0, 0};
    if (takes_fast_path(INTATTN_SITE_SOFTMAX, (uint64_t)best - (uint64_t)low <= UINT32_MAX)) {
        for (int64_t j = 0; j < length; j++) amounts[j] = (int32_t)((uint32_t)best - (uint32_t)scores[j]);
        logits_from_distances(amounts, length, map);
        total = exponentiate(amounts, round_up(length, LOGIT_PADDING), 0, false);
    } else {
        for (int64_t j = 0; j < length; j++) {
            int32_t gap = gap_of((uint64_t)best - (uint64_t)scores[j], map);
            amounts[j] = (int32_t)floor_shift(exp_mantissa(gap, false), gap >> logit_bits(false));
            total.amounts += amounts[j];
            total.count += amounts[j] > 0;
        }
    }
    int shift = mass_shift(total);
    for (int64_t j = 0; j < length; j++) {
        weights[j] = (amounts[j] + (1 << shift >> 1)) >> shift;
        sum += weights[j];
    }
    return sum;
}

static int64_t token_weights(const int32_t *logits, int64_t length, scale unit, int32_t *weights) {
    int32_t best = INT32_MIN;
    for (int64_t j = 0; j < length; j++) best = logits[j] > best ? logits[j] : best;
    for (int64_t j = 0; j < length; j++) weights[j] = (int32_t)((uint32_t)best - (uint32_t)logits[j]);
    logits_from_distances(weights, length, map_to_gaps(unit, true));
    return exponentiate(weights, round_up(length, LOGIT_PADDING), 0, true).amounts;
}
