/* The linear layer on x86 without a dot instruction: byte multiply-adds, summed in 16-bit lanes.
 *
 * That takes 10 instructions for what the int16 tile does in 17, but it is exact only for tame operands. A block's
 * even depths share one lane and its odd depths the other; call each an octet. Two conditions make a lane exact:
 * - each pair of operands sums to at most 128 in magnitude, so its product with two unsigned bytes cannot saturate;
 * - |operands|^2 * |weights|^2 <= 32767^2 over the octet, so by Cauchy-Schwarz the true sum fits, whatever wraps.
 * The few quads that break one are halved, and the rest of each is added afterwards as a patch. */
#pragma once
#include "dot.h"

#define HAS_STRIPS

INLINE bool takes_bytes(const operand *x, int64_t token) { return !x->fine[token] && !x->few; }

/* One token's operands for one block. */
typedef struct {
    uint32_t quads[4];
    uint32_t unflip; /* per octet, -128 times its sum */
} byte_block;

typedef int16_t eight_codes __attribute__((vector_size(16)));
typedef uint64_t two_quads __attribute__((vector_size(16)));

INLINE uint32_t quad_bytes(uint64_t quad) { return (uint32_t)QUAD_BYTES(quad); }
INLINE eight_codes pair_sums(eight_codes x) { return x + (eight_codes)((two_quads)x >> 32); }

/* The sums of the even and of the odd codes, in the low lanes. */
INLINE eight_codes octet_sums(eight_codes x) {
    two_quads sums = (two_quads)pair_sums(x);
    return (eight_codes)sums + (eight_codes)(two_quads){sums[1], sums[0]};
}

INLINE eight_codes larger(eight_codes a, eight_codes b) { return (a & (a > b)) | (b & ~(a > b)); }
INLINE eight_codes wild_pairs(eight_codes x) { return (pair_sums(x) > 128) | (pair_sums(x) < -128); }

/* Which quad of a block's two halves to take a patch from, or -1 if it is tame. Energies count in fours, to fit. */
INLINE int wildest_quad(const eight_codes halves[2], int16_t energy_limit) {
    eight_codes squares[2] = {halves[0] * halves[0], halves[1] * halves[1]};
    eight_codes wild_octets = octet_sums((squares[0] + squares[1] + 3) >> 2) > energy_limit, ranks[2];
    two_quads wild = (two_quads)(wild_octets | wild_pairs(halves[0]) | wild_pairs(halves[1]));
    if (!(uint32_t)(wild[0] | wild[1])) return -1;
    UNROLLED for (int i = 0; i < 2;
                  i++) { /* a wild pair, else the largest in a wild octet; the low bits number the quad */
        eight_codes energy = pair_sums(squares[i]), number = (eight_codes){0, 0, 0, 0, 1, 1, 1, 1} + (int16_t)(2 * i);
        ranks[i] = (((energy | (4 & (energy > 0))) & wild_octets) | (wild_pairs(halves[i]) & 0x7FFC)) & 0x7FFC;
        ranks[i] |= number;
    }
    two_quads best = (two_quads)larger(ranks[0], ranks[1]);
    eight_codes lanes = larger((eight_codes)best, (eight_codes)(two_quads){best[1], best[0]});
    return (lanes[0] > lanes[1] ? lanes[0] : lanes[1]) & 3;
}

/* Takes half of a quad away, or all that is left if it was halved before. Half a quad is always tame. */
INLINE uint32_t take_patch(eight_codes halves[2], int quad, bool halved) {
    two_quads moved = {0};
    UNROLLED for (int i = 0; i < 2; i++) {
        eight_codes chosen = (eight_codes){0, 0, 0, 0, 1, 1, 1, 1} == (int16_t)(quad - 2 * i);
        eight_codes part = (halves[i] >> (int16_t)!halved) & chosen;
        halves[i] -= part, moved |= (two_quads)part;
    }
    return quad_bytes(moved[0] | moved[1]);
}

/* Rewrites a token's int16 operands in place as byte blocks, and lists its patches: at most two a quad. */
static void to_byte_blocks(const operand *to, int64_t token) {
    int16_t *codes = to->codes + token * to->stride;
    patch *patches = to->patches + token * patch_stride(to->width), *next = patches;
    int16_t energy_limit = (int16_t)min64(32767ll * 32767 / 4 / max64(to->weight_energy, 1), INT16_MAX);
    for (int64_t b = 0, blocks = to->width / BLOCK; b < blocks; b++) {
        eight_codes halves[2];
        memcpy(&halves[0], codes + b * BLOCK, 16), memcpy(&halves[1], codes + b * BLOCK + 8, 16);
        for (int quad, halved = 0; (quad = wildest_quad(halves, energy_limit)) >= 0; halved |= 1 << quad)
            *next++ = (patch){(uint32_t)(to->block_table[b] + 64 * quad), take_patch(halves, quad, halved >> quad & 1)};
        two_quads low = (two_quads)halves[0], high = (two_quads)halves[1];
        two_quads unflip = (two_quads)-octet_sums(halves[0] + halves[1]) << 7 & 0xFF80FF80;
        byte_block *packed = (byte_block *)codes + b;
        const uint32_t words[5] = {quad_bytes(low[0]), quad_bytes(low[1]), quad_bytes(high[0]), quad_bytes(high[1]),
                                   (uint32_t)unflip[0]};
        UNROLLED for (int i = 0; i < 5; i++) memcpy((char *)packed + 4 * i, &words[i], 4);
    }
    int32_t sum = 0;
    for (const patch *p = patches; p < next; p++) {
        UNROLLED for (int i = 0; i < 4; i++) sum += (int8_t)(p->quad >> 8 * i);
        KEEP_LOOP;
    }
    to->offsets[token] = -128 * sum, to->patch_counts[token] = (int32_t)(next - patches);
}

INLINE bool takes_strips(const operand *x, int64_t first_token, int64_t tokens) {
    (void)tokens;
    return takes_bytes(x, first_token);
}

/* A block of weights stays in registers while every token passes it. */
static void multiply_strip(const operand *x, int64_t first_token, int64_t tokens, const uint8_t *panel,
                           const int32_t *row_scales, int32_t *out, int64_t out_stride) {
    const int64_t width = x->width, stride = x->stride * sizeof *x->codes;
    const int64_t apart = LANES == BLOCK ? BLOCK_BYTES : 4 * LANES;
    const vi32 ones = v_splat(0x10001);
    const char *operands = (const char *)x->codes + first_token * stride;
    vi32 all_sums[PRODUCT_TOKENS][2];
    for (int64_t token = 0; token < tokens; token++) {
        all_sums[token][0] = all_sums[token][1] = v_splat(x->offsets[first_token + token]);
    }
    for (int64_t b = 0; b < width / BLOCK; b++, operands += sizeof(byte_block)) {
        const uint8_t *block = panel + x->block_table[b];
        vi32 weights[4][2];
        UNROLLED for (int quad = 0; quad < 4; quad++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                weights[quad][v] = v_load(block + 64 * quad + v * apart);
                if (v * LANES % BLOCK == 0) prefetch(block, 64 * quad + v * apart + STRIP * BLOCK_BYTES);
            }
        }
        if (2 * b < tokens) prefetch(out, 8 * b * out_stride), prefetch(out, (8 * b + 4) * out_stride);
        const char *at = operands;
        _Pragma("GCC unroll 2") for (vi32(*sums)[2] = all_sums; sums < all_sums + tokens; sums++, at += stride) {
            vu16 lanes[2] = {(vu16)v_splat_word(at + 16), (vu16)v_splat_word(at + 16)};
            UNROLLED for (int quad = 0; quad < 4; quad++) {
                vi32 four = v_splat_word(at + 4 * quad);
                UNROLLED for (int v = 0; v < 2; v++) {
                    lanes[v] += v_madd_bytes(weights[quad][v], four);
                    PIN(lanes[v]);
                }
            }
            UNROLLED for (int v = 0; v < 2; v++)(*sums)[v] = v_madd_add((*sums)[v], (vi32)lanes[v], ones);
        }
    }
    const int shift = linear_shift(x, first_token);
    const int32_t *counts = x->patch_counts + first_token;
    const patch *patches = x->patches + first_token * patch_stride(width);
    for (int64_t token = 0; token < tokens; token++, out += out_stride, patches += patch_stride(width)) {
        vi32 sums[2] = {all_sums[token][0], all_sums[token][1]};
        for (const patch *p = patches; p < patches + counts[token]; p++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                vu16 pairs = v_madd_bytes(v_load(panel + p->at + v * apart), v_splat((int32_t)p->quad));
                sums[v] = v_madd_add(sums[v], (vi32)pairs, ones);
            }
        }
        UNROLLED for (int v = 0; v < 2; v++)
            v_store(out + v * LANES, v_mul_rnd(sums[v], v_load(row_scales + v * LANES), shift));
    }
}
