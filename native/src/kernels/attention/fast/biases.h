/* A float mask's rows as 16-bit penalties, in zip order. */
#pragma once
#include "weights.h"

/* In Q7 nats, rounded toward zero and saturated. */
INLINE int64_t short_bias(const char *mask, int64_t j, intattn_dtype dtype) {
    const unpacked x = unpack_float(mask, j, dtype);
    const int64_t size = (int64_t)magnitude(x.significand), lift = size ? x.exponent + 7 : 0;
    if (!x.finite || bit_length(size) + lift > 61) return with_sign(Q24_LIMIT, x.significand);
    return with_sign(lift < 0 ? floor_shift(size, -lift) : size << lift, x.significand);
}

/* The same for float32 entries below 2^23. The others are hidden. */
INLINE vu32 v_short_biases(vi32 entries) {
    const vu32 significands = (vu32)entries << 8 | 0x80000000;
    return (vu32)v_with_sign(v_shift_right(significands, v_fields_below(v_splat(151), entries)), entries);
}

INLINE vi16 v_short_penalties(const vi32 gaps[2]) {
    return v_mul_round16(v_narrow(gaps[0], gaps[1]), v_splat16(-HALF_LOG2E_Q15));
}

static void usual_penalties(const tile *t, const tile_row *row, int16_t *out) {
    const uint32_t largest = (uint32_t)short_bias((const char *)&row->largest_entry, 0, INTATTN_FLOAT32);
    const int32_t *mask = (const int32_t *)row->mask;
    for (int64_t b = 0, blocks = t->blocks, end = row->end_key; b < blocks; b += BAND_BLOCKS, out += BAND) {
        const int64_t first = t->position[b] * BLOCK;
        UNROLLED_IN_SIMD for (int i = 0; i < BAND; i += HALVES) {
            vi32 gaps[2];
            UNROLLED for (int s = 0; s < 2; s++) {
                const int64_t j = first + i + s * LANES;
                vi32 entries = {0};
                if (__builtin_expect(first + BAND <= end, 1))
                    entries = v_load(mask + j);
                else if (j < end)
                    entries = v_load_upto(mask + j, end - j);
                gaps[s] = (vi32)(largest - v_short_biases(entries));
            }
            v_store16(out + i, v_short_penalties(gaps));
        }
    }
}

static void any_penalties(const tile *t, const tile_row *row, int16_t *out) {
    const intattn_dtype dtype = t->call->request->mask.dtype;
    const int64_t largest = short_bias((const char *)&row->largest_entry, 0, dtype);
    for (int64_t j = 0; j < t->blocks * BLOCK; j += HALVES) {
        int32_t gaps[HALVES];
        EACH_HALF(i) {
            const int64_t key = position_of(t, j + i);
            gaps[i] =
                key < row->end_key ? (int32_t)clamp64(largest - short_bias(row->mask, key, dtype), 0, INT16_MAX) : 0;
        }
        v_store16(out + j, v_short_penalties((const vi32[]){v_load(gaps), v_load(gaps + LANES)}));
    }
}

/* Rows that share their sight of a mask share their penalties. Those of hidden keys are anything. */
static void find_penalties(tile *t) {
    const intattn_tensor *mask = &t->call->request->mask;
    t->bands.biased = false;
    if (!mask->data || mask->dtype == INTATTN_BOOL) return;
    for (const tile_row *row = t->row; row < t->row + t->rows; row++)
        t->bands.biased |= row->first_key < row->end_key && (row->biased || !row->lane_bias);
    for (int r = 0; t->bands.biased && r < t->rows; r++) {
        const tile_row *row = &t->row[r];
        int16_t *out = (int16_t *)t->dots + r * t->stride;
        const bool shares = r && row->seen == row[-1].seen;
        t->bands.penalties[r] = shares ? t->bands.penalties[r - 1] : out;
        if (!shares) (row->lane_bias ? usual_penalties : any_penalties)(t, row, out);
    }
    for (int r = t->rows; r < t->bands.padded_rows; r++) t->bands.penalties[r] = (int16_t *)t->dots;
}
