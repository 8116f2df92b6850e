/* A convolution, and a delta net's recurrence: see docs/arithmetic-recurrent.md. */
#pragma once
#include "../../model/state_layout.h"
#include "../dot.h"
#include "fast_rows.h"

#define UNIT_BITS 12 /* of a query or a key of length 1 */
#define CHANGE_BITS 18 /* so that a key times a change stays within 2^30 */
#define MOST_COLUMNS (LANES == 16 ? 8 : 4) /* vectors of a state's row whose two sums fit the registers */

static void claim(const int32_t *words, int64_t count) {
    for (int64_t line = 0; line < 4 * count; line += 64) prefetch_to_write(words, line);
}

static void convolve(int32_t *out, const filter_tap *taps, int64_t count, int64_t first, int64_t width) {
    ALONG_ROW(i, left, width, {
        vi32 sum = {0};
        for (const filter_tap *tap = taps; tap < taps + count; tap++) {
            const vi32 codes = v_shift_all(v_load_upto(tap->codes + first + i, left), tap->drop);
            sum += v_mul_high_signed(codes, v_load_upto(tap->weights + first + i, left));
        }
        v_store_upto(out + i, sum, left);
    });
}

INLINE vi32 v_within_bits(vi32 x, int bits) {
    return v_max(v_min(x, v_splat((1 << bits) - 1)), v_splat(1 - (1 << bits)));
}

/* The row over its length, by way of x. The width is a multiple of 16. */
static void unit_codes(int32_t *out, int32_t *x, scale unit, int64_t width) {
    const scale least_square = {1125899907, -50}; /* 10^-6 */
    const int drop = (int)max64(bit_length(peak_of(x, width)) - 23, 0);
    const uint64_t squares = sum_of_squares(x, width, drop);
    if (squares) {
        const scale square = scale_mul(make_scale(squares, 2 * drop), scale_mul(unit, unit));
        const scale factor = scale_mul(unit, inverse_sqrt(scale_add(square, least_square)));
        rescale(x, x, width, factor.mantissa, -factor.exponent - UNIT_BITS);
    }
    for (int64_t i = 0; i < width; i += LANES) v_store(out + i, v_within_bits(v_load(x + i), UNIT_BITS));
}

/* ---- The recurrence. A product of halves reads the top half of each code, or adds to the whole of it. ---- */

/* A query or a key, and what it finds in the state. */
typedef struct {
    _Alignas(64) int32_t words[MAX_DELTA_DIM]; /* each code in a top half */
    _Alignas(64) int32_t sums[MAX_DELTA_DIM];
    int32_t start; /* of each sum: the top halves were rounded down, by a half on average */
} reading;

typedef struct {
    reading query, next_key;
    _Alignas(64) int32_t key_pairs[MAX_DELTA_DIM]; /* k and 8k */
    _Alignas(64) int32_t change_pairs[MAX_DELTA_DIM]; /* the low three bits, and the rest */
    vi32 sizes; /* the OR of all that the state's codes hold below their signs */
    bool is_backwards; /* each sweep starts where the last ended, on rows that the first cache still has */
} delta_buffers;

static void prepare_reading(reading *r, const int32_t *codes, int64_t width) {
    vi32 total = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        total += v_load(codes + i);
        v_store(r->words + i, (vi32)((vu32)v_load(codes + i) << 16));
    }
    r->start = v_total(total) >> 1;
}

typedef enum { ONLY_READ, SHIFT_RIGHT, SHIFT_LEFT } sweep_kind;

/* One pass over some columns changes them, and reads them for this token's query and for the next one's key. */
INLINE void sweep_columns(delta_buffers *b, const delta_run *run, const int32_t *from, int64_t column, int shift,
                          const int vectors, const sweep_kind kind) {
    const int64_t rows = run->key_dim, dim = run->dim;
    int32_t *to = run->to + column;
    vi32 queried[MOST_COLUMNS], keyed[MOST_COLUMNS], changes[MOST_COLUMNS], sizes = b->sizes;
    UNROLLED for (int v = 0; v < vectors; v++) {
        keyed[v] = v_splat(b->next_key.start);
        if (kind == ONLY_READ) continue;
        queried[v] = v_splat(b->query.start);
        changes[v] = v_load(b->change_pairs + column + v * LANES);
    }
    from += column;
    for (int64_t left = rows, i = b->is_backwards ? rows - 1 : 0; left--; i += b->is_backwards ? -1 : 1) {
        const vi32 next_key = v_splat(b->next_key.words[i]);
        const vi32 key = v_splat(kind == ONLY_READ ? 0 : b->key_pairs[i]);
        const vi32 query = v_splat(kind == ONLY_READ ? 0 : b->query.words[i]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            vi32 codes = v_load(from + i * dim + v * LANES);
            if (kind != ONLY_READ) {
                codes = kind == SHIFT_RIGHT ? v_shift_all(codes, shift) : (vi32)v_shift_all_left((vu32)codes, shift);
                codes = v_madd_add(codes, changes[v], key);
                v_store(to + i * dim + v * LANES, codes);
                queried[v] = v_madd_add(queried[v], codes, query);
            } else if (v * LANES % 16 == 0) {
                prefetch_to_write(to + i * dim, v * LANES * 4);
            }
            keyed[v] = v_madd_add(keyed[v], codes, next_key);
            sizes |= codes ^ codes >> 31;
            PIN(sizes);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
        v_store(b->next_key.sums + column + v * LANES, -keyed[v]);
        if (kind != ONLY_READ) v_store(b->query.sums + column + v * LANES, queried[v]);
    }
    b->sizes = sizes;
}

INLINE void sweep(delta_buffers *b, const delta_run *run, const int32_t *from, int shift, const sweep_kind kind) {
    int64_t column = 0;
    b->sizes = v_splat(0);
    for (; column + MOST_COLUMNS * LANES <= run->dim; column += MOST_COLUMNS * LANES)
        sweep_columns(b, run, from, column, shift, MOST_COLUMNS, kind);
    for (; column < run->dim; column += LANES) sweep_columns(b, run, from, column, shift, 1, kind);
    b->is_backwards = !b->is_backwards;
}

INLINE vi32 v_pairs(vi32 low, vi32 high) { return (vi32)v_low_halves((vu32)low, (vu32)high); }
INLINE scale bounded_unit(scale a) {
    return (scale){a.mantissa, (int32_t)clamp64(a.exponent, -STATE_REACH, STATE_REACH)};
}

/* Sets the changes, from what the state lacks of the value. Returns how far the state must shift right to take them. */
static int plan_changes(delta_buffers *b, row value, scale strength, scale state_unit, int64_t dim) {
    int32_t *changes = b->change_pairs;
    const scale lack =
        residual(changes, value, int32_row(b->next_key.sums, scale_shift(state_unit, 16 - UNIT_BITS)), dim);
    const scale factor = scale_div(scale_mul(lack, strength), state_unit);
    const int change_bits = landing_shift(peak_of(changes, dim), factor, 0) + factor.exponent;
    const int shift = (int)max64(bit_length((uint32_t)v_largest(b->sizes)), change_bits) - 30;
    rescale(changes, changes, dim, factor.mantissa, shift + UNIT_BITS - factor.exponent);
    for (int64_t j = 0; j < dim; j += LANES) {
        const vi32 change = v_within_bits(v_load(changes + j), CHANGE_BITS);
        v_store(changes + j, v_pairs(change & 7, change >> 3));
    }
    return shift;
}

/* The decay goes into the state's unit, and touches no code. Returns the unit after the last token. */
static scale delta_rule(const delta_run *run, scale unit) {
    delta_buffers b;
    b.is_backwards = false;
    const int32_t *from = run->from;
    if (!unit.mantissa) unit = (scale){1 << 30, -STATE_REACH};
    prepare_reading(&b.next_key, run->keys, run->key_dim);
    sweep(&b, run, from, 0, ONLY_READ);
    for (int64_t token = 0, at = 0; token < run->tokens; token++, at += run->stride, from = run->to) {
        delta_gates *gates = run->gates + token;
        const int64_t next = token + 1 < run->tokens ? at + run->stride : at;
        unit = scale_mul(unit, gates->decay);
        const int shift = plan_changes(&b, int32_row(run->values + at, gates->unit), gates->strength, unit, run->dim);
        unit = bounded_unit(scale_shift(unit, shift));

        for (int64_t i = 0; i < run->key_dim; i += LANES)
            v_store(b.key_pairs + i, v_pairs(v_load(run->keys + at + i), v_load(run->keys + at + i) * 8));
        prepare_reading(&b.query, run->queries + at, run->key_dim);
        prepare_reading(&b.next_key, run->keys + next, run->key_dim);
        for (int64_t line = 0; line < 4 * run->key_dim; line += 64) {
            prefetch(run->queries + next, line);
            prefetch(run->keys + next, 4 * run->stride + line);
            prefetch_to_write(run->values + next, line);
        }
        if (shift < 0)
            sweep(&b, run, from, -shift, SHIFT_LEFT);
        else
            sweep(&b, run, from, (int)min64(shift, 31), SHIFT_RIGHT);
        memcpy(run->values + at, b.query.sums, (size_t)run->dim * sizeof *run->values);
        gates->unit = scale_shift(unit, 16 - UNIT_BITS);
    }
    return unit;
}
