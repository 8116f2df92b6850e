/* Vector types, and the meaning of each primitive: an instruction set's header replaces those that it has. */
#pragma once
#include "../fixed.h"
#include TIER_HEADER

#define HAS_SIMD (LANES > 1)
#define UNROLLED _Pragma("GCC unroll 16")
/* In the body of a loop that scatters: vectorising it across iterations takes the compiler long and gains nothing. */
#define KEEP_LOOP __asm__ volatile("")
/* Before a short loop on 64-bit values: left whole, the compiler vectorises it. */
#define IN_LANES _Pragma("GCC unroll 1")
#define EACH_LANE(i) UNROLLED for (int i = 0; i < LANES; i++)

typedef int32_t vi32 __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu32 __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));
typedef uint32_t four_words __attribute__((vector_size(16))); /* whatever the tier's lanes */
#if HAS_SIMD
typedef int64_t vi64 __attribute__((vector_size(4 * LANES)));
typedef uint64_t vu64 __attribute__((vector_size(4 * LANES)));
#endif

INLINE vi32 v_splat(int32_t value) { return (vi32){0} + value; }
INLINE vi32 v_select(vi32 mask, vi32 yes, vi32 no) { return (mask & yes) | (~mask & no); }
INLINE void v_store(void *p, vi32 v) { memcpy(p, &v, sizeof v); }

INLINE vi32 v_load(const void *p) {
    vi32 v;
    memcpy(&v, p, sizeof v);
    return v;
}

/* f(i, d) for each lane i. Only a literal list lets the compiler choose its quickest shuffle. */
#define FOUR_FROM(i, f, d) f((i), d), f((i + 1), d), f((i + 2), d), f((i + 3), d)
#define LIST_1(f, d) 0
#define LIST_4(f, d) FOUR_FROM(0, f, d)
#define LIST_8(f, d) LIST_4(f, d), FOUR_FROM(4, f, d)
#define LIST_16(f, d) LIST_8(f, d), FOUR_FROM(8, f, d), FOUR_FROM(12, f, d)
#define LIST_OF(lanes, f, d) LIST_##lanes(f, d)
#define LIST(lanes, f, d) LIST_OF(lanes, f, d)

/* Lane i takes lane f(i, d) of a followed by b. */
#ifdef __clang__
#define PICK(a, b, f, d) __builtin_shufflevector(a, b, LIST(LANES, f, d))
#else
#define PICK(a, b, f, d) __builtin_shuffle(a, b, (__typeof__(a)){LIST(LANES, f, d)})
#endif

#define PARTNER(i, distance) (i ^ distance % LANES)

INLINE vi32 v_iota(void) { return (vi32){LIST(LANES, PARTNER, 0)}; }

#ifndef v_load_some
/* The first `count` lanes, fewer than all: the others read as zero, and are not written. */
__attribute__((noinline)) static vi32 v_load_some(const int32_t *p, int count) {
    vi32 v = {0};
    memcpy(&v, p, count * sizeof *p);
    return v;
}

__attribute__((noinline)) static void v_store_some(int32_t *p, vi32 v, int count) { memcpy(p, &v, count * sizeof *p); }
#endif

/* A row's last vector may be short. */
INLINE vi32 v_load_upto(const int32_t *p, int64_t left) {
    return !HAS_SIMD || __builtin_expect(left >= LANES, 1) ? v_load(p) : v_load_some(p, (int)left);
}

INLINE void v_store_upto(int32_t *p, vi32 v, int64_t left) {
    if (!HAS_SIMD || __builtin_expect(left >= LANES, 1))
        v_store(p, v);
    else
        v_store_some(p, v, (int)left);
}

/* Lane i takes lane i ^ distance. */
INLINE vi32 v_swap(vi32 v, int distance) {
    if (distance == 1) return PICK(v, v, PARTNER, 1);
    if (distance == 2) return PICK(v, v, PARTNER, 2);
    if (distance == 4) return PICK(v, v, PARTNER, 4);
    return PICK(v, v, PARTNER, 8);
}

INLINE vi32 v_flip(vi32 v, vi32 mask) { return (v ^ mask) - mask; }

#ifndef v_butterfly
/* Of two lanes `distance` apart, the lower takes their sum and the upper their difference. */
INLINE vi32 v_butterfly(vi32 v, int distance) { return v_swap(v, distance) + v_flip(v, (v_iota() & distance) != 0); }
#endif

#ifndef v_min
INLINE vi32 v_min(vi32 a, vi32 b) { return v_select(a < b, a, b); }
INLINE vi32 v_max(vi32 a, vi32 b) { return v_select(a > b, a, b); }
INLINE vu32 v_abs(vi32 a) { return (vu32)(a ^ a >> 31) - (vu32)(a >> 31); }
#endif

#ifndef v_with_sign
/* The size must be zero where the sign is. */
INLINE vi32 v_with_sign(vu32 size, vi32 sign) { return (vi32)((size ^ (vu32)(sign >> 31)) - (vu32)(sign >> 31)); }
#endif

/* By one count that is known only at run time, and is below 32. On x86 a count for each lane is the quicker form. */
#ifdef v_shift_right
INLINE vi32 v_shift_all(vi32 a, int count) { return v_shift_right_signed(a, v_splat(count)); }
INLINE vu32 v_shift_all_left(vu32 a, int count) { return v_shift_left(a, v_splat(count)); }
#else
INLINE vi32 v_shift_all(vi32 a, int count) { return a >> count; }
INLINE vu32 v_shift_all_left(vu32 a, int count) { return a << count; }
#endif

#ifndef v_shift_right
/* Counts are unsigned, and may pass 31. */
INLINE vu32 v_shift_right(vu32 a, vi32 count) { return a >> (vu32)(count & 31) & (vu32)((vu32)count < 32); }
INLINE vi32 v_shift_right_signed(vi32 a, vi32 count) { return a >> ((count | ((vu32)count > 31)) & 31); }
#endif

#ifndef v_shift_left
INLINE vu32 v_shift_left(vu32 a, vi32 count) {
    EACH_LANE(i) {
        uint32_t lane = (uint32_t)count[i] < 32 ? a[i] << count[i] : 0;
        __asm__("" : "+r"(lane)); /* in lanes, Clang would make this a float conversion on SSE2 */
        a[i] = lane;
    }
    return a;
}
#endif

#ifndef v_leading_zeros
/* Those of a zero are 32 or more. */
INLINE vi32 v_leading_zeros(vu32 a) {
    EACH_LANE(i) a[i] = 32 - bit_length(a[i]);
    return (vi32)a;
}
#endif

INLINE vi32 v_bit_length(vu32 x) { return v_max(32 - v_leading_zeros(x), v_splat(0)); }

#ifndef v_madd
/* Each lane: the sum of the products of its two signed halves. */
INLINE vi32 v_madd(vi32 a, vi32 b) {
    vi32 a_low = (vi32)((vu32)a << 16) >> 16, b_low = (vi32)((vu32)b << 16) >> 16;
    vi32 a_high = a >> 16, b_high = b >> 16;
    return (vi32)((vu32)(a_low * b_low) + (vu32)(a_high * b_high));
}

INLINE vu16 v_mul_high16(vu16 a, vu16 b) {
    vu32 x = (vu32)a, y = (vu32)b;
    vu32 low_product = (x & 0xFFFF) * (y & 0xFFFF);
    vu32 high_product = (x >> 16) * (y >> 16);
    return (vu16)(low_product >> 16 | (high_product & 0xFFFF0000));
}

/* The lanes of a, then of b, as int16; each must fit. */
INLINE vu16 v_pack16(vi32 a, vi32 b) {
    vu16 packed = {0};
    EACH_LANE(i) {
        packed[i] = (uint16_t)a[i];
        packed[LANES + i] = (uint16_t)b[i];
    }
    return packed;
}

INLINE uint32_t v_sign_bits(vi32 a) {
    uint32_t bits = 0;
    EACH_LANE(i) bits |= (uint32_t)(a[i] < 0) << i;
    return bits;
}
#endif

#ifndef v_madd_add
/* Sums wrap: stored codes are offset, and only the corrected total is known to fit. */
INLINE vi32 v_madd_add(vi32 sum, vi32 a, vi32 b) { return (vi32)((vu32)sum + (vu32)v_madd(a, b)); }
#endif

#ifndef v_look_up
/* Each byte of the index, below 16, picks a byte of the table. */
INLINE vu16 v_look_up(const uint8_t *table, vu16 index) {
    for (int i = 0; i < 2 * LANES; i++) index[i] = (uint16_t)(table[index[i] & 15] | table[index[i] >> 8] << 8);
    return index;
}
#endif

#ifndef v_look_up_or_zero
/* The same, and a negative byte gives 0. */
INLINE vu16 v_look_up_or_zero(const uint8_t *table, vu16 index) {
    typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));
    return v_look_up(table, index & 0x0F0F) & (vu16)((signed_bytes)index >= 0);
}
#endif

#ifndef v_low_halves
INLINE vu32 v_low_halves(vu32 low, vu32 high) { return (low & 0xFFFF) | high << 16; }
#endif

#ifndef v_fields_below
/* How far the exponent field of each float32 lies below `top`, which is at least as large and fits a byte. */
INLINE vi32 v_fields_below(vi32 top, vi32 floats) { return top - (floats >> 23 & 255); }
#endif

#ifndef v_load_bytes
INLINE vi32 v_load_bytes(const int8_t *p) {
    vi32 v = {0};
    EACH_LANE(i) v[i] = p[i];
    return v;
}
#endif

#if HAS_SIMD && !defined v_interleave
/* The low halves of the two. */
INLINE vu32 v_interleave(vu64 even, vu64 odd) { return (vu32)((even & 0xFFFFFFFF) | odd << 32); }
#endif

#if HAS_SIMD && !defined v_high_halves
INLINE vu32 v_high_halves(vu64 even, vu64 odd) { return (vu32)(even >> 32 | (odd & 0xFFFFFFFF00000000)); }
#endif

/* a * b >> 32 */
INLINE vu32 v_mul_high(vu32 a, vu32 b) {
#if HAS_SIMD
    return v_high_halves(v_mul_even(a, b), v_mul_even((vu64)a >> 32, (vu64)b >> 32));
#else
    return (vu32){(uint32_t)((uint64_t)a[0] * b[0] >> 32)};
#endif
}

INLINE vi32 v_mul_high_signed(vi32 a, vi32 b) {
#ifdef v_mul_even_signed
    return (vi32)v_high_halves(v_mul_even_signed(a, b), v_mul_even_signed((vu64)a >> 32, (vu64)b >> 32));
#else
    return (vi32)(v_mul_high((vu32)a, (vu32)b) - (vu32)(a & b >> 31) - (vu32)(b & a >> 31));
#endif
}

/* The low 32 bits of (a * b + add) >> shift. */
INLINE vu32 v_mul_shift(vu32 a, vu32 b, uint64_t add, int shift) {
#if HAS_SIMD
    vu64 even = v_mul_even(a, b) + add;
    vu64 odd = v_mul_even((vu64)a >> 32, (vu64)b >> 32) + add;
    return v_interleave(even >> shift, odd >> shift);
#else
    return (vu32){(uint32_t)(((uint64_t)a[0] * b[0] + add) >> shift)};
#endif
}

/* rnd(x * factor / 2^shift) for a factor that is not negative, and a shift from 0 to 63. */
INLINE vi32 v_mul_rnd(vi32 x, vi32 factor, int shift) {
    return v_with_sign(v_mul_shift(v_abs(x), (vu32)factor, 1ull << shift >> 1, shift), x);
}

INLINE vi32 v_mul_rnd_signed(vi32 a, vi32 b, int shift) {
    return v_with_sign((vu32)v_mul_rnd(a, (vi32)v_abs(b), shift), b);
}

INLINE int32_t v_largest(vi32 v) {
    UNROLLED for (int stage = 0; stage < 4; stage++) {
        if (1 << stage < LANES) v = v_max(v, v_swap(v, 1 << stage));
    }
    return v[0];
}

/* Wraps. */
INLINE int32_t v_total(vi32 v) {
    UNROLLED for (int stage = 0; stage < 4; stage++) {
        if (1 << stage < LANES) v = (vi32)((vu32)v + (vu32)v_swap(v, 1 << stage));
    }
    return v[0];
}

/* Bit i of `bits` as a mask on lane i. */
INLINE vi32 v_mask_of(uint32_t bits) { return (v_splat((int32_t)bits) & v_splat(1) << v_iota()) != 0; }
