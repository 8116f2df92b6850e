/* The stages of a tile at the fast precision. docs/arithmetic-fast.md specifies them. */
#pragma once
#include "biases.h"
#include "output.h"
#include "queries.h"
#include "rows_in_lanes.h"
#include "store.h"
#include "totals.h"
#ifdef HAS_MATRICES
#include "matrices.h"
#endif

/* Rows in lanes cost the same however many lanes are spare. Rows by themselves cost half as much again with a dot
 * instruction, and else a quarter. */
INLINE bool suits_lanes(int rows) { return (HAS_DOT4 ? 6 : 5) * rows >= 4 * round_up(rows, HALVES); }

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
