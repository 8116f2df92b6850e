/* Calls from a form. Python takes longer to fill in a struct than a small call takes to run, so it keeps them. */
#include <stdlib.h>

#include "forms.h"

intattn_status intattn_form_attention(const intattn_tier *tier, const intattn_form *form, void *q, void *k, void *v,
                                      void *y, const intattn_span *spans, int64_t offset,
                                      const intattn_extras *extras) {
    intattn_request request = request_of(form, q, y, extras);
    intattn_operands operands = operands_of(form, k, v, extras);
    intattn_span *whole = NULL;
    if (!spans) {
        whole = calloc(request.batch + 1, sizeof *whole);
        if (!whole) return INTATTN_NO_MEMORY;
        for (int64_t entry = 0; entry < request.batch; entry++)
            whole[entry] = (intattn_span){entry, 0, request.queries, operands.keys, offset, entry};
    }
    request.spans = spans ? spans : whole;
    request.span_count = request.batch;
    intattn_status status = intattn_attention(tier, &request, &operands);
    free(whole);
    return status;
}

static const intattn_residuals *residuals_of(const intattn_cache *cache) {
    return cache->residuals.codes ? &cache->residuals : NULL;
}

intattn_status intattn_form_write(const intattn_tier *tier, const intattn_form *form, const intattn_cache *cache,
                                  void *k, void *v, const int64_t *slots, int64_t tokens, int32_t threads) {
    intattn_operands operands = operands_of(form, k, v, NULL);
    return intattn_store_write_auto(tier, &cache->store, residuals_of(cache), &operands.k, &operands.v, slots, tokens,
                                    threads);
}

intattn_status intattn_form_attend(const intattn_tier *tier, const intattn_form *form, const intattn_cache *cache,
                                   void *q, void *y, const intattn_span *spans, int64_t span_count,
                                   const intattn_page_table *table, const intattn_extras *extras) {
    intattn_request request = request_of(form, q, y, extras);
    request.spans = spans;
    request.span_count = span_count;
    return intattn_store_attend_auto(tier, &cache->store, residuals_of(cache), table, &request);
}

intattn_status intattn_form_attend_newest(const intattn_tier *tier, const intattn_form *form,
                                          const intattn_cache *cache, void *q, void *y, int64_t keys,
                                          const intattn_extras *extras) {
    const int64_t queries = form->request.queries, only_page = 0;
    intattn_span span = {.queries = queries, .keys = keys, .offset = keys - queries};
    intattn_page_table table = {&only_page, 1, round_up(max64(keys, 1), BLOCK)};
    return intattn_form_attend(tier, form, cache, q, y, &span, 1, &table, extras);
}
