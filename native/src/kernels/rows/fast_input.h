/* A product's input at the fast precision: rotated in 16-bit lanes, and rounded from there to its codes.
 * docs/arithmetic-fast-models.md specifies it. */
#pragma once
#include "../dot.h"
#include "encoder_rows.h"

#define STEP_BITS 7 /* of the mantissa of an input's scale, so that one short product applies it to a sum */
#define LEAST_SPREAD 512 /* a row with less has too few bits to be rounded once more */
#define BLOCK_VECTORS (64 / HALVES)
#define EACH_VECTOR(j) _Pragma("GCC unroll 32") for (int j = 0; j < BLOCK_VECTORS; j++)

/* The bits of a peak, with room to spare: moved to 15 bits, it is 32,737 at most. */
INLINE int roomy_length(int64_t peak) { return bit_length((uint64_t)(peak + (peak >> 10))); }

/* ---- Hadamard's transform of 64 halves ---- */

/* Between the vectors whose numbers differ in this bit. */
INLINE void butterfly_across(vi16 v[BLOCK_VECTORS], const int bit) {
    EACH_VECTOR(j) {
        const int partner = j | 1 << bit;
        if (partner == j || partner >= BLOCK_VECTORS) continue;
        const vi16 difference = v[j] - v[partner];
        v[j] += v[partner];
        v[partner] = difference;
    }
}

/* A zip of neighbouring vectors turns the bits of a half's place in its 16 bytes, and the lowest of its vector's
 * number, round by one. So each comes in turn to where a butterfly needs no shuffle, and one more zip restores the
 * order. */
INLINE void zip_neighbours(vi16 v[BLOCK_VECTORS]) {
    EACH_VECTOR(j) {
        if (j % 2) continue;
        const vi16 first = (vi16)v_zip(v[j], v[j + 1], 0);
        v[j + 1] = (vi16)v_zip(v[j], v[j + 1], 1);
        v[j] = first;
    }
}

#define DEALT_QUADS(i, odd) ((i / 4 * 2 + odd) * 4 + i % 4)

/* The same for the bits that number a vector's quads. */
INLINE void deal_neighbours(vi16 v[BLOCK_VECTORS]) {
    EACH_VECTOR(j) {
        if (j % 2) continue;
        const vi32 a = (vi32)v[j], b = (vi32)v[j + 1];
        v[j] = (vi16)PICK(a, b, DEALT_QUADS, 0);
        v[j + 1] = (vi16)PICK(a, b, DEALT_QUADS, 1);
    }
}

/* The three stages within each eight halves. */
INLINE void transform_eights(vi16 v[BLOCK_VECTORS]) {
    UNROLLED for (int stage = 0; stage < (HAS_SIMD ? 3 : 1); stage++) {
        zip_neighbours(v);
        butterfly_across(v, 0);
    }
    zip_neighbours(v);
    UNROLLED for (int bit = 0; bit < (HAS_SIMD ? 0 : 2); bit++) butterfly_across(v, bit);
}

/* The three between them. */
INLINE void transform_between_eights(vi16 v[BLOCK_VECTORS]) {
    UNROLLED for (int bit = HAS_SIMD ? 0 : 2; bit < 5; bit++) butterfly_across(v, bit);
    UNROLLED for (int stage = 0; stage < LANES / 8; stage++) {
        deal_neighbours(v);
        butterfly_across(v, 0);
    }
    if (LANES >= 8) deal_neighbours(v);
}

/* ---- The rotation ---- */

/* About a 64th of a bound on the sum of the magnitudes in any block, and so on every stage of the first round. */
static int32_t spread_of(const int32_t *x, int64_t padded) {
    vi32 columns[BLOCK / LANES] = {0}, total = {0};
    for (int64_t i = 0; i < padded; i += 64) {
        UNROLLED for (int c = 0; c < BLOCK / LANES; c++) {
            const int32_t *at = x + i + c * LANES;
            const vu32 front = v_abs(v_load(at)) + v_abs(v_load(at + 16));
            const vu32 back = v_abs(v_load(at + 32)) + v_abs(v_load(at + 48));
            columns[c] = v_max(columns[c], (vi32)((front >> 6) + (back >> 6)));
        }
    }
    UNROLLED for (int c = 0; c < BLOCK / LANES; c++) total += columns[c];
    return v_total(total);
}

INLINE vi16 v_raise_peaks(vi16 peaks, const vi16 v[BLOCK_VECTORS]) {
    EACH_VECTOR(j) peaks = v_max16(peaks, v_abs16(v[j]));
    return peaks;
}

INLINE int32_t largest_half(vi16 sizes) { return v_largest((vi32)v_max16(sizes, (vi16)((vu32)sizes << 16))) >> 16; }

/* Leaves each vector in zip order, which only renumbers the stages. Returns the peak. */
static int32_t first_round(int16_t *out, const int32_t *x, int64_t padded, int drop) {
    const vi32 half = v_splat(1 << (drop - 1));
    vi16 signs[BLOCK_VECTORS], v[BLOCK_VECTORS], peaks = {0};
    EACH_VECTOR(j) {
        const int32_t *flips = ROTATION_FLIPS + j * HALVES;
        signs[j] = v_narrow(v_load(flips), v_load(flips + LANES)) | 1;
    }
    for (int64_t i = 0; i < padded; i += 64) {
        EACH_VECTOR(j) {
            const int32_t *at = x + i + j * HALVES;
            const vi32 front = v_shift_all(v_load(at) + half, drop),
                       back = v_shift_all(v_load(at + LANES) + half, drop);
            v[j] = v_narrow(front, back) * signs[j];
        }
        transform_eights(v);
        transform_between_eights(v);
        EACH_VECTOR(j) v_store16(out + i + j * HALVES, v[j]);
        peaks = v_raise_peaks(peaks, v);
    }
    return largest_half(peaks);
}

/* Which of a block's pairs the first round leaves in this word. */
INLINE int pair_in_word(int word) { return word / LANES * LANES + word_of_half(word % LANES * 2) / 2; }

/* Pair p of every block, then pair p + 1 of every block. Blocks go in fours, of which the last may overlap. */
static void move_pairs(int32_t *restrict out, const int32_t *restrict x, int64_t blocks) {
#if HAS_SIMD
    for (int64_t next = 0; blocks >= 4 && next < blocks; next += 4) {
        const int64_t first = min64(next, blocks - 4);
        UNROLLED for (int word = 0; word < 32; word += LANES) {
            vi32 v[4];
            UNROLLED for (int b = 0; b < 4; b++) v[b] = v_load(x + (first + b) * 32 + word);
            v_transpose_quads(v);
            EACH_LANE(i) {
                const four_words pairs = v_quad_of(v[i % 4], i / 4);
                memcpy(out + pair_in_word(word + i) * blocks + first, &pairs, sizeof pairs);
            }
        }
    }
    if (blocks >= 4) return;
#endif
    for (int64_t b = 0; b < blocks; b++) {
        for (int word = 0; word < 32; word++) {
            memcpy(out + pair_in_word(word) * blocks + b, x + b * 32 + word, sizeof *x);
            KEEP_LOOP;
        }
    }
}

/* In place. Each three stages start from 12 bits. Returns the peak. */
static int32_t second_round(int16_t *x, int64_t padded, int lift) {
    const vi16 eighth = v_splat16(4096);
    vi16 lifted_signs[BLOCK_VECTORS], v[BLOCK_VECTORS], peaks = {0};
    EACH_VECTOR(j) {
        const int32_t *flips = ROTATION_FLIPS + 64 + j * HALVES;
        lifted_signs[j] = ((vi16)v_pack16(v_load(flips), v_load(flips + LANES)) | 1) * v_splat16(1 << lift);
    }
    for (int64_t i = 0; i < padded; i += 64) {
        EACH_VECTOR(j) v[j] = v_mul_round16(v_load16(x + i + j * HALVES) * lifted_signs[j], eighth);
        transform_eights(v);
        EACH_VECTOR(j) v[j] = v_mul_round16(v[j], eighth);
        transform_between_eights(v);
        EACH_VECTOR(j) v_store16(x + i + j * HALVES, v[j]);
        peaks = v_raise_peaks(peaks, v);
    }
    return largest_half(peaks);
}

/* ---- The codes ---- */

/* The finest step of STEP_BITS bits that is more than a peak over the limit. */
INLINE scale short_step(scale unit, int64_t peak, int limit) {
    const uint64_t least = (uint64_t)unit.mantissa * (uint64_t)peak / (uint64_t)limit;
    const int drop = bit_length(least) - STEP_BITS;
    return make_scale((least >> drop) + 1, unit.exponent + drop);
}

/* In 32-bit lanes, for codes of any length. The scratch is as for a rotation. */
static scale quantise_finely(int16_t *out, int32_t *scratch, row x, int64_t width, int limit) {
    const int64_t padded = round_up(width, 64);
    const scale unit = rotate(scratch, x, width);
    const int64_t peak = peak_of(scratch, padded);
    const scale step = short_step(unit, max64(peak, 1), limit), ratio = scale_div(unit, step);
    rescale(scratch, scratch, padded, ratio.mantissa, -ratio.exponent);
    to_operand(out, scratch, padded);
    return peak ? step : power_of_two(VANISHING_GRID);
}

/* The scratch has two padded rows, and the codes come to the start of the second. */
static scale quantise_fast(int32_t *scratch, row x, int64_t width, int limit) {
    const int64_t padded = round_up(width, 64);
    int16_t *out = (int16_t *)(scratch + padded);
    if (limit > 127) return quantise_finely(out, scratch, x, width, limit);
    const int32_t *codes = x.codes;
    if (width < padded) {
        codes = memcpy(scratch + padded, x.codes, width * sizeof *codes);
        memset(scratch + padded + width, 0, (padded - width) * sizeof *codes);
    }
    const int32_t spread = spread_of(codes, padded);
    if (spread < LEAST_SPREAD) return quantise_finely(out, scratch, x, width, limit);

    const int drop = bit_length((uint64_t)(spread + 32 + (spread >> 8))) - 9;
    const int lift = 15 - roomy_length(first_round((int16_t *)scratch, codes, padded, drop));
    move_pairs(scratch + padded, scratch, padded / 64);
    const int32_t peak = second_round(out, padded, lift);

    const scale unit = scale_shift(x.scale, drop - lift), step = short_step(unit, max64(peak, 256), limit);
    const scale ratio = scale_div(unit, step); /* below a half */
    const vi16 mantissa = v_splat16(ratio.mantissa >> 16), power = v_splat16(1 << (ratio.exponent + 46));
    for (int64_t i = 0; i < padded; i += HALVES)
        v_store16(out + i, v_mul_round16(v_mul_round16(v_load16(out + i), mantissa), power));
    return step;
}
