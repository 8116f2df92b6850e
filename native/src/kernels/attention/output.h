/* A tile's last stage: from weighted sums to the caller's rows, one in each lane. */
#pragma once
#include "across.h"
#include "../floats.h"

/* The served rows, as whole sets. */
typedef struct {
    const char *sums[MAX_TILE_ROWS];
    char *out[MAX_TILE_ROWS];
    int32_t mantissas[MAX_TILE_ROWS], exponents[MAX_TILE_ROWS]; /* of the sums' unit, and then of the codes' */
    int count;
    vi32 *channels; /* [sets, width] */
    vi32 peaks[MAX_SETS];
} output_sets;

/* Adds up a row's parts, and drops the bits past 31. Rounding still follows, so this truncation changes nothing.
 * Returns how many it dropped. */
static int shorten_sums(const tile *t, int r, int32_t *restrict out) {
    int64_t width = t->values.width, *restrict sums = sums_of(t, 0, r);
    for (int64_t part = 1; part < t->parts; part++) {
        const int64_t *more = sums_of(t, part, r);
        for (int64_t d = 0; d < width; d++) sums[d] += more[d];
    }
    uint64_t any = 0;
    for (int64_t d = 0; d < width; d++) any |= magnitude(sums[d]);
    int drop = (int)max64(bit_length(any) - 31, 0);
    for (int64_t d = 0; d < width; d++) out[d] = (int32_t)with_sign((int64_t)(magnitude(sums[d]) >> drop), sums[d]);
    return drop;
}

static void gather_rows(const tile *t, output_sets *o) {
    const intattn_tensor y = t->call->request->y;
    const int64_t batch = t->span->batch, width = t->values.width;
    int count = 0;
    for (int r = 0; r < t->rows; r++) {
        const tile_row *row = &t->row[r];
        if (!row->served) continue;
        int32_t *sums = t->outputs + r * width;
        o->sums[count] = (const char *)sums;
        o->out[count] = tensor_at(&y, batch, row->head, row->token);
        o->mantissas[count] = t->of.unit_mantissa[r];
        o->exponents[count++] = t->of.unit_exponent[r] + (t->short_sums ? 0 : shorten_sums(t, r, sums));
    }
    o->count = count;
    FILL_LAST_SET(o->sums, count);
    FILL_LAST_SET(o->out, count);
    FILL_LAST_SET(o->mantissas, count);
    FILL_LAST_SET(o->exponents, count);
}

/* To codes of `bits` bits. */
static void round_sums(output_sets *o, int64_t width, int bits) {
    const int sets = sets_of(o->count);
    vi32 lifts[MAX_SETS];
    for (int s = 0; s < sets; s++)
        o->peaks[s] = load_codes_across(o->channels + s * width, o->sums + s * LANES, width, width);
    for (int s = 0; s < sets; s++) {
        lifts[s] = v_leading_zeros((vu32)v_max(o->peaks[s], v_splat(1))) - 1;
        v_store(o->exponents + s * LANES, v_load(o->exponents + s * LANES) + 31 - lifts[s] - bits);
    }
    for (int s = 0; s < sets; s++) {
        const vi32 lift = lifts[s];
        EACH_CHANNEL(x, o->channels + s * width, width) {
            vu32 lifted = v_shift_left(v_abs(*x), lift);
            *x = v_with_sign(v_shift_right(lifted + (1u << (30 - bits)), v_splat(31 - bits)), *x);
        }
    }
}

/* Twice a landed code's magnitude. */
INLINE vu32 v_doubled_size(vi32 code, landing plan) {
    return (v_mul_high(v_shift_left(v_abs(code), plan.lift), plan.mantissa) + 1) & ~1u;
}

/* Lands one set's codes to 30 bits, and rounds them to the format. Doubles hold them exactly. */
static void to_floats(vi32 *channels, int64_t width, landing plan, vi32 grid, intattn_dtype dtype) {
    if (dtype == INTATTN_FLOAT32 && !v_sign_bits((grid < -126) | (grid > 127 - 30))) {
        EACH_CHANNEL(x, channels, width) *x =
            v_float_bits(v_doubled_size(*x, plan), *x, grid - 1, INTATTN_FLOAT32, true);
        return;
    }
    for (vi32 *x = channels; x < channels + width; x++) {
        vu32 size = v_doubled_size(*x, plan) >> 1;
        *x = dtype == INTATTN_FLOAT64 ? v_with_sign(size, *x) : v_float_bits(size, *x, grid, dtype, false);
    }
}

/* Other sizes than four bytes go through the rows of `room`. */
static void write_floats(const output_sets *o, int64_t dim, int64_t width, intattn_dtype dtype, int32_t *room) {
    landing plans[MAX_SETS];
    for (int s = 0; s < sets_of(o->count); s++) plans[s] = plan_landing(o->peaks[s], v_load(o->mantissas + s * LANES));
    for (int first = 0; first < o->count; first += LANES) {
        const int s = first / LANES, count = (int)min64(o->count - first, LANES);
        const vi32 grid = v_load(o->exponents + first) + plans[s].length - 30;
        vi32 *channels = o->channels + s * width;
        to_floats(channels, width, plans[s], grid, dtype);
        if (dtype == INTATTN_FLOAT32) {
            store_across(o->out + first, channels, dim);
            continue;
        }
        store_rows_across(room, dim * sizeof *room, count, channels, dim);
        for (int i = 0; i < count; i++) {
            if (dtype == INTATTN_FLOAT64)
                write_doubles(o->out[first + i], room + i * dim, grid[i], dim);
            else
                write_halves(o->out[first + i], room + i * dim, dim);
        }
    }
}

/* For the decoder, which serves every row. */
static void write_codes(const tile *t, const output_sets *o) {
    const attention_call *call = t->call;
    for (int s = 0; s < sets_of(o->count); s++)
        store_across(o->out + s * LANES, o->channels + s * t->values.width, call->store->v_head_dim);
    for (int r = 0; r < t->rows; r++)
        call->y_scales[t->row[r].token * call->request->heads + t->row[r].head] =
            (scale){o->mantissas[r], o->exponents[r]};
}

static void write_rows(const tile *t, const output_sets *o) {
    const int64_t width = t->values.width;
    int32_t *room = (int32_t *)(o->channels + sets_of(o->count) * width);
    if (t->call->y_scales)
        write_codes(t, o);
    else
        write_floats(o, t->call->store->v_head_dim, width, t->call->request->y.dtype, room);
}

static void int8_finish(tile *t, row_scratch *scratch) {
    const int64_t width = t->values.width, dim = t->call->store->v_head_dim;
    output_sets o;
    o.channels = (vi32 *)scratch->lanes;
    gather_rows(t, &o);
    round_sums(&o, width, 23);
    for (int s = 0; s < sets_of(o.count); s++) {
        o.peaks[s] = unspread_across(o.channels + s * width, width);
        if (dim < width) o.peaks[s] = peaks_across(o.channels + s * width, dim);
    }
    write_rows(t, &o);
}

static void wide_finish(tile *t, row_scratch *scratch) {
    const int64_t width = t->values.width;
    output_sets o;
    o.channels = (vi32 *)scratch->lanes;
    gather_rows(t, &o);
    round_sums(&o, width, 30);
    for (int s = 0; s < sets_of(o.count); s++)
        o.peaks[s] = peaks_across(o.channels + s * width, t->call->store->v_head_dim);
    write_rows(t, &o);
}
