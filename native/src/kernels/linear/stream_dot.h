/* The linear layer for a small batch, on AVX-512 VNNI. Weights stay in registers while every token passes them, so they
 * are read at an even pace and the arithmetic hides the wait. The tile would wait with its first rows, then compute. */
#pragma once
#include "../dot.h"

#define HAS_STRIPS
#define MIN_STREAMED_TOKENS (4 * STRIP)
#define MAX_STREAMED_TOKENS 32 /* with more, the tile is as quick */
#define STREAM_AHEAD 1536 /* bytes */
#define HELD_WORDS 8 /* of a token's operands: two blocks of bytes, or one of int16 */

INLINE void hold_weights(vi32 held[HELD_WORDS][STRIP], const uint8_t *strip, const int64_t *blocks, const bool bytes) {
    UNROLLED for (int word = 0; word < HELD_WORDS; word++) {
        const uint8_t *quad = bytes ? strip + blocks[word / 4] + word % 4 * 64 : strip + blocks[0] + word / 2 * 64;
        UNROLLED for (int v = 0; v < STRIP; v++) {
            vi32 stored = v_load(quad + v * BLOCK_BYTES);
            held[word][v] = v_codes_at(stored, 2 * word, bytes);
        }
    }
}

INLINE void stream_strip(const operand *x, int64_t first_token, int64_t tokens, const uint8_t *strip,
                         const int32_t *row_scales, int32_t *out, int64_t out_stride, const bool bytes) {
    const int64_t stride = x->stride, held_blocks = bytes ? 2 : 1;
    const int16_t *operands = x->codes + first_token * stride;
    vi32 all_sums[MAX_STREAMED_TOKENS][STRIP], held[HELD_WORDS][STRIP];
    for (int64_t token = 0; token < tokens; token++)
        all_sums[token][0] = all_sums[token][1] = v_splat(x->offsets[first_token + token]);
    for (int64_t b = 0; b < x->width / BLOCK; b += held_blocks, operands += 2 * HELD_WORDS) {
        hold_weights(held, strip, x->block_table + b, bytes);
        const uint8_t *first = strip + x->block_table[b];
        const uint8_t *last = strip + x->block_table[b + held_blocks - 1];
        for (int64_t token = 0; token < tokens; token++) {
            if (token < 4 * STRIP) { /* a line or two a token: a burst would stall */
                prefetch(first, STREAM_AHEAD + 64 * token);
                if (bytes) prefetch(last, STREAM_AHEAD + 64 * token);
            }
            vi32 sums[STRIP] = {all_sums[token][0], all_sums[token][1]};
            UNROLLED for (int word = 0; word < HELD_WORDS; word++) {
                vi32 codes = v_splat_word(operands + token * stride + 2 * word);
                UNROLLED for (int v = 0; v < STRIP; v++) sums[v] = v_multiply_add(sums[v], held[word][v], codes, bytes);
            }
            all_sums[token][0] = sums[0];
            all_sums[token][1] = sums[1];
        }
    }
    const int shift = output_shift(x, first_token);
    for (int64_t token = 0; token < tokens; token++, out += out_stride) {
        UNROLLED for (int v = 0; v < STRIP; v++)
            store_scaled(out + v * LANES, all_sums[token][v], row_scales + v * LANES, shift);
    }
}

INLINE bool takes_strips(const operand *x, int64_t first_token, int64_t tokens) {
    (void)x;
    (void)first_token;
    return tokens >= MIN_STREAMED_TOKENS && tokens <= MAX_STREAMED_TOKENS;
}

static void multiply_strip(const operand *x, int64_t first_token, int64_t tokens, const uint8_t *strip,
                           const int32_t *row_scales, int32_t *out, int64_t out_stride) {
    if (x->fine[first_token])
        stream_strip(x, first_token, tokens, strip, row_scales, out, out_stride, false);
    else
        stream_strip(x, first_token, tokens, strip, row_scales, out, out_stride, true);
}
