/* From a fast tile's totals to the caller's rows. */
#pragma once
#include "weights.h"

#define TOTAL_DROP 7 /* bits, so that undoing the rotation stays within 2^30 */

/* The stages between the eights. The others follow in registers, on the way out. */
INLINE void drop_and_unspread(vi32 *channels, int64_t width, const int eights) {
    for (vi32 *block = channels; block < channels + width; block += 8 * eights) {
        IN_LANES for (vi32 *x = block; x < block + 8; x++) {
            vi32 v[8];
            UNROLLED for (int i = 0; i < eights; i++) v[i] = x[8 * i] >> TOTAL_DROP;
            butterflies(v, eights);
            UNROLLED for (int i = 0; i < eights; i++) x[8 * i] = v[i];
        }
    }
}

/* As codes, or as float32 numbers that are all normal. */
INLINE void write_words(char *const *rows, int count, const vi32 *channels, int64_t dim, vi32 grid, const bool floats) {
    for (int64_t d = 0; d < dim; d += TURNED) {
        vi32 v[TURNED];
        UNROLLED for (int i = 0; i < TURNED; i++) v[i] = channels[d + i];
        UNROLLED for (int i = 0; i < TURNED; i += 8) butterflies(v + i, 8);
        UNROLLED for (int i = 0; i < TURNED; i++) {
            const vi32 flip = v_splat(ROTATION_FLIPS[(d & 63) + i]);
            v[i] = floats ? v_float_bits(v_abs(v[i]), v[i] ^ flip, grid, INTATTN_FLOAT32, true) : v_flip(v[i], flip);
        }
        UNROLLED for (int part = 0; part < TURNED; part += LANES) {
            const int64_t at = d + part, left = dim - at;
            v_transpose(v + part);
            if (count == LANES && left >= LANES) {
                EACH_LANE(i) v_store(rows[i] + 4 * at, v[part + i]);
            } else if (left > 0) {
                EACH_LANE(i) if (i < count) v_store_upto((int32_t *)rows[i] + at, v[part + i], left);
            }
        }
    }
}

__attribute__((noinline)) static void write_code_rows(char *const *rows, int count, const vi32 *channels, int64_t dim) {
    write_words(rows, count, channels, dim, v_splat(0), false);
}

/* Through rows of codes in `room`. */
static void write_other_floats(char *const *rows, int count, const vi32 *channels, int64_t dim, vi32 grid,
                               intattn_dtype dtype, int32_t *room) {
    char *coded[LANES];
    EACH_LANE(i) coded[i] = (char *)(room + i * dim);
    write_code_rows(coded, count, channels, dim);
    for (int i = 0; i < count; i++, room += dim) {
        if (dtype == INTATTN_FLOAT64) write_doubles(rows[i], room, grid[i], dim);
        if (dtype == INTATTN_FLOAT32) write_singles((int32_t *)rows[i], room, grid[i], dim);
        if (dtype == INTATTN_FLOAT16) write_short_floats(rows[i], room, grid[i], dim, INTATTN_FLOAT16);
        if (dtype == INTATTN_BFLOAT16) write_short_floats(rows[i], room, grid[i], dim, INTATTN_BFLOAT16);
    }
}

/* A row that is left for a second pass is written too, and again then. */
static void write_set(const tile *t, int first, vi32 *channels, int32_t *room) {
    const attention_call *call = t->call;
    const intattn_dtype dtype = call->request->y.dtype;
    const int64_t width = t->values.width, dim = call->store->v_head_dim;
    const int count = (int)min64(t->rows - first, LANES), block = hadamard_size(width);
    const tile_row *row = t->row + first;
    const vi32 grid = v_load(t->of.unit_exponent + first) & (v_iota() < count);
    char *const *rows = t->bands.outputs + first;
    if (block == 64) drop_and_unspread(channels, width, 8);
    if (block == 32) drop_and_unspread(channels, width, 4);
    if (block == 16) drop_and_unspread(channels, width, 2);
    if (call->y_scales) {
        write_code_rows(rows, count, channels, dim);
        for (int i = 0; i < count; i++)
            call->y_scales[row[i].token * call->request->heads + row[i].head] = power_of_two(grid[i]);
    } else if (dtype == INTATTN_FLOAT32 && !v_sign_bits((grid < -126) | (grid > 127 - 30))) {
        write_words(rows, count, channels, dim, grid, true);
    } else {
        write_other_floats(rows, count, channels, dim, grid, dtype, room);
    }
}

INLINE int32_t *totals_of(const tile *t, int64_t part) {
    return t->outputs + part * round_up(t->bands.padded_rows * t->values.width, 4 * LANES);
}

static void fast_finish(tile *t, row_scratch *scratch) {
    const int64_t width = t->values.width;
    int32_t *totals = totals_of(t, 0), *room = scratch->lanes + LANES * width;
    for (int64_t part = 1; part < t->parts; part++) {
        const int32_t *more = totals_of(t, part);
        for (int64_t i = 0; i < t->bands.padded_rows * width; i += LANES)
            v_store(totals + i, (vi32)((vu32)v_load(totals + i) + (vu32)v_load(more + i)));
    }
    for (int first = 0; first < t->rows; first += LANES) {
        vi32 *channels = (vi32 *)(totals + first * width);
        if (!t->bands.rows_in_lanes) {
            const char *rows[LANES];
            EACH_LANE(i) rows[i] = (const char *)(totals + (first + i < t->rows ? first + i : first) * width);
            load_codes_across(channels = (vi32 *)scratch->lanes, rows, width, width);
        }
        write_set(t, first, channels, room);
    }
}
