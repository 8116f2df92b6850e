/* From the bands' summaries to each row's denominator, and to the unit in which its bands are added up. */
#pragma once
#include "fine_rows.h"

#define MASS_LIFT 11 /* so that a million bands that round down lose little */

/* Just under 2^29 / x, for x of 15 bits: a line, then two of Newton's steps. It gains the exponential's 256 / 255. */
INLINE vi32 v_reciprocal(vu32 x) {
    vu32 estimate = 46261 - (x * 30840 >> 15);
    UNROLLED for (int step = 0; step < 2; step++) estimate = estimate * (((1u << 30) - x * estimate) >> 14) >> 15;
    return (vi32)(estimate + (estimate >> 8));
}

INLINE void add_long(long_lanes *sum, vu32 terms) {
    sum->low += terms;
    sum->high -= (vu32)(sum->low < terms);
}

/* Returns how many doublings each total lost, where its sink beats every key. */
static vi32 add_sinks(const tile *t, int first, vi32 best, long_lanes *totals) {
    vi32 lifts = {0};
    for (int i = 0; i < min64(t->rows - first, LANES); i++) {
        const tile_row *row = &t->row[first + i];
        const unpacked sink = unpack_float(t->call->request->sinks, row->head, INTATTN_FLOAT64);
        if (!sink.finite) continue;
        const int64_t gap =
            best[i] - ((nats_to_logit(to_q24(sink) - row->largest_bias, false) - row->logit_offset) >> 6);
        const int64_t whole = gap >> SHORT_LOGIT_BITS, lift = clamp64(-whole, 0, FAR);
        const int64_t total = floor_shift((int64_t)totals->high[i] << 32 | totals->low[i], lift) +
                              floor_shift(BYTE_EXP_TABLE[gap & 63] << (MASS_LIFT - 2), max64(whole, 0));
        totals->low[i] = (uint32_t)total;
        totals->high[i] = (uint32_t)(total >> 32);
        lifts[i] = (int32_t)lift;
    }
    return lifts;
}

static void find_totals(tile *t, int first) {
    const vi32 best = (v_largest_summary(t, BEST, first) + 63) & -64,
               top = (v_largest_summary(t, TOP, first) + 63) & -64;
    long_lanes total = {0}, bound = {0};
    for (int64_t band = 0; band < bands_of(t); band++) {
        const vu32 mass = (vu32)v_load(summary_of(t, band, MASS) + first) << MASS_LIFT;
        add_long(&total, v_shift_right(mass, (best - v_load(summary_of(t, band, BEST) + first)) >> SHORT_LOGIT_BITS));
        add_long(&bound, v_shift_right((vu32)v_splat(1 << 30),
                                       (top - v_load(summary_of(t, band, TOP) + first)) >> SHORT_LOGIT_BITS));
    }
    const vi32 lifts = t->call->request->sinks ? add_sinks(t, first, best, &total) : v_splat(0);
    const vi32 dropped = v_long_length(total) - 15, room = v_max(v_long_length(bound) - 30, v_splat(1));
    const vu32 leading = v_shift_right(total.low, dropped) | v_shift_left(total.high, 32 - dropped) |
                         v_shift_right(total.high, dropped - 32);
    v_store(t->bands.reciprocal + first, v_reciprocal(leading));
    v_store(t->bands.top + first, top);
    v_store(t->bands.room + first, room);
    const int gain = bit_length(hadamard_size(t->values.width)) - 1;
    const vi32 exponent = room - dropped - lifts + ((top - best) >> SHORT_LOGIT_BITS) - gain;
    v_store(t->of.unit_exponent + first, exponent & (best > FLOOR));
}
