/* The public row kernels: checks, then the tier's body for each row. */
#include "tier.h"

static bool sizes_are_valid(const intattn_tier *tier, int64_t count, int64_t length, int64_t dim) {
    return tier && count >= 0 && length >= 0 && length <= INTATTN_MAX_ROW_KEYS && dim >= 1 &&
           dim <= INTATTN_MAX_ROW_WIDTH;
}

static intattn_status check_scales(const scale *scales, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (!scale_is_valid(scales[i])) return INTATTN_BAD_SCALE;
    }
    return INTATTN_OK;
}

static intattn_status check_rows(const intattn_rows *x, int64_t count, intattn_dtype largest) {
    if (!x || !x->codes || !x->scales || x->dtype < INTATTN_INT8 || x->dtype > largest) return INTATTN_BAD_ARGUMENT;
    return check_scales(x->scales, count);
}

/* int8 codes are copied as int32 into `room`. */
static row row_at(const intattn_tier *tier, const intattn_rows *x, int64_t i, int64_t width, int32_t *room) {
    if (x->dtype == INTATTN_INT32) return int32_row((const int32_t *)x->codes + i * width, x->scales[i]);
    tier->widen(room, (const int8_t *)x->codes + i * width, width);
    return (row){room, x->scales[i], true};
}

intattn_status intattn_score_rows(const intattn_tier *tier, int64_t count, int64_t length, int64_t dim, const int8_t *q,
                                  const int8_t *keys, const int64_t *ratios, int64_t *scores) {
    if (!sizes_are_valid(tier, count, length, dim) || !q || !keys || !ratios || !scores) return INTATTN_BAD_ARGUMENT;
    for (int64_t i = 0; i < count; i++)
        tier->score(q + i * dim, keys + i * length * dim, ratios + i * dim, length, dim, scores + i * length);
    return INTATTN_OK;
}

intattn_status intattn_softmax_rows(const intattn_tier *tier, int64_t count, int64_t length, const int64_t *scores,
                                    const scale *scales, int32_t *weights, int64_t *sums) {
    if (!sizes_are_valid(tier, count, length, 1) || !length || !scores || !scales || !weights || !sums)
        return INTATTN_BAD_ARGUMENT;
    if (check_scales(scales, count)) return INTATTN_BAD_SCALE;
    int32_t *scratch = allocate((length + 32) * sizeof *scratch);
    if (!scratch) return INTATTN_NO_MEMORY;
    for (int64_t i = 0; i < count; i++)
        sums[i] = tier->softmax(scores + i * length, length, scales[i], weights + i * length, scratch);
    release(scratch);
    return INTATTN_OK;
}

intattn_status intattn_prob_v_rows(const intattn_tier *tier, int64_t count, int64_t length, int64_t dim,
                                   const int32_t *p, const int8_t *values, int64_t *out) {
    if (!sizes_are_valid(tier, count, length, dim) || !p || !values || !out) return INTATTN_BAD_ARGUMENT;
    int32_t any = 0;
    for (int64_t j = 0; j < count * length; j++) any |= p[j];
    if (any < 0) return INTATTN_NEGATIVE_WEIGHT;
    for (int64_t i = 0; i < count; i++)
        tier->prob_v(p + i * length, values + i * length * dim, length, dim, out + i * dim);
    return INTATTN_OK;
}

intattn_status intattn_requant_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *x,
                                    int8_t *codes, scale *scales) {
    if (!sizes_are_valid(tier, count, width, 1) || !width || !codes || !scales) return INTATTN_BAD_ARGUMENT;
    intattn_status status = check_rows(x, count, INTATTN_INT64);
    if (status) return status;
    int32_t *room = allocate(width * sizeof *room);
    if (!room) return INTATTN_NO_MEMORY;
    for (int64_t i = 0; i < count; i++, codes += width) {
        if (x->dtype == INTATTN_INT64) {
            scales[i] = tier->requant64(codes, (const int64_t *)x->codes + i * width, x->scales[i], width);
        } else {
            scales[i] = tier->requant(room, row_at(tier, x, i, width, room), width, 127);
            tier->narrow(codes, room, width);
        }
    }
    release(room);
    return check_scales(scales, count);
}

typedef enum { RMSNORM, SWIGLU, RESIDUAL } table_formula;

static scale apply_formula(const intattn_tier *tier, table_formula formula, int32_t *out, row a, row b, scale eps,
                           int64_t width) {
    if (formula == RMSNORM) return tier->rmsnorm(out, a, b, eps, width);
    if (formula == SWIGLU) return tier->swiglu(out, a, b, false, width);
    return tier->residual(out, a, b, width);
}

static intattn_status table_rows(const intattn_tier *tier, table_formula formula, int64_t count, int64_t width,
                                 const intattn_rows *a, const intattn_rows *b, scale eps, int32_t *codes,
                                 scale *scales) {
    if (!sizes_are_valid(tier, count, width, formula == RMSNORM ? width : 1) || !width || !codes || !scales)
        return INTATTN_BAD_ARGUMENT;
    intattn_status status = check_rows(a, count, INTATTN_INT32);
    if (!status) status = check_rows(b, count, INTATTN_INT32);
    if (status) return status;
    if (eps.mantissa && !scale_is_valid(eps)) return INTATTN_BAD_SCALE;
    int32_t *room = allocate(width * sizeof *room);
    if (!room) return INTATTN_NO_MEMORY;
    for (int64_t i = 0; i < count; i++, codes += width) {
        row first = row_at(tier, a, i, width, codes);
        row second = row_at(tier, b, i, width, room);
        scales[i] = apply_formula(tier, formula, codes, first, second, eps, width);
    }
    release(room);
    return check_scales(scales, count);
}

intattn_status intattn_rmsnorm_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *x,
                                    const intattn_rows *gain, scale eps, int32_t *codes, scale *scales) {
    return table_rows(tier, RMSNORM, count, width, x, gain, eps, codes, scales);
}

intattn_status intattn_swiglu_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *gate,
                                   const intattn_rows *up, int32_t *codes, scale *scales) {
    return table_rows(tier, SWIGLU, count, width, gate, up, (scale){0, 0}, codes, scales);
}

intattn_status intattn_residual_rows(const intattn_tier *tier, int64_t count, int64_t width, const intattn_rows *a,
                                     const intattn_rows *b, int32_t *codes, scale *scales) {
    return table_rows(tier, RESIDUAL, count, width, a, b, (scale){0, 0}, codes, scales);
}

void intattn_grid_floats(const intattn_tier *tier, const intattn_hidden *rows, int64_t width, int32_t *bits) {
    for (int64_t i = 0; i < rows->tokens; i++)
        tier->write_singles(bits + i * width, rows->codes + i * width, rows->scales[i].exponent + 30, width);
}
