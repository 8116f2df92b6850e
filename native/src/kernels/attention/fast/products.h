/* The two products of a tile whose rows have the lanes. Stored words are broadcast, so keys and values need no
 * transposing. Each function gives AT_ONCE keys' or channels' sums, for two sets of rows.
 *
 * Without a dot instruction, a quad is two words of int16, and Winograd's identity halves the multiplies:
 * x0 y0 + x1 y1 = (x0 + y1)(x1 + y0) - x0 x1 - y0 y1. The last two are *own terms*, each found once for many sums. */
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
    const int32_t *own_terms; /* of each key or channel */
} band_codes;

/* Each line of quads becomes a line of its even codes and one of its odd ones. Keys keep their flip. */
INLINE void widen_block(uint8_t *out, int32_t *own_terms, const uint8_t *codes, int64_t bytes, const bool values) {
    for (int64_t first = 0; first < bytes; first += BLOCK_BYTES, own_terms += values ? BLOCK : 0) {
        vi32 terms[BLOCK / LANES];
        UNROLLED_IN_SIMD for (int v = 0; v < BLOCK / LANES; v++) terms[v] = v_load(own_terms + v * LANES);
        UNROLLED_IN_SIMD for (int64_t line = first; line < first + BLOCK_BYTES; line += 64) {
            prefetch(codes + line, BAND_BLOCKS * bytes);
            UNROLLED_IN_SIMD for (int v = 0; v < BLOCK / LANES; v++) {
                const vi32 stored = v_load(codes + line + 4 * LANES * v);
                const vi32 even = values ? (vi32)((vi16)((vu16)stored << 8) >> 8) : v_even_codes(stored);
                const vi32 odd = values ? (vi32)((vi16)stored >> 8) : v_odd_codes(stored);
                v_store(out + 2 * line + 4 * LANES * v, even);
                v_store(out + 2 * line + 64 + 4 * LANES * v, odd);
                terms[v] = v_madd_add(terms[v], even, odd);
            }
        }
        UNROLLED_IN_SIMD for (int v = 0; v < BLOCK / LANES; v++) v_store(own_terms + v * LANES, terms[v]);
    }
}

INLINE void find_band_codes(band_codes *out, const tile *t, int64_t band, int32_t *scratch, const bool values) {
    const head_codes *from = values ? &t->values : &t->keys;
    const int64_t terms = values ? from->width : BAND;
    out->count = 0;
    out->own_terms = scratch;
    if (!HAS_DOT4) memset(scratch, 0, terms * sizeof *scratch);
    for (int b = 0; b < BAND_BLOCKS; b++) {
        if (t->bands.sight[band * BAND_BLOCKS + b] == UNSEEN) continue;
        const uint8_t *codes = from->codes + t->group[band * BAND_BLOCKS + b] * from->group_bytes;
        uint8_t *widened = (uint8_t *)(scratch + terms) + 2 * b * from->group_bytes;
        if (!HAS_DOT4) widen_block(widened, scratch + (values ? 0 : b * BLOCK), codes, from->group_bytes, values);
        out->blocks[out->count] = b;
        out->codes[out->count++] = HAS_DOT4 ? codes : widened;
    }
}

INLINE void start_sums(vi32 sums[AT_ONCE][2], const vi32 offsets[2], const int32_t *own_terms) {
    EACH_SUM(i, s) sums[i][s] = HAS_DOT4 ? offsets[s] : offsets[s] - own_terms[i];
}

/* Adds one quad of each set's operands, times those of the stored `words`. */
INLINE void accumulate_quad(vi32 sums[AT_ONCE][2], const vi32 *first, const vi32 *second, const uint8_t *words,
                            const bool values) {
    const vi32 x[2][2] = {{first[0], first[QUAD_WORDS - 1]}, {second[0], second[QUAD_WORDS - 1]}};
    UNROLLED for (int i = 0; i < AT_ONCE; i++) {
        const vi32 y[2] = {v_splat_word(words + 4 * i), v_splat_word(words + 64 * (QUAD_WORDS - 1) + 4 * i)};
        UNROLLED for (int s = 0; s < 2; s++) {
#ifdef v_dot4_add
            sums[i][s] = values ? v_weigh4_add(sums[i][s], x[s][0], y[0]) : v_dot4_add(sums[i][s], y[0], x[s][0]);
#else
            (void)values;
            sums[i][s] = v_madd_add(sums[i][s], (vi32)((vi16)x[s][0] + (vi16)y[1]), (vi32)((vi16)x[s][1] + (vi16)y[0]));
#endif
            PIN(sums[i][s]);
        }
    }
}

INLINE void multiply_keys(vi32 sums[AT_ONCE][2], const vi32 *queries, int64_t words, const int32_t *offsets,
                          const uint8_t *codes, const int32_t *own_terms) {
    start_sums(sums, (const vi32[]){v_load(offsets), v_load(offsets + LANES)}, own_terms);
    const vi32 *end = queries + words;
    do {
        UNROLLED_IN_SIMD for (int w = 0; w < 4; w += QUAD_WORDS)
            accumulate_quad(sums, queries + w, queries + words + w, codes + 64 * w, false);
        codes += 4 * 64;
    } while ((queries += 4) < end);
}

INLINE void multiply_values(vi32 sums[AT_ONCE][2], const vi32 *weights, const vi32 offsets[2], const band_codes *from,
                            int64_t d) {
    const int64_t at = (uint64_t)d / BLOCK * BLOCK_BYTES * QUAD_WORDS + (uint64_t)d % BLOCK * 4;
    start_sums(sums, offsets, from->own_terms + d);
    int b = 0;
    do {
        const vi32 *block = weights + from->blocks[b] * 4 * QUAD_WORDS;
        const uint8_t *codes = from->codes[b] + at;
        OPAQUE(codes);
        OPAQUE(block);
        UNROLLED_IN_SIMD for (int w = 0; w < 4 * QUAD_WORDS; w += QUAD_WORDS)
            accumulate_quad(sums, block + w, block + BAND_WORDS + w, codes + 64 * w, true);
    } while (++b < from->count);
}

/* What undoes VALUE_BIAS, or the weights' own terms. */
INLINE vi32 v_value_offsets(const vi32 *weights, const band_codes *from) {
    vi32 sum = {0};
    for (int b = 0; (VALUE_BIAS || !HAS_DOT4) && b < from->count; b++) {
        const vi32 *quad = weights + from->blocks[b] * 4 * QUAD_WORDS;
        UNROLLED_IN_SIMD for (int i = 0; i < 4; i++, quad += QUAD_WORDS) sum =
            v_weigh_add(sum, quad[0], HAS_DOT4 ? v_splat(0) : quad[1]);
    }
    return -sum;
}
