/* The stages of a tile at the fast precision. docs/arithmetic-fast.md specifies them. */
#pragma once
#include "biases.h"
#include "output.h"
#include "rows_in_lanes.h"
#include "store.h"
#include "totals.h"

/* Rows in lanes cost the same however many lanes are spare. Rows by themselves cost half as much again with a dot
 * instruction, and else a quarter. */
INLINE bool suits_lanes(int rows) { return (HAS_DOT4 ? 6 : 5) * rows >= 4 * round_up(rows, HALVES); }

/* ---- What the rows see ---- */

/* From a row each to a block each. */
static void turn_seen_bits(tile *t) {
    const int64_t groups = t->bands.padded_rows / HALVES;
    vi16 *out = (vi16 *)t->bands.seen_in_lanes;
    const int16_t *rows[MAX_TILE_ROWS];
    for (int r = 0; r < t->bands.padded_rows; r++) rows[r] = (const int16_t *)seen_by(t, r < t->rows ? r : 0);
    for (int64_t first = 0; first < t->blocks; first += HALVES) {
        for (int64_t g = 0; g < groups; g++)
            turn_halves(out + first * groups + g, groups, rows + g * HALVES, first, false);
    }
    for (int64_t b = 0; b < t->blocks; b++, out += groups) {
        vi16 by_all = out[0], by_any = by_all;
        for (int64_t g = 1; g < groups; g++) by_all &= out[g], by_any |= out[g];
        t->bands.sight[b] = !v_sign_bits((vi32)by_all != -1) ? SEEN_BY_ALL
                            : v_sign_bits((vi32)by_any != 0) ? SEEN_BY_SOME
                                                             : UNSEEN;
    }
}

static void find_masked_sight(tile *t) {
    const int64_t blocks = t->blocks;
    int alike = 1;
    while (alike < t->rows && seen_by(t, alike) == seen_by(t, 0)) alike++;
    t->bands.see_alike = alike == t->rows;
    if (t->bands.rows_in_lanes && !t->bands.see_alike) {
        turn_seen_bits(t);
        return;
    }
    for (int64_t b = 0; b < blocks; b++) {
        uint16_t by_all = seen_by(t, 0)[b], by_any = by_all;
        for (int r = alike; r < t->rows; r++) by_all &= seen_by(t, r)[b], by_any |= seen_by(t, r)[b];
        t->bands.sight[b] = by_all == 0xFFFF ? SEEN_BY_ALL : by_any ? SEEN_BY_SOME : UNSEEN;
    }
}

/* Without a mask a row sees a range, and both its ends rise from row to row. */
static void find_ranged_sight(tile *t) {
    const tile_row *first = t->row, *last = t->row + t->rows - 1;
    bool partly = false;
    for (int64_t b = 0; b < t->blocks; b++) {
        const int64_t start = t->position[b] * BLOCK, end = start + BLOCK;
        const bool some = start < last->end_key && end > first->first_key;
        t->bands.sight[b] = start >= last->first_key && end <= first->end_key ? SEEN_BY_ALL
                            : some                                            ? SEEN_BY_SOME
                                                                              : UNSEEN;
        partly |= t->bands.sight[b] == SEEN_BY_SOME;
    }
    for (int r = 0; partly && t->bands.rows_in_lanes && r < t->bands.padded_rows; r++) {
        const tile_row *row = r < t->rows ? &t->row[r] : last;
        t->bands.ranges[0][r] = (int32_t)min64(row->first_key, INTATTN_MAX_KEYS);
        t->bands.ranges[1][r] = (int32_t)max64(row->end_key, 0);
    }
}

/* ---- Queries ---- */

/* Each set's words lie together. Also sets the offsets that undo the keys' flip. */
static void pack_short_queries(tile *t, int first, const short_heads *q, vi32 *out) {
    const int64_t words = query_words(t);
    const short_heads own = {.channels = q->channels, .to_codes = q->to_codes}; /* which the stores cannot alias */
    vi32 sums[2] = {0};
    for (int64_t d = 0, width = q->width; d < width; d += BLOCK) {
        vi16 sum = {0};
        UNROLLED for (int quad = 0; quad < BLOCK; quad += 4, out += QUAD_WORDS) {
            vi16 codes[4];
            vi32 quads[2];
            UNROLLED for (int i = 0; i < 4; i++) sum += codes[i] = v_codes_of(&own, d + quad + i);
            v_code_quads(quads, codes);
            UNROLLED for (int s = 0; s < 2; s++) {
                out[s * words] = HAS_DOT4 ? quads[s] : v_zip(codes[0], codes[1], s);
                if (!HAS_DOT4) out[s * words + 1] = v_zip(codes[2], codes[3], s);
            }
        }
        UNROLLED for (int s = 0; s < 2; s++) sums[s] += v_widen(sum, s);
    }
    UNROLLED for (int s = 0; s < 2; s++) v_store(t->offsets[0] + first + s * LANES, sums[s] * (CODE_FLIP ? -128 : 0));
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

/* ---- The stages ---- */

/* For some bands. */
typedef struct {
    void (*weigh)(const tile *t, int64_t first, int64_t end, row_scratch *scratch);
    void (*add_values)(const tile *t, int64_t first, int64_t end, int32_t *totals, row_scratch *scratch);
} band_products;

static const band_products *products_of(const tile *t) {
    static const band_products BY_ROWS = {weigh_by_rows, add_values_by_rows},
                               WITH_VECTORS = {weigh_in_lanes, add_values_in_lanes};
#ifdef HAS_MATRICES
    static const band_products WITH_MATRICES = {weigh_with_matrices, add_values_with_matrices};
    if (t->bands.rows_in_lanes && may_use_amx()) return &WITH_MATRICES;
#endif
    return t->bands.rows_in_lanes ? &WITH_VECTORS : &BY_ROWS;
}

static void fast_begin(tile *t, row_scratch *scratch) {
    const bool masked = t->call->request->mask.data;
    t->bands.padded_rows = 0;
    if (!place_tile(t)) return;
    t->bands.rows_in_lanes = suits_lanes(t->rows);
    t->bands.padded_rows = t->bands.rows_in_lanes ? round_up(t->rows, HALVES) : t->rows;
    find_blocks(t, BAND_BLOCKS, masked || !t->bands.rows_in_lanes);
    (masked ? find_masked_sight : find_ranged_sight)(t);
    find_penalties(t);
    if (is_short(t) && t->parts == 1) prefetch_start(t, &t->keys, 0, t->blocks);
    quantise_fast_queries(t, scratch);
    v_store(summary_of(t, bands_of(t), 0), v_splat(0)); /* which spare lanes read */
}

/* Also weighs each band, while its scores are in registers. */
static void fast_scores(tile *t, int64_t part, row_scratch *scratch) {
    const int64_t first = first_band_of(t, part), end = first_band_of(t, part + 1);
    if (first < end) products_of(t)->weigh(t, first, end, scratch);
}

static void fast_weigh(tile *t, int first, int end, row_scratch *scratch) {
    if (t->blocks) refine_rows(t, scratch);
    for (; first < max64(end, t->bands.padded_rows); first += LANES) find_totals(t, first);
}

static void fast_values(tile *t, int64_t part, row_scratch *scratch) {
    const int64_t first = first_band_of(t, part), end = first_band_of(t, part + 1);
    int32_t *totals = totals_of(t, part);
    const vi32 rounding = v_splat(part ? 0 : 1 << (TOTAL_DROP - 1));
    for (int64_t i = 0, words = t->bands.padded_rows * t->values.width; i < words; i += 4 * LANES) {
        UNROLLED for (int v = 0; v < 4; v++) v_store(totals + i + v * LANES, rounding);
    }
    if (first < end) products_of(t)->add_values(t, first, end, totals, scratch);
}

static const attention_stages FAST_STAGES = {store_fast_heads, fast_begin,  fast_scores, fast_weigh,
                                             fast_values,      fast_finish, false};
