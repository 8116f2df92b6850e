/* Short calls would wait for their floats as long as they multiply. So while a tile multiplies, it fetches the rows
 * that it will write, the next tile's queries, and a share of the next slice's keys and values. */
#pragma once
#include "products.h"

#define UPCOMING_BYTES (128 << 10) /* of keys, and of values: more would crowd the second cache */

static void add_upcoming(row_fetcher *f, const tile *t, const upcoming_rows *from) {
    if (!from->data || !from->tokens) return;
    const uint32_t rows = (uint32_t)min64(from->heads * from->tokens, UPCOMING_BYTES / from->bytes);
    const uint32_t share = (uint32_t)min64(ceil_div(rows, t->tiles), (MAX_FETCHED_ROWS - 2 * MAX_TILE_ROWS) / 2);
    for (int64_t row = t->number * share, end = min64(row + share, rows); row < end;) {
        const int64_t token = row % from->tokens, count = min64(from->tokens - token, end - row);
        const char *first = from->data + row / from->tokens * from->head_stride + token * from->token_stride;
        const char **out = f->rows + f->count;
        for (int64_t i = 0, stride = from->token_stride; i < count; i++) out[i] = first + i * stride;
        f->count += count;
        row += count;
    }
}

static void plan_mask_fetching(row_fetcher *f, const tile *t, int64_t chances) {
    const intattn_tensor *mask = &t->call->request->mask;
    const int64_t bytes = (int64_t)magnitude(t->tokens_ahead) * mask->token_stride;
    f->mask = f->mask_end = 0;
    if (!mask->data || bytes <= 0 || bytes > 2 * UPCOMING_BYTES || bytes > chances * 1024) return;
    f->mask = (uintptr_t)t->row->mask + t->tokens_ahead * mask->token_stride;
    f->mask_end = f->mask + bytes;
    f->mask_at_once = round_up(ceil_div(bytes, chances), 64);
}

static void plan_fetching(row_fetcher *f, const tile *t, const head_vectors *queries) {
    const attention_call *call = t->call;
    const intattn_dtype dtype = call->request->y.dtype;
    const int64_t rows = t->rows, ahead = queries->ahead;
    for (int64_t r = 0; r < rows; r++) {
        f->rows[r] = t->bands.outputs[r];
        f->rows[rows + r] = (const char *)((uintptr_t)queries->data[r] + ahead);
    }
    f->next = 0;
    f->count = 2 * rows;
    f->bytes = call->store->head_dim * (is_float(dtype) ? float_bytes(dtype) : 4);
    add_upcoming(f, t, &call->upcoming[0]);
    add_upcoming(f, t, &call->upcoming[1]);
    const int64_t chances =
        (t->blocks * BLOCK + bands_of(t) * t->values.width) / AT_ONCE * (t->bands.padded_rows / HALVES);
    f->at_once = chances > f->count ? 1 : (uint32_t)(f->count + chances - 1) / (uint32_t)max64(chances, 1);
    plan_mask_fetching(f, t, chances);
}

INLINE void fetch_some(row_fetcher *f) {
    if (f->mask < f->mask_end) {
        for (uintptr_t at = 0; at < f->mask_at_once; at += 64) prefetch((const void *)f->mask, at);
        f->mask += f->mask_at_once;
    }
    if (f->next >= f->count) return;
    const int64_t end = min64(f->next + f->at_once, f->count);
    for (int64_t i = f->next; i < end; i++) {
        for (int64_t at = 0; at < f->bytes; at += 64) prefetch(f->rows[i], at);
    }
    f->next = end;
}
