/* Rounding, scale arithmetic and float bit patterns, one number at a time. */
#pragma once
#include <stdbool.h>
#include <string.h>

#include "intattn_internal.h"
#include "kernels/constants.h"
#include "names.h"

#define INLINE static inline __attribute__((always_inline))

typedef intattn_scale scale;
#define LOG2E ((scale){LOG2E_Q30, -30})

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp64(int64_t value, int64_t low, int64_t high) { return min64(max64(value, low), high); }
INLINE uint64_t magnitude(int64_t value) { return value < 0 ? -(uint64_t)value : (uint64_t)value; }
INLINE int64_t with_sign(int64_t size, int64_t sign) { return sign < 0 ? -size : size; }
INLINE int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
INLINE int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }
INLINE int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }
INLINE int64_t shift_left(int64_t value, int64_t shift) { return (int64_t)((uint64_t)value << shift); }
INLINE int64_t floor_shift(int64_t value, int64_t shift) { return value >> min64(shift, 63); }

/* rnd(value / 2^shift); a negative shift multiplies. */
INLINE int64_t rnd_shift(int64_t value, int64_t shift) {
    if (shift <= 0) return shift_left(value, -shift);
    uint64_t doubled = magnitude(value) >> min64(shift - 1, 63);
    return with_sign((int64_t)((doubled + 1) >> 1), value);
}

INLINE scale make_scale(uint64_t value, int exponent) {
    int shift = bit_length(value) - 31;
    uint64_t mantissa = shift > 0 ? ((value >> (shift - 1)) + 1) >> 1 : value << -shift;
    int carry = (int)(mantissa >> 31);
    return (scale){(int32_t)(mantissa >> carry), exponent + shift + carry};
}

INLINE scale power_of_two(int exponent) { return (scale){1 << 30, exponent - 30}; }
INLINE scale scale_shift(scale a, int shift) { return (scale){a.mantissa, a.exponent + shift}; }
INLINE scale scale_mul(scale a, scale b) {
    return make_scale((uint64_t)a.mantissa * b.mantissa, a.exponent + b.exponent);
}

INLINE scale scale_div(scale a, scale b) {
    return make_scale(((uint64_t)a.mantissa << 32) / b.mantissa, a.exponent - b.exponent - 32);
}

/* scale_div(power_of_two(0), a), whose quotient is known to have 32 bits or to be 2^32. */
INLINE scale scale_inverse(scale a) {
    uint64_t mantissa = ((1ull << 62) / (uint32_t)a.mantissa + 1) >> 1;
    int carry = (int)(mantissa >> 31);
    return (scale){(int32_t)(mantissa >> carry), carry - a.exponent - 61};
}

INLINE scale scale_add(scale a, scale b) {
    int top = (int)max64(a.exponent, b.exponent);
    int64_t a_aligned = floor_shift((int64_t)a.mantissa << 31, top - a.exponent);
    int64_t b_aligned = floor_shift((int64_t)b.mantissa << 31, top - b.exponent);
    return make_scale(a_aligned + b_aligned, top - 31);
}

/* Of a positive value. Newton's estimates fall from above and stop at the floor. */
static inline int64_t floor_sqrt(uint64_t value) {
    uint64_t root = 1ull << (bit_length(value) + 1) / 2;
    for (uint64_t next; (next = (root + value / root) >> 1) < root;) root = next;
    return (int64_t)root;
}

static inline scale scale_sqrt(scale a) {
    int shift = 30 + (a.exponent & 1);
    return make_scale(floor_sqrt((uint64_t)a.mantissa << shift), (a.exponent - shift) >> 1);
}

INLINE bool scale_is_valid(scale a) { return a.mantissa >= 1 << 30 && a.exponent >= -4096 && a.exponent <= 4096; }

/* ---- Floats, as bit patterns ---- */

INLINE bool is_float(intattn_dtype dtype) { return (unsigned)dtype <= INTATTN_FLOAT64; }

INLINE int float_bytes(intattn_dtype dtype) {
    if (dtype == INTATTN_FLOAT64) return 8;
    return dtype == INTATTN_FLOAT32 ? 4 : 2;
}

INLINE int fraction_bits(intattn_dtype dtype) {
    if (dtype == INTATTN_FLOAT64) return 52;
    if (dtype == INTATTN_FLOAT32) return 23;
    return dtype == INTATTN_FLOAT16 ? 10 : 7;
}

/* The exponent field of infinity; half of it is the bias. */
INLINE int infinite_field(intattn_dtype dtype) {
    return (1 << (8 * float_bytes(dtype) - 1 - fraction_bits(dtype))) - 1;
}

typedef struct {
    int64_t significand; /* signed */
    int exponent;
    bool finite;
} unpacked;

INLINE unpacked unpack_float(const void *data, int64_t index, intattn_dtype dtype) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * float_bytes(dtype), float_bytes(dtype));
    int fraction = fraction_bits(dtype), infinite = infinite_field(dtype);
    int field = (int)(bits >> fraction) & infinite;
    uint64_t leading_bit = (uint64_t)(field > 0) << fraction;
    int64_t size = (int64_t)((bits & ((1ull << fraction) - 1)) | leading_bit);
    uint64_t negative = bits >> (8 * float_bytes(dtype) - 1);
    return (unpacked){.significand = negative ? -size : size,
                      .exponent = (field > 0 ? field : 1) - (infinite >> 1) - fraction,
                      .finite = field != infinite};
}

INLINE bool is_minus_infinity(unpacked x, intattn_dtype dtype) {
    return !x.finite && x.significand == -((int64_t)1 << fraction_bits(dtype));
}

#define Q24_LIMIT ((int64_t)1 << 61)

/* rnd(x * 2^24), saturated. */
INLINE int64_t to_q24(unpacked x) {
    bool huge = !x.finite || bit_length(magnitude(x.significand)) + x.exponent + 24 > 61;
    return huge ? with_sign(Q24_LIMIT, x.significand) : rnd_shift(x.significand, -24 - x.exponent);
}

/* The nearest scale to a finite setting. The mantissa carries the sign, and is 0 for zero. */
static inline scale signed_scale(const double *setting) {
    unpacked x = unpack_float(setting, 0, INTATTN_FLOAT64);
    if (!x.significand) return (scale){0, 0};
    scale size = make_scale(magnitude(x.significand), x.exponent);
    return (scale){(int32_t)with_sign(size.mantissa, x.significand), size.exponent};
}

/* 2^-f in Q30, where f is the gap's lowest `bits`, as a fraction. */
INLINE int64_t polynomial_exp(int64_t gap, int bits) {
    int64_t value = EXP_POLYNOMIAL[5];
    for (int i = 4; i >= 0; i--) value = EXP_POLYNOMIAL[i] - (value * (gap & ((1 << bits) - 1)) >> bits);
    return value;
}
