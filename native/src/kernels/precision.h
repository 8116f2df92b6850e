/* Which rows leave int8: `auto`'s rule, and the one that `careful` adds. */
#pragma once
#include "logits.h"
#include "queries.h"

#define PEAK_PRODUCT_LIMIT 10 /* doublings; each side's roundings can add up to 1/226 of the product */
#define MOVED_LIMIT ((1ll << 60) / 25) /* of probability, in Q60 */

/* `auto`'s rule, on the product of two steps: its square times the width reaches 2^-14, about 0.1 nat of noise. */
INLINE vi32 v_is_noisy(const tile *t, vi32 mantissa, vi32 exponent, int32_t coarsest) {
    vu32 product = (vu32)mantissa * (uint32_t)step_mantissa(coarsest);
    vi32 length = v_bit_length(product * product * (uint32_t)t->keys.width);
    return length + 2 * (exponent + step_exponent(coarsest)) > -14;
}

INLINE const int32_t *of_head(const tile *t, const int32_t *all) { return all + t->kv_head * t->call->store->slots; }

INLINE vi32 v_reach_limit(vi32 peak, int32_t other) {
    vu32 product = (vu32)(peak & 0xFFFF) * (uint32_t)step_mantissa(other);
    vi32 shift = v_max(-v_step_exponent(peak) - step_exponent(other), v_splat(0));
    return v_shift_right(product, shift) >= PEAK_PRODUCT_LIMIT;
}

INLINE bool reach_limit(int32_t peak, int32_t other) { return v_reach_limit(v_splat(peak), other)[0]; }

static void survey_keys(tile *t) {
    t->largest_peak = largest_in_tile(t, of_head(t, t->call->careful->peaks));
    t->largest_spike = largest_in_tile(t, of_head(t, t->call->careful->spikes));
}

/* One code is at least four times each of the others. */
static bool stands_alone(const int32_t *codes, int64_t dim) {
    vi32 quarter = v_splat((int32_t)(peak_of(codes, dim) / 4)), above = {0};
    for (int64_t d = 0; d < dim; d += LANES) above -= (vi32)v_abs(v_load_upto(codes + d, dim - d)) > quarter;
    return v_total(above) == 1;
}

/* The query as codes, under the size of the score scale and log2(e). It is finite, and that scale is not zero. */
static row scaled_query(const tile *t, const tile_row *place, int32_t *codes) {
    const attention_call *call = t->call;
    scale unit = read_floats(codes, query_of(t, place), call->request->q.dtype, call->store->head_dim);
    return int32_row(codes, scale_mul(unit, size_of_score_scale(call)));
}

/* A spike rotates into nearly equal magnitudes, which all round the same way. */
INLINE bool roundings_may_add_up(const tile *t, int r, int32_t *scratch) {
    const tile_row *row = &t->row[r];
    const careful_rule *rule = t->call->careful;
    const int32_t peak = t->of.peak[r];
    if (!reach_limit(peak, t->largest_peak)) return false;
    bool spike = t->of.spike[r] || stands_alone(scaled_query(t, row, scratch).codes, t->call->store->head_dim);
    if (!spike && !reach_limit(peak, t->largest_spike)) return false;
    return reach_limit(peak, largest_seen(t, r, of_head(t, spike ? rule->peaks : rule->spikes)));
}

/* From the query at 23 bits and the keys at 30, for a head of one block. */
static void exact_logits(const tile *t, int r, int64_t *out, int32_t *scratch) {
    const intattn_tensor *k = t->call->careful->k;
    int64_t dim = t->call->store->head_dim, sign = t->call->score_scale.mantissa < 0 ? -1 : 1;
    int32_t *query = scratch, *key = scratch + BLOCK;
    int exponent = land(query, scaled_query(t, &t->row[r], query), dim, BLOCK, 23) + logit_bits(false);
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

static bool roundings_move_softmax(const tile *t, int r, row_scratch *scratch) {
    int64_t *rounded = scratch->logits, *exact = scratch->exact_logits;
    gather_dots(t, r, rounded);
    apply_steps(t, r, rounded, false);
    to_probabilities(t, r, rounded);
    exact_logits(t, r, exact, scratch->lanes);
    to_probabilities(t, r, exact);
    uint64_t moved = 0;
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) moved += magnitude(rounded[j] - exact[j]);
    return moved >= MOVED_LIMIT;
}

/* `careful`'s rule, unless it only advises and some row has met it. */
INLINE careful_rule *rule_in_force(const tile *t) {
    careful_rule *rule = t->call->careful;
    return rule && !atomic_load_explicit(&rule->met, memory_order_relaxed) ? rule : NULL;
}

/* Of the rows from `first` on: those that some key of the tile, whose largest step is given, could send wide. */
INLINE vi32 v_may_need_wide(const tile *t, int first, int32_t coarsest) {
    vi32 noisy = v_is_noisy(t, v_load(t->of.mantissa + first), v_load(t->of.exponent + first), coarsest);
    return rule_in_force(t) ? noisy | v_reach_limit(v_load(t->of.peak + first), t->largest_peak) : noisy;
}

/* For a row that sees some keys, all of them finite. */
static bool needs_wide(const tile *t, int r, int32_t coarsest, row_scratch *scratch) {
    if (v_is_noisy(t, v_splat(t->of.mantissa[r]), v_splat(t->of.exponent[r]), coarsest)[0]) return true;
    careful_rule *rule = rule_in_force(t);
    if (!rule) return false;
    if (!roundings_may_add_up(t, r, scratch->lanes)) return false;
    /* In a head this small ordinary vectors are spikes too, so the harm is measured. */
    if (t->keys.width == BLOCK && !roundings_move_softmax(t, r, scratch)) return false;
    if (rule->advises) atomic_store_explicit(&rule->met, true, memory_order_relaxed);
    return !rule->advises;
}
