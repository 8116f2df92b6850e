/* Drawing a token from logits, for Python's sampler and for C's. docs/generation.md specifies it. */
#include "../tier.h"

#define BUCKET_BITS 10
#define SAMPLE_STRIDE 32

/* In rising order of id. */
typedef struct {
    const int32_t *values, *ids; /* null ids count from 0 */
    int64_t count;
} candidates;

/* Keeps all that is above `least`, and the first `ties` that equal it. */
typedef struct {
    int32_t least;
    int64_t ties;
} cut;

/* The cut that keeps the fewest of the largest values, such that their number, or their sum, reaches `needed`. Each
 * round narrows the range to one bucket, and leaves that bucket's values in `room`. */
INLINE cut find_cut(const int32_t *values, int64_t count, int64_t needed, const bool by_sum, int32_t *room) {
    for (;; values = room) {
        int32_t low = INT32_MAX, high = INT32_MIN;
        for (int64_t i = 0; i < count; i++) {
            low = values[i] < low ? values[i] : low;
            high = values[i] > high ? values[i] : high;
        }
        if (low == high) return (cut){low, by_sum ? ceil_div(needed, max64(low, 1)) : needed};
        const uint32_t range = (uint32_t)high - (uint32_t)low;
        const int shift = (int)max64(bit_length(range) - BUCKET_BITS, 0);
        int64_t shares[1 << BUCKET_BITS] = {0};
        for (int64_t i = 0; i < count; i++)
            shares[((uint32_t)values[i] - (uint32_t)low) >> shift] += by_sum ? values[i] : 1;
        uint32_t bucket = range >> shift;
        for (; bucket && shares[bucket] < needed; bucket--) needed -= shares[bucket];
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            const int32_t value = values[i];
            room[kept] = value;
            kept += ((uint32_t)value - (uint32_t)low) >> shift == bucket;
        }
        count = kept;
    }
}

/* The outputs may be the inputs. */
static candidates apply_cut(candidates from, cut where, int32_t *values, int32_t *ids) {
    int64_t count = 0;
    for (int64_t i = 0; i < from.count; i++) {
        const int32_t value = from.values[i];
        values[count] = value;
        ids[count] = from.ids ? from.ids[i] : (int32_t)i;
        count += value > where.least;
        if (__builtin_expect(value == where.least, 0)) count += where.ties-- > 0;
    }
    return (candidates){values, ids, count};
}

static candidates keep_top_k(candidates all, int64_t top_k, int32_t *values, int32_t *ids, int32_t *room) {
    const int64_t samples = all.count / SAMPLE_STRIDE;
    if (samples >= 4 * top_k) { /* what is below a sample's top k is below everyone's too */
        for (int64_t i = 0; i < samples; i++) room[i] = all.values[i * SAMPLE_STRIDE];
        all = apply_cut(all, (cut){find_cut(room, samples, top_k, false, room).least, all.count}, values, ids);
    }
    return apply_cut(all, find_cut(all.values, all.count, top_k, false, room), values, ids);
}

static candidates keep_likely(candidates all, int64_t total, const intattn_draw_rule *rule, int32_t *weights,
                              int32_t *ids, int32_t *room) {
    const int64_t needed = (int64_t)(((unsigned __int128)total * rule->top_p + (1 << 30) - 1) >> 30);
    /* Weights below this floor sum to no more than top-p leaves out. */
    const int64_t floor = min64((total - needed) / all.count, 1 << 30);
    all = apply_cut(all, (cut){(int32_t)max64(floor, rule->min_weight) - 1, 0}, weights, ids);
    if (needed == total) return all;
    return apply_cut(all, find_cut(weights, all.count, max64(needed, 1), true, room), weights, ids);
}

static int64_t sum_of(const int32_t *weights, int64_t count) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (uint32_t)weights[i];
    return (int64_t)sum;
}

/* The first whose running sum passes the share bits / 2^64 of the total. */
static int64_t pick(candidates from, int64_t total, uint64_t bits) {
    int64_t target = (int64_t)((unsigned __int128)bits * (uint64_t)total >> 64), at = 0;
    for (int64_t run; at + 64 < from.count && (run = sum_of(from.values + at, 64)) <= target; at += 64) target -= run;
    for (; at + 1 < from.count && from.values[at] <= target; at++) target -= from.values[at];
    return from.ids ? from.ids[at] : at;
}

int64_t intattn_choose(const intattn_tier *tier, const int32_t *logits, int64_t length, const intattn_draw_rule *rule,
                       uint64_t bits, int32_t *scratch) {
    const int64_t padded = round_up(length, 32);
    int32_t *kept_logits = scratch, *ids = scratch + padded, *weights = scratch + 2 * padded;
    candidates left = {logits, NULL, length};
    if (rule->top_k && rule->top_k < length) left = keep_top_k(left, rule->top_k, kept_logits, ids, weights);
    int64_t total = tier->token_weights(left.values, left.count, rule->scale, weights);
    left.values = weights;
    if (rule->top_p < 1 << 30 || rule->min_weight) {
        left = keep_likely(left, total, rule, weights, ids, kept_logits);
        total = sum_of(weights, left.count);
    }
    return pick(left, total, bits);
}

int64_t intattn_token_weights(const intattn_tier *tier, const int32_t *logits, int64_t length, scale unit,
                              int32_t *weights) {
    return tier->token_weights(logits, length, unit, weights);
}
