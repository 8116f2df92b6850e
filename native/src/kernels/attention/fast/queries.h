/* A fast tile's queries, from the caller's tensor to the operands of its first product. */
#pragma once
#include "../precision.h"
#include "fetching.h"

/* Each set's words lie together. Also sets the offsets that undo the keys' flip, and the own terms. */
static void pack_short_queries(tile *t, int first, const short_heads *q, vi32 *out) {
    const int64_t words = query_words(t);
    const short_heads own = {.channels = q->channels, .to_codes = q->to_codes}; /* which the stores cannot alias */
    vi32 sums[2] = {0}, own_terms[2] = {0};
    for (int64_t d = 0, width = q->width; d < width; d += BLOCK) {
        vi16 sum = {0};
        UNROLLED for (int quad = 0; quad < BLOCK; quad += 4, out += QUAD_WORDS) {
            vi16 codes[4];
            vi32 quads[2];
            UNROLLED for (int i = 0; i < 4; i++) sum += codes[i] = v_codes_of(&own, d + quad + i);
            v_code_quads(quads, codes);
            UNROLLED for (int s = 0; s < 2; s++) {
                out[s * words] = HAS_DOT4 ? quads[s] : v_zip(codes[0], codes[1], s);
                if (HAS_DOT4) continue;
                out[s * words + 1] = v_zip(codes[2], codes[3], s);
                own_terms[s] = v_madd_add(own_terms[s], out[s * words], out[s * words + 1]);
            }
        }
        UNROLLED for (int s = 0; s < 2; s++) sums[s] += v_widen(sum, s);
    }
    UNROLLED for (int s = 0; s < 2; s++) {
        const vi32 flips = sums[s] * (CODE_FLIP ? -128 : 0);
        v_store(t->offsets[0] + first + s * LANES, t->bands.rows_in_lanes ? flips - own_terms[s] : flips);
    }
}

/* A query whose peak has a smaller exponent field is not spiked, even against the head's largest key. */
INLINE int32_t least_spiked_field(const tile *t) {
    if (!t->call->details.peaks) return INT32_MAX;
    const int32_t key_peak = __atomic_load_n(t->call->details.bounds + 2 * t->kv_head, __ATOMIC_RELAXED);
    return 126 + bit_length(PEAK_PRODUCT_LIMIT) - (t->call->score_scale.exponent + 31) - (step_exponent(key_peak) + 15);
}

static void name_outputs(tile *t) {
    const intattn_tensor y = t->call->request->y;
    const int64_t batch = t->span->batch, rows = t->rows;
    for (int64_t r = 0; r < rows; r++) t->bands.outputs[r] = tensor_at(&y, batch, t->row[r].head, t->row[r].token);
}

static void quantise_fast_queries(tile *t, row_scratch *scratch) {
    head_vectors queries;
    short_heads q;
    name_queries(&queries, t);
    name_outputs(t);
    if (t->bands.rows_in_lanes) plan_fetching(&scratch->fetcher, t, &queries);
    for (int first = 0; first < t->rows; first += HALVES) {
        start_short_heads(&q, QUERIES, (int)min64(t->rows - first, HALVES), t->call->store->head_dim,
                          (vi16 *)scratch->lanes);
        q.factor = &t->call->score_scale;
        q.lone_field = least_spiked_field(t);
        vi32 *room = (vi32 *)(q.channels + q.width);
        land_short_heads(&q, &queries, first, (int32_t *)room);
        finish_rotation(&q);
        choose_short_steps(&q);
        UNROLLED for (int s = 0; s < 2; s++) note_queries(t, first + s * LANES, &q.set[s]);
        pack_short_queries(t, first, &q, t->bands.rows_in_lanes ? lane_queries(t, first) : room);
        for (int r = first; !t->bands.rows_in_lanes && r < first + q.count; r += LANES, room += query_words(t)) {
            store_rows_across(operands_of(t, 0, r), q.width * sizeof *t->operands, (int)min64(t->rows - r, LANES), room,
                              query_words(t));
        }
    }
}
