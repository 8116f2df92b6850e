/* The stages of a tile at int8 and at wide, built from the row sites' bodies. */
#pragma once
#include "output.h"
#include "rows.h"
#include "softmax.h"
#include "store.h"

#define SHORT_SUM_KEYS 8192 /* their weights sum to about 2^24 at most, so sums of codes up to 127 fit int32 */

INLINE int64_t part_start(const tile *t, int64_t part) { return t->blocks * part / t->parts; }

/* Returns whether any rows are left. */
static bool begin_rows(tile *t, bool dots_fit_lanes, int32_t *scratch) {
    const uint32_t scalar_sites = t->call->request->scalar_sites;
    t->short_sums = false;
    if (!place_tile(t)) return false;
    t->fast_scores = allows(scalar_sites, INTATTN_SITE_SCORE) && dots_fit_lanes;
    t->fast_values = allows(scalar_sites, INTATTN_SITE_PROB_V);
    find_blocks(t, 1, true);
    if (is_short(t) && t->parts == 1) prefetch_start(t, &t->keys, 0, t->blocks);
    quantise_queries(t, scratch);
    return true;
}

static void int8_begin(tile *t, row_scratch *scratch) {
    const intattn_store *store = t->call->store;
    if (store->ratios) t->plan = plan_ratios(store->ratios + t->kv_head * store->head_dim, store->head_dim, 127);
    if (!begin_rows(t, !store->ratios || t->plan.pieces > 0, scratch->lanes)) return;
    t->short_sums = t->fast_values && t->blocks && t->parts == 1 && t->blocks * BLOCK <= SHORT_SUM_KEYS;
}

static void wide_begin(tile *t, row_scratch *scratch) {
    begin_rows(t, t->call->store->head_dim <= MAX_PIECE_WIDTH, scratch->lanes);
}

/* A product takes a piece of the queries or of the weights, and a plane of the stored codes. */
typedef struct {
    int piece, plane;
} term;

/* Only the top plane meets the queries' low bytes, and the weights' fractions. */
static const term WIDE_TERMS[WIDE_PRODUCTS] = {{0, 0}, {0, 1}, {0, 2}, {1, 2}};
static const term INT8_TERMS[QUERY_PIECES] = {{0, 0}, {1, 0}, {2, 0}};

static void find_dots(tile *t, int64_t part, const term *terms, int count, bool bytes) {
    int64_t chunk = round_up(max64(CHUNK_BYTES / t->keys.group_bytes, 1), TILE_PANELS), end = part_start(t, part + 1);
    for (int64_t b = part_start(t, part); b < end; b += chunk) {
        if (is_short(t)) prefetch_steps(t, b, min64(b + chunk, end));
        for (int i = 0; i < count; i++) {
            product p = key_product(t, b, min64(chunk, end - b));
            p.operands = operands_of(t, terms[i].piece, 0);
            p.offsets = t->offsets[terms[i].piece];
            p.bytes = bytes;
            p.codes += terms[i].plane * t->keys.plane_bytes;
            if (t->keys.planes > 1) p.prefetch = chunk * t->keys.group_bytes;
            p.out = dots_of(t, i, 0) + b * BLOCK;
            p.out_stride = t->stride;
            multiply_panels(&p);
        }
    }
    if (is_short(t)) prefetch_start(t, &t->values, part_start(t, part), end);
}

static void int8_scores(tile *t, int64_t part, row_scratch *scratch) {
    (void)scratch;
    if (t->blocks && t->fast_scores) find_dots(t, part, INT8_TERMS, query_pieces(t), !t->ratios);
}

static void wide_scores(tile *t, int64_t part, row_scratch *scratch) {
    (void)scratch;
    if (t->blocks && t->fast_scores) find_dots(t, part, WIDE_TERMS, WIDE_PRODUCTS, false);
}

INLINE int64_t value_chunk(const tile *t) {
    return clamp64(CHUNK_BYTES / t->values.plane_bytes, 16, VALUE_CHUNK_BLOCKS);
}

/* Partial sums may wrap, but each total fits. */
static void add_short_sums(tile *t, int32_t *restrict lanes) {
    const int64_t width = t->values.width, chunk = value_chunk(t), words = t->rows * width;
    const value_blocks from = {t->values, t->group};
    int32_t *sums = t->outputs;
    for (int64_t b = 0; b < t->blocks; b += chunk) {
        weigh_values(b ? lanes : sums, t->weights, t->stride, t->rows, &from, 0, b, min64(chunk, t->blocks - b));
        for (int64_t i = 0; b && i < words; i += LANES)
            v_store(sums + i, (vi32)((vu32)v_load(sums + i) + (vu32)v_load(lanes + i)));
    }
    for (int r = 0; r < t->rows; r++) {
        const heavy_key *heavy = heavy_of(t, r);
        for (int64_t i = 0; i < t->row[r].heavy_keys; i++)
            add_value(sums + r * width, &from, heavy[i].key, (uint32_t)heavy[i].high << 15);
    }
}

static void add_long_sums(tile *t, int64_t part, const term *terms, int count, int32_t *lanes) {
    const int64_t width = t->values.width, chunk = value_chunk(t), end = part_start(t, part + 1);
    const value_blocks from = {t->values, t->group};
    if (part) memset(sums_of(t, part, 0), 0, t->rows * width * sizeof *t->sums);
    for (int64_t b = part_start(t, part); b < end && t->fast_values; b += chunk) {
        for (const term *of = terms; of < terms + count; of++) {
            weigh_values(lanes, weights_of(t, of->piece, 0), t->stride, t->rows, &from, of->plane, b,
                         min64(chunk, end - b));
            for (int r = 0; r < t->rows; r++)
                add_shifted(sums_of(t, part, r), lanes + r * width, width,
                            8 * of->plane - of->piece * t->row[r].fraction_bits);
        }
    }
    for (int r = 0; r < t->rows; r++) /* last, when their values are in the cache */
        add_heavy_keys(sums_of(t, part, r), heavy_of(t, r), t->row[r].heavy_keys, part_start(t, part) * BLOCK,
                       end * BLOCK, &from, lanes);
}

static void int8_values(tile *t, int64_t part, row_scratch *scratch) {
    if (t->short_sums)
        add_short_sums(t, scratch->lanes);
    else
        add_long_sums(t, part, INT8_TERMS, 1, scratch->lanes);
}

static void wide_values(tile *t, int64_t part, row_scratch *scratch) {
    add_long_sums(t, part, WIDE_TERMS, WIDE_PRODUCTS, scratch->lanes);
}

static const attention_stages INT8_STAGES = {store_heads, int8_begin,  int8_scores, weigh_rows,
                                             int8_values, int8_finish, true};
static const attention_stages WIDE_STAGES = {store_heads, wide_begin,  wide_scores, weigh_rows,
                                             wide_values, wide_finish, true};
