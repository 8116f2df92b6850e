/* One row's dot products with what int8 dropped, from its query and from the keys. */
#pragma once
#include "scores.h"
#include "../rows/prob_v.h"
#include "queries.h"
#include "rows.h"

#define QUERY_BITS 15 /* after the point of a fine query */

/* After the point of a fine dot product: the query's low byte is a fraction. */
INLINE int fine_bits(int residual_bits) { return QUERY_BITS + residual_bits - 8; }

INLINE const int32_t *peaks_of(const tile *t) { return t->call->details.peaks + t->kv_head * t->call->store->slots; }

/* A bit for each key of a block that is a spike, and that the row sees. */
INLINE uint32_t seen_spikes(const tile *t, int r, int64_t block) {
    const int32_t *peaks = peaks_of(t) + t->group[block] * BLOCK;
    uint32_t spikes = 0;
    UNROLLED for (int i = 0; i < BLOCK; i += LANES) spikes |= v_sign_bits(v_load(peaks + i) >= SPIKE) << i;
    return spikes & seen_by(t, r)[block];
}

/* The rotated query in units of 2^-15 of its step, as a high piece and a low byte. It is not zero. */
typedef struct {
    int16_t *high, *low;
} fine_query;

static fine_query refine_query(const tile *t, int r, int32_t *scratch) {
    const int64_t width = t->keys.width, mantissa = t->of.mantissa[r];
    int32_t *restrict codes = scratch;
    int16_t *restrict high = (int16_t *)(scratch + width), *restrict low = high + width;
    const int grid = land(codes, scaled_query(t, r, codes), t->call->store->head_dim, width, 23);
    spread(codes, width, 0);
    const int shift = t->of.exponent[r] - dot_exponent(t) - grid; /* the step's, on this grid */
    rescale(codes, codes, width, (int32_t)((1ll << 33) / mantissa), 33 + shift - QUERY_BITS);
    const int32_t negative = t->call->score_scale.mantissa >> 31;
    for (int64_t d = 0; d < width; d++) {
        int32_t code = (codes[d] ^ negative) - negative;
        high[d] = (int16_t)((code + 128) >> 8);
        low[d] = (int8_t)code;
    }
    return (fine_query){high, low};
}

/* A row's sums over some of the tile's blocks. */
typedef struct {
    int64_t first, blocks;
    int64_t *sums; /* [blocks, 16] */
    int32_t *lanes; /* room for as many */
} block_sums;

/* Adds 2^shift times the operands' product with each key in a plane. */
static void add_products(const tile *t, block_sums to, const int16_t *operands, const uint8_t *plane, int shift) {
    for (int64_t d = 0; d < t->keys.width; d += MAX_PIECE_WIDTH) {
        const int64_t depth = min64(t->keys.width - d, MAX_PIECE_WIDTH);
        const int32_t offset = flip_offset(operands + d, depth);
        multiply_panels(&(product){.operands = operands + d,
                                   .rows = 1,
                                   .offsets = &offset,
                                   .codes = plane + d * BLOCK,
                                   .panel_table = t->group + to.first,
                                   .panels = to.blocks,
                                   .panel_stride = t->keys.group_bytes,
                                   .blocks = depth / BLOCK,
                                   .block_stride = BLOCK_BYTES,
                                   .out = to.lanes});
        add_shifted(to.sums, to.lanes, to.blocks * BLOCK, shift);
    }
}

INLINE const uint8_t *residuals_in(const tile *t, int plane) {
    return residual_plane(t->call->store, t->call->details.residuals, plane, t->kv_head);
}

/* The terms that need only the high pieces. */
static void set_leading_terms(const tile *t, block_sums to, fine_query query, int residual_bits) {
    memset(to.sums, 0, to.blocks * BLOCK * sizeof *to.sums);
    add_products(t, to, query.high, t->keys.codes, residual_bits);
    if (t->call->details.planes) add_products(t, to, query.high, residuals_in(t, 0), 8);
}

/* To the unit of int8's own dot products. They fit 32 bits, so the shift need not be arithmetic, which AVX2 lacks. */
INLINE int32_t rounded_terms(int64_t sum) {
    return (int32_t)((uint64_t)(sum + (1 << fine_bits(RESIDUAL_BITS) >> 1)) >> fine_bits(RESIDUAL_BITS));
}

static void correct_all_keys(const tile *t, int r, int64_t *dots, row_scratch *scratch) {
    set_leading_terms(t, (block_sums){0, t->blocks, dots, scratch->measured}, refine_query(t, r, scratch->lanes),
                      RESIDUAL_BITS);
    for (int64_t j = 0, length = t->blocks * BLOCK; j < length; j++) dots[j] = rounded_terms(dots[j]);
}

/* The other keys keep their int8 dot products. In real heads a spike is mostly the first token alone. */
static void correct_spikes(const tile *t, int r, int64_t *dots, row_scratch *scratch) {
    const fine_query query = refine_query(t, r, scratch->lanes);
    gather_dots(t, r, dots);
    for (int64_t b = 0; b < t->blocks; b++) {
        uint32_t spikes = seen_spikes(t, r, b);
        if (!spikes) continue;
        int64_t sums[BLOCK];
        set_leading_terms(t, (block_sums){b, 1, sums, scratch->measured}, query, RESIDUAL_BITS);
        for (; spikes; spikes &= spikes - 1)
            dots[b * BLOCK + __builtin_ctz(spikes)] = rounded_terms(sums[__builtin_ctz(spikes)]);
    }
}

/* The terms of `fine_dots` from byte products, which keep more sums in flight: the high piece is split in two. */
static void fine_dots_from_bytes(const tile *t, fine_query query, int residual_bits, int64_t *restrict dots) {
    enum { RUN = 8 * BLOCK, PIECES = 3 };
    const int64_t width = t->keys.width;
    int16_t *pieces = query.high; /* top, middle and low */
    int32_t offsets[PIECES], sums[1 + RESIDUAL_PLANES][PIECES][RUN];
    for (int64_t d = 0; d < width; d++) {
        pieces[2 * width + d] = pieces[width + d];
        pieces[width + d] = (int8_t)pieces[d];
        pieces[d] = (int16_t)((pieces[d] + 128) >> 8);
    }
    for (int i = 0; i < PIECES; i++) {
        offsets[i] = flip_offset(pieces + i * width, width);
        to_quad_bytes(pieces + i * width, width);
    }
    for (int64_t first = 0, length = t->blocks * BLOCK; first < length; first += RUN) {
        const int64_t count = min64(length - first, RUN);
        for (int plane = 0; plane <= RESIDUAL_PLANES; plane++) {
            product p = key_product(t, first / BLOCK, count / BLOCK);
            if (plane) p.codes = residuals_in(t, plane - 1);
            p.operands = pieces;
            p.offsets = offsets;
            p.rows = plane ? PIECES - 1 : PIECES;
            p.bytes = true;
            p.at_once = p.prefetch = 0;
            p.out = sums[plane][0];
            p.out_stride = RUN;
            multiply_panels(&p);
        }
        for (int64_t j = 0; j < count; j++) {
            const int64_t codes = shift_left(256 * sums[0][0][j] + sums[0][1][j], 8) + sums[0][2][j];
            const int64_t residuals =
                shift_left(256 * sums[1][0][j] + sums[1][1][j], 8) + (256 * sums[2][0][j] + sums[2][1][j]);
            dots[first + j] = shift_left(codes, residual_bits - 8) + residuals;
        }
    }
}

/* The low byte times the residuals is below the codes' own rounding. */
static void fine_dots(const tile *t, int r, int residual_bits, int64_t *dots, row_scratch *scratch) {
    const fine_query query = refine_query(t, r, scratch->lanes);
    if (HAS_DOT4 && t->call->details.planes && t->keys.width <= MAX_PIECE_WIDTH) {
        fine_dots_from_bytes(t, query, residual_bits, dots);
        return;
    }
    const block_sums all = {0, t->blocks, dots, scratch->measured};
    set_leading_terms(t, all, query, residual_bits);
    if (t->call->details.planes) add_products(t, all, query.high, residuals_in(t, 1), 0);
    add_products(t, all, query.low, t->keys.codes, residual_bits - 8);
}
