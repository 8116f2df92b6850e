/* One row's dot products with what int8 dropped, from its query and from the keys. */
#pragma once
#include "prob_v.h"
#include "queries.h"

#define FINE_BITS                                                                                                      \
    (2 * RESIDUAL_BITS - 8) /* after the point of a fine dot product: the query's low byte is a fraction */

/* The rotated query in units of 2^-15 of its step, as a high piece and a low byte. It is not zero. */
typedef struct {
    int16_t *high, *low;
} fine_query;

static fine_query refine_query(const tile *t, int r, int32_t *scratch) {
    const int64_t width = t->keys.width, mantissa = t->of.mantissa[r];
    int32_t *restrict codes = scratch;
    int16_t *restrict high = (int16_t *)(scratch + width), *restrict low = high + width;
    land(codes, scaled_query(t, r, codes), t->call->store->head_dim, width, 23);
    spread(codes, width, 0);
    const int shift = bit_length((peak_of(codes, width) - 1) / (127 * mantissa)); /* the step's, on this grid */
    rescale(codes, codes, width, (int32_t)((1ll << 33) / mantissa), 33 + shift - RESIDUAL_BITS);
    const int32_t negative = t->call->score_scale.mantissa >> 31;
    for (int64_t d = 0; d < width; d++) {
        int32_t code = (codes[d] ^ negative) - negative;
        high[d] = (int16_t)((code + 128) >> 8);
        low[d] = (int8_t)code;
    }
    return (fine_query){high, low};
}

/* sums += 2^shift times the operands' product with each key in a plane. */
static void add_products(const tile *t, const int16_t *operands, const uint8_t *plane, int shift, int64_t *sums,
                         int32_t *lanes) {
    for (int64_t d = 0; d < t->keys.width; d += MAX_PIECE_WIDTH) {
        const int64_t depth = min64(t->keys.width - d, MAX_PIECE_WIDTH);
        const int32_t offset = flip_offset(operands + d, depth);
        multiply_panels(&(product){.operands = operands + d,
                                   .rows = 1,
                                   .offsets = &offset,
                                   .codes = plane + d * BLOCK,
                                   .panel_table = t->group,
                                   .panels = t->blocks,
                                   .panel_stride = t->keys.group_bytes,
                                   .blocks = depth / BLOCK,
                                   .block_stride = BLOCK_BYTES,
                                   .out = lanes});
        add_shifted(sums, lanes, t->blocks * BLOCK, shift);
    }
}

INLINE const uint8_t *residuals_in(const tile *t, int plane) {
    return residual_plane(t->call->store, t->call->details.residuals, plane, t->kv_head);
}

/* The terms that need only the high pieces. */
static fine_query leading_terms(const tile *t, int r, int64_t *sums, row_scratch *scratch) {
    const fine_query query = refine_query(t, r, scratch->lanes);
    memset(sums, 0, t->blocks * BLOCK * sizeof *sums);
    add_products(t, query.high, t->keys.codes, RESIDUAL_BITS, sums, scratch->measured);
    add_products(t, query.high, residuals_in(t, 0), 8, sums, scratch->measured);
    return query;
}

/* Rounded to the unit of int8's own. */
static void corrected_dots(const tile *t, int r, int64_t *dots, row_scratch *scratch) {
    leading_terms(t, r, dots, scratch);
    /* They fit 32 bits, so the shift need not be arithmetic: AVX2 has none of this width. */
    for (int64_t j = 0, length = t->blocks * BLOCK; j < length; j++)
        dots[j] = (int32_t)((uint64_t)(dots[j] + (1 << (FINE_BITS - 1))) >> FINE_BITS);
}

/* With FINE_BITS after the point. The low byte times the residuals is below the codes' own rounding. */
static void fine_dots(const tile *t, int r, int64_t *dots, row_scratch *scratch) {
    const fine_query query = leading_terms(t, r, dots, scratch);
    add_products(t, query.high, residuals_in(t, 1), 0, dots, scratch->measured);
    add_products(t, query.low, t->keys.codes, RESIDUAL_BITS - 8, dots, scratch->measured);
}
