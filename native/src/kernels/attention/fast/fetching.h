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

static void plan_fetching(row_fetcher *f, const tile *t, const head_vectors *queries) {
    const attention_call *call = t->call;
    const intattn_tensor y = call->request->y;
    const int64_t rows = t->rows, batch = t->span->batch, ahead = queries->ahead;
    for (int64_t r = 0; r < rows; r++) {
        f->rows[r] = tensor_at(&y, batch, t->row[r].head, t->row[r].token);
        f->rows[rows + r] = (const char *)((uintptr_t)queries->data[r] + ahead);
    }
    f->next = 0;
    f->count = 2 * rows;
    f->bytes = call->store->head_dim * (is_float(y.dtype) ? float_bytes(y.dtype) : 4);
    add_upcoming(f, t, &call->upcoming[0]);
    add_upcoming(f, t, &call->upcoming[1]);
    const int64_t chances =
        (t->blocks * BLOCK + bands_of(t) * t->values.width) / AT_ONCE * (t->bands.padded_rows / HALVES);
    f->at_once = chances > f->count ? 1 : (uint32_t)(f->count + chances - 1) / (uint32_t)max64(chances, 1);
}

INLINE void fetch_some(row_fetcher *f) {
    if (f->next >= f->count) return;
    const int64_t end = min64(f->next + f->at_once, f->count);
    for (int64_t i = f->next; i < end; i++) {
        for (int64_t at = 0; at < f->bytes; at += 64) prefetch_far(f->rows[i], at);
    }
    f->next = end;
}
