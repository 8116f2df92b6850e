/* The register tile under every matrix product: rows of int16 operands against panels of stored codes. */
#pragma once
#include "base.h"

#define PREFETCH_BYTES 8192
#define TILE_PANELS ((TILE_VECTORS * LANES + BLOCK - 1) / BLOCK)
#define STRIP (LANES == BLOCK ? 2 : 1) /* see layout.h */

#ifndef OWNED_TOKENS
#define OWNED_TOKENS 40 /* see tier.h */
#endif
#ifndef FAR_AHEAD
#define FAR_AHEAD 0 /* bytes: how far ahead weights are fetched into the second cache, on CPUs where that pays */
#endif

#ifdef v_dot4_add
#define HAS_DOT4 true
#else
#define HAS_DOT4 false
#endif

/* Keeps the compiler from hoisting a tile's multiplies above its adds, which spills the sums. */
#ifdef VECTOR_REGISTER
#define PIN(v) __asm__ volatile("" : VECTOR_REGISTER(v))
#else
#define PIN(v) (void)0
#endif

/* Hides where a pointer came from. Otherwise every address in a tile is worked out ahead, and kept on the stack. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

typedef struct {
    const int16_t *operands; /* [rows, 16 * blocks] */
    int64_t operand_stride, rows;
    const int32_t *offsets; /* [rows], from `flip_offset` */
    bool bytes; /* the operands went through `to_quad_bytes`, if the tier has a dot instruction */
    /* Block b of panel p is at codes + panel_stride * p + block_stride * b, each index through its table, if any. */
    const uint8_t *codes;
    const int64_t *panel_table, *block_table;
    int64_t panels, panel_stride, blocks, block_stride;
    int at_once; /* panels in a tile, 1 or 2, where reading in order matters more than its size; else 0 */
    int64_t prefetch; /* how far ahead of each block to fetch, in bytes */
    int64_t prefetch_end; /* set for each tile */
    int32_t *out; /* [rows, 16 * panels] */
    int64_t out_stride;
} product;

INLINE vi32 v_int16_ones(void) { return v_splat(0x10001); }

/* A linear layer's sums, each times its weight row's scale. A shift of 0 leaves them bare. */
INLINE void store_scaled(int32_t *out, vi32 sums, const int32_t *row_scales, int shift) {
    v_store(out, shift ? v_mul_rnd(sums, v_load(row_scales), shift) : sums);
}

/* Operand counts are multiples of 16, which is half a vector on AVX-512.
 * A flipped byte reads as its code plus 128. Returns what undoes that in a dot product with these operands. */
INLINE int32_t flip_offset(const int16_t *operands, int64_t count) {
    if (!CODE_FLIP) return 0;
    vi32 sum = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) sum += v_madd(v_load(operands + i), v_int16_ones());
    int32_t total = v_total(sum);
    if (LANES == BLOCK && i < count) UNROLLED for (int j = 0; j < BLOCK; j++) total += operands[i + j];
    return (int32_t)((uint32_t)total * -128u);
}

static void to_operand(int16_t *restrict out, const int32_t *restrict codes, int64_t count) {
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        v_store(out + i, (vi32)v_pack16(v_load(codes + i), v_load(codes + i + LANES)));
    if (LANES == BLOCK && i < count) UNROLLED for (int j = 0; j < BLOCK; j++) out[i + j] = (int16_t)codes[i + j];
}

/* Four int16 operands as bytes in the order of a stored quad, in the low half of a 64-bit word or lane. */
#define QUAD_BYTES(quad) (((quad) & 0x00FF00FF) | ((quad) >> 24 & 0xFF00FF00))

/* Operands within +-127 become bytes, which fill the first half of their row. */
INLINE void to_quad_bytes(int16_t *operands, int64_t count) {
    typedef uint64_t four_quads __attribute__((vector_size(32)));
    for (int64_t i = 0; i < count; i += BLOCK) {
        four_quads quads;
        memcpy(&quads, operands + i, sizeof quads);
        four_words words = __builtin_convertvector(QUAD_BYTES(quads), four_words);
        memcpy(operands + i / 2, &words, sizeof words);
    }
}

INLINE vi32 v_splat_word(const void *at) {
    int32_t word;
    memcpy(&word, at, 4);
    return v_splat(word);
}

INLINE vi32 v_even_codes(vi32 stored) {
    return CODE_FLIP ? stored & 0x00FF00FF : (vi32)((vi16)((vu16)stored << 8) >> 8);
}

INLINE vi32 v_odd_codes(vi32 stored) { return CODE_FLIP ? (vi32)((vu16)stored >> 8) : (vi32)((vi16)stored >> 8); }

/* What a multiply takes from stored quads at this depth: all four bytes, or two of them as int16. */
INLINE vi32 v_codes_at(vi32 stored, const int depth, const bool bytes) {
    if (bytes) return stored;
    return depth & 2 ? v_odd_codes(stored) : v_even_codes(stored);
}

INLINE vi32 v_multiply_add(vi32 sum, vi32 codes, vi32 operands, const bool bytes) {
#ifdef v_dot4_add
    if (bytes) return v_dot4_add(sum, codes, operands);
#endif
    (void)bytes;
    return v_madd_add(sum, codes, operands);
}

INLINE int64_t through_table(const int64_t *table, int64_t index) { return table ? table[index] : index; }

/* Half a quad of depth; or, for byte operands, all of it. */
INLINE void accumulate(vi32 sums[TILE_ROWS][TILE_VECTORS], const int rows, const int vectors, const uint8_t **codes,
                       const int16_t *const *operands, const int depth, const bool bytes) {
    vi32 columns[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        const int first = v * LANES / BLOCK * (BLOCK / LANES); /* the first vector of v's panel */
        if (v == first) OPAQUE(codes[first]); /* loading again is cheaper than a register */
        columns[v] = v_load(codes[first] + depth / 4 * 64 + 4 * LANES * (v - first));
        PIN(columns[v]);
        columns[v] = v_codes_at(columns[v], depth, bytes);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        vi32 word = v_splat_word(operands[r] + (bytes ? depth / 2 : depth));
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[r][v] = v_multiply_add(sums[r][v], columns[v], word, bytes);
            PIN(sums[r][v]);
        }
    }
}

INLINE void multiply_tile(const product *p, int64_t first_row, const int rows, int64_t column, const int vectors,
                          const bool bytes) {
    const uint8_t *panels[TILE_VECTORS], *codes[TILE_VECTORS];
    const int16_t *operands[TILE_ROWS];
    const int32_t *offsets = p->offsets + first_row;
    vi32 sums[TILE_ROWS][TILE_VECTORS];
    OPAQUE(offsets);
    UNROLLED for (int r = 0; r < rows; r++) {
        operands[r] = r ? operands[r - 1] + p->operand_stride : p->operands + first_row * p->operand_stride;
        OPAQUE(operands[r]);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(offsets[r]);
    }
    UNROLLED for (int v = 0; v < vectors; v += BLOCK / LANES) {
        int64_t panel = (uint64_t)column / BLOCK + v * LANES / BLOCK;
        int64_t within_panel = 4 * ((uint64_t)column % BLOCK);
        panels[v] = p->codes + through_table(p->panel_table, panel) * p->panel_stride + within_panel;
    }
    for (int64_t b = 0; b < p->blocks; b++) {
        UNROLLED for (int v = 0; v < vectors; v += BLOCK / LANES) {
            codes[v] = panels[v] + through_table(p->block_table, b) * p->block_stride;
            for (int64_t ahead = p->prefetch; ahead < p->prefetch_end; ahead += 64) prefetch_far(codes[v], ahead);
        }
        UNROLLED for (int depth = 0; depth < BLOCK; depth += 2) {
            if (!bytes || depth % 4 == 0) accumulate(sums, rows, vectors, codes, operands, depth, bytes);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            operands[r] += bytes ? BLOCK / 2 : BLOCK;
            OPAQUE(operands[r]);
        }
    }
    int32_t *out = p->out + first_row * p->out_stride + column;
    UNROLLED for (int r = 0; r < rows; r++, out += p->out_stride) {
        OPAQUE(out);
        UNROLLED for (int v = 0; v < vectors; v++) v_store(out + v * LANES, sums[r][v]);
    }
}

INLINE void multiply_rows(const product *shared, int64_t first_row, const int rows, const bool bytes) {
    product p = *shared; /* a copy, which stores cannot alias */
    const bool whole_tiles = TILE_PANELS == 1 || !p.at_once;
    const bool panel_pairs = TILE_PANELS > 2 && p.at_once != 1;
    const bool single_panels = TILE_PANELS > 1;
    const int64_t columns = p.panels * BLOCK;
    int64_t column = 0;
    for (; whole_tiles && column + TILE_VECTORS * LANES <= columns; column += TILE_VECTORS * LANES)
        multiply_tile(&p, first_row, rows, column, TILE_VECTORS, bytes);
    for (; panel_pairs && column + 2 * BLOCK <= columns; column += 2 * BLOCK)
        multiply_tile(&p, first_row, rows, column, 2, bytes);
    for (; single_panels && column < columns; column += BLOCK) multiply_tile(&p, first_row, rows, column, 1, bytes);
}

#define DEFINE_ROWS(count)                                                                                             \
    __attribute__((noinline)) static void multiply_##count(const product *p, int64_t first_row) {                      \
        if (count > TILE_ROWS) return;                                                                                 \
        if (HAS_DOT4 && p->bytes)                                                                                      \
            multiply_rows(p, first_row, count, true);                                                                  \
        else                                                                                                           \
            multiply_rows(p, first_row, count, false);                                                                 \
    }
/* clang-format off */
DEFINE_ROWS(1) DEFINE_ROWS(2) DEFINE_ROWS(3) DEFINE_ROWS(4) DEFINE_ROWS(5) DEFINE_ROWS(6)

/* Rows are shared evenly between tiles, since a very short tile wastes its loads. So are each block's four lines to
 * prefetch, which keeps the memory busy throughout. */
static void multiply_panels(product *p) {
    /* clang-format on */
    static void (*const by_rows[])(const product *, int64_t) = {multiply_1, multiply_2, multiply_3,
                                                                multiply_4, multiply_5, multiply_6};
    const uint32_t tiles = (uint32_t)ceil_div(p->rows, TILE_ROWS);
    const uint32_t fewest = (uint32_t)p->rows / tiles, taller = (uint32_t)p->rows % tiles;
    const int64_t lines = p->prefetch ? BLOCK_BYTES / 64 : 0;
    p->prefetch_end = p->prefetch;
    for (int64_t tile = 0, first = 0, owed = 0; tile < tiles; tile++) {
        int64_t rows = fewest + (tile < taller);
        for (owed += lines; owed > 0; owed -= tiles) p->prefetch_end += 64;
        by_rows[rows - 1](p, first);
        first += rows;
        p->prefetch = p->prefetch_end;
    }
}
