/* S5: z = rnd(sum(q * k * ratio) / 2^31). The fast form splits q * ratio once into pieces of 15 bits and a sign. */
#pragma once
#include "../../simd/transpose.h"
#include "../dot.h"

/* The sum is held as whole units and a remainder, so that any int64 ratios are exact. */
typedef struct {
    int64_t whole, rest;
} q31_sum;

INLINE void q31_add(q31_sum *sum, int product, int64_t ratio) {
    sum->whole += product * (ratio >> 31);
    sum->rest += product * (ratio & INT32_MAX);
}

INLINE int64_t q31_round(q31_sum sum) {
    int64_t whole = sum.whole + (sum.rest >> 31), rest = sum.rest & INT32_MAX;
    return whole + (rest > 1 << 30 || (rest == 1 << 30 && whole >= 0));
}

/* Guard: at most 512 channels, and ratios in [0, 2^32). Ratios that share low zero bits need fewer pieces. */
static ratio_plan plan_ratios(const int64_t *ratios, int64_t dim, int query_peak) {
    int64_t any = 0, largest = 0;
    for (int64_t d = 0; d < dim; d++) {
        any |= ratios[d];
        largest = max64(largest, ratios[d]);
    }
    if (dim > MAX_PIECE_WIDTH || any >> 32) return (ratio_plan){.pieces = 0, .above_one = true};
    int zeros = __builtin_ctzll((uint64_t)any | 1ull << 31);
    int product_bits = bit_length((largest >> zeros) * query_peak);
    int pieces = (int)max64(ceil_div(product_bits, 15), 1);
    return (ratio_plan){.pieces = pieces, .zeros = zeros, .above_one = largest > 1ll << 31};
}

/* Piece i goes to operands + i * stride, with zeros up to a multiple of 16. */
static void split_query(int16_t *operands, int64_t stride, const int32_t *q, const int64_t *ratios, int64_t dim,
                        ratio_plan plan) {
    for (int piece = 0; piece < plan.pieces; piece++, operands += stride) {
        for (int64_t d = 0; d < dim; d++) {
            uint32_t code_size = (uint32_t)(q[d] < 0 ? -q[d] : q[d]);
            uint32_t ratio = (uint32_t)(ratios[d] >> plan.zeros);
            uint64_t size = (uint64_t)code_size * ratio;
            int32_t part = (int32_t)(size >> 15 * piece & 0x7FFF);
            operands[d] = (int16_t)(q[d] < 0 ? -part : part);
        }
        for (int64_t d = dim; d % BLOCK; d++) operands[d] = 0;
    }
}

/* Recombines the pieces' dot products into the first of them; |z| < 2^24 inside the guard. */
static void join_pieces(int32_t *dots, int64_t stride, int64_t length, ratio_plan plan) {
    int shift = 31 - plan.zeros;
    if (plan.pieces == 1) {
        for (int64_t j = 0; j < length; j += LANES) {
            vi32 dot = v_load(dots + j);
            v_store(dots + j, v_with_sign((v_abs(dot) + (1u << shift >> 1)) >> shift, dot));
        }
        return;
    }
    const int32_t *third = dots + (plan.pieces - 1) * stride;
    const int32_t uses_third = plan.pieces == 3 ? -1 : 0;
    for (int64_t j = 0; j < length; j++) {
        int64_t sum = dots[j] + shift_left(dots[stride + j], 15) + shift_left(third[j] & uses_third, 30);
        uint64_t size = (magnitude(sum) + (1ull << shift >> 1)) >> shift;
        dots[j] = (int32_t)with_sign((int64_t)size, sum);
    }
}

/* Up to 16 plain keys as one panel. Their bytes keep their order, so the caller reorders the query instead. */
static void pack_keys(uint8_t *restrict panel, const int8_t *restrict keys, int64_t count, int64_t dim) {
    int64_t whole = dim / BLOCK * BLOCK;
    for (int64_t j = 0; j < BLOCK; j += 4) {
        const int8_t *from[4]; /* spare columns repeat the last key */
        UNROLLED for (int i = 0; i < 4; i++) from[i] = keys + min64(j + i, count - 1) * dim;
        for (int64_t d = 0; d < whole; d += BLOCK) {
            four_words key[4];
            UNROLLED for (int i = 0; i < 4; i++) memcpy(&key[i], from[i] + d, 16);
            transpose_words(key);
            UNROLLED for (int quad = 0; quad < 4; quad++) {
                key[quad] ^= CODE_FLIP;
                memcpy(panel + BLOCK * d + 64 * quad + 4 * j, &key[quad], 16);
            }
        }
    }
    for (int64_t j = 0; whole < dim && j < BLOCK; j++) {
        for (int64_t d = whole; d < round_up(dim, BLOCK); d++) {
            uint8_t code = j < count && d < dim ? (uint8_t)keys[j * dim + d] : 0;
            panel[d / 4 * 64 + j * 4 + d % 4] = (uint8_t)(code ^ CODE_FLIP);
        }
    }
}

static void score_row_fast(const int8_t *q, const int8_t *keys, const int64_t *ratios, int64_t length, int64_t dim,
                           int64_t *out, ratio_plan plan) {
    enum { PANELS = 4, RUN = PANELS * BLOCK };
    _Alignas(64) uint8_t panels[RUN * MAX_PIECE_WIDTH];
    int16_t operands[QUERY_PIECES][MAX_PIECE_WIDTH];
    int32_t codes[MAX_PIECE_WIDTH], offsets[QUERY_PIECES], dots[QUERY_PIECES * RUN];
    int64_t width = round_up(dim, BLOCK);
    widen(codes, q, dim);
    split_query(&operands[0][0], MAX_PIECE_WIDTH, codes, ratios, dim, plan);
    for (int piece = 0; piece < plan.pieces; piece++) {
        for (int16_t *quad = operands[piece]; quad < operands[piece] + width; quad += 4) {
            int16_t second = quad[1];
            quad[1] = quad[2];
            quad[2] = second;
        }
        offsets[piece] = flip_offset(operands[piece], width);
    }
    for (int64_t first = 0; first < length; first += RUN) {
        int64_t count = min64(length - first, RUN), used = ceil_div(count, BLOCK);
        for (int64_t j = 0; j < count; j += BLOCK)
            pack_keys(panels + j * width, keys + (first + j) * dim, min64(count - j, BLOCK), dim);
        multiply_panels(&(product){.operands = &operands[0][0],
                                   .operand_stride = MAX_PIECE_WIDTH,
                                   .rows = plan.pieces,
                                   .offsets = offsets,
                                   .codes = panels,
                                   .panels = used,
                                   .panel_stride = BLOCK * width,
                                   .blocks = width / BLOCK,
                                   .block_stride = BLOCK_BYTES,
                                   .out = dots,
                                   .out_stride = RUN});
        join_pieces(dots, RUN, used * BLOCK, plan);
        for (int64_t j = 0; j < count; j++) out[first + j] = dots[j];
    }
}

static void score_row(const int8_t *q, const int8_t *keys, const int64_t *ratios, int64_t length, int64_t dim,
                      int64_t *out) {
    ratio_plan plan = plan_ratios(ratios, dim, 128);
    if (takes_fast_path(INTATTN_SITE_SCORE, plan.pieces)) {
        score_row_fast(q, keys, ratios, length, dim, out, plan);
        return;
    }
    for (int64_t j = 0; j < length; j++) {
        q31_sum sum = {0, 0};
        for (int64_t d = 0; d < dim; d++) q31_add(&sum, q[d] * keys[j * dim + d], ratios[d]);
        out[j] = q31_round(sum);
    }
}
