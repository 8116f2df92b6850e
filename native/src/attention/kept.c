/* Attention on plain tensors whose earlier keys are in a store already. */
#include "dense.h"
#include "forms.h"

intattn_status intattn_form_kept(const intattn_tier *tier, const intattn_form *form, const intattn_cache *cache,
                                 void *q, void *k, void *v, void *y, const intattn_kept *kept,
                                 const intattn_extras *extras) {
    intattn_request request = request_of(form, q, y, extras);
    const intattn_operands operands = operands_of(form, k, v, NULL);
    request.spans = kept->spans;
    request.span_count = request.batch;

    /* As on whole tensors, `auto` only marks a row that leaves int8, so one plane of residuals is enough. */
    const bool measures = operands.precision == INTATTN_PRECISION_AUTO;
    key_details details = {.peaks = cache->residuals.peaks,
                           .bounds = cache->residuals.bounds,
                           .residuals = cache->residuals.codes,
                           .planes = operands.precision == INTATTN_PRECISION_FAST ? RESIDUAL_PLANES : measures,
                           .floats = operands.precision == INTATTN_PRECISION_CAREFUL ? &operands.k : NULL};
    for (int64_t entry = 0; entry < request.batch; entry++) {
        intattn_tensor keys = operands.k, values = operands.v;
        keys.data = tensor_at(&keys, entry, 0, kept->first_new);
        values.data = tensor_at(&values, entry, 0, kept->first_new);
        filling from = {.tier = tier,
                        .store = &cache->store,
                        .details = details,
                        .k = &keys,
                        .v = &values,
                        .slots = kept->slots + entry * kept->new_keys,
                        .tokens = kept->new_keys,
                        .scalar_sites = request.scalar_sites};
        intattn_status status = fill_store(from, 1, request.threads);
        if (status) return status;
    }
    attention_call call = {.request = &request,
                           .store = &cache->store,
                           .details = details,
                           .table = &kept->table,
                           .wide_rows = extras ? extras->wide_rows : NULL};
    return run_attention(tier, call);
}
