/* A tile of few rows, as in decoding: keys have the lanes, and each row is weighed by itself. */
#pragma once
#include "weights.h"

#define BAND_VECTORS (BAND / HALVES)
#define EACH_BAND_VECTOR(v) UNROLLED_IN_SIMD for (int v = 0; v < BAND_VECTORS; v++)
#define VALUE_ROWS (HAS_SIMD ? 4 : 1) /* that meet the same values in registers */
#define VALUE_VECTORS (TILE_VECTORS < 4 ? 2 : 4)

/* A row's weights lie as int16 in zip order. For a dot instruction, the first word of each four holds their bytes. */
INLINE int16_t *row_weights(const tile *t, int r, int64_t band) { return t->weights + r * t->stride + band * BAND; }
INLINE int quad_place(int quad) { return 4 * quad / HALVES * HALVES + half_of_word(4 * quad % HALVES); }

INLINE vi32 v_band_steps(const int32_t *by_slot, const int64_t *group, const int key) {
    return v_load(by_slot + group[key / BLOCK] * BLOCK + key % BLOCK);
}

INLINE vi16 v_band_logs(const tile *t, int64_t band, const int v) {
    const int64_t *group = t->group + band * BAND_BLOCKS;
    return v_narrow(v_value_logs(v_band_steps(t->values.steps, group, v * HALVES)),
                    v_value_logs(v_band_steps(t->values.steps, group, v * HALVES + LANES)));
}

INLINE uint64_t seen_in_band(const tile *t, int r, int64_t band) {
    uint64_t bits;
    memcpy(&bits, seen_by(t, r) + band * BAND_BLOCKS, sizeof bits);
    return bits;
}

INLINE vi16 v_hide(vi16 x, uint64_t seen, const int v) {
    const uint32_t bits = (uint32_t)(seen >> v * HALVES);
    return v_select16(v_narrow(v_mask_of(bits), v_mask_of(bits >> LANES)), x, v_splat16(HIDDEN));
}

/* Every word gets the largest half of the first in its low half, and that of the second in its high one. */
INLINE vu32 v_both_largest(vi16 first, vi16 second) {
    vi16 both = v_max16(v_join_halves((vu32)first, (vu32)second << 16), v_join_halves((vu32)first >> 16, (vu32)second));
    UNROLLED for (int stage = 0; stage < 4; stage++) {
        if (1 << stage < LANES) both = v_max16(both, (vi16)v_swap((vi32)both, 1 << stage));
    }
    return (vu32)both;
}

/* From one row's logits in a band to its weights, and its summary. */
INLINE void weigh_row_band(const tile *t, int r, int64_t band, vi16 logits[BAND_VECTORS], const vi16 logs[BAND_VECTORS],
                           int16_t *weights) {
    const uint64_t seen = seen_in_band(t, r, band);
    vi16 hefts[BAND_VECTORS], best = v_splat16(FLOOR), top = best;
    EACH_BAND_VECTOR(v) hefts[v] = v_adds16(logits[v], logs[v]);
    if (~seen) EACH_BAND_VECTOR(v) logits[v] = v_hide(logits[v], seen, v), hefts[v] = v_hide(hefts[v], seen, v);
    EACH_BAND_VECTOR(v) best = v_max16(best, logits[v]), top = v_max16(top, hefts[v]);
    const vu32 both = v_both_largest(best, top);
    const vu16 origin = v_mass_origin(v_join_halves(both, both << 16));
    top = v_join_halves(both >> 16, both);
    vi32 mass = {0};
    EACH_BAND_VECTOR(v) {
        const int32_t *dither = DITHER_PAIRS + v * HALVES;
        vu16 weight = v_weight(hefts[v], top, v_narrow(v_load(dither) >> 16, v_load(dither + LANES) >> 16)) >> 8;
#ifdef v_dot4_add
        weight = (vu16)((vu64)weight | (vu64)weight >> 24);
#endif
        v_store16(weights + v * HALVES, (vi16)weight);
        mass += v_madd((vi32)v_exponential(logits[v], origin), v_int16_ones());
    }
    summary_of(t, band, RAW_BEST)[r] = summary_of(t, band, BEST)[r] = (int16_t)both[0];
    summary_of(t, band, TOP)[r] = (int32_t)both[0] >> 16;
    summary_of(t, band, MASS)[r] = v_total(mass);
}

/* Applies the softcap and the biases. Returns the best logit before them. */
__attribute__((noinline)) static int32_t settle_row_band(const tile *t, int r, int64_t band, vi16 *logits) {
    const uint64_t seen = seen_in_band(t, r, band);
    vi16 best = v_splat16(FLOOR);
    EACH_BAND_VECTOR(v) best = v_max16(best, v_hide(logits[v], seen, v));
    if (t->call->softcap) cap_short_logits(t, logits, BAND_VECTORS);
    if (t->bands.biased)
        EACH_BAND_VECTOR(v) logits[v] = v_adds16(logits[v], v_load16(t->bands.penalties[r] + band * BAND + v * HALVES));
    return (int16_t)v_both_largest(best, best)[0];
}

/* `dots` are row 0's. */
INLINE void weigh_band_by_rows(const tile *t, int64_t band, const int32_t *dots, int64_t stride, const bool plain) {
    vi32 exponents[BAND_VECTORS][2];
    vi16 factors[BAND_VECTORS], logs[BAND_VECTORS];
    EACH_BAND_VECTOR(v) {
        vi32 steps[2];
        UNROLLED for (int s = 0; s < 2; s++) {
            steps[s] = v_band_steps(t->keys.steps, t->group + band * BAND_BLOCKS, v * HALVES + s * LANES);
            exponents[v][s] = v_key_exponents(steps[s]);
        }
        factors[v] = v_narrow(v_key_factors(steps[0]), v_key_factors(steps[1]));
        logs[v] = v_band_logs(t, band, v);
    }
    for (int r = 0; r < t->rows; r++, dots += stride) {
        const vi32 shifts = v_query_shifts(v_splat(t->of.exponent[r]));
        const vi16 mantissa = v_splat16(t->of.mantissa[r]);
        vi16 logits[BAND_VECTORS];
        EACH_BAND_VECTOR(v) {
            const vi32 pair[2] = {v_load(dots + v * HALVES), v_load(dots + v * HALVES + LANES)};
            logits[v] = v_short_logits(pair, shifts - exponents[v][0], shifts - exponents[v][1], factors[v] * mantissa);
        }
        const int32_t raw_best = plain ? 0 : settle_row_band(t, r, band, logits);
        weigh_row_band(t, r, band, logits, logs, row_weights(t, r, band));
        if (!plain) summary_of(t, band, RAW_BEST)[r] = raw_best;
    }
}

static void weigh_by_rows(const tile *t, int64_t first, int64_t end, row_scratch *scratch) {
    const int64_t first_block = first * BAND_BLOCKS;
    int32_t *dots = scratch->amounts;
    const int64_t fitting = min64(WEIGHED_TOGETHER / BAND / t->rows, CHUNK_BYTES / (BAND_BLOCKS * t->keys.group_bytes));
    for (int64_t chunk = max64(fitting, 1); first < end; first += chunk) {
        const int64_t bands = min64(chunk, end - first), b = first * BAND_BLOCKS;
        prefetch_steps(t, b, b + bands * BAND_BLOCKS);
        product p = key_product(t, b, bands * BAND_BLOCKS);
        p.operands = t->operands;
        p.offsets = t->offsets[0];
        p.bytes = true;
        p.out = dots;
        p.out_stride = bands * BAND;
        multiply_panels(&p);
        for (int64_t i = 0; i < bands; i++) {
            if (t->call->softcap || t->bands.biased)
                weigh_band_by_rows(t, first + i, dots + i * BAND, bands * BAND, false);
            else
                weigh_band_by_rows(t, first + i, dots + i * BAND, bands * BAND, true);
        }
    }
    if (is_short(t)) prefetch_start(t, &t->values, first_block, end * BAND_BLOCKS);
}

/* ---- Weights times values ---- */

typedef struct {
    _Alignas(64) int32_t factor[MAX_TILE_ROWS], half[MAX_TILE_ROWS], shift[MAX_TILE_ROWS];
} row_shares;

/* Without a dot instruction, codes are taken to the high bytes of halves, which needs no extension of their signs. */
INLINE vi32 v_values_at(vi32 stored, const int word) {
    if (HAS_DOT4) return stored;
    return (vi32)(word ? (vu16)stored & 0xFF00 : (vu16)stored << 8);
}

INLINE void add_value_tile(const tile *t, int64_t band, const row_shares *shares, int32_t *totals, int first_row,
                           const int rows, int64_t d, const int vectors) {
    vi32 sums[VALUE_ROWS][VALUE_VECTORS] = {0}, biases[VALUE_ROWS] = {0};
    const int64_t stride = t->stride, width = t->values.width;
    const int16_t *weights = row_weights(t, first_row, band);
    for (int b = 0; b < BAND_BLOCKS; b++) {
        if (t->bands.sight[band * BAND_BLOCKS + b] == UNSEEN) continue;
        const uint8_t *codes = t->values.codes + t->group[band * BAND_BLOCKS + b] * t->values.group_bytes;
        codes += d / BLOCK * BLOCK_BYTES + d % BLOCK * 4;
        const int16_t *block_weights = weights + quad_place(4 * b);
        UNROLLED_IN_SIMD for (int word = 0; word < 4 * QUAD_WORDS; word++) {
            const int quad = word / QUAD_WORDS;
            vi32 values[VALUE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) {
                const uint8_t *at = codes + v * LANES / BLOCK * BLOCK_BYTES + v * LANES % BLOCK * 4 + quad * 64;
                if (!first_row && word % QUAD_WORDS == 0 && v * LANES % BLOCK == 0) prefetch(at, PREFETCH_BYTES);
                values[v] = v_values_at(v_load(at), word % QUAD_WORDS);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                const vi32 weight = v_splat_word(block_weights + r * stride + quad_place(quad) + word % QUAD_WORDS * 2);
                if (VALUE_BIAS) biases[r] = v_weigh_add(biases[r], weight, v_splat(0));
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[r][v] = v_weigh_add(sums[r][v], weight, values[v]);
                    PIN(sums[r][v]);
                }
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        const int at = first_row + r;
        const band_share share = {v_splat(shares->factor[at]), v_splat(shares->half[at]), v_splat(shares->shift[at])};
        UNROLLED for (int v = 0; v < vectors; v++) add_share(
            (vi32 *)(totals + at * width + d) + v, HAS_DOT4 ? sums[r][v] - biases[r] : sums[r][v] >> 8, share);
    }
}

INLINE void add_value_rows(const tile *t, int64_t band, const row_shares *shares, int32_t *totals, int first_row,
                           const int rows) {
    const int64_t width = t->values.width;
    int64_t d = 0;
    for (; d + VALUE_VECTORS * LANES <= width; d += VALUE_VECTORS * LANES)
        add_value_tile(t, band, shares, totals, first_row, rows, d, VALUE_VECTORS);
    for (; VALUE_VECTORS * LANES > BLOCK && d < width; d += LANES)
        add_value_tile(t, band, shares, totals, first_row, rows, d, 1);
}

/* `totals` are [rows, width]. */
static void add_values_by_rows(const tile *t, int64_t first, int64_t end, int32_t *totals, row_scratch *scratch) {
    (void)scratch;
    for (int64_t band = first; band < end; band++) {
        row_shares shares;
        for (int r = 0; r < t->rows; r += LANES) {
            const band_share share = share_of(t, band, r);
            v_store(shares.factor + r, share.factor);
            v_store(shares.half + r, share.half);
            v_store(shares.shift + r, share.shift);
        }
        for (int r = 0; r < t->rows; r += VALUE_ROWS) {
            const int left = t->rows - r;
            if (HAS_SIMD && left == 1) add_value_rows(t, band, &shares, totals, r, 1);
            if (HAS_SIMD && left == 2) add_value_rows(t, band, &shares, totals, r, 2);
            if (HAS_SIMD && left == 3) add_value_rows(t, band, &shares, totals, r, 3);
            if (left >= VALUE_ROWS) add_value_rows(t, band, &shares, totals, r, VALUE_ROWS);
        }
    }
}
