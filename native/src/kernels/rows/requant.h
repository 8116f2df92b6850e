/* S3: code = rnd(limit * x / top). The fast forms estimate by a reciprocal that is never too high, and correct by the
 * sign of the remainder. */
#pragma once
#include "../base.h"

static int32_t quantise_one(int64_t x, uint64_t top, int limit) {
    uint64_t size = magnitude(x);
    if (top < 1ull << 50) return (int32_t)with_sign((int64_t)((size * limit + top / 2) / top), x);
    return (int32_t)with_sign((int64_t)(((unsigned __int128)size * limit + top / 2) / top), x);
}

/* For |x| <= top and limit < 2^11. Guard: top < 2^31, so that the remainder fits a signed lane. */
static void quantise(int32_t *out, const int32_t *x, int64_t width, int64_t top, int limit, bool allowed) {
    if (!takes_fast_path(INTATTN_SITE_REQUANT, allowed && top <= INT32_MAX)) {
        for (int64_t i = 0; i < width; i++) out[i] = quantise_one(x[i], top, limit);
        return;
    }
    /* The estimate reads the top 16 bits, and keeps as many bits of fraction as the limit leaves. */
    const int lift = 32 - bit_length(top), fraction = 15 - bit_length(limit);
    const uint32_t short_top = (uint32_t)(top << lift >> 16) + 1;
    const vu16 reciprocal = (vu16)v_splat((int32_t)(((uint32_t)limit << (16 + fraction)) / short_top << 16));
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 v = v_load_upto(x + i, width - i);
        vu32 size = v_abs(v);
        vu32 estimate = (vu32)v_mul_high16((vu16)v_shift_all_left(size, lift), reciprocal);
        vu32 code = (vu32)v_shift_all((vi32)(estimate + (1u << (15 + fraction))), 16 + fraction);
        vi32 remainder = (vi32)(size * (uint32_t)limit - code * (uint32_t)top);
        vi32 too_low = remainder > (int32_t)((top - 1) / 2); /* -1 where true */
        v_store_upto(out + i, v_with_sign(code - (vu32)too_low, v), width - i);
    }
}

INLINE scale requant_scale(scale unit, uint64_t peak, int limit) {
    return peak ? scale_mul(unit, scale_div(make_scale(peak, 0), make_scale(limit, 0))) : unit;
}

static scale requant(int32_t *out, row x, int64_t width, int limit) {
    int64_t peak = peak_of(x.codes, width);
    quantise(out, x.codes, width, max64(peak, 1), limit, true);
    return requant_scale(x.scale, peak, limit);
}

#if HAS_SIMD
/* The estimate reads the top 31 bits. Returns how many codes it wrote. */
static int64_t quantise64(int8_t *out, const int64_t *x, int64_t width, uint64_t top) {
    int drop = (int)max64(bit_length(top) - 31, 0);
    int shift = bit_length(top >> drop) + 19;
    vu64 reciprocal = (vu64){0} + ((uint64_t)127 << shift) / ((top >> drop) + (drop > 0));
    int64_t i = 0;
    for (; i + LANES / 2 <= width; i += LANES / 2) {
        vi64 v = (vi64)v_load(x + i);
        vi64 sign = v < 0;
        vu64 size = (vu64)((v ^ sign) - sign);
        vu64 code = (v_mul_even(size >> drop, reciprocal) + ((uint64_t)1 << shift >> 1)) >> shift;
        vu64 times_low = v_mul_even(code, (vu64){0} + top);
        vu64 times_high = v_mul_even(code, (vu64){0} + (top >> 32));
        vi64 remainder = (vi64)(size * 127 - (times_low + (times_high << 32)));
        vi64 too_low = remainder > (int64_t)((top - 1) / 2);
        vi64 exact_size = (vi64)code - too_low;
        vi64 exact = (exact_size ^ sign) - sign;
        UNROLLED for (int lane = 0; lane < LANES / 2; lane++) out[i + lane] = (int8_t)exact[lane];
    }
    return i;
}
#endif

/* Guard: every magnitude fits a signed lane, which leaves out INT64_MIN. */
static scale requant64(int8_t *out, const int64_t *x, scale unit, int64_t width) {
    int64_t low = 0, high = 0, done = 0;
    for (int64_t i = 0; i < width; i++) {
        low = min64(low, x[i]);
        high = max64(high, x[i]);
    }
    uint64_t peak = magnitude(low) > (uint64_t)high ? magnitude(low) : (uint64_t)high;
    uint64_t top = peak ? peak : 1;
    if (takes_fast_path(INTATTN_SITE_REQUANT, peak <= INT64_MAX)) {
#if HAS_SIMD
        done = quantise64(out, x, width, top);
#endif
    }
    for (; done < width; done++) out[done] = (int8_t)quantise_one(x[done], top, 127);
    return requant_scale(unit, peak, 127);
}
