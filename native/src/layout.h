/* How int8 codes lie in memory, for weights, keys and values alike.
 *
 * A block is 16 columns by 16 deep, in 256 bytes: [4 quads][16 columns][4 bytes]. Columns are outputs (weight rows,
 * keys, value channels) and depth is what is summed over. A quad's bytes hold depths 0, 2, 1, 3, so that the even
 * bytes meet one pair of int16 operands and the odd bytes the next. Each quad is XORed with the tier's flip, which
 * makes its bytes unsigned on x86; only a fast store's values are left signed. */
#pragma once
#include "fixed.h"

#define BLOCK 16
#define BLOCK_BYTES 256
#define BAND 64 /* keys whose fast weights share a scale */
#define BAND_BLOCKS (BAND / BLOCK)

INLINE int quad_byte(int64_t depth) { return (int)((depth & 1) << 1 | (depth >> 1 & 1)); }
INLINE int64_t code_offset(int64_t column, int64_t depth) { return depth / 4 * 64 + column * 4 + quad_byte(depth); }

INLINE int code_at(const uint8_t *panel, int64_t column, int64_t depth, uint32_t flip) {
    return (int8_t)(panel[code_offset(column, depth)] ^ flip);
}

/* A weight matrix is cut into strips, of one panel of 16 rows or, where a vector spans a panel, of two. A strip's
 * blocks are dealt to distant streams in turn, as [streams][strips][blocks / streams][strip], so that decoding reads
 * each stream straight through. The counts are those that read fastest on Zen 3 (AVX2) and on Zen 4 (AVX-512). */
INLINE int streams_of(int strip) { return 4 / strip; }
INLINE int64_t padded_rows(int64_t rows) { return round_up(rows, 2 * BLOCK); }
INLINE int64_t stream_bytes(int64_t rows, int64_t width, int strip) { return padded_rows(rows) * width / 4 * strip; }

INLINE int64_t weight_panel_at(int64_t panel, int strip, int64_t width) {
    int64_t within = panel & (strip - 1);
    return (panel - within) * (BLOCK / 4) * width * strip + within * BLOCK_BYTES;
}

INLINE int64_t weight_block_at(int64_t block, int strip, int64_t stream) {
    int64_t stream_number = strip == 1 ? block & 3 : block & 1;
    int64_t place = strip == 1 ? block >> 2 : block & ~1;
    return stream_number * stream + place * BLOCK_BYTES;
}

/* Packed weights take two or three stored blocks for each group of four, with no flip. A byte has the place of the code
 * whose index is in its low bits; docs/model-file.md says where the other blocks' indices are. Each of a group's stored
 * blocks has a stream, as [streams][strips][groups][strip]. */
#define GROUP 64 /* columns of weights */
#define GROUP_BLOCKS (GROUP / BLOCK)

INLINE int stored_blocks(int bits) { return bits / 2; }
INLINE int code_bias(int bits) { return bits == 4 ? FOUR_BIT_BIAS : SIX_BIT_BIAS; }
INLINE int64_t packed_stream_bytes(int64_t rows, int64_t width) { return padded_rows(rows) * width / GROUP_BLOCKS; }

INLINE int64_t packed_panel_at(int64_t panel, int strip, int64_t width) {
    int64_t within = panel & (strip - 1);
    return ((panel - within) * (width / GROUP) + within) * BLOCK_BYTES;
}

/* For any number of bits: a matrix's streams, and what a panel takes of each. */
INLINE int matrix_streams(int bits, int strip) { return bits < 8 ? stored_blocks(bits) : streams_of(strip); }
INLINE int64_t streamed_panel_bytes(int64_t width, int bits, int strip) {
    return BLOCK * width * bits / 8 / matrix_streams(bits, strip);
}

/* The fit works on int16 matrices in squares, in which a word holds two neighbouring depths of one column. */
#define SIDE 64

typedef struct {
    int32_t pairs[SIDE / 2][SIDE];
} square;

typedef struct {
    _Alignas(64) int32_t at[SIDE][SIDE];
} square_sums;

INLINE int16_t entry_of(const square *from, int column, int depth) {
    return (int16_t)(from->pairs[depth / 2][column] >> 16 * (depth & 1));
}

/* A step is (exponent + STEP_BIAS) << 16 | mantissa, so that steps compare as integers. */
#define STEP_BIAS 512
#define EXPONENT_LIMIT 400
#define BAD_KEY (1 << 30) /* flags on a key's step */
#define BAD_VALUE (1 << 29)

INLINE int step_mantissa(int32_t step) { return step & 0xFFFF; }
INLINE int step_exponent(int32_t step) { return (step >> 16 & 0x3FF) - STEP_BIAS; }

/* A key's residual counts 2^-15 of its step, in two signed bytes. Each has a plane that is laid out like all the
 * store's keys, the high one first. */
#define RESIDUAL_BITS 15
#define SHORT_RESIDUAL_BITS 12 /* in a fast store, whose codes can be a few steps off */
#define RESIDUAL_PLANES 2

INLINE intattn_arithmetic arithmetic_of(const intattn_store *store) { return (intattn_arithmetic)store->wide; }
INLINE bool store_is_wide(const intattn_store *store) { return arithmetic_of(store) == INTATTN_ARITHMETIC_WIDE; }
INLINE int planes_of(const intattn_store *store) { return store_is_wide(store) ? 3 : 1; }

/* One head of a store. Keys are [slots / 16][planes][width / 16 blocks], with keys as columns; values the same, with
 * keys as depth. A wide code is three signed bytes, a plane each, the lowest first. */
typedef struct {
    uint8_t *codes;
    int32_t *steps;
    int64_t width, plane_bytes, group_bytes; /* of one plane of 16 slots, and of all planes */
    int planes;
} head_codes;

INLINE head_codes codes_of(const intattn_store *store, int64_t head, bool values) {
    int64_t width = round_up(values ? store->v_head_dim : store->head_dim, BLOCK);
    int planes = planes_of(store);
    uint8_t *codes = values ? store->values : store->keys;
    int32_t *steps = values ? store->value_steps : store->key_steps;
    return (head_codes){.codes = codes + head * store->slots * planes * width,
                        .steps = steps + head * store->slots,
                        .width = width,
                        .plane_bytes = width * BLOCK,
                        .group_bytes = planes * width * BLOCK,
                        .planes = planes};
}

INLINE uint8_t *residual_plane(const intattn_store *store, uint8_t *residuals, int plane, int64_t head) {
    return residuals + (plane * store->kv_heads + head) * store->slots * round_up(store->head_dim, BLOCK);
}
