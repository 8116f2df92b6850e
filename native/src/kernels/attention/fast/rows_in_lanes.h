/* A tile of many rows: each has a 16-bit lane, so maxima and sums need no folding. HALVES rows go together. */
#pragma once
#include "fetching.h"
#include "sight.h"

/* A band's steps, each ready to be broadcast. Factors and logarithms fill both halves of their words. */
typedef struct {
    _Alignas(64) int32_t exponents[BAND], factors[BAND], logs[BAND];
} band_steps;

INLINE void unpack_steps(band_steps *out, const tile *t, int64_t band) {
    UNROLLED_IN_SIMD for (int key = 0; key < BAND; key += LANES) {
        const int64_t slot = t->group[band * BAND_BLOCKS + key / BLOCK] * BLOCK + key % BLOCK;
        const vi32 step = v_load(t->keys.steps + slot);
        const vu32 factor = (vu32)v_key_factors(step), log = (vu32)v_value_logs(v_load(t->values.steps + slot));
        v_store(out->exponents + key, v_key_exponents(step));
        v_store(out->factors + key, (vi32)v_low_halves(factor, factor));
        v_store(out->logs + key, (vi32)v_low_halves(log, log));
    }
}

INLINE vi16 v_splat_pair(const int32_t *word) { return (vi16)v_splat(*word); }

typedef struct {
    vi16 logit, heft; /* until the key is scored, the second holds any penalties */
} key_lanes;

typedef struct {
    vi16 raw_best, best, top;
} maxima16;

/* Some rows' way through one band. */
typedef struct {
    key_lanes keys[BAND];
    band_steps steps;
    maxima16 largest;
} band_lanes;

__attribute__((noinline)) static void turn_penalties(band_lanes *x, const tile *t, int first_row, int64_t band) {
    IN_LANES for (int first = 0; first < BAND; first += HALVES)
        turn_halves(&x->keys[first].heft, 2, t->bands.penalties + first_row, band * BAND + first, true);
}

/* Takes raw logits, from key `first` of the band on. `seen` has their bits, and `capped` is null or has them capped. */
INLINE void settle_logits(band_lanes *x, maxima16 *largest, const vi16 raw[AT_ONCE], const vi16 *capped, int64_t first,
                          vi16 seen, const bool hides, const bool moves) {
    const int32_t *logs = x->steps.logs + first;
    key_lanes *keys = x->keys + first;
    OPAQUE(logs);
    OPAQUE(keys);
    UNROLLED_IN_SIMD for (int64_t i = 0; i < AT_ONCE; i++) {
        vi16 logit = capped ? capped[i] : raw[i];
        if (moves) {
            largest->raw_best =
                v_max16(largest->raw_best, hides ? v_keep_where_bit16(raw[i], seen, i, HIDDEN) : raw[i]);
            logit = v_adds16(logit, keys[i].heft);
        }
        vi16 heft = v_adds16(logit, v_splat_pair(logs + i));
        if (hides) logit = v_keep_where_bit16(logit, seen, i, HIDDEN), heft = v_keep_where_bit16(heft, seen, i, HIDDEN);
        largest->best = v_max16(largest->best, keys[i].logit = logit);
        largest->top = v_max16(largest->top, keys[i].heft = heft);
    }
}

/* For a block whose raw logits wait in their places. */
__attribute__((noinline)) static void cap_block(band_lanes *x, const tile *t, int64_t first, vi16 seen) {
    vi16 raw[BLOCK], capped[BLOCK];
    for (int64_t i = 0; i < BLOCK; i++) {
        raw[i] = capped[i] = x->keys[first + i].logit;
        if (!t->bands.biased) x->keys[first + i].heft = v_splat16(0);
    }
    cap_short_logits(t, capped, BLOCK);
    IN_LANES for (int key = 0; key < BLOCK; key += AT_ONCE) {
        settle_logits(x, &x->largest, raw + key, capped + key, first + key, seen, true, true);
        seen = (vi16)((vu16)seen >> AT_ONCE);
    }
}

/* `ready` is null, or holds the block's sums, short of their offsets. */
INLINE void score_block(band_lanes *x, const tile *t, int first_row, int64_t block, const uint8_t *codes,
                        const int32_t *own_terms, const vi32 (*ready)[2], row_fetcher *fetcher) {
    const int32_t *exponents = t->of.exponent + first_row, *mantissas = t->of.mantissa + first_row;
    const int32_t *offsets = t->offsets[0] + first_row;
    const vi32 *queries = lane_queries(t, first_row);
    const vi32 shifts[2] = {v_query_shifts(v_load(exponents)), v_query_shifts(v_load(exponents + LANES))};
    const vi16 mantissa = v_narrow(v_load(mantissas), v_load(mantissas + LANES));
    const int64_t words = query_words(t), first = (block & (BAND_BLOCKS - 1)) * BLOCK;
    const bool hides = t->bands.sight[block] != SEEN_BY_ALL, biased = t->bands.biased, capped = t->call->softcap;
    const vi16 seen = hides ? v_seen_bits(t, first_row, block) : v_splat16(-1);
    maxima16 largest = x->largest;
    vi16 left = seen;
    IN_LANES for (int64_t key = 0; key < BLOCK; key += AT_ONCE, left = (vi16)((vu16)left >> AT_ONCE)) {
        vi32 sums[AT_ONCE][2];
        vi16 raw[AT_ONCE];
        fetch_some(fetcher);
        if (ready)
            EACH_SUM(i, s) sums[i][s] = ready[key + i][s] + v_load(offsets + s * LANES);
        else
            multiply_keys(sums, queries, words, offsets, codes + 4 * key, own_terms + first + key);
        const int32_t *key_exponents = x->steps.exponents + first + key, *factors = x->steps.factors + first + key;
        OPAQUE(key_exponents);
        OPAQUE(factors);
        UNROLLED for (int64_t i = 0; i < AT_ONCE; i++) {
            const vi32 exponent = v_splat(key_exponents[i]);
            raw[i] = v_short_logits(sums[i], shifts[0] - exponent, shifts[1] - exponent,
                                    v_splat_pair(factors + i) * mantissa);
        }
        if (capped)
            UNROLLED for (int64_t i = 0; i < AT_ONCE; i++) x->keys[first + key + i].logit = raw[i];
        else if (!hides && !biased)
            settle_logits(x, &largest, raw, NULL, first + key, left, false, false);
        else if (!biased)
            settle_logits(x, &largest, raw, NULL, first + key, left, true, false);
        else if (!hides)
            settle_logits(x, &largest, raw, NULL, first + key, left, false, true);
        else
            settle_logits(x, &largest, raw, NULL, first + key, left, true, true);
    }
    x->largest = largest;
    if (capped) cap_block(x, t, first, seen);
}

/* Four keys' weights, as the words of both sets. */
INLINE void put_weights(vi32 *out, const vu16 w[4]) {
    UNROLLED for (int s = 0; s < 2; s++, out += BAND_WORDS) {
        if (HAS_DOT4) {
            *out = v_zip((vi16)(w[0] >> 8 | (w[2] & 0xFF00)), (vi16)(w[1] >> 8 | (w[3] & 0xFF00)), s);
        } else {
            UNROLLED for (int i = 0; i < 2; i++) out[i] = v_zip((vi16)(w[2 * i] >> 8), (vi16)(w[2 * i + 1] >> 8), s);
        }
    }
}

INLINE void weigh_lanes(const band_lanes *x, const tile *t, int first_row, int64_t band, const band_codes *keys) {
    const vi16 top = x->largest.top, best = x->largest.best,
               raw_best = t->call->softcap || t->bands.biased ? x->largest.raw_best : best;
    const vu16 origin = v_mass_origin(best);
    vi32 mass[2] = {0}, *weights = lane_weights(t, band, first_row);
    for (int b = 0; b < keys->count; b++) {
        const int64_t first = keys->blocks[b] * BLOCK;
        const key_lanes *key = x->keys + first;
        const int32_t *dither = DITHER_PAIRS + first;
        vi32 *out = weights + keys->blocks[b] * 4 * QUAD_WORDS;
        IN_LANES for (int quad = 0; quad < 4; quad++, key += 4, dither += 4, out += QUAD_WORDS) {
            vu16 four = {0}, w[4];
            UNROLLED for (int i = 0; i < 4; i++) {
                four += v_exponential(key[i].logit, origin);
                w[i] = v_weight(key[i].heft, top, v_splat_pair(dither + i));
            }
            put_weights(out, w);
            UNROLLED for (int s = 0; s < 2; s++) mass[s] += v_widen_unsigned(four, s);
        }
    }
    UNROLLED for (int s = 0; s < 2; s++) {
        const int r = first_row + s * LANES;
        v_store(summary_of(t, band, RAW_BEST) + r, v_widen(raw_best, s));
        v_store(summary_of(t, band, BEST) + r, v_widen(best, s));
        v_store(summary_of(t, band, TOP) + r, v_widen(top, s));
        v_store(summary_of(t, band, MASS) + r, mass[s]);
    }
}

/* `ready` has the sums of the blocks in `keys`, in their order, if matrices made them. */
INLINE void weigh_band_in_lanes(const tile *t, int64_t band, const band_codes *keys, const vi32 (*ready)[2],
                                row_fetcher *fetcher) {
    band_lanes x;
    unpack_steps(&x.steps, t, band);
    for (int first_row = 0; first_row < t->rows; first_row += HALVES) {
        x.largest = (maxima16){v_splat16(FLOOR), v_splat16(FLOOR), v_splat16(FLOOR)};
        if (t->bands.biased) turn_penalties(&x, t, first_row, band);
        for (int64_t b = 0; b < keys->count; b++)
            score_block(&x, t, first_row, band * BAND_BLOCKS + keys->blocks[b], keys->codes[b], keys->own_terms,
                        ready ? ready + b * BLOCK : NULL, fetcher);
        weigh_lanes(&x, t, first_row, band, keys);
    }
}

static void weigh_in_lanes(const tile *t, int64_t first, int64_t end, row_scratch *scratch) {
    for (int64_t band = first; band < end; band++) {
        band_codes keys;
        find_band_codes(&keys, t, band, scratch->lanes, false);
        weigh_band_in_lanes(t, band, &keys, NULL, &scratch->fetcher);
    }
}

/* `totals` are [sets, width] vectors. */
static void add_values_in_lanes(const tile *t, int64_t first, int64_t end, int32_t *totals, row_scratch *scratch) {
    const int64_t width = t->values.width;
    for (int64_t band = first; band < end; band++) {
        band_codes values;
        find_band_codes(&values, t, band, scratch->lanes, true);
        for (int first_row = 0; values.count && first_row < t->rows; first_row += HALVES) {
            const vi32 *weights = lane_weights(t, band, first_row);
            const vi32 offsets[2] = {v_value_offsets(weights, &values), v_value_offsets(weights + BAND_WORDS, &values)};
            const band_share shares[2] = {share_of(t, band, first_row), share_of(t, band, first_row + LANES)};
            vi32 *own = (vi32 *)totals + first_row / LANES * width;
            for (int64_t d = 0; d < width; d += AT_ONCE) {
                vi32 sums[AT_ONCE][2];
                fetch_some(&scratch->fetcher);
                multiply_values(sums, weights, offsets, &values, d);
                UNROLLED for (int s = 0; s < 2; s++) {
                    const band_share *share = &shares[s];
                    vi32 *total = own + s * width + d;
                    OPAQUE(share); /* loading it again is cheaper than three registers */
                    OPAQUE(total);
                    const band_share loaded = *share;
                    UNROLLED for (int i = 0; i < AT_ONCE; i++) add_share(total + i, sums[i][s], loaded);
                }
            }
        }
    }
}
