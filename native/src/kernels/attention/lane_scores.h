/* A row's logits in 32-bit lanes, with any softcap and float32 biases, where they provably fit. */
#pragma once
#include "scores.h"

#define HIDDEN_LOGIT (-(1 << 30) - (1 << 23)) /* more than FAR below any other */
#define NEAR_NATS 254 /* below the largest bias, give or take one: such a gap fits 32 bits in Q24 */
#define NEAR_DOUBLINGS 366 /* the same, rounded down */

/* Over all the keys in a tile's blocks, so no row sees more. */
typedef struct {
    int32_t coarsest; /* key step, flags included */
    int32_t value_exponent; /* biased; found only under a float mask */
    softcap_plan cap;
} tile_bounds;

static tile_bounds bound_tile(const tile *t) {
    const intattn_tensor *mask = &t->call->request->mask;
    tile_bounds bounds = {.coarsest = largest_in_tile(t, t->keys.steps)};
    if (mask->data && mask->dtype == INTATTN_FLOAT32) bounds.value_exponent = largest_in_tile(t, t->values.steps) >> 16;
    if (t->call->softcap) bounds.cap = plan_softcap(t->call->softcap);
    return bounds;
}

/* The guard for a tile: 4-bit steps keep dot * step * step under 2^31. */
INLINE bool tile_fits_lanes(const tile *t, const tile_bounds *bounds) {
    bool products_fit = t->fast_scores && !is_wide(t) && t->keys.width << (t->ratios && t->plan.above_one) <= 576;
    return products_fit && softcap_fits_lanes(bounds->cap) && !t->call->score_kind;
}

/* And for a row: every key's product is shifted right, so logits stay under 2^30. */
INLINE vi32 v_logits_fit_lanes(vi32 exponent, int32_t coarsest) {
    return exponent < -step_exponent(coarsest) - logit_bits(false);
}

/* A query's step, as its logits need it. */
typedef struct {
    vi32 mantissa, shift;
} query_lanes;

INLINE query_lanes query_lanes_of(const tile *t, int r) {
    return (query_lanes){v_splat(t->of.mantissa[r]), STEP_BIAS - logit_bits(false) - v_splat(t->of.exponent[r])};
}

INLINE vi32 v_logits(vi32 dots, vi32 key_steps, query_lanes query) {
    vu32 scaled = (vu32)dots * (vu32)((vu16)key_steps * (vu16)query.mantissa);
    return v_shift_right_signed((vi32)scaled, v_add_exponents(query.shift, key_steps, -1));
}

static void capped_logits(const tile *t, int r, const int32_t *dots, softcap_plan cap, int32_t *restrict out) {
    const query_lanes query = query_lanes_of(t, r);
    for (int64_t b = 0, blocks = t->blocks; b < blocks; b++) {
        const int32_t *steps = t->keys.steps + t->group[b] * BLOCK;
        UNROLLED for (int i = 0; i < BLOCK; i += LANES)
            v_store(out + b * BLOCK + i, v_logits(v_load(dots + b * BLOCK + i), v_load(steps + i), query));
    }
    softcap_in_lanes(out, t->blocks * BLOCK, cap);
}

/* ---- Biases ---- */

typedef struct {
    const int32_t *entries;
    int64_t end;
    uint32_t largest; /* in Q24, wrapped */
    int32_t near; /* the order of a whole number of nats: lower entries are far */
} bias_lanes;

/* The largest bias is within 2^22, so the whole numbers near it are exact in float32. */
INLINE bias_lanes bias_lanes_of(const tile_row *row) {
    int64_t near = (row->largest_bias >> 24) - NEAR_NATS;
    int length = bit_length(magnitude(near));
    int32_t size = near ? ((length + 125) << 23) + (int32_t)(magnitude(near) << (24 - length)) : 0;
    return (bias_lanes){(const int32_t *)row->mask, row->end_key, (uint32_t)row->largest_bias, near < 0 ? ~size : size};
}

/* What each entry takes from its logit. Near ones are exact, since their gaps are right modulo 2^32. Far ones all get
 * the penalty of 256 nats. */
INLINE vi32 v_penalties(vi32 entries, const bias_lanes *bias) {
    vi32 field = (vi32)((vu32)(entries & INT32_MAX) >> 23);
    vu32 significand = ((vu32)entries & 0x7FFFFF) | 0x800000;
    vu32 rounded = (v_shift_right(significand, 125 - field) + 1) >> 1; /* one of these two shifts leaves nothing */
    vu32 size = rounded | v_shift_left(significand, field - 126);
    vu32 negative = (vu32)(entries >> 31);
    vu32 gap = (bias->largest + negative) - (size ^ negative);
    vi32 far = (entries ^ (vi32)(negative >> 1)) < bias->near;
    return (vi32)(v_mul_high(gap | (vu32)far, (vu32)v_splat(LOG2E_Q30)) >> 10);
}

/* The last guard: a far key has no weight and sets no maximum, whether its penalty is the true one or not. */
INLINE bool far_keys_vanish(logit_summary logits, int32_t best_unbiased, const tile_bounds *bounds) {
    int64_t least_gap = NEAR_DOUBLINGS - ((best_unbiased - logits.best) >> logit_bits(false)) - 1;
    return least_gap >= 32 + max64(bounds->value_exponent - logits.top, 0);
}

/* ---- A row ---- */

/* A row's largest logits, lane by lane: as they are, plus their values' exponents, and before the biases. */
typedef struct {
    vi32 best, weighted, unbiased;
} maxima;

/* Takes capped logits from `out`, and others from the dot products. */
INLINE maxima finish_logits(const tile *t, int r, const int32_t *dots, int32_t *out, const bool capped,
                            const bool biased) {
    const int32_t *all_key_steps = t->keys.steps, *all_value_steps = t->values.steps;
    const int64_t *group = t->group, *position = t->position, blocks = t->blocks;
    const uint16_t *seen = seen_by(t, r);
    const query_lanes query = query_lanes_of(t, r);
    const bias_lanes bias = biased ? bias_lanes_of(&t->row[r]) : (bias_lanes){0};
    vi32 best = v_splat(HIDDEN_LOGIT), best_weighted = best, best_unbiased = best;
    for (int64_t b = 0; b < blocks; b++) {
        const int32_t *key_steps = all_key_steps + group[b] * BLOCK, *value_steps = all_value_steps + group[b] * BLOCK;
        const uint32_t bits = seen[b];
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
            int64_t j = b * BLOCK + i, key = biased ? position[b] * BLOCK + i : 0;
            vi32 logit = capped ? v_load(out + j) : v_logits(v_load(dots + j), v_load(key_steps + i), query);
            vi32 entries = {0};
            if (__builtin_expect(bits != 0xFFFF, 0)) {
                logit = v_select(v_mask_of(bits >> i), logit, v_splat(HIDDEN_LOGIT));
                if (biased && key < bias.end) entries = v_load_upto(bias.entries + key, bias.end - key);
            } else if (biased) {
                entries = v_load(bias.entries + key);
            }
            if (biased) {
                best_unbiased = v_max(best_unbiased, logit);
                logit -= v_penalties(entries, &bias);
            }
            best = v_max(best, logit);
            best_weighted = v_max(best_weighted, v_add_exponents(logit, v_load(value_steps + i), 1 << 12));
            v_store(out + j, logit);
        }
    }
    if (LANES == BLOCK && blocks % 2) v_store(out + blocks * BLOCK, v_splat(HIDDEN_LOGIT));
    return (maxima){best, best_weighted, best_unbiased};
}

/* See value_steps. */
INLINE vi32 v_top(vi32 best, vi32 best_weighted) { return -((best - best_weighted) >> logit_bits(false)); }

/* `any` is false if the last guard fails. */
static logit_summary lane_logits(const tile *t, int r, const int32_t *dots, const tile_bounds *bounds, int32_t *out) {
    const bool biased = t->row[r].biased;
    maxima found;
    if (t->call->softcap) {
        capped_logits(t, r, dots, bounds->cap, out);
        found = biased ? finish_logits(t, r, dots, out, true, true) : finish_logits(t, r, dots, out, true, false);
    } else {
        found = biased ? finish_logits(t, r, dots, out, false, true) : finish_logits(t, r, dots, out, false, false);
    }
    int32_t best = v_largest(found.best), top = v_top(v_splat(best), v_splat(v_largest(found.weighted)))[0];
    logit_summary logits = {.best = best, .best_lane = best, .top = top};
    logits.any = !biased || far_keys_vanish(logits, v_largest(found.unbiased), bounds);
    return logits;
}
