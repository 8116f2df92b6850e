/* The edge: floats to codes and back, by integer operations on their bit patterns. */
#pragma once
#include "base.h"

#define INPUT_EXPONENT_LIMIT 256

typedef uint16_t half_lanes __attribute__((vector_size(2 * LANES)));

static scale read_floats_one_by_one(int32_t *out, const void *data, intattn_dtype dtype, int64_t width) {
    int top = INT32_MIN;
    for (int64_t i = 0; i < width; i++) {
        unpacked x = unpack_float(data, i, dtype);
        if (!x.finite) return (scale){0, 0};
        if (x.significand) top = (int)max64(top, bit_length(magnitude(x.significand)) + x.exponent);
    }
    if (top > INPUT_EXPONENT_LIMIT) return (scale){0, 0};
    int grid = (top == INT32_MIN ? 0 : top) - 30;
    for (int64_t i = 0; i < width; i++) {
        unpacked x = unpack_float(data, i, dtype);
        out[i] = x.significand ? (int32_t)rnd_shift(x.significand, grid - x.exponent) : 0;
    }
    return power_of_two(grid);
}

/* Bit patterns with the sign at the top of each lane. */
INLINE vi32 v_load_floats(const char *data, int64_t i, int64_t left, const intattn_dtype dtype) {
    if (dtype == INTATTN_FLOAT32) return v_load_upto((const int32_t *)data + i, left);
    half_lanes halves = {0};
    if (left >= LANES)
        memcpy(&halves, data + 2 * i, sizeof halves);
    else
        memcpy(&halves, data + 2 * i, 2 * left);
    return (vi32)(__builtin_convertvector(halves, vu32) << 16);
}

INLINE scale read_floats_in_lanes(int32_t *out, const char *data, const intattn_dtype dtype, int64_t width) {
    const int fraction = fraction_bits(dtype) + 32 - 8 * float_bytes(dtype); /* with the padding below it */
    const int infinite = infinite_field(dtype);
    vi32 largest = {0};
    for (int64_t i = 0; i < width; i += LANES)
        largest = v_max(largest, v_load_floats(data, i, width - i, dtype) & INT32_MAX);
    int top = v_largest(largest) >> fraction;
    if (top == 0 || top == infinite) return read_floats_one_by_one(out, data, dtype, width);
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 bits = v_load_floats(data, i, width - i, dtype);
        vi32 unsigned_bits = bits & INT32_MAX;
        vi32 field = v_max(unsigned_bits >> fraction, v_splat(1));
        vu32 significand = (vu32)(unsigned_bits - ((field - 1) << fraction));
        vu32 doubled = v_shift_right(significand << (30 - fraction), top - field);
        vu32 size = (doubled + 1) >> 1;
        v_store_upto(out + i, v_with_sign(size, bits), width - i);
    }
    return power_of_two(top - (infinite >> 1) - 29);
}

/* Codes of 30 bits on the grid of the row's largest element. */
static scale read_floats(int32_t *out, const void *data, intattn_dtype dtype, int64_t width) {
    if (dtype == INTATTN_FLOAT32) return read_floats_in_lanes(out, data, INTATTN_FLOAT32, width);
    if (dtype == INTATTN_FLOAT16) return read_floats_in_lanes(out, data, INTATTN_FLOAT16, width);
    if (dtype == INTATTN_BFLOAT16) return read_floats_in_lanes(out, data, INTATTN_BFLOAT16, width);
    return read_floats_one_by_one(out, data, INTATTN_FLOAT64, width);
}

/* Exact, short of the subnormal range that a dominant sink can reach. */
static void write_doubles(char *data, const int32_t *codes, int exponent, int64_t width) {
    for (int64_t i = 0; i < width; i++) {
        uint64_t size = magnitude(codes[i]);
        uint64_t bits = (uint64_t)(codes[i] < 0) << 63;
        int field = (int)max64(bit_length(size) + exponent + 1022, 1);
        if (size) {
            uint64_t significand = (uint64_t)rnd_shift((int64_t)size, field - 1075 - exponent);
            bits |= ((uint64_t)(field - 1) << 52) + significand; /* its leading bit completes the field */
        }
        memcpy(data + 8 * i, &bits, 8);
    }
}

/* The bits of size * 2^exponent, for any sizes, rounded by rnd and saturated at the largest finite number.
 * `normal` promises that every size but 0 would give a normal number. */
INLINE vi32 v_float_bits(vu32 size, vi32 sign, vi32 exponent, intattn_dtype dtype, const bool normal) {
    const int fraction = fraction_bits(dtype), infinite = infinite_field(dtype);
    vi32 zeros = v_leading_zeros(size);
    vu32 aligned = v_shift_left(size, zeros);
    vi32 field_below = exponent + (30 + (infinite >> 1)) - zeros; /* the significand's leading bit adds 1 to it */
    vu32 bits;
    if (normal) {
        vu32 rounded_fraction = (aligned + (0x80000000 + (1u << (30 - fraction)))) >> (31 - fraction);
        bits = ((vu32)(field_below + 1) << fraction) + rounded_fraction;
    } else {
        vi32 kept_field = v_max(field_below, v_splat(0));
        vu32 doubled = v_shift_right(aligned, 30 - fraction + kept_field - field_below);
        vi32 base = v_min(kept_field, v_splat(infinite - 1)) << fraction;
        vi32 finite_room = (infinite << fraction) - 1 - base;
        bits = (vu32)(base + v_min((vi32)(doubled + 1) >> 1, finite_room));
    }
    vu32 sign_bit = ((vu32)sign & 0x80000000) >> (32 - 8 * float_bytes(dtype));
    return (vi32)(bits | sign_bit) & (size != 0);
}

static void write_singles(int32_t *bits, const int32_t *codes, int exponent, int64_t width) {
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 v = v_load_upto(codes + i, width - i);
        v_store_upto(bits + i, v_float_bits(v_abs(v), v, v_splat(exponent), INTATTN_FLOAT32, false), width - i);
    }
}

INLINE void write_short_floats(char *data, const int32_t *codes, int exponent, int64_t width,
                               const intattn_dtype dtype) {
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 v = v_load_upto(codes + i, width - i);
        half_lanes halves =
            __builtin_convertvector(v_float_bits(v_abs(v), v, v_splat(exponent), dtype, false), half_lanes);
        if (width - i >= LANES)
            memcpy(data + 2 * i, &halves, sizeof halves);
        else
            memcpy(data + 2 * i, &halves, 2 * (width - i));
    }
}

static void write_halves(char *data, const int32_t *bits, int64_t width) {
    for (int64_t i = 0; i < width; i++) memcpy(data + 2 * i, &(uint16_t){(uint16_t)bits[i]}, 2);
}
