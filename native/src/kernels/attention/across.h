/* Many short rows at once, one in each lane: `channels[d]` holds element d of all of them. Peaks, scales and rotations
 * then need no sums or shuffles across lanes. Widths are multiples of 16. */
#pragma once
#include "../../simd/transpose.h"
#include "../rows/rotate.h"

/* A batch of rows is a few *sets* of LANES each. The spare lanes of the last set repeat its first. */
#define MAX_SETS (MAX_HEAD_BATCH / LANES)
#define FILL_LAST_SET(array, count)                                                                                    \
    for (int spare = count; spare % LANES; spare++) (array)[spare] = (array)[spare - spare % LANES]
#define EACH_CHANNEL(x, channels, width)                                                                               \
    for (vi32 *four = channels, *end = four + (width); four < end; four += 4)                                          \
    UNROLLED for (vi32 *x = four; x != four + 4; x++)

INLINE int sets_of(int rows) { return (rows + LANES - 1) / LANES; }
INLINE vi32 v_size_of(vi32 word, const bool floats) { return floats ? word & INT32_MAX : (vi32)v_abs(word); }

/* Reads LANES rows of `dim` words, with zeros up to `width`. Returns their peaks. */
INLINE vi32 load_across(vi32 *restrict channels, const char *const *rows, int64_t dim, int64_t width,
                        const bool floats) {
    const char *from[LANES]; /* a copy, which the stores cannot alias */
    EACH_LANE(i) from[i] = rows[i];
    vi32 peaks = {0}, v[4];
    int64_t d = 0;
    for (; d + 4 <= dim; d += 4) {
        v_load_fours(v, from, 4 * d);
        UNROLLED for (int i = 0; i < 4; i++) channels[d + i] = v[i];
        vi32 first = v_max(v_size_of(v[0], floats), v_size_of(v[1], floats));
        peaks = v_max(peaks, v_max(first, v_max(v_size_of(v[2], floats), v_size_of(v[3], floats))));
    }
    for (; d < width; d++) {
        int32_t words[LANES] = {0};
        for (int i = 0; d < dim && i < LANES; i++) memcpy(&words[i], rows[i] + 4 * d, 4);
        channels[d] = v_load(words);
        peaks = v_max(peaks, v_size_of(channels[d], floats));
    }
    return peaks;
}

__attribute__((noinline)) static vi32 load_floats_across(vi32 *channels, const char *const *rows, int64_t dim,
                                                         int64_t width) {
    return load_across(channels, rows, dim, width, true);
}

__attribute__((noinline)) static vi32 load_codes_across(vi32 *channels, const char *const *rows, int64_t dim,
                                                        int64_t width) {
    return load_across(channels, rows, dim, width, false);
}

/* The reverse. The first row is written last, so spare lanes may name it. */
static void store_across(char *const *rows, const vi32 *restrict channels, int64_t dim) {
    char *to[LANES];
    EACH_LANE(i) to[i] = rows[i];
    int64_t d = 0;
    for (; d + LANES <= dim; d += LANES) {
        vi32 v[LANES];
        EACH_LANE(i) v[i] = channels[d + i];
        v_transpose(v);
        EACH_LANE(i) v_store(to[LANES - 1 - i] + 4 * d, v[LANES - 1 - i]);
    }
    for (; d < dim; d++) {
        for (int i = LANES - 1; i >= 0; i--) memcpy(rows[i] + 4 * d, (const int32_t *)&channels[d] + i, 4);
    }
}

/* To the first `count` of some rows that lie `stride` bytes apart. */
static void store_rows_across(void *first, int64_t stride, int count, const vi32 *channels, int64_t dim) {
    char *rows[LANES];
    EACH_LANE(i) rows[i] = (char *)first + (i < count ? i * stride : 0);
    store_across(rows, channels, dim);
}

/* ---- Landing ---- */

/* Each lane's peak is lifted to 32 bits, and its mantissa doubled if need be, so that their product has 63. One
 * shift then serves every lane. */
typedef struct {
    vi32 lift;
    vu32 mantissa;
    vi32 length; /* of the plain product, in bits */
    vu32 leading_bits; /* its first 31 */
} landing;

INLINE landing plan_lifted(vu32 lifted_peaks, vi32 lift, vi32 mantissas) {
    vi32 short_by_one = (vi32)v_mul_high(lifted_peaks, (vu32)mantissas) < 1 << 30; /* -1 where true */
    vu32 mantissa = (vu32)mantissas + (vu32)(mantissas & short_by_one);
    return (landing){lift, mantissa, 63 - lift + short_by_one, v_mul_high(lifted_peaks, mantissa)};
}

INLINE landing plan_landing(vi32 peaks, vi32 mantissas) {
    vu32 peak = (vu32)v_max(peaks, v_splat(1));
    vi32 lift = v_leading_zeros(peak);
    return plan_lifted(v_shift_left(peak, lift), lift, mantissas);
}

/* A lifted magnitude, on the grid where the peak has `bits` bits. */
INLINE vu32 v_land(vu32 lifted, vu32 mantissa, int bits) {
    return v_shift_right(v_mul_high(lifted, mantissa) + (1u << (30 - bits)), v_splat(31 - bits));
}

/* ---- Rotation: rotate.h's first, as two passes of up to three stages ---- */

INLINE vi32 v_largest_size(const vi32 *v, const int count, vi32 so_far) {
    vi32 largest = (vi32)v_abs(v[0]);
    UNROLLED for (int i = 1; i < count; i++) largest = v_max(largest, (vi32)v_abs(v[i]));
    return v_max(so_far, largest);
}

static vi32 peaks_across(const vi32 *channels, int64_t dim) {
    vi32 peaks = {0};
    for (int64_t d = 0; d < dim; d++) peaks = v_largest_size(channels + d, 1, peaks);
    return peaks;
}

/* Between the channels of each eight. Unrolled over the signs' period, so that they cost nothing. */
INLINE vi32 near_stages(vi32 *channels, int64_t width, const bool inverse) {
    vi32 peaks = {0};
    for (int64_t start = 0; start < width; start += 64) {
        UNROLLED for (int first = 0; first < 64; first += 8) {
            if (first % BLOCK == 0 && start + first >= width) break;
            vi32 v[8], *x = channels + start + first;
            UNROLLED for (int i = 0; i < 8; i++) v[i] = !inverse && ROTATION_FLIPS[first + i] ? -x[i] : x[i];
            butterflies(v, 8);
            UNROLLED for (int i = 0; i < 8; i++) x[i] = inverse && ROTATION_FLIPS[first + i] ? -v[i] : v[i];
            peaks = v_largest_size(v, 8, peaks);
        }
    }
    return peaks;
}

/* Between the `eights` eights of each block. */
INLINE vi32 far_stages_of(vi32 *channels, int64_t width, const int eights) {
    vi32 peaks = {0};
    for (vi32 *block = channels; block < channels + width; block += 8 * eights) {
        IN_LANES for (vi32 *x = block; x < block + 8; x++) {
            vi32 v[8];
            UNROLLED for (int i = 0; i < eights; i++) v[i] = x[8 * i];
            butterflies(v, eights);
            UNROLLED for (int i = 0; i < eights; i++) x[8 * i] = v[i];
            peaks = v_largest_size(v, eights, peaks);
        }
    }
    return peaks;
}

INLINE vi32 far_stages(vi32 *channels, int64_t width) {
    if (hadamard_size(width) == 64) return far_stages_of(channels, width, 8);
    return hadamard_size(width) == 32 ? far_stages_of(channels, width, 4) : far_stages_of(channels, width, 2);
}

/* Both return the new peaks. */
__attribute__((noinline)) static vi32 spread_across(vi32 *channels, int64_t width) {
    near_stages(channels, width, false);
    return far_stages(channels, width);
}

__attribute__((noinline)) static vi32 unspread_across(vi32 *channels, int64_t width) {
    far_stages(channels, width);
    return near_stages(channels, width, true);
}
