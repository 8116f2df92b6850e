/* Which rows leave int8. A noisy one always does. A suspect one is measured at `auto`, and mostly not at `careful`. */
#pragma once
#include "lane_scores.h"
#include "residuals.h"

#define PEAK_PRODUCT_LIMIT 10 /* doublings; each side's roundings can add up to 1/226 of the product */
#define LARGE_LOGIT (16 << 12) /* a vector's roundings can change its length, and so its scores, by 1/150 */
#define MOVED_LIMIT(bits) ((1ull << bits) / 25) /* of probability */

/* On the product of two steps: its square times the width reaches 2^-14, about 0.1 nat of noise. */
INLINE vi32 v_is_noisy(const tile *t, vi32 mantissa, vi32 exponent, int32_t coarsest) {
    vu32 product = (vu32)mantissa * (uint32_t)step_mantissa(coarsest);
    vi32 length = v_bit_length(product * product * (uint32_t)t->keys.width);
    return length + 2 * (exponent + step_exponent(coarsest)) > -14;
}

/* ---- Suspects. A spike rotates into nearly equal magnitudes, which all round the same way. ---- */

INLINE vi32 v_reach_limit(vi32 peak, vi32 other) {
    vu32 product = (vu32)(peak & 0xFFFF) * (vu32)(other & 0xFFFF);
    vi32 shift = v_max(-v_step_exponent(peak) - v_step_exponent(other), v_splat(0));
    return v_shift_right(product, shift) >= PEAK_PRODUCT_LIMIT;
}

/* A bit for each row that some key of its head would make suspect, if the row saw it. The others read no peak. */
static uint64_t possible_suspects(const tile *t) {
    const int32_t *bounds = t->call->details.bounds + 2 * t->kv_head;
    const vi32 any_key = v_splat(__atomic_load_n(bounds, __ATOMIC_RELAXED));
    const vi32 spikes = v_splat(__atomic_load_n(bounds + 1, __ATOMIC_RELAXED));
    uint64_t rows = 0;
    for (int first = 0; first < t->rows; first += LANES) {
        vi32 other = v_select(v_load(t->of.spike + first), any_key, spikes);
        rows |= (uint64_t)v_sign_bits(v_reach_limit(v_load(t->of.peak + first), other)) << first;
    }
    return rows;
}

static bool roundings_may_add_up(const tile *t, int r) {
    const bool spike = t->of.spike[r];
    const int32_t largest = largest_seen(t, r, peaks_of(t), spike ? ~SPIKE : ~0);
    return (spike || largest & SPIKE) && v_reach_limit(v_splat(t->of.peak[r]), v_splat(largest & ~SPIKE))[0];
}

/* ---- `auto` measures a suspect with the residuals ---- */

INLINE bool is_large(logit_summary logits) { return magnitude(logits.best) >= LARGE_LOGIT; }

/* Turns logits into exponentials. Returns what makes those probabilities in Q61. */
static uint32_t to_shares(const tile *t, int r, int32_t *x, logit_summary logits) {
    const int64_t total = exponentiate(x, padded_keys(t), logits.best_lane, false).exponentials;
    const scale divisor = denominator(t, &t->row[r], logits.best, total);
    return (uint32_t)floor_shift((1ll << 61) / divisor.mantissa, divisor.exponent);
}

/* `lanes` is null unless the row's `logits` took the 32-bit form. */
static bool differs_from_residuals(const tile *t, int r, const int32_t *logits, logit_summary rounded,
                                   const tile_bounds *lanes, row_scratch *scratch) {
    const int64_t length = t->blocks * BLOCK;
    int64_t *restrict dots = scratch->exact_logits;
    int32_t *restrict before = scratch->measured, *restrict after = before + t->stride;
    (t->of.spike[r] || is_large(rounded) ? correct_all_keys : correct_spikes)(t, r, dots, scratch);
    logit_summary corrected = {0};
    if (lanes) {
        for (int64_t j = 0; j < length; j++) before[j] = (int32_t)dots[j];
        corrected = lane_logits(t, r, before, lanes, after);
    }
    if (!corrected.any)
        corrected = general_logits(t, r, largest_seen(t, r, t->keys.steps, ~0), 0, INTATTN_SCORES_NONE, dots, after);
    memcpy(before, logits, padded_keys(t) * sizeof *before);
    const uint64_t share_before = to_shares(t, r, before, rounded), share_after = to_shares(t, r, after, corrected);
    uint64_t moved = 0;
    for (int64_t j = 0; j < length; j++)
        moved += magnitude((int64_t)((uint32_t)before[j] * share_before - (uint32_t)after[j] * share_after));
    return moved >= MOVED_LIMIT(61);
}

/* ---- `careful` measures only in a head of one block, where ordinary vectors are spikes too ---- */

/* From the query at 23 bits and the keys at 30, for a head of one block. */
static void exact_logits(const tile *t, int r, int64_t *out, int32_t *scratch) {
    const intattn_tensor *k = t->call->details.floats;
    int64_t dim = t->call->store->head_dim, sign = t->call->score_scale.mantissa < 0 ? -1 : 1;
    int32_t *query = scratch, *key = scratch + BLOCK;
    int exponent = land(query, scaled_query(t, r, query), dim, BLOCK, 23) + logit_bits(false);
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) {
        out[j] = 0;
        if (!(seen_by(t, r)[j / BLOCK] >> j % BLOCK & 1)) continue;
        scale unit = read_floats(key, tensor_at(k, t->span->batch, t->kv_head, position_of(t, j)), k->dtype, dim);
        int64_t dot = 0, grid = unit.exponent + 30;
        for (int64_t d = 0; d < dim; d++) dot += (int64_t)query[d] * key[d];
        out[j] = floor_shift(sign * dot, max64(-exponent - grid, 0));
    }
}

static void to_probabilities(const tile *t, int r, int64_t *x) {
    int bits = logit_bits(false);
    int64_t length = t->blocks * BLOCK, best = cap_and_mask(t, r, x, INTATTN_SCORES_NONE), total = 0;
    for (int64_t j = 0; j < length; j++) {
        x[j] = min64(best - x[j], FAR << bits);
        total += floor_shift(exp_mantissa(x[j], false), x[j] >> bits);
    }
    scale share = scale_div(power_of_two(0), denominator(t, &t->row[r], best, total));
    for (int64_t j = 0; j < length; j++) x[j] = probability(x[j], share, false);
}

static bool differs_from_floats(const tile *t, int r, row_scratch *scratch) {
    int64_t *rounded = scratch->logits, *exact = scratch->exact_logits;
    gather_dots(t, r, rounded);
    apply_steps(t, r, rounded, 0, false);
    to_probabilities(t, r, rounded);
    exact_logits(t, r, exact, scratch->lanes);
    to_probabilities(t, r, exact);
    uint64_t moved = 0;
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) moved += magnitude(rounded[j] - exact[j]);
    return moved >= MOVED_LIMIT(60);
}

static bool needs_care(const tile *t, int r, row_scratch *scratch) {
    return roundings_may_add_up(t, r) && (t->keys.width > BLOCK || differs_from_floats(t, r, scratch));
}
