/* cap * tanh(logit / cap), by quadratic interpolation. */
#pragma once
#include "../../simd/transpose.h"
#include "../base.h"

typedef struct {
    int64_t reach, inverse;
    int drop;
} softcap_plan;

INLINE softcap_plan plan_softcap(int64_t cap) {
    int64_t reach = 12 * cap; /* where the table ends */
    int drop = (int)max64(bit_length(reach) - 32, 0);
    return (softcap_plan){.reach = reach, .inverse = (12ll << 56) / (reach >> drop), .drop = drop};
}

INLINE int64_t softcap(int64_t logit, softcap_plan plan) {
    int64_t size = min64((int64_t)magnitude(logit), plan.reach);
    int64_t short_size = size >> plan.drop;
    int64_t x = short_size * plan.inverse >> 32; /* size / cap in Q24 */
    int64_t fraction = x & 0x3FFFF;
    const int32_t *at = SOFTCAP_TABLE + (x >> 18);
    int64_t slope = at[1] - at[0];
    int64_t bend = at[2] - at[1] - slope;
    int64_t bent_slope = slope + ((fraction - (1 << 18)) * bend >> 19);
    int64_t loss_q30 = at[0] + (fraction * bent_slope >> 18);
    int64_t lost = shift_left(short_size * loss_q30 >> 30, plan.drop);
    return with_sign(size - lost, logit);
}

/* Guard: the table's end fits 32 bits, as it does for any cap up to 60,000 nats in attention. */
INLINE bool softcap_fits_lanes(softcap_plan plan) { return !plan.drop; }

INLINE vu32 v_capped_size(vi32 logit, vi32 reach) { return (vu32)v_min((vi32)v_abs(logit) & INT32_MAX, reach); }

/* In place, for a whole number of vectors. Each multiply keeps its high half, so its factors are shifted to suit. */
static void softcap_in_lanes(int32_t *logits, int64_t length, softcap_plan plan) {
    enum { RUN = 128 }; /* the places of a run go through memory, from where scalar loads take them */
    const vi32 reach = v_splat((int32_t)min64(plan.reach, INT32_MAX));
    const vu32 inverse_low = (vu32){0} + (uint32_t)plan.inverse;
    const uint32_t inverse_high = (uint32_t)(plan.inverse >> 32);
    for (int64_t start = 0; start < length; start += RUN, logits += RUN) {
        const int64_t count = min64(length - start, RUN);
        uint32_t places[RUN];
        for (int64_t i = 0; i < count; i += LANES) {
            vu32 size = v_capped_size(v_load(logits + i), reach);
            v_store(places + i, (vi32)(size * inverse_high + v_mul_high(size, inverse_low)));
        }
        for (int64_t i = 0; i < count; i += LANES) {
            vi32 at[4], logit = v_load(logits + i);
            const char *entries[LANES];
            EACH_LANE(lane) {
                uint32_t place = places[i + lane];
                __asm__("" : "+r"(place)); /* or the addresses are made in lanes, and fetched back one by one */
                entries[lane] = (const char *)(SOFTCAP_TABLE + (place >> 18));
            }
            v_load_fours(at, entries, 0); /* which beats three gathers */
            vu32 x = (vu32)v_load(places + i), size = v_capped_size(logit, reach);
            vi32 slope = at[1] - at[0];
            vi32 bend = at[2] - at[1] - slope;
            vi32 fraction_less_one = (vi32)(x << 13 | 0x80000000);
            vu32 bent_slope = (vu32)(slope + v_mul_high_signed(fraction_less_one, bend));
            vu32 loss_q30 = (vu32)at[0] + v_mul_high(x << 14, bent_slope);
            v_store(logits + i, v_with_sign(size - v_mul_high(size, loss_q30 << 2), logit));
        }
    }
}
