/* Hadamard rotations, which spread an outlier over the row before it is quantised, and RoPE. */
#pragma once
#include "../../simd/transpose.h"
#include "../base.h"

/* The transform across `count` vectors, lane by lane. */
INLINE void butterflies(vi32 *v, const int count) {
    UNROLLED for (int stage = 0; stage < 6; stage++) {
        UNROLLED for (int i = 0; i < count; i++) {
            int partner = i | 1 << stage;
            if (partner == i || partner >= count) continue;
            vi32 difference = v[i] - v[partner];
            v[i] += v[partner];
            v[partner] = difference;
        }
    }
}

/* One block, held in registers. Signs come before the transform, or after it for the inverse. */
INLINE void hadamard_block(int32_t *x, const int block, const int32_t *flips, const bool inverse) {
    vi32 v[64 / LANES];
    UNROLLED for (int i = 0; i < block / LANES; i++) {
        v[i] = v_load(x + i * LANES);
        if (!inverse) v[i] = v_flip(v[i], v_load(flips + i * LANES));
        UNROLLED for (int stage = 0; stage < 4; stage++) {
            if (1 << stage < LANES) v[i] = v_butterfly(v[i], 1 << stage);
        }
    }
    butterflies(v, block / LANES);
    UNROLLED for (int i = 0; i < block / LANES; i++)
        v_store(x + i * LANES, inverse ? v_flip(v[i], v_load(flips + i * LANES)) : v[i]);
}

/* The largest of 64, 32 and 16 that divides a padded width. */
INLINE int hadamard_size(int64_t width) { return (int)min64(width & -width, 64); }

INLINE void hadamard_blocks(int32_t *x, int64_t width, int stage, const bool inverse) {
    int block = hadamard_size(width);
    for (int64_t i = 0; i < width; i += block) {
        const int32_t *flips = ROTATION_FLIPS + 64 * stage + (i & 63);
        if (block == 64)
            hadamard_block(x + i, 64, flips, inverse);
        else if (block == 32)
            hadamard_block(x + i, 32, flips, inverse);
        else
            hadamard_block(x + i, 16, flips, inverse);
    }
}

static void spread(int32_t *x, int64_t width, int stage) { hadamard_blocks(x, width, stage, false); }
static void unspread(int32_t *x, int64_t width, int stage) { hadamard_blocks(x, width, stage, true); }

/* Transposes a matrix whose elements are pairs of codes. */
INLINE void transpose_pairs(int32_t *restrict out, const int32_t *restrict x, int64_t rows, int64_t columns) {
    int64_t r = 0;
    for (; HAS_SIMD && columns % 2 == 0 && r + 2 <= rows; r += 2) {
        UNROLLED for (int64_t c = 0; c < columns; c += 2) {
            four_words upper, lower;
            memcpy(&upper, x + 2 * (r * columns + c), 16);
            memcpy(&lower, x + 2 * ((r + 1) * columns + c), 16);
            four_words left = SHUFFLE(upper, lower, 0, 1, 4, 5), right = SHUFFLE(upper, lower, 2, 3, 6, 7);
            memcpy(out + 2 * (c * rows + r), &left, 16);
            memcpy(out + 2 * ((c + 1) * rows + r), &right, 16);
        }
    }
    for (; r < rows; r++) {
        UNROLLED for (int64_t c = 0; c < columns; c++) memcpy(out + 2 * (c * rows + r), x + 2 * (r * columns + c), 8);
    }
}

/* Reads the scratch's second row. The map is exact: 18 bits and two rounds of 6 fit a lane. */
static void rotate_landed(int32_t *scratch, int64_t padded) {
    spread(scratch + padded, padded, 0);
    transpose_pairs(scratch, scratch + padded, padded / 64, 32);
    spread(scratch, padded, 1);
}

static scale rotate(int32_t *scratch, row x, int64_t width) {
    int64_t padded = round_up(width, 64);
    int exponent = land(scratch + padded, x, width, padded, 18);
    rotate_landed(scratch, padded);
    return power_of_two(exponent - 6);
}

/* Reads the scratch's second row. */
static void unrotate(int32_t *scratch, int64_t width) {
    int64_t padded = round_up(width, 64);
    unspread(scratch + padded, padded, 1);
    transpose_pairs(scratch, scratch + padded, 32, padded / 64);
    unspread(scratch, padded, 0);
}

/* `turn` holds cosines, then sines, in Q30. The codes are halved so that they keep their range. */
static scale rope(int32_t *x, scale unit, const int32_t *turn, int64_t width) {
    int64_t half = width / 2;
    for (int64_t i = 0; i < half; i += LANES) {
        vi32 first = v_load_upto(x + i, half - i), second = v_load_upto(x + half + i, half - i);
        vi32 cos = v_load_upto(turn + i, half - i), sin = v_load_upto(turn + half + i, half - i);
        vi32 turned_first = v_mul_rnd_signed(first, cos, 31) - v_mul_rnd_signed(second, sin, 31);
        v_store_upto(x + i, turned_first, half - i);
        vi32 turned_second = v_mul_rnd_signed(second, cos, 31) + v_mul_rnd_signed(first, sin, 31);
        v_store_upto(x + half + i, turned_second, half - i);
    }
    return scale_shift(unit, 1);
}
