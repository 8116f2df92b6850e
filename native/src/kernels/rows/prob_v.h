/* S2: out = sum(p * v). A weight's low 15 bits go through the int16 tile; the few high parts are added one by one. */
#pragma once
#include "../dot.h"

/* How much of a plain matrix is packed at a time: it stays in the first cache. */
#define PACKED_KEYS 128
#define PACKED_CHANNELS 128

/* Blocks of 16 stored values: block b starts at codes + group_bytes * group[b], or in order if there is no table. */
typedef struct {
    head_codes values;
    const int64_t *group;
} value_blocks;

INLINE const uint8_t *value_group(const value_blocks *from, int64_t key) {
    return from->values.codes + through_table(from->group, key / BLOCK) * from->values.group_bytes;
}

/* A key whose weight passes 15 bits, and the part that does. */
typedef struct {
    int32_t key, high;
} heavy_key;

/* Each weight is rnd(amount / 2^shift). Its lowest `fraction_bits` go to `fractions`, the next 15 to `low`, and any
 * rest to the list of heavy keys, whose length is returned. The length is whole pairs of vectors. */
INLINE int32_t split_weights(const int32_t *amounts, int64_t length, int shift, int fraction_bits, int16_t *fractions,
                             int16_t *low, heavy_key *heavy) {
    const int32_t half = 1 << shift >> 1;
    int32_t count = 0;
    for (int64_t j = 0; j < length; j += 2 * LANES) {
        vi32 first = v_shift_all(v_load(amounts + j) + half, shift);
        vi32 second = v_shift_all(v_load(amounts + j + LANES) + half, shift);
        if (fractions) {
            int32_t mask = (1 << fraction_bits) - 1;
            v_store(fractions + j, (vi32)v_pack16(first & mask, second & mask));
            first >>= fraction_bits;
            second >>= fraction_bits;
        }
        if (__builtin_expect(v_sign_bits(0x7FFF - (first | second)), 0)) {
            uint32_t heavy_lanes = v_sign_bits(0x7FFF - first) | v_sign_bits(0x7FFF - second) << LANES;
            for (; heavy_lanes; heavy_lanes &= heavy_lanes - 1) {
                int32_t key = (int32_t)j + __builtin_ctz(heavy_lanes);
                int32_t weight = (amounts[key] + half) >> shift;
                heavy[count++] = (heavy_key){key, weight >> fraction_bits >> 15};
            }
            first &= 0x7FFF;
            second &= 0x7FFF;
        }
        v_store(low + j, (vi32)v_pack16(first, second));
    }
    return count;
}

INLINE void add_shifted(int64_t *restrict sums, const int32_t *restrict lanes, int64_t count, int shift) {
    for (int64_t d = 0; d < count; d++) sums[d] += shift_left(lanes[d], shift);
}

/* lanes[planes, width] += factor * one value, wrapping. */
static void add_value(int32_t *lanes, const value_blocks *from, int32_t key, uint32_t factor) {
    const uint8_t *quad = value_group(from, key) + key % BLOCK / 4 * 64;
    const int lift = 24 - 8 * quad_byte(key);
    for (uint64_t d = 0, end = from->values.planes * from->values.width; d < end; d += LANES) {
        vu32 stored = (vu32)v_load(quad + d / BLOCK * BLOCK_BYTES + d % BLOCK * 4) ^ CODE_FLIP;
        vu32 codes = (vu32)((vi32)(stored << lift) >> 24);
        v_store(lanes + d, (vi32)((vu32)v_load(lanes + d) + codes * factor));
    }
}

/* Adds the listed keys in [first_key, end_key), through scratch `lanes` of [planes, width]. Their high parts sum to
 * under 2^24, so no lane overflows. */
static void add_heavy_keys(int64_t *sums, const heavy_key *heavy, int64_t count, int64_t first_key, int64_t end_key,
                           const value_blocks *from, int32_t *lanes) {
    const int64_t width = from->values.width;
    bool any = false;
    for (const heavy_key *h = heavy; h < heavy + count && h->key < end_key; h++) {
        if (h->key < first_key) continue;
        if (!any) memset(lanes, 0, from->values.planes * width * sizeof *lanes);
        any = true;
        add_value(lanes, from, h->key, h->high);
    }
    for (int plane = 0; any && plane < from->values.planes; plane++)
        add_shifted(sums, lanes + plane * width, width, 15 + 8 * plane);
}

/* lanes[rows, width] = weights[rows, stride] times one plane of up to VALUE_CHUNK_BLOCKS blocks. */
static void weigh_values(int32_t *lanes, const int16_t *weights, int64_t stride, int rows, const value_blocks *from,
                         int plane, int64_t first_block, int64_t blocks) {
    const head_codes *values = &from->values;
    int32_t offsets[MAX_TILE_ROWS];
    bool one_sweep = values->planes == 1 && values->width <= TILE_PANELS * BLOCK;
    weights += first_block * BLOCK;
    for (int r = 0; r < rows; r++) offsets[r] = flip_offset(weights + r * stride, blocks * BLOCK);
    multiply_panels(&(product){.operands = weights,
                               .operand_stride = stride,
                               .rows = rows,
                               .offsets = offsets,
                               .codes = values->codes + plane * values->plane_bytes,
                               .block_table = from->group ? from->group + first_block : NULL,
                               .panels = values->width / BLOCK,
                               .panel_stride = BLOCK_BYTES,
                               .blocks = blocks,
                               .block_stride = values->group_bytes,
                               .prefetch = one_sweep ? PREFETCH_BYTES : blocks * values->group_bytes,
                               .out = lanes,
                               .out_stride = values->width});
}

/* Four plain values as one quad of each block. Transposing bytes within words is cheap, but leaves each run of channels
 * in another order: see `column_of`. */
INLINE void pack_quad(uint8_t *quad, const int8_t *values, int64_t stride, int64_t width) {
    for (uint64_t d = 0; d < (uint64_t)width; d += 4 * LANES) {
        vu32 keys[4], even[2], odd[2];
        UNROLLED for (int key = 0; key < 4; key++) {
            keys[quad_byte(key)] = (vu32)v_load(values + key * stride + d) ^ CODE_FLIP;
        }
        UNROLLED for (int i = 0; i < 2; i++) {
            even[i] = (keys[2 * i] & 0x00FF00FF) | (vu32)((vu16)keys[2 * i + 1] << 8);
            odd[i] = (vu32)((vu16)keys[2 * i] >> 8) | (keys[2 * i + 1] & 0xFF00FF00);
        }
        UNROLLED for (uint64_t byte = 0; byte < 4; byte++) {
            const vu32 *pairs = byte & 1 ? odd : even;
            vu32 words = byte & 2 ? pairs[0] >> 16 | (pairs[1] & 0xFFFF0000) : (pairs[0] & 0xFFFF) | pairs[1] << 16;
            uint64_t column = d + byte * LANES;
            v_store(quad + column / BLOCK * BLOCK_BYTES + column % BLOCK * 4, (vi32)words);
        }
    }
}

INLINE uint64_t column_of(uint64_t channel) {
    uint64_t run_start = channel / (4 * LANES) * (4 * LANES);
    uint64_t byte = channel % 4, lane = channel / 4 % LANES;
    return run_start + byte * LANES + lane;
}

/* `channels` of `count` plain values as blocks, with zeros up to `padded` keys. */
static void pack_values(const head_codes *to, const int8_t *values, int64_t count, int64_t padded, int64_t channels,
                        int64_t dim) {
    for (int64_t j = 0; j < padded; j += 4) {
        uint8_t *quad = to->codes + j / BLOCK * to->group_bytes + j % BLOCK / 4 * 64;
        if (j + 4 <= count && channels == to->width) {
            pack_quad(quad, values + j * dim, dim, channels);
            continue;
        }
        int8_t copy[4][PACKED_CHANNELS] = {{0}};
        for (int64_t key = j; key < min64(j + 4, count); key++) memcpy(copy[key - j], values + key * dim, channels);
        pack_quad(quad, &copy[0][0], PACKED_CHANNELS, to->width);
    }
}

static void prob_v_row_fast(const int32_t *p, const int8_t *values, int64_t length, int64_t dim, int64_t *out) {
    _Alignas(64) uint8_t codes[PACKED_KEYS * PACKED_CHANNELS];
    int32_t amounts[PACKED_KEYS], lanes[PACKED_CHANNELS];
    int16_t low[PACKED_KEYS];
    heavy_key heavy[PACKED_KEYS];
    for (int64_t channel = 0; channel < dim; channel += PACKED_CHANNELS) {
        int64_t channels = min64(dim - channel, PACKED_CHANNELS);
        int64_t width = round_up(channels, max64(4 * LANES, BLOCK));
        int64_t sums[PACKED_CHANNELS] = {0};
        value_blocks from = {.values = {.codes = codes,
                                        .width = width,
                                        .plane_bytes = width * BLOCK,
                                        .group_bytes = width * BLOCK,
                                        .planes = 1}};
        for (int64_t first = 0; first < length; first += PACKED_KEYS) {
            int64_t count = min64(length - first, PACKED_KEYS), padded = round_up(count, 2 * BLOCK);
            memcpy(amounts, p + first, count * sizeof *p);
            memset(amounts + count, 0, (padded - count) * sizeof *p);
            pack_values(&from.values, values + first * dim + channel, count, padded, channels, dim);
            int64_t heavy_count = split_weights(amounts, padded, 0, 0, NULL, low, heavy);
            add_heavy_keys(sums, heavy, heavy_count, 0, padded, &from, lanes);
            weigh_values(lanes, low, 0, 1, &from, 0, 0, padded / BLOCK);
            add_shifted(sums, lanes, width, 0);
        }
        for (int64_t d = 0; d < channels; d++) out[channel + d] = sums[column_of(d)];
    }
}

/* Guard: the weights sum to under 2^39, which bounds their high parts. */
static void prob_v_row(const int32_t *p, const int8_t *values, int64_t length, int64_t dim, int64_t *out) {
    int64_t sum = 0;
    for (int64_t j = 0; j < length; j++) sum += p[j];
    if (takes_fast_path(INTATTN_SITE_PROB_V, sum < 1ll << 39)) {
        prob_v_row_fast(p, values, length, dim, out);
        return;
    }
    memset(out, 0, dim * sizeof *out);
    for (int64_t j = 0; j < length; j++) {
        for (int64_t d = 0; d < dim; d++) out[d] += (int64_t)p[j] * values[j * dim + d];
    }
}
