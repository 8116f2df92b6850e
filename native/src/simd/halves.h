/* Primitives on 16-bit lanes, of which a vector has HALVES. As in lanes.h, an instruction set's header replaces those
 * that it has. */
#pragma once
#include "lanes.h"

#define HALVES (2 * LANES)
#define EACH_HALF(i) for (int i = 0; i < HALVES; i++)
/* With one lane, a long run of 16-bit work gains nothing from unrolling, and is slow to compile. */
#if HAS_SIMD
#define UNROLLED_IN_SIMD UNROLLED
#else
#define UNROLLED_IN_SIMD _Pragma("GCC unroll 1")
#endif

INLINE vi16 v_splat16(int value) { return (vi16){0} + (int16_t)value; }
INLINE vi16 v_load16(const void *p) { return (vi16)v_load(p); }
INLINE void v_store16(void *p, vi16 v) { v_store(p, (vi32)v); }
#ifndef v_select16
INLINE vi16 v_select16(vi16 mask, vi16 yes, vi16 no) { return (mask & yes) | (~mask & no); }
#endif
INLINE int16_t saturated16(int32_t value) { return (int16_t)clamp64(value, INT16_MIN, INT16_MAX); }

/* Narrowing and zipping stay within each 16 bytes, which is quickest. So two vectors of words become halves in *zip
 * order*: four of the first, then four of the second. This gives the word that a half came from, out of HALVES. */
#define ZIP_RUN (LANES < 4 ? LANES : 4)
INLINE int word_of_half(int half) {
    return half / (2 * ZIP_RUN) * ZIP_RUN + half % ZIP_RUN + half / ZIP_RUN % 2 * LANES;
}
INLINE int half_of_word(int word) {
    return word % LANES / ZIP_RUN * 2 * ZIP_RUN + word % ZIP_RUN + word / LANES * ZIP_RUN;
}

#ifndef v_narrow
/* Saturated, in zip order. */
INLINE vi16 v_narrow(vi32 a, vi32 b) {
    vi16 halves = {0};
    EACH_LANE(i) {
        halves[half_of_word(i)] = saturated16(a[i]);
        halves[half_of_word(LANES + i)] = saturated16(b[i]);
    }
    return halves;
}

/* The way back: the words of the first vector (0) or the second (1), each from a low and a high half. */
INLINE vi32 v_zip(vi16 low, vi16 high, const int which) {
    vu32 words = {0};
    EACH_LANE(i) {
        const int half = half_of_word(which * LANES + i);
        words[i] = (uint16_t)low[half] | (uint32_t)(uint16_t)high[half] << 16;
    }
    return (vi32)words;
}

INLINE vi16 v_max16(vi16 a, vi16 b) { return v_select16(a > b, a, b); }
INLINE vi16 v_min16(vi16 a, vi16 b) { return v_select16(a < b, a, b); }

/* Saturated. */
INLINE vi16 v_adds16(vi16 a, vi16 b) {
    EACH_HALF(i) a[i] = saturated16(a[i] + b[i]);
    return a;
}

/* (a * b + 2^14) >> 15. They must not both be -2^15. */
INLINE vi16 v_mul_round16(vi16 a, vi16 b) {
    EACH_HALF(i) a[i] = (int16_t)((a[i] * b[i] + (1 << 14)) >> 15);
    return a;
}
#endif

#ifndef v_abs16
/* Not of -2^15. */
INLINE vi16 v_abs16(vi16 a) { return v_max16(a, -a); }
#endif

#ifndef v_with_sign16
/* The size must be zero where the sign is. */
INLINE vi16 v_with_sign16(vi16 size, vi16 sign) { return (size ^ sign >> 15) - (sign >> 15); }
#endif

#ifndef v_join_halves
/* Each word has the low half of the first's, and the high half of the second's. */
INLINE vi16 v_join_halves(vu32 low, vu32 high) { return (vi16)((low & 0xFFFF) | (high & 0xFFFF0000)); }
#endif

#ifndef v_shift_right16
/* Counts may pass 15. */
INLINE vu16 v_shift_right16(vu16 a, vu16 count) {
#ifdef v_shift_right
    vu32 low = v_shift_right((vu32)a & 0xFFFF, (vi32)count & 0xFFFF);
    return (vu16)v_join_halves(low, v_shift_right((vu32)a, (vi32)((vu32)count >> 16)));
#else
    UNROLLED for (int bit = 0; bit < 4; bit++) a =
        (vu16)v_select16((vi16)(count << (15 - bit)) >> 15, (vi16)(a >> (1 << bit)), (vi16)a);
    return a & (vu16)(count >> 4 == 0);
#endif
}
#endif

#ifndef v_select_above16
INLINE vi16 v_select_above16(vi16 x, vi16 limit, vi16 yes, vi16 no) { return v_select16(x > limit, yes, no); }

/* Lanes whose `bits` lack that bit get the other value. */
INLINE vi16 v_keep_where_bit16(vi16 x, vi16 bits, int bit, int other) {
    return v_select16((vi16)((vu16)bits << (15 - bit)) >> 15, x, v_splat16(other));
}
#endif

/* The halves of one of the two vectors, as words. */
INLINE vi32 v_widen(vi16 halves, const int which) { return v_zip(halves, halves, which) >> 16; }
INLINE vi32 v_widen_unsigned(vu16 halves, const int which) { return v_zip((vi16)halves, (vi16){0}, which); }
