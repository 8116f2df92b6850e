/* The linear layer on 4- and 6-bit weights. A few are expanded into registers, and stay while every token passes them.
 *
 * Expanded, a weight is its code plus the format's bias: an unsigned byte below 128. So a byte multiply-add cannot
 * saturate, and operands need no taming. Four-bit weights stay below 64, so two of those sums fit one 16-bit lane. */
#pragma once
#include "../dot.h"

#define HELD_VECTORS (LANES >= 8 ? 2 : 4) /* of weight rows */
#define HELD_QUADS (LANES == BLOCK ? 2 : 1) /* of each of a group's four blocks */
#define PASSING_TOKENS 48 /* at a time, so that their sums and operands stay in the first cache */
#define PACKED_AHEAD 2048 /* bytes */

#if defined v_madd_bytes || defined v_dot4_add
#define HAS_BYTE_PRODUCTS true
#else
#define HAS_BYTE_PRODUCTS false
#endif

typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));
typedef vi32 held_weights[HELD_QUADS][GROUP_BLOCKS][HELD_VECTORS];

/* ---- Operands: [groups][tokens][64], as bytes where the tier has a use for them, and else as int16 ---- */

INLINE bool meets_bytes(const operand *x, int64_t token) { return HAS_BYTE_PRODUCTS && !x->fine[token]; }

INLINE char *group_operands(const operand *x, int64_t token, int64_t group, const bool bytes) {
    int64_t index = (group * x->tokens + token) * GROUP;
    return bytes ? (char *)x->byte_blocks + index : (char *)(x->codes + index);
}

#define EVERY_OTHER(i, first) (2 * i + first)

/* The low bytes of the halves of two vectors, in the order of stored quads. */
INLINE vi32 v_quad_bytes(vi32 front, vi32 back) {
    const vu32 even = (vu32)(HAS_SIMD ? PICK(front, back, EVERY_OTHER, 0) : front);
    const vu32 odd = (vu32)(HAS_SIMD ? PICK(front, back, EVERY_OTHER, 1) : back);
    return (vi32)((even & 0x00FF00FF) | (odd << 8 & 0xFF00FF00));
}

/* Of whole groups. */
INLINE void store_low_bytes(void *out, const int16_t *codes, int64_t count) {
    for (int64_t i = 0; i < count; i += 2 * HALVES)
        v_store((char *)out + i, v_quad_bytes(v_load(codes + i), v_load(codes + i + HALVES)));
}

/* What undoes a bias on every weight. */
INLINE int32_t bias_offset(const int16_t *codes, int64_t width, int bias) {
    vi32 sum = {0};
    for (int64_t i = 0; i < width; i += HALVES) sum += v_madd(v_load(codes + i), v_int16_ones());
    return (int32_t)((uint32_t)v_total(sum) * (uint32_t)-bias);
}

static void set_packed_operand(const operand *to, int64_t token, const int16_t *codes) {
    const bool bytes = meets_bytes(to, token);
    to->offsets[token] = bias_offset(codes, to->width, code_bias(to->bits));
    for (int64_t group = 0; group < to->width / GROUP; group++, codes += GROUP) {
        if (bytes)
            store_low_bytes(group_operands(to, token, group, true), codes, GROUP);
        else
            memcpy(group_operands(to, token, group, false), codes, GROUP * sizeof *codes);
    }
}

/* ---- Expanding: the same vector of each of a group's stored blocks, to that of each of its four blocks ---- */

INLINE vi32 v_four_bit_weights(vu32 indices) { return (vi32)v_look_up(FOUR_BIT_WEIGHTS, (vu16)(indices & 0x0F0F0F0F)); }

/* The inner codes are evenly spaced. Their place in the table is negative, which looks up 0. */
INLINE vi32 v_six_bit_weights(vu32 indices) {
    vu8 place = (vu8)indices - SIX_BIT_INNER;
    vu8 jump = (vu8)v_look_up_or_zero(SIX_BIT_JUMPS, (vu16)place);
    return (vi32)(place + jump + SIX_BIT_ORIGIN);
}

INLINE void expand(vi32 weights[GROUP_BLOCKS], const uint8_t *stored, int64_t stream, const int bits) {
    vu32 first = (vu32)v_load(stored), second = (vu32)v_load(stored + stream);
    if (bits == 4) {
        weights[0] = v_four_bit_weights(first);
        weights[1] = v_four_bit_weights(second);
        weights[2] = v_four_bit_weights(first >> 4);
        weights[3] = v_four_bit_weights(second >> 4);
        return;
    }
    vu32 third = (vu32)v_load(stored + 2 * stream);
    weights[0] = v_six_bit_weights(first & 0x3F3F3F3F);
    weights[1] = v_six_bit_weights(second & 0x3F3F3F3F);
    weights[2] = v_six_bit_weights(third & 0x3F3F3F3F);
    weights[3] = v_six_bit_weights((first >> 6 & 0x03030303) | (second >> 4 & 0x0C0C0C0C) | (third >> 2 & 0x30303030));
}

/* `stored` is the first of the quads, in the first stream. */
INLINE void hold(held_weights held, const uint8_t *stored, int64_t stream, const int bits) {
    UNROLLED for (int quad = 0; quad < HELD_QUADS; quad++) {
        UNROLLED for (int v = 0; v < HELD_VECTORS; v++) {
            const int column = v * LANES;
            const uint8_t *at = stored + column / BLOCK * BLOCK_BYTES + code_offset(column % BLOCK, 4 * quad);
            UNROLLED for (int s = 0; s < stored_blocks(bits); s++) {
                if (FAR_AHEAD)
                    prefetch_far(at, s * stream + FAR_AHEAD);
                else if (column % BLOCK == 0)
                    prefetch(at, s * stream + PACKED_AHEAD);
            }
            vi32 weights[GROUP_BLOCKS];
            expand(weights, at, stream, bits);
            UNROLLED for (int b = 0; b < GROUP_BLOCKS; b++) held[quad][b][v] = weights[b];
        }
    }
}

/* ---- The product ---- */

/* The same quad of two blocks. */
INLINE vi32 v_add_byte_products(vi32 sum, vi32 first, vi32 second, const vi32 operands[2], const int bits) {
    (void)bits;
#ifdef v_madd_bytes
    vu16 pairs = v_madd_bytes(first, operands[0]), more_pairs = v_madd_bytes(second, operands[1]);
    if (bits == 4) return v_madd_add(sum, (vi32)(pairs + more_pairs), v_int16_ones());
    return v_madd_add(v_madd_add(sum, (vi32)pairs, v_int16_ones()), (vi32)more_pairs, v_int16_ones());
#else
    return v_multiply_add(v_multiply_add(sum, first, operands[0], true), second, operands[1], true);
#endif
}

INLINE void add_bytes(vi32 sums[HELD_VECTORS], held_weights held, const char *operands, const int bits) {
    UNROLLED for (int quad = 0; quad < HELD_QUADS; quad++) {
        UNROLLED for (int b = 0; b < GROUP_BLOCKS; b += 2) {
            const char *at = operands + b * BLOCK + 4 * quad;
            const vi32 words[2] = {v_splat_word(at), v_splat_word(at + BLOCK)};
            UNROLLED for (int v = 0; v < HELD_VECTORS; v++) {
                sums[v] = v_add_byte_products(sums[v], held[quad][b][v], held[quad][b + 1][v], words, bits);
                PIN(sums[v]);
            }
        }
    }
}

/* The even bytes of the weights, then the odd ones, each as int16. */
INLINE void add_words(vi32 sums[HELD_VECTORS], held_weights halves[2], const char *operands) {
    UNROLLED for (int quad = 0; quad < HELD_QUADS; quad++) {
        UNROLLED for (int i = 0; i < 2 * GROUP_BLOCKS; i++) {
            const int b = i / 2, half = i % 2;
            vi32 word = v_splat_word(operands + sizeof(int16_t) * (b * BLOCK + 4 * quad + 2 * half));
            UNROLLED for (int v = 0; v < HELD_VECTORS; v++) {
                sums[v] = v_madd_add(sums[v], halves[half][quad][b][v], word);
                PIN(sums[v]);
            }
        }
    }
}

/* Leaves the even bytes in the first half, and moves the odd ones to the second. */
INLINE void split_bytes(held_weights halves[2]) {
    UNROLLED for (int quad = 0; quad < HELD_QUADS; quad++) {
        UNROLLED for (int i = 0; i < GROUP_BLOCKS * HELD_VECTORS; i++) {
            const int b = i / HELD_VECTORS, v = i % HELD_VECTORS;
            halves[1][quad][b][v] = (vi32)((vu16)halves[0][quad][b][v] >> 8);
            halves[0][quad][b][v] &= 0x00FF00FF;
        }
    }
}

/* Some tokens, all fine or all not, and some rows of a matrix: HELD_VECTORS vectors of them. */
typedef struct {
    const operand *x;
    int64_t first_token, tokens;
    const uint8_t *stored;
    int64_t stream;
    const int32_t *row_scales;
    int32_t *out;
    int64_t out_stride;
} packed_product;

INLINE void pass_tokens(const packed_product p, const int bits, const bool bytes) {
    const int operand_size = bytes ? 1 : 2;
    const int64_t groups = p.x->width / GROUP, group_bytes = p.x->tokens * GROUP * operand_size;
    const char *group = group_operands(p.x, p.first_token, 0, bytes);
    const uint8_t *stored = p.stored;
    vi32 all_sums[PASSING_TOKENS][HELD_VECTORS];
    for (int64_t token = 0; token < p.tokens; token++) {
        UNROLLED for (int v = 0; v < HELD_VECTORS; v++) all_sums[token][v] =
            v_splat(p.x->offsets[p.first_token + token]);
    }
    for (int64_t g = 0; g < groups; g++, group += group_bytes, stored += STRIP * BLOCK_BYTES) {
        IN_LANES for (int quad = 0; quad < 4; quad += HELD_QUADS) {
            held_weights held[2];
            hold(held[0], stored + code_offset(0, 4 * quad), p.stream, bits);
            if (!bytes) split_bytes(held);
            const char *operands = group + 4 * quad * operand_size;
            for (int64_t token = 0; token < p.tokens; token++, operands += GROUP * operand_size) {
                vi32 sums[HELD_VECTORS];
                UNROLLED for (int v = 0; v < HELD_VECTORS; v++) sums[v] = all_sums[token][v];
                prefetch(operands, group_bytes);
                if (bytes)
                    add_bytes(sums, held[0], operands, bits);
                else
                    add_words(sums, held, operands);
                UNROLLED for (int v = 0; v < HELD_VECTORS; v++) all_sums[token][v] = sums[v];
            }
        }
    }
    const int shift = output_shift(p.x, p.first_token);
    for (int64_t token = 0; token < p.tokens; token++) {
        UNROLLED for (int v = 0; v < HELD_VECTORS; v++)
            store_scaled(p.out + token * p.out_stride + v * LANES, all_sums[token][v], p.row_scales + v * LANES, shift);
    }
}

__attribute__((noinline)) static void multiply_held(const packed_product *p) {
    const bool bytes = meets_bytes(p->x, p->first_token), four_bits = p->x->bits == 4;
    if (four_bits && bytes)
        pass_tokens(*p, 4, true);
    else if (four_bits)
        pass_tokens(*p, 4, false);
    else if (bytes)
        pass_tokens(*p, 6, true);
    else
        pass_tokens(*p, 6, false);
}

/* Whole strips, for tokens that are all fine, or all not. `out` is the first token's, at column 0. */
static void multiply_packed(const operand *x, int64_t first_token, int64_t tokens, const intattn_matrix *matrix,
                            int64_t first_panel, int64_t panels, int32_t *out, int64_t out_stride) {
    const int64_t each = ceil_div(tokens, ceil_div(tokens, PASSING_TOKENS));
    packed_product p = {.x = x, .stream = packed_stream_bytes(matrix->rows, x->width), .out_stride = out_stride};
    for (int64_t r = first_panel * BLOCK; r < (first_panel + panels) * BLOCK; r += HELD_VECTORS * LANES) {
        p.stored = matrix->panels + packed_panel_at(r / BLOCK, STRIP, x->width) + code_offset(r % BLOCK, 0);
        p.row_scales = matrix->row_scales + r;
        prefetch(p.row_scales, 0);
        for (int64_t done = 0; done < tokens; done += each) {
            p.first_token = first_token + done;
            p.tokens = min64(each, tokens - done);
            p.out = out + done * out_stride + r;
            multiply_held(&p);
        }
    }
}
