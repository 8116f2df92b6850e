/* Which rows leave int8: `auto`'s rule, and the one that `careful` adds. */
#pragma once
#include "logits.h"
#include "store.h"

#define QUERY_SPIKE_STEPS 48
#define PEAK_PRODUCT_LIMIT 10 /* doublings; each side's roundings can add up to 1/226 of the product */
#define MOVED_LIMIT ((1ll << 60) / 25) /* of probability, in Q60 */

/* `auto`'s rule, on the product of two steps: its square times the width reaches 2^-14, about 0.1 nat of noise. */
static bool is_noisy(const tile *t, const tile_row *row, int32_t coarsest) {
    int64_t mantissa = row->mantissa * step_mantissa(coarsest);
    return bit_length(mantissa * mantissa * t->keys.width) + 2 * (row->exponent + step_exponent(coarsest)) > -14;
}

INLINE const int32_t *of_head(const tile *t, const int32_t *all) { return all + t->kv_head * t->call->store->slots; }

static int32_t largest_in_tile(const tile *t, const int32_t *by_slot) {
    vi32 largest = {0};
    for (int64_t b = 0; b < t->blocks; b++) {
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) largest =
            v_max(largest, v_load(by_slot + t->group[b] * BLOCK + i));
    }
    return v_largest(largest);
}

INLINE bool reach_limit(int32_t peak, int32_t other) {
    int64_t product = (int64_t)step_mantissa(peak) * step_mantissa(other);
    return floor_shift(product, max64(-step_exponent(peak) - step_exponent(other), 0)) >= PEAK_PRODUCT_LIMIT;
}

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

INLINE bool query_is_spike(const tile *t, row q, head_step step) {
    if (!reach_limit(step.peak, t->largest_peak)) return false;
    return is_spike(step.peak, pack_step(step.mantissa, step.exponent), QUERY_SPIKE_STEPS) ||
           stands_alone(q.codes, t->call->store->head_dim);
}

/* A spike rotates into nearly equal magnitudes, which all round the same way. */
INLINE bool roundings_may_add_up(const tile *t, int r) {
    const tile_row *row = &t->row[r];
    const careful_rule *rule = t->call->careful;
    if (!row->spike && !reach_limit(row->peak, t->largest_spike)) return false;
    return reach_limit(row->peak, largest_seen(t, r, of_head(t, row->spike ? rule->peaks : rule->spikes)));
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
    apply_steps(t, &t->row[r], rounded, false);
    to_probabilities(t, r, rounded);
    exact_logits(t, r, exact, scratch->lanes);
    to_probabilities(t, r, exact);
    uint64_t moved = 0;
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) moved += magnitude(rounded[j] - exact[j]);
    return moved >= MOVED_LIMIT;
}

/* For a row that sees some keys, all of them finite. */
static bool needs_wide(const tile *t, int r, int32_t coarsest, row_scratch *scratch) {
    careful_rule *rule = t->call->careful;
    if (is_noisy(t, &t->row[r], coarsest)) return true;
    if (!rule || atomic_load_explicit(&rule->met, memory_order_relaxed) || !roundings_may_add_up(t, r)) return false;
    /* In a head this small ordinary vectors are spikes too, so the harm is measured. */
    if (t->keys.width == BLOCK && !roundings_move_softmax(t, r, scratch)) return false;
    if (rule->advises) atomic_store_explicit(&rule->met, true, memory_order_relaxed);
    return !rule->advises;
}
