/* From a row's dot products to int32 logits: the general form, in 64 bits. lane_scores.h has the fast one. */
#pragma once
#include "../floats.h"
#include "../rows/score.h"
#include "../rows/softcap.h"
#include "../rows/exponentials.h"
#include "visibility.h"

#define LOGIT_LIMIT_BITS 36

typedef struct {
    int64_t best; /* the row's largest logit */
    int32_t best_lane; /* the same, as the int32 logits have it */
    int32_t top; /* see value_steps */
    bool any; /* false for a row that needs no weights */
    bool in_lanes; /* it took the form of lane_scores.h */
} logit_summary;

/* 64-bit numbers, as two halves. */
typedef struct {
    vu32 low, high;
} long_lanes;

INLINE vi32 v_long_length(long_lanes x) {
    return v_select(x.high != 0, 32 + v_bit_length(x.high), v_bit_length(x.low));
}

INLINE int32_t *dots_of(const tile *t, int product, int r) { return t->dots + (product * t->rows + r) * t->stride; }
INLINE int64_t padded_keys(const tile *t) { return (t->blocks * BLOCK + 2 * LANES - 1) & -(2 * LANES); }
INLINE int64_t position_of(const tile *t, int64_t key) { return t->position[key / BLOCK] * BLOCK + key % BLOCK; }

/* Of all the keys in the tile's blocks, in an array laid out like the steps. */
static int32_t largest_in_tile(const tile *t, const int32_t *by_slot) {
    vi32 largest = {0};
    for (int64_t b = 0; b < t->blocks; b++) {
        const int32_t *block = by_slot + t->group[b] * BLOCK;
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) largest = v_max(largest, v_load(block + i));
    }
    return v_largest(largest);
}

/* Of those that the row sees, in the bits that are `kept`. */
static int32_t largest_seen(const tile *t, int r, const int32_t *by_slot, int32_t kept) {
    vi32 largest = {0};
    for (int64_t j = 0; j < t->blocks * BLOCK; j += LANES) {
        vi32 visible = v_mask_of(seen_by(t, r)[(uint64_t)j / BLOCK] >> j % BLOCK);
        largest = v_max(largest, v_load(steps_at(by_slot, t->group, j)) & kept & visible);
    }
    return v_largest(largest);
}

/* The largest step among the keys that a row sees. It is 0 if it sees none, or is refused. */
static int32_t coarsest_seen(const tile *t, int r) {
    const int32_t coarsest = largest_seen(t, r, t->keys.steps, ~0);
    if (coarsest < BAD_VALUE) return coarsest;
    refuse(t->call->status, coarsest >= BAD_KEY ? INTATTN_KEY_NOT_FINITE : INTATTN_VALUE_NOT_FINITE);
    return 0;
}

INLINE bool is_out_of_range(const tile *t, int64_t best) {
    return magnitude(best) >> (LOGIT_LIMIT_BITS - 1 + logit_bits(is_wide(t)));
}

/* What a query's code gives one plane of a wide key: its high piece meets all three, and its low piece the top one. */
INLINE int64_t wide_factor(int32_t code, int plane) {
    return plane == 2 ? code * 256ll : shift_left((code + 128) >> 8, 8 * plane);
}

/* The scalar form of the three kinds of dot product. */
static int64_t dot_with_key(const tile *t, int r, int64_t key) {
    const uint8_t *panel = t->keys.codes + t->group[key / BLOCK] * t->keys.group_bytes;
    const int32_t *q = t->query + r * t->keys.width;
    q31_sum sum = {0, 0};
    for (int64_t d = 0; d < t->call->store->head_dim && t->ratios; d++)
        q31_add(&sum, q[d] * code_at(panel, key % BLOCK, d, CODE_FLIP), t->ratios[d]);
    if (t->ratios) return q31_round(sum);
    for (int plane = 0; plane < t->keys.planes; plane++, panel += t->keys.plane_bytes) {
        for (int64_t d = 0; d < t->keys.width; d++) {
            int64_t factor = is_wide(t) ? wide_factor(q[d], plane) : q[d];
            sum.whole += factor * code_at(panel, key % BLOCK, d, CODE_FLIP);
        }
    }
    return sum.whole;
}

static void gather_dots(const tile *t, int r, int64_t *restrict out) {
    const int32_t *dots = dots_of(t, 0, r);
    int64_t length = t->blocks * BLOCK, next = t->rows * t->stride;
    if (!t->fast_scores)
        for (int64_t j = 0; j < length; j++) out[j] = dot_with_key(t, r, j);
    else if (!is_wide(t))
        for (int64_t j = 0; j < length; j++) out[j] = dots[j];
    else
        for (int64_t j = 0; j < length; j++)
            out[j] = dots[j] + shift_left((int64_t)dots[next + j] + dots[3 * next + j], 8) +
                     shift_left(dots[2 * next + j], 16);
}

/* floor(dot * both steps), saturated, for dot products with `extra_bits` after the point. `shifts_right` promises that
 * no key which matters needs a left shift. */
static void apply_steps(const tile *t, int r, int64_t *restrict x, int extra_bits, bool shifts_right) {
    bool wide = is_wide(t);
    int bits = logit_bits(wide), exponent = t->of.exponent[r] - extra_bits, base = STEP_BIAS - exponent - bits,
        mantissa = t->of.mantissa[r];
    for (int64_t b = 0; b < t->blocks; b++, x += BLOCK) {
        const int32_t *restrict steps = t->keys.steps + t->group[b] * BLOCK;
        if (extra_bits) {
            IN_LANES for (int i = 0; i < BLOCK; i++) x[i] *= step_mantissa(steps[i]) * mantissa;
        } else if (!wide) {
            IN_LANES for (int i = 0; i < BLOCK; i++) {
                x[i] = (int64_t)(int32_t)x[i] * (step_mantissa(steps[i]) * mantissa);
            }
        }
        if (shifts_right) {
            IN_LANES for (int i = 0; i < BLOCK; i++) {
                uint32_t shift = (uint32_t)(base - (steps[i] >> 16));
                uint64_t sign = -(uint64_t)(x[i] < 0); /* AVX2 has no arithmetic shift of this width */
                x[i] = (int64_t)((((uint64_t)x[i] ^ sign) >> (uint64_t)(shift < 63 ? shift : 63)) ^ sign);
            }
            continue;
        }
        for (int i = 0; i < BLOCK; i++) {
            int64_t shift = min64(step_exponent(steps[i]) + exponent + bits, LOGIT_LIMIT_BITS + bits);
            int64_t bound = 1ll << (LOGIT_LIMIT_BITS + bits - max64(shift, 0));
            x[i] = shift <= 0 ? floor_shift(x[i], -shift) : shift_left(clamp64(x[i], -bound, bound), shift);
        }
    }
}

/* From Q24 nats, whose magnitude is cut to 2^24 nats, rounding toward zero. */
INLINE int64_t nats_to_logit(int64_t nats, bool wide) {
    int64_t size = min64((int64_t)magnitude(nats), HIDING_GAP);
    int64_t doublings = (size >> 16) * LOG2E_Q30 + ((size & 0xFFFF) * LOG2E_Q30 >> 16); /* Q38 */
    return with_sign(doublings >> (38 - logit_bits(wide)), nats);
}

/* The same for a float32 bias, without branches so that it runs in lanes. Right for keys that are seen, whose bias
 * is below 2^37 and within the hiding gap of the largest. */
INLINE int64_t penalty_of(uint32_t bits, int64_t largest, int shift) {
    uint32_t field = bits >> 23 & 255, drop = 163 - (field ? field : 1);
    uint64_t significand = (bits & 0x7FFFFF) | (field ? 0x800000 : 0), sign = (uint64_t)((int32_t)bits >> 31);
    uint64_t size = ((significand << 38 >> (uint64_t)(drop < 63 ? drop : 63)) + 1) >> 1;
    uint64_t gap = (uint64_t)largest - ((size ^ sign) - sign);
    return (int64_t)(((gap >> 16 & UINT32_MAX) * LOG2E_Q30 + ((gap & 0xFFFF) * LOG2E_Q30 >> 16)) >> shift);
}

static void add_biases(const tile *t, const tile_row *row, int64_t *restrict x) {
    intattn_dtype dtype = t->call->request->mask.dtype;
    bool wide = is_wide(t);
    int64_t largest = row->largest_bias;
    for (int64_t b = 0; b < t->blocks; b++, x += BLOCK) {
        int64_t first = t->position[b] * BLOCK, count = min64(row->end_key - first, BLOCK);
        if (dtype == INTATTN_FLOAT32 && count == BLOCK) {
            const uint32_t *restrict bits = (const uint32_t *)row->mask + first;
            IN_LANES for (int i = 0; i < BLOCK; i++) x[i] -= penalty_of(bits[i], largest, 38 - logit_bits(wide));
            continue;
        }
        for (int64_t i = 0; i < count; i++)
            x[i] += nats_to_logit(to_q24(unpack_float(row->mask, first + i, dtype)) - largest, wide);
    }
}

/* Raw or capped scores in Q24 nats, for hidden keys too. */
static void report_scores(const tile *t, const tile_row *row, const int64_t *logits) {
    int64_t *out = t->call->scores + index_of(t, row) * t->call->score_stride;
    for (int64_t j = 0; j < t->span->keys; j++) {
        int64_t lifted = shift_left(logits[j], 24 - logit_bits(is_wide(t)));
        bool bad = *steps_at(t->keys.steps, t->group, j) >= BAD_KEY;
        int64_t nats = (lifted >> 31) * LN2_Q31 + ((lifted & INT32_MAX) * LN2_Q31 >> 31);
        out[j] = bad ? INT64_MIN : nats;
    }
}

/* Applies the softcap and the biases, and sends hidden keys far down. Returns the best logit. */
INLINE int64_t cap_and_mask(const tile *t, int r, int64_t *restrict x, intattn_scores reported) {
    const tile_row *row = &t->row[r];
    int64_t length = t->blocks * BLOCK, hidden = INT64_MIN / 2, best = hidden;
    if (reported == INTATTN_SCORES_RAW) report_scores(t, row, x);
    if (t->call->softcap) {
        softcap_plan plan = plan_softcap(t->call->softcap);
        for (int64_t j = 0; j < length; j++) x[j] = softcap(x[j], plan);
    }
    if (reported == INTATTN_SCORES_CAPPED) report_scores(t, row, x);
    if (row->biased) add_biases(t, row, x);

    for (int64_t b = 0; b < t->blocks; b++) {
        for (uint32_t unseen = seen_by(t, r)[b] ^ 0xFFFF; unseen; unseen &= unseen - 1)
            x[b * BLOCK + __builtin_ctz(unseen)] = hidden;
    }
    for (int64_t j = 0; j < length; j++) best = max64(best, x[j]);
    return best;
}

/* From the dot products in `x`, which become the 64-bit logits. */
static logit_summary general_logits(const tile *t, int r, int32_t coarsest, int extra_bits, intattn_scores reported,
                                    int64_t *restrict x, int32_t *restrict out) {
    int bits = logit_bits(is_wide(t));
    int64_t length = t->blocks * BLOCK, far = FAR << bits;
    bool shifts_right = !reported && step_exponent(coarsest) + t->of.exponent[r] - extra_bits + bits <= 0;
    apply_steps(t, r, x, extra_bits, shifts_right);
    int64_t best = cap_and_mask(t, r, x, reported);
    for (int64_t j = 0; j < length; j++) out[j] = (int32_t)max64(x[j] - best, -far);
    for (int64_t j = length; j < padded_keys(t); j++) out[j] = (int32_t)-far;
    vi32 top = v_splat(INT32_MIN);
    for (int64_t j = 0; j < length; j += LANES) {
        vi32 exponent = v_load(steps_at(t->values.steps, t->group, j)) >> 16;
        vi32 whole_gap = -v_load(out + j) >> bits;
        top = v_max(top, exponent - whole_gap);
    }
    return (logit_summary){.best = best, .best_lane = 0, .top = v_largest(top), .any = coarsest != 0};
}

/* The sum of the exponentials, the sink's included. Its gap is negative where it beats every key. */
static scale denominator(const tile *t, const tile_row *row, int64_t best, int64_t total) {
    const double *sinks = t->call->request->sinks;
    unpacked sink = sinks ? unpack_float(sinks, row->head, INTATTN_FLOAT64) : (unpacked){0, 0, false};
    if (!sink.finite) return make_scale(total, 0);
    int64_t gap = best - nats_to_logit(to_q24(sink) - row->largest_bias, is_wide(t));
    int64_t whole = gap >> logit_bits(is_wide(t)), lift = clamp64(-whole, 0, FAR);
    int64_t sink_share = floor_shift(exp_mantissa(gap, is_wide(t)), max64(whole, 0));
    return make_scale(floor_shift(total, lift) + sink_share, (int)lift);
}

/* In Q60. `share` is one over the denominator. */
INLINE int64_t probability(int64_t gap, scale share, bool wide) {
    return rnd_shift(exp_mantissa(gap, wide) * share.mantissa, (gap >> logit_bits(wide)) - share.exponent - 60);
}
