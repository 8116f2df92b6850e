/* Putting fast keys and values in their slots. Values are stored signed, since their weights are not. */
#pragma once
#include "../store.h"
#include "heads.h"

static void put_short_codes(const head_codes *to, const destination *where, const short_heads *h, vi32 *quads) {
    const int64_t count = h->width / 4;
    const int32_t flip = h->role == VALUES ? 0 : (int32_t)CODE_FLIP;
    const short_heads own = {.channels = h->channels, .to_codes = h->to_codes}; /* which the stores cannot alias */
    for (int64_t q = 0; q < count; q++) {
        vi16 codes[4];
        vi32 both[2];
        UNROLLED for (int i = 0; i < 4; i++) codes[i] = v_codes_of(&own, 4 * q + i);
        v_code_quads(both, codes);
        UNROLLED for (int s = 0; s < 2; s++) quads[s * count + q] = both[s] ^ flip;
    }
    for (int s = 0; s < sets_of(h->count); s++) put_quads(to, where[s], quads + s * count, 0, h->role == VALUES);
}

/* One set's keys again at 23 bits, less the codes that are stored. */
static void find_short_residuals(head_set *fine, const head_set *coarse, const head_codes *keys, destination where) {
    vu32 reciprocal = {0};
    EACH_LANE(i) reciprocal[i] = coarse->peak[i] ? (uint32_t)((1ull << 33) / (uint32_t)coarse->mantissa[i]) : 0;
    const vi32 shift = coarse->exponent - fine->exponent - (SHORT_RESIDUAL_BITS - 1);
    const uint8_t *stored[LANES];
    EACH_LANE(i) {
        const int64_t place = where.places[i < where.count ? i : 0];
        stored[i] = group_at(keys, place) + code_offset(place % BLOCK, 0);
    }
    for (int64_t d = 0; d < keys->width; d += 4) {
        vu32 quad = {0}, residuals[4];
        if (where.side_by_side) quad = (vu32)v_load(stored[0] + d * BLOCK);
        if (!where.side_by_side) EACH_LANE(i) quad[i] = (uint32_t)v_splat_word(stored[i] + d * BLOCK)[0];
        UNROLLED for (int i = 0; i < 4; i++) {
            const vi32 x = fine->codes[d + i], code = (vi32)((quad ^ CODE_FLIP) << (24 - 8 * quad_byte(i))) >> 24;
            const vu32 size = (v_shift_right(v_mul_high(v_abs(x) << 1, reciprocal), shift) + 1) >> 1;
            residuals[i] = (vu32)(v_with_sign(size, x) - code * (1 << SHORT_RESIDUAL_BITS)) + RESIDUAL_BIAS;
        }
        UNROLLED for (int i = 0; i < 2; i++) fine->residuals[d / 2 + i] =
            (vi32)v_low_halves(residuals[2 * i], residuals[2 * i + 1]);
    }
}

static void put_short_residuals(const intattn_store *store, head_batch *batch, const destination *where,
                                const head_set *coarse, int32_t *scratch) {
    const head_codes keys = codes_of(store, 0, false);
    head_sets fine;
    land_heads(&fine, &batch->keys, batch->count, &(head_form){.dim = store->head_dim, .keeps_residuals = true},
               scratch);
    for (int s = 0; s < fine.sets; s++) {
        spread_across(fine.set[s].codes, fine.width);
        find_short_residuals(&fine.set[s], &coarse[s], &keys, where[s]);
    }
    put_residuals(store, &batch->details, where, &fine);
}

static void store_fast_heads(const intattn_store *store, head_batch *batch, int32_t *scratch) {
    const head_codes keys = codes_of(store, 0, false), values = codes_of(store, 0, true);
    destination where[MAX_SETS];
    head_set key_sets[MAX_SETS];
    short_heads k, v;
    for (int first = 0; first < batch->count; first += HALVES) {
        const int count = (int)min64(batch->count - first, HALVES), first_set = first / LANES;
        start_short_heads(&k, KEYS, count, store->head_dim, (vi16 *)scratch);
        start_short_heads(&v, VALUES, count, store->v_head_dim, k.channels + k.width);
        int32_t *room = (int32_t *)(v.channels + v.width);
        prefetch_vectors(&batch->keys, first, &k, 0);
        land_short_heads(&k, &batch->keys, first, room);
        prefetch_vectors(&batch->keys, first, &k, 1);
        finish_rotation(&k);
        prefetch_vectors(&batch->keys, first, &k, 2);
        choose_short_steps(&k);
        prefetch_vectors(&batch->keys, first, &k, 3);
        prefetch_vectors(&batch->values, first, &v, 0);
        land_short_heads(&v, &batch->values, first, room);
        prefetch_vectors(&batch->values, first, &v, 1);
        finish_rotation(&v);
        prefetch_vectors(&batch->values, first, &v, 2);
        choose_short_steps(&v);
        prefetch_vectors(&batch->values, first, &v, 3);
        for (int s = 0; s < sets_of(count); s++) where[first_set + s] = destination_of(batch, first_set + s);
        put_short_codes(&keys, where + first_set, &k, (vi32 *)room);
        put_short_codes(&values, where + first_set, &v, (vi32 *)room);
        for (int s = 0; s < sets_of(count); s++) {
            put_steps(store, &batch->details, where[first_set + s], &k.set[s], v.set[s].mantissa, v.set[s].not_finite);
            if (batch->details.planes) key_sets[first_set + s] = k.set[s];
        }
    }
    if (batch->details.planes) put_short_residuals(store, batch, where, key_sets, scratch);
}
