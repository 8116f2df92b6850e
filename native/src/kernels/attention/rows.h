/* What a tile of any arithmetic starts from: its rows, and its head's codes. */
#pragma once
#include "../dot.h"

#define CHUNK_BYTES 16384 /* of keys or values that a tile's rows share in the first cache */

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
    const int64_t first_mask_row = t->call->mask_by_span ? span.first_query : 0;
    for (tile_row *row = t->row; request->mask.data && row < t->row + t->rows; row++)
        row->mask = tensor_at(&request->mask, span.batch, row->head, row->token - first_mask_row);
}

/* They are few, so the products leave out the others. */
static void keep_marked_rows(tile *t) {
    int kept = 0;
    for (int r = 0; r < t->rows; r++) {
        if (t->call->wide_rows[index_of(t, &t->row[r])]) t->row[kept++] = t->row[r];
    }
    t->rows = kept;
}

/* Returns whether any rows are left. */
static bool place_tile(tile *t) {
    t->keys = codes_of(t->call->store, t->kv_head, false);
    t->values = codes_of(t->call->store, t->kv_head, true);
    t->ratios = t->call->store->ratios ? t->call->store->ratios + t->kv_head * t->call->store->head_dim : NULL;
    t->blocks = t->stride = 0;
    place_rows(t);
    if (t->call->only_marked) keep_marked_rows(t);
    return t->rows;
}

INLINE bool is_short(const tile *t) { return t->rows <= 2 * TILE_ROWS; }

/* A short tile waits for memory, so it asks early for what the next stages read first. These must be inlined: GCC
 * drops calls to a function that only prefetches. */
INLINE void prefetch_steps(const tile *t, int64_t first, int64_t end) {
    for (const int64_t *group = t->group + first; group < t->group + end; group++) {
        prefetch_far(t->keys.steps + *group * BLOCK, 0);
        prefetch_far(t->values.steps + *group * BLOCK, 0);
    }
}

INLINE void prefetch_start(const tile *t, const head_codes *of, int64_t first, int64_t end) {
    int64_t bytes = of->group_bytes;
    for (int64_t b = first; b < end && (b - first) * bytes < PREFETCH_BYTES; b++) {
        for (int64_t at = 0; at < bytes; at += 64) prefetch_far(of->codes + t->group[b] * bytes, at);
    }
}

/* All the rows against some blocks of keys. It lacks its operands, and a place for the results. */
INLINE product key_product(const tile *t, int64_t first_block, int64_t blocks) {
    return (product){.operand_stride = t->keys.width,
                     .rows = t->rows,
                     .codes = t->keys.codes,
                     .panel_table = t->group + first_block,
                     .panels = blocks,
                     .panel_stride = t->keys.group_bytes,
                     .blocks = t->keys.width / BLOCK,
                     .block_stride = BLOCK_BYTES,
                     .at_once = is_short(t) ? 1 : 0,
                     .prefetch = PREFETCH_BYTES};
}
