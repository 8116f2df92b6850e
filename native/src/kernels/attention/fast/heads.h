/* Quantising queries, keys and values in 16-bit lanes. HALVES vectors go together, in zip order: they land along their
 * rows, and are then turned so that each has a lane. */
#pragma once
#include "../../dot.h"
#include "../heads.h"

#define LANDED_BITS 12
#define TURNED (LANES < 8 ? 8 : LANES) /* channels that are transposed and rotated in registers */
#define SHORT_LOGIT_BITS 6 /* after the point, in logits and in the logarithms of steps */
#define LOG_BIAS (1 << 15) /* of a value's stored step */
#define LEAST_LOG -384
#define GREATEST_LOG 400

typedef enum { QUERIES, KEYS, VALUES } head_role;

typedef struct {
    int count;
    int64_t dim, width;
    head_role role;
    const scale *factor; /* null, or what the vectors are multiplied by: signed, and perhaps 0 */
    int32_t
        lone_field; /* with no peak's exponent field this large, it does not matter whether a channel stands alone */
    vi16 *channels; /* [width] */
    vi16 rotated_peaks, landed_peaks, lone, to_codes;
    vi32 unit_mantissa[2], unit_exponent[2]; /* of a landed code; the mantissa has 16 bits */
    head_set set[2]; /* without codes. A value's mantissa is its whole stored step */
} short_heads;

INLINE void start_short_heads(short_heads *h, head_role role, int count, int64_t dim, vi16 *channels) {
    h->count = count;
    h->dim = dim;
    h->width = round_up(dim, BLOCK);
    h->role = role;
    h->factor = NULL;
    h->lone_field = INT32_MAX;
    h->channels = channels;
}

INLINE vi16 v_codes_of(const short_heads *h, int64_t d) { return v_mul_round16(h->channels[d], h->to_codes); }

INLINE void butterflies16(vi16 *v, const int count) {
    UNROLLED for (int distance = 1; distance < count; distance *= 2) {
        UNROLLED for (int i = 0; i < count; i++) {
            if (i & distance) continue;
            vi16 difference = v[i] - v[i + distance];
            v[i] += v[i + distance];
            v[i + distance] = difference;
        }
    }
}

/* ---- Landing ---- */

/* Whole rows of words: float32, or a model's codes. */
typedef struct {
    const char *rows[HALVES];
    _Alignas(64) int32_t shifts[HALVES]; /* for floats, a pair of rows to a word */
} word_rows;

/* For codes, only the length is right. */
INLINE vi32 v_row_peaks(const char *const *rows, int64_t width, const bool floats) {
    vi32 peaks[LANES] = {0};
    for (int64_t d = 0; d < width; d += LANES) {
        EACH_LANE(i) {
            vi32 x = v_load(rows[i] + 4 * d);
            peaks[i] = floats ? v_max(peaks[i], x & INT32_MAX) : peaks[i] | (x ^ x >> 31);
        }
    }
    return v_fold(peaks, true);
}

/* The leading 12 bits on each row's grid. `tops` are the fields of their peaks, plus 4. */
INLINE vi16 v_landed_floats(vu32 first, vu32 second, vu16 tops, vi16 flips) {
    vi16 upper = v_join_halves(first >> 16, second);
    vu16 significands = (vu16)v_join_halves(first >> 8, second << 8) | 0x8000;
    vu16 sizes = v_shift_right16(significands, tops - (((vu16)upper & 0x7FFF) >> 7));
    return v_with_sign16((vi16)sizes, upper ^ flips);
}

INLINE vi16 v_landed_codes(vu32 first, vu32 second, const int32_t *lifts, vi16 flips) {
    vi16 halves = v_join_halves(v_shift_all_left(first, lifts[0]) >> 16, v_shift_all_left(second, lifts[1]));
    return v_mul_round16(halves | 1, (v_splat16(4095) ^ flips) - flips);
}

/* Also applies the rotation's signs, and its three stages within each eight channels. */
INLINE void land_rows(short_heads *h, const word_rows *from, bool finds_lone, const bool floats, const bool full) {
    const int32_t negative = h->factor ? h->factor->mantissa >> 31 : 0;
    const int count = h->count;
    const vi16 quarter = h->landed_peaks >> 2;
    vi16 above = {0}, *channels = h->channels;
    for (int64_t d = 0, width = h->width; d < width; d += TURNED) {
        vi16 v[TURNED];
        UNROLLED for (int part = 0; part < TURNED; part += LANES) {
            const vi16 flips = (vi16)(v_load(ROTATION_FLIPS + (d & 63) + part) ^ negative);
            const int64_t at = 4 * (d + part);
            vi32 pairs[LANES];
            OPAQUE(from); /* or every row's address and shift is copied to the stack */
            EACH_LANE(i) {
                const int r = word_of_half(2 * i);
                pairs[i] = v_splat(0);
                if (!full && r >= count) continue;
                const vu32 a = (vu32)v_load(from->rows[r] + at), b = (vu32)v_load(from->rows[r + 1] + at);
                pairs[i] = (vi32)(floats ? v_landed_floats(a, b, (vu16)v_splat(from->shifts[i]), flips)
                                         : v_landed_codes(a, b, from->shifts + r, flips));
            }
            v_transpose(pairs);
            EACH_LANE(i) v[part + i] = (vi16)pairs[i];
        }
        if (finds_lone) UNROLLED for (int i = 0; i < TURNED; i++) above -= v_abs16(v[i]) > quarter;
        UNROLLED for (int i = 0; i < TURNED; i += 8) butterflies16(v + i, 8);
        UNROLLED for (int i = 0; i < TURNED; i++) channels[d + i] = v[i];
    }
    h->lone = above == 1;
}

INLINE scale size_of_factor(const short_heads *h) {
    return h->factor ? (scale){(int32_t)magnitude(h->factor->mantissa), h->factor->exponent} : power_of_two(0);
}

/* Guard: each row is all zeros, or finite with a peak so large that subnormal numbers land on 0. */
__attribute__((noinline)) static bool land_singles(short_heads *h, word_rows *from, const int32_t *doublings) {
    const scale factor = size_of_factor(h);
    vi32 peaks[2] = {0}, fields[2];
    for (int s = 0; s < sets_of(h->count); s++) peaks[s] = v_row_peaks(from->rows + s * LANES, h->width, true);
    if (!floats_are_usual(peaks, 2)) return false;
    UNROLLED for (int s = 0; s < 2; s++) {
        fields[s] = v_max(peaks[s] >> 23, v_splat(32));
        h->unit_mantissa[s] = v_splat(factor.mantissa >> 15);
        h->unit_exponent[s] = fields[s] + (factor.exponent + 15 - 126 - LANDED_BITS);
        if (doublings) h->unit_exponent[s] += v_load(doublings + s * LANES);
    }
    h->landed_peaks = v_narrow((peaks[0] >> 12 & 2047) | 2048, (peaks[1] >> 12 & 2047) | 2048);
    v_store16(from->shifts, v_narrow(fields[0], fields[1]) + (16 - LANDED_BITS));
    const bool finds_lone =
        h->role == QUERIES && (doublings || v_sign_bits(v_max(fields[0], fields[1]) >= h->lone_field));
    if (HAS_SIMD && h->count == HALVES)
        land_rows(h, from, finds_lone, true, true);
    else
        land_rows(h, from, finds_lone, true, false);
    return true;
}

__attribute__((noinline)) static void land_words(short_heads *h, word_rows *from, const scale *scales) {
    int32_t mantissas[HALVES] = {0}, exponents[HALVES] = {0};
    for (int i = 0; i < h->count; i++) {
        const scale unit = h->factor ? scale_mul(scales[i], size_of_factor(h)) : scales[i];
        mantissas[i] = unit.mantissa >> 15;
        exponents[i] = unit.exponent + 15;
    }
    for (int s = 0; s < 2; s++) {
        vi32 lifts = {0};
        if (s * LANES < h->count) lifts = 31 - v_bit_length((vu32)v_row_peaks(from->rows + s * LANES, h->width, false));
        v_store(from->shifts + s * LANES, lifts);
        h->unit_mantissa[s] = v_load(mantissas + s * LANES);
        h->unit_exponent[s] = v_load(exponents + s * LANES) + (31 - LANDED_BITS) - lifts;
    }
    h->landed_peaks = v_splat16(1 << (LANDED_BITS - 1)); /* a model's stores keep no peaks */
    land_rows(h, from, false, false, false);
}

/* Any floats, as usual singles that land alike. Returns by how many doublings those are too small, or INT32_MIN. */
static int32_t to_usual_singles(int32_t *out, const char *data, intattn_dtype dtype, int64_t dim) {
    const scale unit = read_floats(out, data, dtype, dim);
    if (!unit.mantissa) return INT32_MIN;
    int32_t grid = unit.exponent + 30;
    if (float_bytes(dtype) > 2) { /* their codes were rounded, which could carry into the leading bits */
        grid += 30 - LANDED_BITS;
        for (int64_t d = 0; d < dim; d++) {
            const unpacked x = unpack_float(data, d, dtype);
            const int64_t size = (int64_t)magnitude(x.significand), drop = size ? grid - x.exponent : 0;
            out[d] = (int32_t)with_sign(drop < 0 ? size << -drop : floor_shift(size, drop), x.significand);
        }
    }
    write_singles(out, out, 0, dim);
    return grid;
}

static void land_unusual(short_heads *h, word_rows *from, const char *const *data, intattn_dtype dtype, int32_t *room) {
    int32_t doublings[HALVES] = {0};
    for (int i = 0; i < h->count; i++, room += h->width) {
        from->rows[i] = (const char *)room;
        doublings[i] = to_usual_singles(room, data[i], dtype, h->dim);
        const int64_t kept = doublings[i] == INT32_MIN ? 0 : h->dim;
        memset(room + kept, 0, (h->width - kept) * sizeof *room);
        if (kept) continue;
        h->set[i / LANES].not_finite |= v_iota() == i % LANES;
        doublings[i] = 0;
    }
    for (int i = h->count; i < HALVES; i++) from->rows[i] = from->rows[0];
    land_singles(h, from, doublings);
}

INLINE void pad_row(int32_t *out, const char *data, intattn_dtype dtype, const short_heads *h) {
    for (int64_t d = 0, dim = h->dim, width = h->width; d < width; d += LANES) {
        vi32 words = {0};
        if (d < dim && dtype == INTATTN_BFLOAT16) words = v_load_floats(data, d, dim - d, INTATTN_BFLOAT16);
        if (d < dim && dtype != INTATTN_BFLOAT16) words = v_load_floats(data, d, dim - d, INTATTN_FLOAT32);
        v_store(out + d, words);
    }
}

/* A part, out of four, of the floats that come after these. */
INLINE void prefetch_vectors(const head_vectors *from, int first, const short_heads *h, int part) {
    if (!is_float(from->dtype) || !from->ahead) return;
    const int64_t start = from->ahead, end = start + h->dim * float_bytes(from->dtype);
    for (int i = h->count * part / 4; i < h->count * (part + 1) / 4; i++) {
        for (int64_t at = start; at < end; at += 64) prefetch(from->data[first + i], at);
    }
}

/* Vectors `first` onwards. `room` has a padded row for each. */
static void land_short_heads(short_heads *h, const head_vectors *vectors, int first, int32_t *room) {
    const intattn_dtype dtype = vectors->dtype;
    const char *const *data = vectors->data + first;
    word_rows from;
    h->set[0].not_finite = h->set[1].not_finite = v_splat(0);
    if (dtype != INTATTN_FLOAT16 && dtype != INTATTN_FLOAT64) {
        const bool in_place = dtype != INTATTN_BFLOAT16 && h->dim == h->width;
        if (h->count == HALVES)
            memcpy(from.rows, data, sizeof from.rows);
        else
            EACH_HALF(i) from.rows[i] = data[i < h->count ? i : 0];
        for (int i = 0; !in_place && i < h->count; i++) {
            pad_row(room + i * h->width, data[i], dtype, h);
            from.rows[i] = (const char *)(room + i * h->width);
        }
        for (int i = h->count; !in_place && i < HALVES; i++) from.rows[i] = (const char *)room;
        if (dtype == INTATTN_INT32) land_words(h, &from, vectors->scales + first);
        if (dtype == INTATTN_INT32 || land_singles(h, &from, NULL)) return;
    }
    land_unusual(h, &from, data, dtype, room);
}

/* ---- The rest of the rotation, and the steps ---- */

/* The factor that makes room for these stages is odd, so that ties go both ways. */
INLINE vi16 far_stages16(vi16 *channels, int64_t width, const int eights) {
    vi16 peaks = {0};
    for (vi16 *block = channels; block < channels + width; block += 8 * eights) {
        IN_LANES for (vi16 *x = block; x < block + 8; x++) {
            vi16 v[8], sizes[8];
            UNROLLED for (int i = 0; i < eights; i++) v[i] = v_mul_round16(x[8 * i], v_splat16(32768 / eights - 1));
            butterflies16(v, eights);
            UNROLLED for (int i = 0; i < eights; i++) sizes[i] = v_abs16(x[8 * i] = v[i]);
            UNROLLED for (int i = eights - 1; i > 0; i--) sizes[(i - 1) / 2] = v_max16(sizes[(i - 1) / 2], sizes[i]);
            peaks = v_max16(peaks, sizes[0]);
        }
    }
    return peaks;
}

__attribute__((noinline)) static void finish_rotation(short_heads *h) {
    const int block = hadamard_size(h->width);
    if (block == 64) h->rotated_peaks = far_stages16(h->channels, h->width, 8);
    if (block == 32) h->rotated_peaks = far_stages16(h->channels, h->width, 4);
    if (block == 16) h->rotated_peaks = far_stages16(h->channels, h->width, 2);
}

INLINE vi32 v_by_mantissa(const uint8_t *table, vi32 mantissa) { return (vi32)v_look_up(table, (vu16)mantissa); }

/* Returns the Q15 factors that turn one set's rotated channels into codes. */
INLINE vi32 choose_short_step(short_heads *h, const int s) {
    const bool is_value = h->role == VALUES;
    head_set *set = &h->set[s];
    const vi32 unit = h->unit_mantissa[s], size = v_widen(h->rotated_peaks, s) * unit;
    const vu32 needed = ((vu32)v_max(size, v_splat(1 << 22)) + 126) / 127;
    vi32 shift = 32 - KEY_BITS - v_leading_zeros(needed), mantissa = (vi32)v_shift_right(needed - 1, shift) + 1;
    const vi32 carries = mantissa >> KEY_BITS;
    mantissa -= carries << (KEY_BITS - 1);
    shift += carries;
    const vi32 exponent = h->unit_exponent[s] + shift + (bit_length(hadamard_size(h->width)) - 4);
    const vi32 vanishes = (size == 0) | (exponent < (is_value ? LEAST_LOG - 3 : -EXPONENT_LIMIT));
    const vi32 reciprocal = v_by_mantissa(RECIPROCAL_LOW_BYTES + 16 * is_value, mantissa) |
                            v_by_mantissa(RECIPROCAL_HIGH_BYTES + 16 * is_value, mantissa) << 8;
    vi32 factor = (vi32)(v_shift_right((vu32)(unit * reciprocal), shift + 2) + 1) >> 1;
    if (is_value) {
        factor += (factor & 15) == 0; /* with which ties would be common, and all rise */
        vi32 log = v_min(exponent + 3, v_splat(GREATEST_LOG)) * 64 + v_by_mantissa(STEP_LOGS, mantissa);
        set->mantissa = v_select(vanishes, v_splat(LEAST_LOG * 64), log) + LOG_BIAS;
    } else {
        const vi32 peak = v_widen(h->landed_peaks, s) * unit, drop = 12 + (peak >> 27);
        set->mantissa = v_select(vanishes, v_splat(1), mantissa);
        set->exponent = v_select(vanishes, v_splat(-EXPONENT_LIMIT), v_min(exponent, v_splat(EXPONENT_LIMIT)));
        set->peak = v_pack_step((vi32)v_shift_right((vu32)peak, drop), h->unit_exponent[s] + drop) & ~vanishes;
        set->lone = v_widen(h->lone, s);
    }
    return factor & ~vanishes;
}

__attribute__((noinline)) static void choose_short_steps(short_heads *h) {
    h->to_codes = v_narrow(choose_short_step(h, 0), choose_short_step(h, 1));
}

/* Four channels' codes as the quads of both sets. */
INLINE void v_code_quads(vi32 quads[2], const vi16 codes[4]) {
    const vi16 low = (codes[0] & 255) | (vi16)((vu16)codes[2] << 8),
               high = (codes[1] & 255) | (vi16)((vu16)codes[3] << 8);
    UNROLLED for (int s = 0; s < 2; s++) quads[s] = v_zip(low, high, s);
}
