/* The stages of an attention tile, built from the row sites' bodies. */
#pragma once
#include "softmax.h"

#define CHUNK_BYTES 16384 /* of keys or values that a tile's rows share in the first cache */
#define SHORT_SUM_KEYS 8192 /* their weights sum to about 2^24 at most, so sums of codes up to 127 fit int32 */

INLINE int64_t part_start(const tile *t, int64_t part) { return t->blocks * part / t->parts; }

static void place_rows(tile *t) {
    const intattn_request *request = t->call->request;
    const intattn_span span = *t->span;
    const int64_t group = request->heads / t->call->store->kv_heads, first_head = t->kv_head * group;
    const int64_t left = request->left, right = request->right;
    const int64_t keys = request->mask.data ? min64(span.keys, request->mask_keys) : span.keys;
    int64_t query = t->first_row / group, head = first_head + t->first_row % group;
    for (tile_row *row = t->row, *end = row + t->rows; row < end; row++) {
        int64_t position = span.offset + query;
        *row = (tile_row){.token = span.first_query + query,
                          .head = head,
                          .served = true,
                          .first_key = left < 0 ? 0 : max64(position - left, 0),
                          .end_key = right < 0 ? keys : min64(position + right + 1, keys)};
        if (++head < first_head + group) continue;
        head = first_head;
        query++;
    }
    for (tile_row *row = t->row; request->mask.data && row < t->row + t->rows; row++)
        row->mask = tensor_at(&request->mask, span.batch, row->head, row->token);
}

/* They are few, so the products leave out the others. */
static void keep_marked_rows(tile *t) {
    int kept = 0;
    for (int r = 0; r < t->rows; r++) {
        if (t->call->wide_rows[index_of(t, &t->row[r])]) t->row[kept++] = t->row[r];
    }
    t->rows = kept;
}

INLINE bool is_short(const tile *t) { return t->rows <= 2 * TILE_ROWS; }

/* A short tile waits for memory, so it asks early for what the next stages read first. */
static void prefetch_steps(const tile *t, int64_t first, int64_t end) {
    for (const int64_t *group = t->group + first; group < t->group + end; group++) {
        prefetch_far(t->keys.steps + *group * BLOCK, 0);
        prefetch_far(t->values.steps + *group * BLOCK, 0);
    }
}

static void prefetch_start(const tile *t, const head_codes *of, int64_t first, int64_t end) {
    int64_t bytes = of->group_bytes;
    for (int64_t b = first; b < end && (b - first) * bytes < PREFETCH_BYTES; b++) {
        for (int64_t at = 0; at < bytes; at += 64) prefetch_far(of->codes + t->group[b] * bytes, at);
    }
}

static void tile_begin(tile *t, row_scratch *scratch) {
    const intattn_store *store = t->call->store;
    uint32_t scalar_sites = t->call->request->scalar_sites;
    t->keys = codes_of(store, t->kv_head, false);
    t->values = codes_of(store, t->kv_head, true);
    t->ratios = store->ratios ? store->ratios + t->kv_head * store->head_dim : NULL;
    if (t->ratios) t->plan = plan_ratios(t->ratios, store->head_dim, 127);
    bool dots_fit_lanes = t->ratios ? t->plan.pieces > 0 : !is_wide(t) || t->keys.width <= MAX_PIECE_WIDTH;
    t->fast_scores = allows(scalar_sites, INTATTN_SITE_SCORE) && dots_fit_lanes;
    t->fast_values = allows(scalar_sites, INTATTN_SITE_PROB_V);
    t->blocks = 0;
    t->stride = 0;
    t->short_sums = false;
    place_rows(t);
    if (is_wide(t) && t->call->wide_rows) keep_marked_rows(t);
    if (!t->rows) return;
    find_blocks(t);
    bool sums_fit_lanes = !is_wide(t) && t->parts == 1 && t->blocks * BLOCK <= SHORT_SUM_KEYS;
    t->short_sums = t->fast_values && t->blocks && sums_fit_lanes;
    if (is_short(t) && t->parts == 1) prefetch_start(t, &t->keys, 0, t->blocks);
    quantise_queries(t, scratch->lanes);
}

static void tile_scores(tile *t, int64_t part) {
    if (!t->fast_scores) return;
    int64_t chunk = round_up(max64(CHUNK_BYTES / t->keys.group_bytes, 1), TILE_PANELS), end = part_start(t, part + 1);
    for (int64_t b = part_start(t, part); b < end; b += chunk) {
        if (is_short(t)) prefetch_steps(t, b, min64(b + chunk, end));
        /* Wide: the query's high piece meets all three planes, and its low piece the top one. */
        for (int i = 0; i < (is_wide(t) ? WIDE_PRODUCTS : query_pieces(t)); i++) {
            int piece = is_wide(t) ? i == 3 : i, plane = is_wide(t) ? (int)min64(i, 2) : 0;
            multiply_panels(&(product){.operands = operands_of(t, piece, 0),
                                       .operand_stride = t->keys.width,
                                       .rows = t->rows,
                                       .offsets = t->offsets[piece],
                                       .bytes = !t->ratios && !is_wide(t),
                                       .codes = t->keys.codes + plane * t->keys.plane_bytes,
                                       .panel_table = t->group + b,
                                       .panels = min64(chunk, end - b),
                                       .panel_stride = t->keys.group_bytes,
                                       .blocks = t->keys.width / BLOCK,
                                       .block_stride = BLOCK_BYTES,
                                       .at_once = is_short(t) ? 1 : 0,
                                       .prefetch = is_wide(t) ? chunk * t->keys.group_bytes : PREFETCH_BYTES,
                                       .out = dots_of(t, i, 0) + b * BLOCK,
                                       .out_stride = t->stride});
        }
    }
    if (is_short(t)) prefetch_start(t, &t->values, part_start(t, part), end);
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

static void add_long_sums(tile *t, int64_t part, int32_t *lanes) {
    const int64_t width = t->values.width, chunk = value_chunk(t), end = part_start(t, part + 1);
    const value_blocks from = {t->values, t->group};
    if (part) memset(sums_of(t, part, 0), 0, t->rows * width * sizeof *t->sums);
    for (int64_t b = part_start(t, part); t->fast_values && b < end; b += chunk) {
        /* Wide: whole weights meet all three planes, and their fractions the top one. */
        for (int i = 0; i < (is_wide(t) ? WIDE_PRODUCTS : 1); i++) {
            weigh_values(lanes, weights_of(t, i == 3, 0), t->stride, t->rows, &from, (int)min64(i, 2), b,
                         min64(chunk, end - b));
            for (int r = 0; r < t->rows; r++)
                add_shifted(sums_of(t, part, r), lanes + r * width, width,
                            i == 3 ? 16 - t->row[r].fraction_bits : 8 * i);
        }
    }
    for (int r = 0; r < t->rows; r++) /* last, when their values are in the cache */
        add_heavy_keys(sums_of(t, part, r), heavy_of(t, r), t->row[r].heavy_keys, part_start(t, part) * BLOCK,
                       end * BLOCK, &from, lanes);
}

static void tile_values(tile *t, int64_t part, row_scratch *scratch) {
    if (t->short_sums)
        add_short_sums(t, scratch->lanes);
    else
        add_long_sums(t, part, scratch->lanes);
}
