/* What the public functions call, once their arguments are checked. */
#pragma once
#include "../tier.h"

typedef struct {
    const intattn_tier *tier;
    const intattn_store *store;
    key_details details;
    const intattn_tensor *k, *v;
    int64_t tokens;
    const int64_t *slots; /* null for plain tensors: each batch entry fills a page, as far as its length */
    const int64_t *lengths;
    int64_t page_size;
    uint32_t scalar_sites;
    const uint8_t *wanted; /* null, or [batch, kv_heads]: the other heads are left out */
} filling;

intattn_status fill_store(filling from, int64_t batch, int32_t threads);
intattn_status attend_tensors(const intattn_tier *tier, const intattn_request *request,
                              const intattn_operands *operands);
