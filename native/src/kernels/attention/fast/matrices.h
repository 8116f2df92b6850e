/* The same products in AMX's matrix registers, a band at a time. The rows' operands already lie as a right-hand matrix
 * must. So do stored keys and values, which are therefore transposed to be the left-hand one. */
#pragma once
#include "rows_in_lanes.h"

typedef vi32 band_sums[BAND][2]; /* of 64 keys, or of up to 64 channels */

/* Adds two left-hand matrices times both sets' operands to registers 0 to 3. Keys are unsigned, and so are weights. */
INLINE void add_matrix_pair(const vi32 left[2][BLOCK], const vi32 *first, const vi32 *second, const bool values) {
    m_load(4, left[0]);
    m_load(5, left[1]);
    m_load(6, first);
    m_load(7, second);
    if (values) {
        m_dot_add(0, 4, 6);
        m_dot_add(1, 4, 7);
        m_dot_add(2, 5, 6);
        m_dot_add(3, 5, 7);
    } else {
        m_dot_add_swapped(0, 4, 6);
        m_dot_add_swapped(1, 4, 7);
        m_dot_add_swapped(2, 5, 6);
        m_dot_add_swapped(3, 5, 7);
    }
}

INLINE void zero_matrices(void) {
    m_zero(0);
    m_zero(1);
    m_zero(2);
    m_zero(3);
}

INLINE void store_matrices(vi32 out[2 * BLOCK][2]) {
    m_store_apart(0, &out[0][0], sizeof *out);
    m_store_apart(1, &out[0][1], sizeof *out);
    m_store_apart(2, &out[BLOCK][0], sizeof *out);
    m_store_apart(3, &out[BLOCK][1], sizeof *out);
}

/* Zeros fill a head's last 64 channels, so the queries' spare words add nothing. `scratch` holds the band's keys. */
static void multiply_key_matrices(band_sums out, const tile *t, const band_codes *from, int32_t *scratch) {
    const int64_t words = query_words(t), depth = ceil_div(words, BLOCK);
    vi32(*turned)[BAND_BLOCKS][BLOCK] = (void *)scratch;
    for (int64_t i = 0; i < depth; i++) {
        for (int b = 0; b < round_up(from->count, 2); b++) {
            vi32 v[BLOCK];
            EACH_LANE(w)
            v[w] =
                b < from->count && i * BLOCK + w < words ? v_load(from->codes[b] + (i * BLOCK + w) * 64) : v_splat(0);
            v_transpose(v);
            EACH_LANE(key) turned[i][b][key] = v[key];
        }
    }
    for (int b = 0; b < from->count; b += 2) {
        zero_matrices();
        for (int64_t i = 0; i < depth; i++)
            add_matrix_pair(turned[i] + b, lane_queries(t, 0) + i * BLOCK, lane_queries(t, LANES) + i * BLOCK, false);
        store_matrices(out + b * BLOCK);
    }
}

/* Channels `first` onwards. Blocks that no row sees are zeros, so their weights need not be. */
static void multiply_value_matrices(band_sums out, const tile *t, const vi32 *weights, const band_codes *from,
                                    int64_t first) {
    const int panels = (int)min64((t->values.width - first) / BLOCK, BAND_BLOCKS);
    const uint8_t *codes[BAND_BLOCKS] = {0};
    for (int b = 0; b < from->count; b++) codes[from->blocks[b]] = from->codes[b] + first * BLOCK;
    vi32 turned[BAND_BLOCKS][BLOCK];
    for (int p = 0; p < round_up(panels, 2); p++) {
        vi32 v[BLOCK];
        EACH_LANE(quad)
        v[quad] =
            p < panels && codes[quad / 4] ? v_load(codes[quad / 4] + p * BLOCK_BYTES + quad % 4 * 64) : v_splat(0);
        v_transpose(v);
        EACH_LANE(channel) turned[p][channel] = v[channel];
    }
    for (int p = 0; p < panels; p += 2) {
        zero_matrices();
        add_matrix_pair(turned + p, weights, weights + BAND_WORDS, true);
        store_matrices(out + p * BLOCK);
    }
}

static void weigh_with_matrices(const tile *t, int64_t first, int64_t end, row_scratch *scratch) {
    m_begin();
    for (int64_t band = first; band < end; band++) {
        band_codes keys;
        band_sums sums;
        find_band_codes(&keys, t, band, scratch->lanes, false);
        multiply_key_matrices(sums, t, &keys, scratch->lanes);
        weigh_band_in_lanes(t, band, &keys, sums, &scratch->fetcher);
    }
    m_end();
}

static void add_values_with_matrices(const tile *t, int64_t first, int64_t end, int32_t *totals, row_scratch *scratch) {
    const int64_t width = t->values.width;
    m_begin();
    for (int64_t band = first; band < end; band++) {
        band_codes values;
        find_band_codes(&values, t, band, scratch->lanes, true);
        const band_share shares[2] = {share_of(t, band, 0), share_of(t, band, LANES)};
        for (int64_t d = 0; d < width; d += BAND) {
            band_sums sums;
            multiply_value_matrices(sums, t, lane_weights(t, band, 0), &values, d);
            for (int64_t i = 0; i < min64(width - d, BAND); i++) {
                UNROLLED for (int s = 0; s < 2; s++)
                    add_share((vi32 *)totals + s * width + d + i, sums[i][s], shares[s]);
            }
        }
    }
    m_end();
}
