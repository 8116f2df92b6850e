/* Quantising one head's vector, and putting keys and values in their slots. */
#pragma once
#include "requant.h"
#include "rotate.h"

#define KEY_BITS 4 /* of a query's or key's step, so that dot * step * step fits 32 bits */
#define VALUE_BITS 15

typedef struct {
    int32_t mantissa, exponent;
    int32_t peak; /* see is_spike; 0 for a vector of zeros */
} head_step;

INLINE int32_t pack_step(int32_t mantissa, int32_t exponent) { return (exponent + STEP_BIAS) << 16 | mantissa; }

/* The leading 15 bits of peak * unit. */
INLINE int32_t pack_peak(int64_t peak, scale unit) {
    int64_t size = peak * unit.mantissa;
    int drop = bit_length(size) - 15;
    return pack_step((int32_t)(size >> drop), unit.exponent + drop);
}

/* Writes codes padded to a multiple of 16. An int8 step is rounded up to `step_bits`; a wide one is a power of two. */
static head_step quantise_head(int32_t *codes, row x, int64_t dim, int step_bits, bool wide, bool rotated,
                               uint32_t scalar_sites) {
    int64_t width = round_up(dim, BLOCK);
    int64_t own_peak = peak_of(x.codes, dim);
    head_step step = {.mantissa = 1, .exponent = land_by_peak(codes, x, own_peak, dim, width, wide ? 22 : 23)};
    if (rotated && !wide) spread(codes, width, 0);
    int64_t peak = peak_of(codes, width);
    if (peak && !wide) {
        int64_t needed = ceil_div(peak, 127);
        int shift = bit_length(needed) - step_bits;
        int64_t mantissa = (needed + (1 << shift) - 1) >> shift, carry = mantissa >> step_bits;
        quantise(codes, codes, width, 127 * mantissa << shift, 127, allows(scalar_sites, INTATTN_SITE_REQUANT));
        step.mantissa = (int32_t)(mantissa >> carry);
        step.exponent += shift + (int32_t)carry;
    }
    if (peak && step.exponent >= -EXPONENT_LIMIT)
        return (head_step){step.mantissa, (int32_t)min64(step.exponent, EXPONENT_LIMIT), pack_peak(own_peak, x.scale)};
    memset(codes, 0, width * sizeof *codes);
    return (head_step){1, -EXPONENT_LIMIT, 0};
}

/* One signed byte of 16 codes. Each plane is rounded so that the lower ones make up the rest. */
INLINE void plane_bytes(int32_t bytes[BLOCK], const int32_t *codes, int plane) {
    int32_t rounding = 0x8080 >> (16 - 8 * plane);
    UNROLLED for (int i = 0; i < BLOCK; i += LANES)
        v_store(bytes + i, (v_load(codes + i) + rounding) >> 8 * plane & 255);
}

static void put_key(const head_codes *keys, int64_t slot, const int32_t *codes) {
    uint8_t *at = keys->codes + slot / BLOCK * keys->group_bytes + code_offset(slot % BLOCK, 0);
    for (int plane = 0, planes = keys->planes; plane < planes; plane++) {
        for (int64_t d = 0, width = keys->width; d < width; d += BLOCK, at += BLOCK_BYTES) {
            int32_t bytes[BLOCK];
            plane_bytes(bytes, codes + d, plane);
            UNROLLED for (int quad = 0; quad < 4; quad++) {
                uint64_t pairs[2];
                memcpy(pairs, bytes + 4 * quad, 16);
                uint64_t both = pairs[0] | pairs[1] << 8;
                uint32_t word = (uint32_t)(both | both >> 16) ^ CODE_FLIP;
                memcpy(at + 64 * quad, &word, 4);
            }
            KEEP_LOOP;
        }
    }
}

/* Byte stores, since other threads may be writing the other keys of each quad. */
static void put_value(const head_codes *values, int64_t slot, const int32_t *codes) {
    uint8_t *at = values->codes + slot / BLOCK * values->group_bytes + code_offset(0, slot % BLOCK);
    for (int plane = 0, planes = values->planes; plane < planes; plane++) {
        for (int64_t d = 0, width = values->width; d < width; d += BLOCK, at += BLOCK_BYTES) {
            int32_t bytes[BLOCK];
            plane_bytes(bytes, codes + d, plane);
            UNROLLED for (int i = 0; i < BLOCK; i++) at[4 * i] = (uint8_t)(bytes[i] ^ CODE_FLIP);
            KEEP_LOOP;
        }
    }
}

static int32_t store_token(const intattn_store *store, int64_t slot, int64_t head, row key, row value, int32_t flags,
                           uint32_t scalar_sites, int32_t *codes) {
    head_codes keys = codes_of(store, head, false), values = codes_of(store, head, true);
    head_step step = {8, -3, 0};
    if (key.scale.mantissa)
        step = quantise_head(codes, key, store->head_dim, KEY_BITS, store->wide, !store->ratios, scalar_sites);
    else
        for (int64_t d = 0; d < keys.width; d++) codes[d] = d < store->head_dim ? key.codes[d] : 0;
    keys.steps[slot] = pack_step(step.mantissa, step.exponent) | flags;
    put_key(&keys, slot, codes);
    head_step value_step = quantise_head(codes, value, store->v_head_dim, VALUE_BITS, store->wide, true, scalar_sites);
    values.steps[slot] = pack_step(value_step.mantissa, value_step.exponent);
    put_value(&values, slot, codes);
    return step.peak;
}
