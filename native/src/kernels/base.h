/* What the sites share: their counters, and the ways a row changes its grid. */
#pragma once
#include "../simd/halves.h"
#include "../tier.h"

static counter_stripe counters[COUNTER_STRIPES];

static void count_rows(intattn_site site, bool fast, int64_t rows) {
    counter_stripe *own = &counters[current_worker() % COUNTER_STRIPES];
    if (rows) atomic_fetch_add_explicit(&own->rows[site][fast], rows, memory_order_relaxed);
}

/* Counts one row at a site, and says whether it takes the fast path. */
INLINE bool takes_fast_path(intattn_site site, bool guard) {
    count_rows(site, HAS_SIMD && guard, 1);
    return HAS_SIMD && guard;
}

/* The address may lie past the end of the object. */
INLINE void prefetch(const void *base, int64_t bytes) { __builtin_prefetch((const void *)((uintptr_t)base + bytes)); }

/* A store to a line that another core has would hold up all the stores after it. Every CPU with AVX2 takes this. */
INLINE void prefetch_to_write(const void *base, int64_t bytes) {
#if defined __x86_64__ && LANES >= 8
    __asm__("prefetchw (%0)" : : "r"((uintptr_t)base + bytes));
#else
    __builtin_prefetch((const void *)((uintptr_t)base + bytes), 1);
#endif
}

#ifndef FAR_LOCALITY
#define FAR_LOCALITY 2 /* the second cache, which can wait for many more lines at once than the first */
#endif

INLINE void prefetch_far(const void *base, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)base + bytes), 0, FAR_LOCALITY);
}

INLINE bool allows(uint32_t scalar_sites, intattn_site site) { return HAS_SIMD && !(scalar_sites >> site & 1); }

static int64_t peak_of(const int32_t *x, int64_t width) {
    vi32 low = {0}, high = {0};
    int64_t i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES) {
        vi32 v[4];
        UNROLLED for (int j = 0; j < 4; j++) v[j] = v_load(x + i + j * LANES);
        low = v_min(low, v_min(v_min(v[0], v[1]), v_min(v[2], v[3])));
        high = v_max(high, v_max(v_max(v[0], v[1]), v_max(v[2], v[3])));
    }
    for (; i < width; i += LANES) {
        vi32 v = v_load_upto(x + i, width - i);
        low = v_min(low, v);
        high = v_max(high, v);
    }
    /* Magnitudes less one, so that INT32_MIN's fits a lane. */
    return (int64_t)v_largest(v_max(high - 1, ~low)) + 1;
}

/* An exact sum of up to 2^15 terms in all: the wrapped sum and the sum of high halves determine it. */
typedef struct {
    vu32 wrapped, high;
} lane_sum;

INLINE void add_lanes(lane_sum *sum, vu32 terms) {
    sum->wrapped += terms;
    sum->high += terms >> 16;
}

INLINE int64_t joined_sum(uint32_t wrapped, uint32_t high) { return ((int64_t)high << 16) + (wrapped - (high << 16)); }
INLINE int64_t total_of(lane_sum sum) { return joined_sum(v_total((vi32)sum.wrapped), v_total((vi32)sum.high)); }

/* out = rnd(x * factor / 2^shift) */
static void rescale(int32_t *out, const int32_t *x, int64_t width, int32_t factor, int shift) {
    shift = (int)clamp64(shift, 1, 63);
    if (shift > 32) { /* as for most landings: the product's low half cannot matter */
        for (int64_t i = 0; i < width; i += LANES) {
            vi32 v = v_load_upto(x + i, width - i);
            vu32 high = v_mul_high(v_abs(v), (vu32)v_splat(factor)) + (1u << (shift - 33));
            v_store_upto(out + i, v_with_sign((vu32)v_shift_all((vi32)high, shift - 32), v), width - i);
        }
        return;
    }
    for (int64_t i = 0; i < width; i += LANES)
        v_store_upto(out + i, v_mul_rnd(v_load_upto(x + i, width - i), v_splat(factor), shift), width - i);
}

INLINE int landing_shift(int64_t peak, scale unit, int bits) {
    return bit_length(max64(peak, 1) * unit.mantissa) - bits;
}

/* Puts a row on the finest power-of-two grid whose codes stay within 2^bits, with zeros up to `padded`.
 * Returns the grid's exponent. */
INLINE int land_by_peak(int32_t *out, row x, int64_t peak, int64_t width, int64_t padded, int bits) {
    int shift = landing_shift(peak, x.scale, bits);
    rescale(out, x.codes, width, x.scale.mantissa, shift);
    for (int64_t i = width; i < padded; i++) out[i] = 0;
    return x.scale.exponent + shift;
}

static int land(int32_t *out, row x, int64_t width, int64_t padded, int bits) {
    return land_by_peak(out, x, peak_of(x.codes, width), width, padded, bits);
}

/* Codes to their real size in Q16, saturated. They are clamped first, so that the product fits its lane. */
typedef struct {
    int32_t low, high, mantissa, limit;
    int shift;
} q16_map;

INLINE q16_map map_to_q16(scale unit, int32_t limit) {
    int shift = (int)min64(-unit.exponent - 16, 63);
    if (shift < 1) return (q16_map){.low = -1, .high = 1, .mantissa = limit, .limit = limit, .shift = 0};
    int64_t reach = shift + bit_length(limit) < 63 ? ((int64_t)limit << shift) / unit.mantissa + 1 : INT64_MAX;
    return (q16_map){.low = (int32_t)-min64(reach, 1ll << 31),
                     .high = (int32_t)min64(reach, INT32_MAX),
                     .mantissa = unit.mantissa,
                     .limit = limit,
                     .shift = shift};
}

INLINE vi32 v_q16_size(vi32 x, q16_map map) {
    vu32 size = v_abs(v_max(v_min(x, v_splat(map.high)), v_splat(map.low)));
    vu32 scaled = v_mul_shift(size, (vu32)v_splat(map.mantissa), 1ull << map.shift >> 1, map.shift);
    vi32 past_int32 = (vi32)scaled >> 31;
    return v_select(past_int32, v_splat(map.limit), v_min((vi32)scaled, v_splat(map.limit)));
}

static void widen(int32_t *out, const int8_t *codes, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) v_store(out + i, v_load_bytes(codes + i));
    for (; i < width; i++) out[i] = codes[i];
}

static void narrow(int8_t *restrict out, const int32_t *restrict codes, int64_t width) {
    for (int64_t i = 0; i < width; i++) out[i] = (int8_t)codes[i];
}
