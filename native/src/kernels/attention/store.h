/* Putting keys and values in their slots. */
#pragma once
#include "heads.h"

/* Channels d to d + 3 of one plane. Each plane of a wide code is rounded so that the lower ones make up the rest. */
INLINE vi32 v_stored_quad(const vi32 *codes, uint64_t d, int plane, const bool wide) {
    if (!wide) return (vi32)(v_biased_quad(codes + d / 2) ^ (0x80808080 ^ CODE_FLIP));
    vu32 word = {0};
    int32_t rounding = 0x8080 >> (16 - 8 * plane);
    UNROLLED for (int i = 0; i < 4; i++) word |= (vu32)((codes[d + i] + rounding) >> 8 * plane & 255)
                                                 << 8 * quad_byte(i);
    return (vi32)(word ^ CODE_FLIP);
}

INLINE uint8_t *group_at(const head_codes *to, int64_t place) { return to->codes + place / BLOCK * to->group_bytes; }

/* Where one set goes. */
typedef struct {
    const int64_t *places;
    int count;
    bool side_by_side; /* in consecutive slots of one block, so that whole vectors can be stored */
} destination;

INLINE destination destination_of(const head_batch *batch, int set) {
    const int64_t *places = batch->places + set * LANES;
    int count = (int)min64(batch->count - set * LANES, LANES);
    if (!HAS_SIMD || count < LANES) return (destination){places, count, false};
    int64_t astray = places[0] & (LANES - 1);
    EACH_LANE(i) astray |= places[i] - i - places[0];
    return (destination){places, count, !astray};
}

/* Otherwise each gets words or bytes of its own, since other threads may be writing its neighbours. */
static void scatter_keys(const head_codes *keys, const int64_t *places, int count, int plane, const int32_t *quads) {
    for (int i = 0; i < count; i++) {
        uint8_t *at = group_at(keys, places[i]) + plane * keys->plane_bytes + code_offset(places[i] % BLOCK, 0);
        for (int64_t q = 0, width = keys->width; q < width / 4; q++) {
            memcpy(at + 64 * q, quads + q * LANES + i, 4);
            KEEP_LOOP;
        }
    }
}

static void scatter_values(const head_codes *values, const int64_t *places, int count, int plane,
                           const int32_t *quads) {
    for (int i = 0; i < count; i++) {
        uint8_t *at = group_at(values, places[i]) + plane * values->plane_bytes + code_offset(0, places[i] % BLOCK);
        for (int64_t d = 0, width = values->width; d < width; d += BLOCK, at += BLOCK_BYTES) {
            const uint8_t *bytes = (const uint8_t *)(quads + d / 4 * LANES + i);
            UNROLLED for (int c = 0; c < BLOCK; c++) at[4 * c] = bytes[c / 4 * 4 * LANES + quad_byte(c)];
            KEEP_LOOP;
        }
    }
}

#if HAS_SIMD
/* Within a quad, from a word for each value to a word for each channel. Both keep the stored order of bytes. */
#define TURNED_BYTE(i, key) (i / 4 * 16 + key * 4 + (i % 2 * 2 + i % 4 / 2))
#define TURNED_WORD(i, unused) TURNED_BYTE(i, 0), TURNED_BYTE(i, 2), TURNED_BYTE(i, 1), TURNED_BYTE(i, 3)

INLINE void put_four_channels(uint8_t *at, vi32 quad) {
    typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
    bytes by_value = (bytes)quad;
    vu32 by_channel = (vu32)PICK(by_value, by_value, TURNED_WORD, 0);
    UNROLLED for (int i = 0; i < LANES / 4; i++) {
        four_words words = v_quad_of(by_channel, i);
        memcpy(at + 64 * i, &words, sizeof words);
    }
}
#else
#define put_four_channels(at, quad) (void)0
#endif

/* One set's plane, from a vector for each four channels. */
INLINE void put_quads(const head_codes *to, destination where, const vi32 *quads, int plane, const bool values) {
    if (!where.side_by_side) {
        (values ? scatter_values : scatter_keys)(to, where.places, where.count, plane, (const int32_t *)quads);
        return;
    }
    const int64_t column = where.places[0] & (BLOCK - 1);
    uint8_t *at = group_at(to, where.places[0]) + plane * to->plane_bytes;
    at += values ? code_offset(0, column) : code_offset(column, 0);
    for (const vi32 *end = quads + to->width / 4; quads < end; quads += 4, at += BLOCK_BYTES) {
        UNROLLED for (int c = 0; c < BLOCK; c += 4) {
            if (values)
                put_four_channels(at + code_offset(c, 0), quads[c / 4]);
            else
                v_store(at + code_offset(0, c), quads[c / 4]);
        }
    }
}

/* `quads` is room for a quarter of a set's codes. */
INLINE void put_plane(const head_codes *to, destination where, const vi32 *codes, int plane, vi32 *quads,
                      const bool values, const bool wide) {
    for (int64_t d = 0, width = to->width; d < width; d += BLOCK) {
        UNROLLED for (int c = 0; c < BLOCK; c += 4) quads[(d + c) / 4] = v_stored_quad(codes, d + c, plane, wide);
    }
    put_quads(to, where, quads, plane, values);
}

INLINE void put_codes(const head_codes *to, const destination *where, const head_sets *h, const bool values) {
    vi32 *room = h->set->codes + h->sets * h->width;
    for (int s = 0; s < h->sets; s++) {
        if (to->planes == 1) put_plane(to, where[s], h->set[s].codes, 0, room, values, false);
        for (int plane = 0; to->planes > 1 && plane < to->planes; plane++)
            put_plane(to, where[s], h->set[s].codes, plane, room, values, true);
    }
}

/* Each plane's pairs take the place of the codes', which are stored by now. */
static void put_residuals(const intattn_store *store, const key_details *details, const destination *where,
                          const head_sets *h) {
    head_codes to = codes_of(store, 0, false);
    for (int plane = 0; plane < details->planes; plane++) {
        to.codes = residual_plane(store, details->residuals, plane, 0);
        for (int s = 0; s < h->sets; s++) {
            vi32 *pairs = h->set[s].codes;
            const vi32 *residuals = h->set[s].residuals;
            for (int64_t i = 0, end = h->width / 2; i < end; i += 8) {
                UNROLLED for (int j = 0; j < 8; j++) pairs[i + j] =
                    plane ? residuals[i + j] & 0x00FF00FF : (vi32)((vu16)residuals[i + j] >> 8);
            }
            put_plane(&to, where[s], pairs, 0, h->set->codes + h->sets * h->width, false, false);
        }
    }
}

INLINE void put_words(int32_t *by_place, destination where, vi32 words) {
    if (where.side_by_side) v_store(by_place + where.places[0], words);
    for (int i = 0; !where.side_by_side && i < where.count; i++) {
        by_place[where.places[i]] = words[i];
        KEEP_LOOP;
    }
}

/* Other threads may be writing to the same head. */
INLINE void raise_bound(int32_t *bound, int32_t peak) {
    int32_t known = __atomic_load_n(bound, __ATOMIC_RELAXED);
    while (known < peak && !__atomic_compare_exchange_n(bound, &known, peak, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

static void put_peaks(const intattn_store *store, const key_details *details, destination where, const head_set *keys) {
    const vi32 spikes = v_is_spike(keys, KEY_SPIKE_STEPS), spike_peaks = keys->peak & spikes;
    put_words(details->peaks, where, keys->peak | (spikes & SPIKE));
    for (int i = 0; i < (where.side_by_side ? 1 : where.count); i++) {
        int32_t *bounds = details->bounds + where.places[i] / store->slots * 2;
        raise_bound(bounds, where.side_by_side ? v_largest(keys->peak) : keys->peak[i]);
        raise_bound(bounds + 1, where.side_by_side ? v_largest(spike_peaks) : spike_peaks[i]);
    }
}

static void put_steps(const intattn_store *store, const key_details *details, destination where, const head_set *keys,
                      vi32 value_steps, vi32 bad_values) {
    vi32 flags = (keys->not_finite & BAD_KEY) | (bad_values & BAD_VALUE); /* refused only if a query sees it */
    put_words(store->key_steps, where, v_pack_step(keys->mantissa, keys->exponent) | flags);
    put_words(store->value_steps, where, value_steps);
    if (details->peaks) put_peaks(store, details, where, keys);
}

static void store_heads(const intattn_store *store, head_batch *batch, int32_t *scratch) {
    const head_codes keys = codes_of(store, 0, false), values = codes_of(store, 0, true);
    const bool fast = allows(batch->scalar_sites, INTATTN_SITE_REQUANT);
    const key_details *details = &batch->details;
    const head_form key_form = {store->head_dim,
                                NULL,
                                KEY_BITS,
                                store_is_wide(store),
                                !store->ratios,
                                fast,
                                .keeps_residuals = details->planes > 0};
    const head_form value_form = {store->v_head_dim, NULL, VALUE_BITS, store_is_wide(store), true, .fast = fast};
    destination where[MAX_SETS];
    for (int s = 0; s < sets_of(batch->count); s++) where[s] = destination_of(batch, s);
    head_sets all_keys, all_values;
    quantise_heads(&all_keys, &batch->keys, batch->count, &key_form, scratch);
    put_codes(&keys, where, &all_keys, false);
    if (details->planes) put_residuals(store, details, where, &all_keys);
    quantise_heads(&all_values, &batch->values, batch->count, &value_form, scratch);
    put_codes(&values, where, &all_values, true);

    for (int s = 0; s < all_keys.sets; s++) {
        const head_set *v = &all_values.set[s];
        put_steps(store, details, where[s], &all_keys.set[s], v_pack_step(v->mantissa, v->exponent), v->not_finite);
    }
}
