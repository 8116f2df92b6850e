/* The two products of a tile whose rows have the lanes. Stored words are broadcast, so keys and values need no
 * transposing. Each function gives AT_ONCE keys' or channels' sums, for two sets of rows. */
#pragma once
#include "weights.h"

#define AT_ONCE (TILE_ROWS * TILE_VECTORS >= 16 ? 8 : 4)
#define BAND_WORDS (BAND / 4 * QUAD_WORDS)
#define EACH_SUM(i, s) UNROLLED for (int i = 0; i < AT_ONCE; i++) UNROLLED for (int s = 0; s < 2; s++)

INLINE int64_t query_words(const tile *t) { return t->keys.width / 4 * QUAD_WORDS; }
INLINE vi32 *lane_queries(const tile *t, int first_row) {
    return (vi32 *)t->operands + (uint64_t)first_row / LANES * query_words(t);
}
INLINE vi32 *lane_weights(const tile *t, int64_t band, int first_row) {
    return (vi32 *)t->weights + (uint64_t)(band * t->bands.padded_rows + first_row) / LANES * BAND_WORDS;
}

/* The blocks of a band that some row sees, as the multiplies read them. */
typedef struct {
    int64_t count, blocks[BAND_BLOCKS];
    const uint8_t *codes[BAND_BLOCKS];
} band_codes;

/* Each line of quads becomes a line of its even codes and one of its odd ones. Keys keep their flip. */
static void widen_block(uint8_t *out, const uint8_t *codes, int64_t bytes, bool values) {
    for (int64_t line = 0; line < bytes; line += 64) {
        prefetch(codes + line, BAND_BLOCKS * bytes);
        UNROLLED_IN_SIMD for (int i = 0; i < 64; i += 4 * LANES) {
            const vi32 stored = v_load(codes + line + i);
            v_store(out + 2 * line + i, values ? (vi32)((vi16)((vu16)stored << 8) >> 8) : v_even_codes(stored));
            v_store(out + 2 * line + 64 + i, values ? (vi32)((vi16)stored >> 8) : v_odd_codes(stored));
        }
    }
}

INLINE void find_band_codes(band_codes *out, const tile *t, int64_t band, int32_t *scratch, const bool values) {
    const head_codes *from = values ? &t->values : &t->keys;
    out->count = 0;
    for (int b = 0; b < BAND_BLOCKS; b++) {
        if (t->bands.sight[band * BAND_BLOCKS + b] == UNSEEN) continue;
        const uint8_t *codes = from->codes + t->group[band * BAND_BLOCKS + b] * from->group_bytes;
        uint8_t *widened = (uint8_t *)scratch + 2 * b * from->group_bytes;
        if (!HAS_DOT4) widen_block(widened, codes, from->group_bytes, values);
        out->blocks[out->count] = b;
        out->codes[out->count++] = HAS_DOT4 ? codes : widened;
    }
}

INLINE void accumulate_words(vi32 sums[AT_ONCE][2], vi32 first, vi32 second, const uint8_t *words, const bool values) {
    const vi32 operands[2] = {first, second};
    UNROLLED for (int i = 0; i < AT_ONCE; i++) {
        const vi32 word = v_splat_word(words + 4 * i);
        UNROLLED for (int s = 0; s < 2; s++) {
            sums[i][s] = values ? v_weigh_add(sums[i][s], operands[s], word)
                                : v_multiply_add(sums[i][s], word, operands[s], HAS_DOT4);
            PIN(sums[i][s]);
        }
    }
}

INLINE void multiply_keys(vi32 sums[AT_ONCE][2], const vi32 *queries, int64_t words, const int32_t *offsets,
                          const uint8_t *codes) {
    EACH_SUM(i, s) sums[i][s] = v_load(offsets + s * LANES);
    const vi32 *end = queries + words;
    do {
        UNROLLED_IN_SIMD for (int w = 0; w < 4; w++)
            accumulate_words(sums, queries[w], queries[words + w], codes + 64 * w, false);
        codes += 4 * 64;
    } while ((queries += 4) < end);
}

INLINE void multiply_values(vi32 sums[AT_ONCE][2], const vi32 *weights, const vi32 offsets[2], const band_codes *from,
                            int64_t d) {
    const int64_t at = (uint64_t)d / BLOCK * BLOCK_BYTES * QUAD_WORDS + (uint64_t)d % BLOCK * 4;
    EACH_SUM(i, s) sums[i][s] = offsets[s];
    int b = 0;
    do {
        const vi32 *block = weights + from->blocks[b] * 4 * QUAD_WORDS;
        const uint8_t *codes = from->codes[b] + at;
        OPAQUE(codes);
        OPAQUE(block);
        UNROLLED_IN_SIMD for (int w = 0; w < 4 * QUAD_WORDS; w++)
            accumulate_words(sums, block[w], block[BAND_WORDS + w], codes + 64 * w, true);
    } while (++b < from->count);
}

/* What undoes VALUE_BIAS. */
INLINE vi32 v_value_offsets(const vi32 *weights, const band_codes *from) {
    vi32 sum = {0};
    for (int b = 0; VALUE_BIAS && b < from->count; b++) {
        UNROLLED_IN_SIMD for (int w = 0; w < 4; w++) sum =
            v_weigh_add(sum, weights[4 * from->blocks[b] + w], v_splat(0));
    }
    return -sum;
}
