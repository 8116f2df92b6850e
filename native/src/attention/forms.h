/* A form, completed with a call's addresses. */
#pragma once
#include "../tier.h"

INLINE intattn_request request_of(const intattn_form *form, void *q, void *y, const intattn_extras *extras) {
    intattn_request request = form->request;
    request.q.data = q;
    request.y.data = y;
    if (extras) {
        request.sinks = extras->sinks;
        request.mask = extras->mask;
        request.mask_keys = extras->mask_keys;
    }
    return request;
}

INLINE intattn_operands operands_of(const intattn_form *form, void *k, void *v, const intattn_extras *extras) {
    intattn_operands operands = form->operands;
    operands.k.data = k;
    operands.v.data = v;
    if (extras) {
        operands.scores = extras->scores;
        operands.wide_rows = extras->wide_rows;
    }
    return operands;
}
