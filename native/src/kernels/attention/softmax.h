/* The softmax of a tile: from dot products to weights, and the unit of each row's sums. */
#pragma once
#include "precision.h"
#include "../rows/prob_v.h"

INLINE int16_t *weights_of(const tile *t, int piece, int r) { return t->weights + (piece * t->rows + r) * t->stride; }
/* At most one key in eight is heavy, so the list fits where the dot products were. */
INLINE heavy_key *heavy_of(const tile *t, int r) { return (heavy_key *)dots_of(t, 0, r); }

/* What the rows of one `weigh_rows` share. */
typedef struct {
    tile_bounds bounds;
    bool lanes_allowed;
    uint64_t clear; /* a bit for each row that passes every test of its steps, even against the tile's largest */
    uint64_t suspects; /* and for each that the head's largest peaks would make suspect */
    int64_t rows[2]; /* that took the general form, and the fast one */
} weighing;

/* Adds to lane i the lane_sum of wrapped[i] and high[i]. */
INLINE void add_folded(long_lanes *total, const vi32 wrapped[LANES], const vi32 high[LANES]) {
    vu32 low = (vu32)v_fold(wrapped, false), high_halves = (vu32)v_fold(high, false);
    vu32 low_halves = low - (high_halves << 16);
    total->low += low;
    total->high += ((high_halves + (low_halves >> 16)) >> 16) - (vu32)(total->low < low);
}

/* Up to LANES rows on their way, one in each lane. */
typedef struct {
    int first, count;
    uint32_t weighed, in_lanes; /* a bit for each that gets weights; whose logits took the 32-bit form */
    int32_t *amounts; /* [count, length] */
    int64_t length;
    int32_t best[LANES], top[LANES];
    int64_t best_offset[LANES]; /* the true best logit, less that of the lanes */
    long_lanes exponentials, amount_sums;
    vi32 counts; /* of amounts that are not zero */
} row_set;

INLINE bool chooses_rows(const tile *t) { return !is_wide(t) && (t->call->wide_rows || t->call->details.planes); }

static uint64_t clear_rows(const tile *t, int32_t coarsest) {
    uint64_t clear = 0;
    for (int first = 0; coarsest < BAD_VALUE && first < t->rows; first += LANES) {
        vi32 fit = v_logits_fit_lanes(v_load(t->of.exponent + first), coarsest);
        if (chooses_rows(t))
            fit &= ~v_is_noisy(t, v_load(t->of.mantissa + first), v_load(t->of.exponent + first), coarsest);
        clear |= (uint64_t)v_sign_bits(fit) << first;
    }
    return clear;
}

/* For the wide store if there will be one, and else for the residuals. */
static void leave_int8(tile *t, int r) {
    uint8_t *marks = t->call->wide_rows;
    if (marks) marks[index_of(t, &t->row[r])] = true;
    t->row[r].served = t->row[r].fine = !marks;
}

/* The largest step among the keys that a row sees. It is 0 if the row is not to be weighed here: it sees none, is
 * refused, or is left for the wide store. */
static int32_t examine_row(tile *t, int r, const weighing *w, row_scratch *scratch) {
    const attention_call *call = t->call;
    const int32_t coarsest = coarsest_seen(t, r);
    if (!coarsest || !chooses_rows(t)) return coarsest;
    const bool noisy = v_is_noisy(t, v_splat(t->of.mantissa[r]), v_splat(t->of.exponent[r]), coarsest)[0];
    if (noisy || (call->details.floats && w->suspects >> r & 1 && needs_care(t, r, scratch))) leave_int8(t, r);
    return t->row[r].served ? coarsest : 0;
}

/* Any row. A clear one sees some key. */
static logit_summary row_logits(tile *t, int r, bool clear, weighing *w, int32_t *out, row_scratch *scratch) {
    const tile_row *row = &t->row[r];
    const logit_summary none = {0};
    if (!row->served) return none;
    int32_t coarsest = clear ? w->bounds.coarsest : examine_row(t, r, w, scratch);
    if (!row->served || (!coarsest && !t->call->score_kind)) return none;
    bool fit = clear || (w->lanes_allowed && v_logits_fit_lanes(v_splat(t->of.exponent[r]), coarsest)[0]);
    fit &= !row->fine && (!row->biased || row->lane_bias);
    logit_summary summary = fit ? lane_logits(t, r, dots_of(t, 0, r), &w->bounds, out) : none;
    summary.in_lanes = summary.any;
    w->rows[summary.in_lanes]++;
    if (summary.any) return summary;
    if (row->fine)
        fine_dots(t, r, RESIDUAL_BITS, scratch->logits, scratch);
    else
        gather_dots(t, r, scratch->logits);
    summary = general_logits(t, r, coarsest, row->fine ? fine_bits(RESIDUAL_BITS) : 0, t->call->score_kind,
                             scratch->logits, out);
    if (coarsest && is_out_of_range(t, summary.best)) {
        refuse(t->call->status, INTATTN_SCORE_OUT_OF_RANGE);
        return none;
    }
    return summary;
}

/* Plain rows leave their maxima across the lanes, to be folded together. */
__attribute__((noinline)) static void find_logits(tile *t, row_set *set, weighing *w, row_scratch *scratch) {
    vi32 best[LANES], weighted[LANES];
    set->weighed = set->in_lanes = 0;
    for (int i = 0; i < set->count; i++) {
        const int r = set->first + i;
        int32_t *out = set->amounts + i * set->length;
        const bool clear = w->clear >> r & 1 && sees_a_key(t, r);
        if (clear && !t->row[r].biased && !t->call->softcap) {
            maxima found = finish_logits(t, r, dots_of(t, 0, r), out, false, false);
            best[i] = found.best;
            weighted[i] = found.weighted;
            set->best_offset[i] = 0;
            set->weighed |= 1u << i;
            set->in_lanes |= 1u << i;
            w->rows[true]++;
            continue;
        }
        logit_summary found = row_logits(t, r, clear, w, out, scratch);
        best[i] = v_splat(found.best_lane);
        weighted[i] = best[i] + found.top * (1 << logit_bits(false));
        set->best_offset[i] = found.best - found.best_lane;
        set->weighed |= (uint32_t)found.any << i;
        set->in_lanes |= (uint32_t)found.in_lanes << i;
    }
    for (int i = set->count; i < LANES; i++) best[i] = weighted[i] = v_splat(0);
    vi32 largest = v_fold(best, true);
    v_store(set->best, largest);
    v_store(set->top, v_top(largest, v_fold(weighted, true)));
}

/* `auto`'s second test. A row that fails it starts again. */
__attribute__((noinline)) static void measure_suspects(tile *t, row_set *set, weighing *w, row_scratch *scratch) {
    for (uint32_t left = set->weighed; left; left &= left - 1) {
        const int i = __builtin_ctz(left), r = set->first + i;
        if (t->row[r].fine) continue;
        const logit_summary rounded = {.best = set->best[i] + set->best_offset[i], .best_lane = set->best[i]};
        const bool suspect = is_large(rounded) || (w->suspects >> r & 1 && roundings_may_add_up(t, r));
        if (!suspect) continue;
        const bool in_lanes = set->in_lanes >> i & 1;
        int32_t *logits = set->amounts + i * set->length;
        if (!differs_from_residuals(t, r, logits, rounded, in_lanes ? &w->bounds : NULL, scratch)) continue;
        leave_int8(t, r);
        w->rows[in_lanes]--;
        const logit_summary fine = row_logits(t, r, false, w, logits, scratch);
        set->best[i] = fine.best_lane;
        set->best_offset[i] = fine.best - fine.best_lane;
        set->top[i] = fine.top;
        set->weighed ^= (uint32_t)!fine.any << i;
    }
}

/* The caller's rows lie far apart, where nothing else would foresee them. */
INLINE void prefetch_output(const tile *t, int r) {
    const char *data = output_of(t, &t->row[r]);
    for (int64_t at = 0; at < t->values.width * (int64_t)sizeof(int32_t); at += 64) prefetch(data, at);
}

INLINE void exponentiate_rows(const tile *t, row_set *set, const bool wide) {
    enum { EXPONENTIALS = 0, AMOUNTS = 2, COUNT = 4, SUMS };
    set->exponentials = set->amount_sums = (long_lanes){0};
    set->counts = v_splat(0);
    for (int64_t start = 0; start < set->length; start += MASS_RUN) {
        vi32 parts[SUMS][LANES];
        for (int i = 0; i < LANES; i++) {
            lane_mass run = {0};
            if (set->weighed >> i & 1) {
                value_steps steps = {t->values.steps, t->group, set->top[i]};
                prefetch_output(t, set->first + i);
                run = exponentiate_run(set->amounts + i * set->length, start, set->length, set->best[i], steps, true,
                                       wide);
            }
            parts[EXPONENTIALS][i] = (vi32)run.exponentials.wrapped;
            parts[EXPONENTIALS + 1][i] = (vi32)run.exponentials.high;
            parts[AMOUNTS][i] = (vi32)run.amounts.wrapped;
            parts[AMOUNTS + 1][i] = (vi32)run.amounts.high;
            parts[COUNT][i] = run.count;
        }
        add_folded(&set->exponentials, parts[EXPONENTIALS], parts[EXPONENTIALS + 1]);
        add_folded(&set->amount_sums, parts[AMOUNTS], parts[AMOUNTS + 1]);
        set->counts += v_fold(parts[COUNT], false);
    }
}

__attribute__((noinline)) static void find_amounts(const tile *t, row_set *set) {
    if (is_wide(t))
        exponentiate_rows(t, set, true);
    else
        exponentiate_rows(t, set, false);
}

/* In Q60, from the 64-bit logits. */
static void report_probabilities(const tile *t, int r, const int64_t *logits, int64_t best, scale total) {
    int64_t *out = t->call->scores + index_of(t, &t->row[r]) * t->call->score_stride;
    int bits = logit_bits(is_wide(t));
    scale share = scale_div(power_of_two(0), total);
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) {
        if (!(seen_by(t, r)[j / BLOCK] >> j % BLOCK & 1)) continue;
        int64_t gap = min64(best - logits[j], FAR << bits);
        out[position_of(t, j)] = probability(gap, share, is_wide(t));
    }
}

/* The scalar form of prob.V. */
static void sum_values(const tile *t, const int32_t *amounts, int shift, int fraction_bits, int64_t *sums) {
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) {
        int64_t weight = rnd_shift(amounts[j], shift), fraction = weight & ((1 << fraction_bits) - 1);
        const uint8_t *group = t->values.codes + t->group[j / BLOCK] * t->values.group_bytes;
        for (int plane = 0; plane < t->values.planes; plane++, group += t->values.plane_bytes) {
            int64_t factor = weight >> fraction_bits << 8 * plane;
            if (plane == 2) factor += fraction << (16 - fraction_bits);
            for (int64_t d = 0; d < t->values.width; d++)
                sums[d] += factor * code_at(group + d / BLOCK * BLOCK_BYTES, d % BLOCK, j % BLOCK, CODE_FLIP);
        }
    }
}

/* Wide weights, or the scalar form. */
__attribute__((noinline)) static void set_other_weights(tile *t, int r, const int32_t *amounts, int shift) {
    tile_row *row = &t->row[r];
    row->fraction_bits = is_wide(t) ? (int)min64(shift, 15) : 0;
    shift -= row->fraction_bits;
    if (!t->fast_values)
        sum_values(t, amounts, shift, row->fraction_bits, sums_of(t, 0, r));
    else
        row->heavy_keys = split_weights(amounts, padded_keys(t), shift, row->fraction_bits, weights_of(t, 1, r),
                                        weights_of(t, 0, r), heavy_of(t, r));
}

/* mass_shift, in lanes. */
INLINE vi32 v_mass_shift(const row_set *set) {
    vi32 extra_bits = v_max(v_bit_length((vu32)set->counts - 1) - 4, v_splat(0));
    return v_max(v_long_length(set->amount_sums) - 15 - extra_bits, v_splat(0));
}

/* make_scale of each row's exponentials, whose sum is at least 2^30. */
INLINE void find_divisors(const row_set *set, int32_t mantissas[LANES], int32_t exponents[LANES]) {
    const long_lanes sum = set->exponentials;
    vi32 length = v_long_length(sum);
    vu32 doubled =
        v_shift_left(sum.high, 64 - length) | v_shift_right(sum.low, length - 32) | v_shift_left(sum.low, 32 - length);
    vu32 mantissa = (doubled >> 1) + (doubled & 1), carry = mantissa >> 31;
    v_store(mantissas, (vi32)(mantissa - (carry << 30)));
    v_store(exponents, length - 31 + (vi32)carry);
}

/* With a sink, or for reported probabilities. */
static scale special_divisor(const tile *t, const row_set *set, int i, const row_scratch *scratch) {
    const int64_t best = set->best[i] + set->best_offset[i];
    const int64_t total = (int64_t)set->exponentials.high[i] << 32 | set->exponentials.low[i];
    scale divisor = denominator(t, &t->row[set->first + i], best, total);
    if (t->call->score_kind == INTATTN_SCORES_SOFTMAX)
        report_probabilities(t, set->first + i, scratch->logits, best, divisor);
    return divisor;
}

__attribute__((noinline)) static void find_weights(tile *t, const row_set *set, const row_scratch *scratch) {
    const bool wide = is_wide(t), special = t->call->request->sinks || t->call->score_kind;
    const int gain = wide ? 0 : 17 - bit_length(hadamard_size(t->values.width));
    const int64_t length = set->length;
    int32_t shifts[LANES], mantissas[LANES], exponents[LANES];
    v_store(shifts, v_mass_shift(set));
    find_divisors(set, mantissas, exponents);
    for (int i = 0; i < set->count; i++) {
        const int r = set->first + i;
        const int32_t *amounts = set->amounts + i * length;
        int16_t *low = weights_of(t, 0, r);
        if (!(set->weighed >> i & 1)) {
            for (int piece = 0; piece <= wide; piece++) memset(weights_of(t, piece, r), 0, length * sizeof *low);
            continue;
        }
        scale share =
            scale_inverse(special ? special_divisor(t, set, i, scratch) : (scale){mantissas[i], exponents[i]});
        t->of.unit_mantissa[r] = share.mantissa;
        t->of.unit_exponent[r] = share.exponent + set->top[i] - STEP_BIAS + shifts[i] + gain;
        if (t->fast_values && !wide)
            t->row[r].heavy_keys = split_weights(amounts, length, shifts[i], 0, NULL, low, heavy_of(t, r));
        else
            set_other_weights(t, r, amounts, shifts[i]);
    }
}

/* Short rows go stage by stage, several together, so that none waits for its own sums across lanes. */
static void weigh_rows(tile *t, int first, int end, row_scratch *scratch) {
    const attention_call *call = t->call;
    for (int r = first; r < end; r++) { /* for a row that gets no weights */
        t->of.unit_mantissa[r] = power_of_two(0).mantissa;
        t->of.unit_exponent[r] = power_of_two(0).exponent;
    }
    if (!t->short_sums) memset(sums_of(t, 0, first), 0, (end - first) * t->values.width * sizeof *t->sums);
    if (!t->blocks) return;
    for (int r = first; t->fast_scores && t->ratios && r < end; r++)
        join_pieces(dots_of(t, 0, r), t->rows * t->stride, t->blocks * BLOCK, t->plan);
    weighing w = {.bounds = bound_tile(t)};
    w.lanes_allowed = allows(call->request->scalar_sites, INTATTN_SITE_SOFTMAX) && tile_fits_lanes(t, &w.bounds);
    w.clear = w.lanes_allowed ? clear_rows(t, w.bounds.coarsest) : 0;
    w.suspects = call->details.peaks ? possible_suspects(t) : 0;
    if (call->details.floats) w.clear &= ~w.suspects;

    row_set set;
    set.amounts = scratch->amounts;
    set.length = padded_keys(t);
    /* Reported probabilities need the scratch's one row of 64-bit logits. */
    const int together = call->score_kind ? 1 : (int)clamp64(WEIGHED_TOGETHER / set.length, 1, LANES);
    int weighed = 0;
    for (set.first = first; set.first < end; set.first += together) {
        set.count = (int)min64(together, end - set.first);
        find_logits(t, &set, &w, scratch);
        if (call->details.planes) measure_suspects(t, &set, &w, scratch);
        find_amounts(t, &set);
        find_weights(t, &set, scratch);
        for (uint32_t left = set.weighed; left; left &= left - 1) weighed++;
    }
    count_rows(INTATTN_SITE_SCORE, t->fast_scores, w.rows[false] + w.rows[true]);
    count_rows(INTATTN_SITE_SOFTMAX, false, w.rows[false]);
    count_rows(INTATTN_SITE_SOFTMAX, true, w.rows[true]);
    count_rows(INTATTN_SITE_PROB_V, t->fast_values, weighed);
}
