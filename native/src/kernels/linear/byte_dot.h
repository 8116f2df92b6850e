/* The linear layer on x86 without a dot instruction: byte multiply-adds, summed in 16-bit lanes.
 *
 * That takes 10 instructions for what the int16 tile does in 17, but it is exact only for tame operands. A block's
 * even depths share one lane and its odd depths the other; call each an octet. Two conditions make a lane exact:
 * - each pair of operands sums to at most 128 in magnitude, so its product with two unsigned bytes cannot saturate;
 * - |operands|^2 * |weights|^2 <= 32767^2 over the octet, so by Cauchy-Schwarz the true sum fits, whatever wraps.
 *   A block's energy limit is a quarter of what that allows the operands, against the matrix's largest octet there.
 * The few quads that break one are halved, and the rest of each is added afterwards as a patch. */
#pragma once
#include "../../simd/transpose.h"
#include "../dot.h"

#define HAS_STRIPS
#define STRIP_TOKENS 48 /* at a time, so that their sums and the lines of their operands stay in the first cache */

INLINE bool takes_bytes(const operand *x, int64_t token) { return !x->fine[token] && !x->few; }

/* ---- Taming a token's operands ---- */

/* Half a block of int16 operands, seen in two ways. */
typedef int16_t eight_codes __attribute__((vector_size(16)));
typedef uint64_t two_quads __attribute__((vector_size(16)));

#define QUAD_OF_LANE ((eight_codes){0, 0, 0, 0, 1, 1, 1, 1})
#define TOP_RANK 0x7FFC /* the two bits below a rank number its quad */

INLINE uint32_t quad_bytes(uint64_t quad) { return (uint32_t)QUAD_BYTES(quad); }
INLINE eight_codes larger(eight_codes a, eight_codes b) { return (a & (a > b)) | (b & ~(a > b)); }

INLINE eight_codes swap_quads(eight_codes x) {
    two_quads quads = (two_quads)x;
    return (eight_codes)(two_quads){quads[1], quads[0]};
}

/* The sums of each quad's even and of its odd codes, in its two low lanes. */
INLINE eight_codes pair_sums(eight_codes x) { return x + (eight_codes)((two_quads)x >> 32); }

/* The same over both quads. */
INLINE eight_codes octet_sums(eight_codes x) {
    eight_codes pairs = pair_sums(x);
    return pairs + swap_quads(pairs);
}

INLINE eight_codes wild_pairs(eight_codes x) { return (pair_sums(x) > 128) | (pair_sums(x) < -128); }

/* How much each pair needs a patch: a wild pair most, then those of a wild octet by their energy. */
INLINE eight_codes rank_pairs(eight_codes codes, eight_codes squares, eight_codes wild_octets) {
    eight_codes energy = pair_sums(squares);
    eight_codes energy_rank = energy | (4 & (energy > 0)); /* so that a small energy outlives the mask */
    return ((energy_rank & wild_octets) | wild_pairs(codes)) & TOP_RANK;
}

/* Which quad of a block's two halves to take a patch from, or -1 if it is tame. Energies count in fours, to fit. */
INLINE int wildest_quad(const eight_codes halves[2], int16_t energy_limit) {
    eight_codes squares[2] = {halves[0] * halves[0], halves[1] * halves[1]};
    eight_codes octet_energy = octet_sums((squares[0] + squares[1] + 3) >> 2);
    eight_codes wild_octets = octet_energy > energy_limit;
    two_quads wild = (two_quads)(wild_octets | wild_pairs(halves[0]) | wild_pairs(halves[1]));
    uint32_t any_wild = (uint32_t)(wild[0] | wild[1]);
    if (!any_wild) return -1;

    eight_codes ranks[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        eight_codes quad_numbers = QUAD_OF_LANE + (int16_t)(2 * half);
        ranks[half] = rank_pairs(halves[half], squares[half], wild_octets) | quad_numbers;
    }
    eight_codes best_of_halves = larger(ranks[0], ranks[1]);
    eight_codes best_of_octet = larger(best_of_halves, swap_quads(best_of_halves));
    int best = best_of_octet[0] > best_of_octet[1] ? best_of_octet[0] : best_of_octet[1];
    return best & 3;
}

/* Takes half of a quad away, or all that is left if it was halved before. Half a quad is always tame. */
INLINE uint32_t take_patch(eight_codes halves[2], int quad, bool halved) {
    two_quads moved = {0};
    UNROLLED for (int half = 0; half < 2; half++) {
        eight_codes chosen = QUAD_OF_LANE == (int16_t)(quad - 2 * half);
        eight_codes part = (halves[half] >> (int16_t)!halved) & chosen;
        halves[half] -= part;
        moved |= (two_quads)part;
    }
    return quad_bytes(moved[0] | moved[1]);
}

INLINE int32_t sum_of_patches(const patch *first, const patch *end) {
    int32_t sum = 0;
    for (const patch *p = first; p < end; p++) {
        UNROLLED for (int i = 0; i < 4; i++) sum += (int8_t)(p->quad >> 8 * i);
        KEEP_LOOP;
    }
    return sum;
}

/* Returns the end of the patches: at most two a quad. */
static patch *tame_block(int16_t *codes, int16_t energy_limit, int64_t weights_at, patch *next) {
    eight_codes halves[2];
    memcpy(halves, codes, sizeof halves);
    int halved = 0; /* a bit a quad */
    for (int quad; (quad = wildest_quad(halves, energy_limit)) >= 0; next++) {
        *next = (patch){(uint32_t)(weights_at + 64 * quad), take_patch(halves, quad, halved >> quad & 1)};
        halved |= 1 << quad;
    }
    memcpy(codes, halves, sizeof halves);
    return next;
}

/* LANES blocks, one in each lane. Word i of each holds its depths 2i and 2i + 1. */
INLINE void load_blocks(vi16 words[8], const int16_t *codes) {
    const char *blocks[LANES];
    EACH_LANE(i) blocks[i] = (const char *)(codes + i * BLOCK);
    vi32 loaded[8];
    v_load_fours(loaded, blocks, 0);
    v_load_fours(loaded + 4, blocks, 16);
    UNROLLED for (int i = 0; i < 8; i++) words[i] = (vi16)loaded[i];
}

/* wildest_quad's test, with a bit for each block. */
INLINE uint32_t wild_blocks(const vi16 words[8], const int16_t *energy_limits) {
    vi16 wild = {0}, energy = {0};
    UNROLLED for (int i = 0; i < 4; i++) {
        wild |= (vi16)((vu16)(words[2 * i] + words[2 * i + 1] + 128) > 256);
        energy += (words[i] * words[i] + words[i + 4] * words[i + 4] + 3) >> 2;
    }
    typedef int16_t limit_lanes __attribute__((vector_size(2 * LANES)));
    limit_lanes narrow_limits;
    memcpy(&narrow_limits, energy_limits, sizeof narrow_limits);
    vu32 limits = (vu32) __builtin_convertvector(narrow_limits, vi32);
    vu32 either = (vu32)(wild | (energy > (vi16)v_low_halves(limits, limits)));
    return v_sign_bits((vi32)(either | either << 16));
}

/* Writes a token's operands, and lists its patches. */
static void to_byte_blocks(const operand *to, int64_t token, const int16_t *codes) {
    byte_block *out = to->byte_blocks + token;
    patch *patches = to->patches + token * patch_stride(to->width), *next = patches;
    const int64_t blocks = to->width / BLOCK, tokens = to->tokens;
    for (int64_t first = 0; first < blocks; first += LANES) {
        const int64_t count = min64(blocks - first, LANES);
        int16_t run[LANES * BLOCK];
        vi16 words[8];
        UNROLLED for (int i = 0; i < LANES * BLOCK; i += HALVES)
            v_store(run + i, i < count * BLOCK ? v_load(codes + first * BLOCK + i) : v_splat(0));
        load_blocks(words, run);
        uint32_t wild = wild_blocks(words, to->energy_limits + first) & ((1u << count) - 1);
        for (uint32_t left = wild; left; left &= left - 1) {
            int64_t b = __builtin_ctz(left);
            next = tame_block(run + b * BLOCK, to->energy_limits[first + b], to->block_table[first + b], next);
        }
        if (wild) load_blocks(words, run);

        vi16 sums = {0};
        vi32 quads[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            sums += words[2 * i] + words[2 * i + 1];
            quads[i] = (vi32)(((vu16)words[2 * i] & 255) | (vu16)words[2 * i + 1] << 8);
        }
        uint32_t unflips[LANES];
        v_store(unflips, (vi32)(-(vu16)sums << 7));
        v_transpose_quads(quads);
        UNROLLED for (int b = 0; b < LANES; b++) {
            if (b % 4 == 0 && b >= count) break;
            four_words block = v_quad_of(quads[b % 4], b / 4);
            memcpy(out->quads, &block, sizeof block);
            out->unflip = unflips[b];
            out += tokens;
        }
    }
    to->offsets[token] = -128 * sum_of_patches(patches, next);
    to->patch_counts[token] = (int32_t)(next - patches);
}

/* ---- The product. A strip is two vectors of weight rows. ---- */

#define VECTORS_APART (LANES == BLOCK ? BLOCK_BYTES : 4 * LANES) /* bytes */

INLINE bool takes_strips(const operand *x, int64_t first_token, int64_t tokens) {
    (void)tokens;
    return takes_bytes(x, first_token);
}

INLINE void load_block(vi32 weights[4][2], const uint8_t *block) {
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            const int64_t at = 64 * quad + v * VECTORS_APART;
            const bool starts_line = v * LANES % BLOCK == 0;
            weights[quad][v] = v_load(block + at);
            if (starts_line) prefetch(block, at + STRIP * BLOCK_BYTES);
        }
    }
}

/* One token's block times a block of weights. */
INLINE void add_block(vi32 sums[2], vi32 weights[4][2], const byte_block *operands) {
    vu16 unflip = (vu16)v_splat_word(&operands->unflip);
    vu16 octets[2] = {unflip, unflip};
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        vi32 four_operands = v_splat_word(&operands->quads[quad]);
        UNROLLED for (int v = 0; v < 2; v++) {
            octets[v] += v_madd_bytes(weights[quad][v], four_operands);
            PIN(octets[v]);
        }
    }
    UNROLLED for (int v = 0; v < 2; v++) sums[v] = v_madd_add(sums[v], (vi32)octets[v], v_int16_ones());
}

INLINE void add_patch(vi32 sums[2], const uint8_t *strip, const patch *p) {
    UNROLLED for (int v = 0; v < 2; v++) {
        vi32 weights = v_load(strip + p->at + v * VECTORS_APART);
        vu16 pairs = v_madd_bytes(weights, v_splat((int32_t)p->quad));
        sums[v] = v_madd_add(sums[v], (vi32)pairs, v_int16_ones());
    }
}

/* A block of weights stays in registers while every token passes it. */
static void multiply_some(const operand *x, int64_t first_token, int64_t tokens, const uint8_t *strip,
                          const int32_t *row_scales, int32_t *out, int64_t out_stride) {
    typedef vi32 token_sums[2];
    const int64_t width = x->width, stride = x->tokens;
    const byte_block *operands = x->byte_blocks + first_token;
    token_sums all_sums[STRIP_TOKENS];
    for (int64_t token = 0; token < tokens; token++)
        all_sums[token][0] = all_sums[token][1] = v_splat(x->offsets[first_token + token]);

    for (int64_t b = 0; b < width / BLOCK; b++, operands += stride) {
        vi32 weights[4][2];
        load_block(weights, strip + x->block_table[b]);
        if (2 * b < tokens) { /* the output of two tokens with each block */
            prefetch(out, 8 * b * out_stride);
            prefetch(out, (8 * b + 4) * out_stride);
        }
        prefetch(operands, stride * sizeof *operands);
        prefetch(operands, stride * sizeof *operands + 64);
#pragma GCC unroll 2
        for (int64_t token = 0; token < tokens; token++) add_block(all_sums[token], weights, operands + token);
    }

    const int shift = output_shift(x, first_token);
    const int32_t *counts = x->patch_counts + first_token;
    const patch *patches = x->patches + first_token * patch_stride(width);
    for (int64_t token = 0; token < tokens; token++, out += out_stride, patches += patch_stride(width)) {
        token_sums sums = {all_sums[token][0], all_sums[token][1]};
        for (const patch *p = patches; p < patches + counts[token]; p++) add_patch(sums, strip, p);
        UNROLLED for (int v = 0; v < 2; v++) store_scaled(out + v * LANES, sums[v], row_scales + v * LANES, shift);
    }
}

static void multiply_strip(const operand *x, int64_t first_token, int64_t tokens, const uint8_t *strip,
                           const int32_t *row_scales, int32_t *out, int64_t out_stride) {
    const int64_t each = ceil_div(tokens, ceil_div(tokens, STRIP_TOKENS));
    for (int64_t done = 0; done < tokens; done += each)
        multiply_some(x, first_token + done, min64(each, tokens - done), strip, row_scales, out + done * out_stride,
                      out_stride);
}
