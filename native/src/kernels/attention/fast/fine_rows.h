/* The rows that 16 bits cannot hold, or that int8 codes may get wrong. Their logits are found again, finely. */
#pragma once
#include "../precision.h"
#include "keys_in_lanes.h"
#include "products.h"

#define REACH (64 * 64) /* with its best logit within this, a row loses nothing where others saturate */

INLINE vi32 v_largest_summary(const tile *t, int field, int first_row) {
    vi32 largest = v_splat(FLOOR);
    for (int64_t band = 0; band < bands_of(t); band++)
        largest = v_max(largest, v_load(summary_of(t, band, field) + first_row));
    return largest;
}

/* Against the coarsest key that they see. A model's stores keep no peaks, and leave out the default's tests. */
INLINE vi32 v_needs_fine_logits(const tile *t, vi32 mantissa, vi32 exponent, int32_t coarsest, vi32 raw_best,
                                vi32 best) {
    const vi32 size = (vi32)v_abs(best);
    vi32 needs = (exponent + step_exponent(coarsest) > LEAST_SHIFT) | (v_max((vi32)v_abs(raw_best), size) >= REACH);
    if (t->call->details.peaks) needs |= v_is_noisy(t, mantissa, exponent, coarsest) | (size >= LARGE_LOGIT >> 6);
    return needs;
}

static void put_in_lane(const tile *t, int r, int64_t band, const int16_t *weights) {
    int32_t *lane = (int32_t *)lane_weights(t, band, r / LANES * LANES) + r % LANES;
    UNROLLED_IN_SIMD for (int word = 0; word < BAND_WORDS; word++)
        memcpy(lane + word * LANES, weights + quad_place(word / QUAD_WORDS) + word % QUAD_WORDS * 2, sizeof *lane);
}

/* Up to the last one in which the row sees a spike. In real heads that is mostly the first token alone. */
static int64_t bands_with_spikes(const tile *t, int r) {
    for (int64_t b = t->blocks - 1; b > 0; b--) {
        if (seen_spikes(t, r, b)) return b / BAND_BLOCKS + 1;
    }
    return 1;
}

/* Leaves those of the first bands in `amounts`, less their best, which it returns. */
static int64_t find_fine_logits(tile *t, int r, int64_t bands, int32_t coarsest, row_scratch *scratch) {
    const int64_t blocks = t->blocks;
    t->blocks = bands * BAND_BLOCKS;
    fine_dots(t, r, SHORT_RESIDUAL_BITS, scratch->logits, scratch);
    const logit_summary logits = general_logits(t, r, coarsest, fine_bits(SHORT_RESIDUAL_BITS), INTATTN_SCORES_NONE,
                                                scratch->logits, scratch->amounts);
    t->blocks = blocks;
    return logits.best;
}

/* Unless the row is done `whole`, its later bands keep their logits, and so these keep their origin. */
static void weigh_finely(tile *t, int r, bool whole, int32_t coarsest, row_scratch *scratch) {
    const int64_t bands = whole ? bands_of(t) : bands_with_spikes(t, r);
    const int64_t best = find_fine_logits(t, r, bands, coarsest, scratch);
    if (whole && is_out_of_range(t, best)) {
        refuse(t->call->status, INTATTN_SCORE_OUT_OF_RANGE);
        return;
    }
    t->row[r].logit_offset = whole ? best : 0;
    const int32_t restored = whole ? 0 : (int32_t)clamp64(best, -(1 << 24), 1 << 24);
    for (int64_t j = 0; restored && j < bands * BAND; j++) scratch->amounts[j] += restored;
    for (int64_t band = 0; band < bands; band++) {
        vi16 logits[BAND_VECTORS], logs[BAND_VECTORS];
        int16_t weights[BAND];
        EACH_BAND_VECTOR(v) {
            logits[v] = v_shortened(scratch->amounts + band * BAND + v * HALVES);
            logs[v] = v_band_logs(t, band, v);
        }
        weigh_row_band(t, r, band, logits, logs, t->bands.rows_in_lanes ? weights : row_weights(t, r, band));
        if (t->bands.rows_in_lanes) put_in_lane(t, r, band, weights);
    }
}

/* Returns whether it needed fine logits. Without the residuals for those, it is marked for a second pass. */
static bool examine_fast_row(tile *t, int r, bool suspect, int32_t raw_best, int32_t best, row_scratch *scratch) {
    const attention_call *call = t->call;
    if (!t->row[r].seen) see_row(t, r, t->position[0]);
    const int32_t coarsest = coarsest_seen(t, r);
    if (!coarsest) return false;
    const vi32 needs = v_needs_fine_logits(t, v_splat(t->of.mantissa[r]), v_splat(t->of.exponent[r]), coarsest,
                                           v_splat(raw_best), v_splat(best));
    if (!needs[0] && !(suspect && roundings_may_add_up(t, r))) return false;
    if (call->details.peaks && !call->details.planes)
        call->wide_rows[index_of(t, &t->row[r])] = true;
    else
        weigh_finely(t, r, needs[0] || t->of.spike[r], coarsest, scratch);
    return true;
}

/* Most rows pass even against the coarsest key of the tile, and need no look at their own. */
static void refine_rows(tile *t, row_scratch *scratch) {
    const int32_t coarsest = largest_in_tile(t, t->keys.steps);
    const uint64_t suspects = t->call->details.peaks ? possible_suspects(t) : 0;
    int fine = 0;
    for (int first = 0; first < t->rows; first += LANES) {
        const vi32 raw_best = v_largest_summary(t, RAW_BEST, first), best = v_largest_summary(t, BEST, first);
        const vi32 needs = v_needs_fine_logits(t, v_load(t->of.mantissa + first), v_load(t->of.exponent + first),
                                               coarsest, raw_best, best);
        uint32_t doubtful = coarsest >= BAD_VALUE ? ~0u : v_sign_bits(needs) | (uint32_t)(suspects >> first);
        for (doubtful &= (1u << min64(t->rows - first, LANES)) - 1; doubtful; doubtful &= doubtful - 1) {
            const int i = __builtin_ctz(doubtful), r = first + i;
            fine += examine_fast_row(t, r, suspects >> r & 1, raw_best[i], best[i], scratch);
        }
    }
    if (t->call->only_marked) return; /* the first pass counted them */
    count_rows(INTATTN_SITE_SOFTMAX, false, fine);
    count_rows(INTATTN_SITE_SOFTMAX, HAS_SIMD, t->rows - fine);
    if (t->first_row) return; /* the other sites have one form, so a head's first tile counts all its rows */
    const int64_t rows = t->span->queries * (t->call->request->heads / t->call->store->kv_heads);
    count_rows(INTATTN_SITE_REQUANT, HAS_SIMD, rows);
    count_rows(INTATTN_SITE_SCORE, HAS_SIMD, rows);
    count_rows(INTATTN_SITE_PROB_V, HAS_SIMD, rows);
}
