/* The kernels of the fit: scaling rows, and products of int16 squares with the two recurrences on top of them. */
#pragma once
#include "../dot.h"
#include "../rows/rotate.h"

#define SQUARE_ROWS (HAS_SIMD ? 4 : 2) /* of a register tile */

/* `x` has codes of 30 bits, and is overwritten. The scratch has two padded rows. Returns the scale of `out`. */
static scale normalise(int16_t *out, int32_t *x, scale unit, const intattn_normalising *how, int32_t *scratch) {
    const int64_t padded = round_up(how->width, 64);
    row source = int32_row(x, unit);
    int64_t width = how->width;
    if (how->factors) {
        for (int64_t i = 0; i < width; i += LANES) {
            vi32 balanced = v_mul_rnd(v_load_upto(x + i, width - i), v_load_upto(how->factors + i, width - i), 30);
            v_store_upto(x + i, balanced, width - i);
        }
        source = int32_row(scratch, rotate(scratch, source, width));
        width = padded;
    }
    const int exponent = land(x, source, width, padded, 15);
    uint64_t squares = 0;
    for (int64_t i = 0; i < padded; i++) squares += (uint32_t)(x[i] * x[i]);
    int64_t multiplier = 1 << 16;
    if (squares) {
        int64_t rms_q8 = floor_sqrt((squares << 16) / padded);
        multiplier = min64(((int64_t)how->spread << 24) / rms_q8, ((int64_t)how->reach << 16) / peak_of(x, padded));
    }
    rescale(x, x, padded, (int32_t)multiplier, 16);
    to_operand(out, x, padded);
    return scale_div(power_of_two(exponent + 16), make_scale(multiplier, 0));
}

INLINE void add_square_tile(square_sums *sums, const square *a, const square *b, int first_row, int column) {
    vi32 tile_sums[SQUARE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < SQUARE_ROWS; r++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) tile_sums[r][v] =
            v_load(&sums->at[first_row + r][column + v * LANES]);
    }
#pragma GCC unroll 2
    for (int pair = 0; pair < SIDE / 2; pair++) {
        vi32 columns[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) columns[v] = v_load(&b->pairs[pair][column + v * LANES]);
        UNROLLED for (int r = 0; r < SQUARE_ROWS; r++) {
            vi32 word = v_splat_word(&a->pairs[pair][first_row + r]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                tile_sums[r][v] = v_madd_add(tile_sums[r][v], columns[v], word);
                PIN(tile_sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < SQUARE_ROWS; r++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            v_store(&sums->at[first_row + r][column + v * LANES], tile_sums[r][v]);
    }
}

/* sums[r][c] += the dot product of a's column r and b's column c, over `count` squares of depth. */
static void add_squares(square_sums *sums, const square *a, const square *b, int64_t count) {
    const int64_t share = sizeof(square) / (SIDE / SQUARE_ROWS); /* of the next squares, to fetch with each tile row */
    for (; count > 0; count--, a++, b++) {
        for (int r = 0; r < SIDE; r += SQUARE_ROWS) {
            for (int64_t at = r / SQUARE_ROWS * share; at < (r / SQUARE_ROWS + 1) * share; at += 64) {
                prefetch_far(a, sizeof(square) + at);
                prefetch_far(b, sizeof(square) + at);
            }
            for (int column = 0; column < SIDE; column += TILE_VECTORS * LANES) add_square_tile(sums, a, b, r, column);
        }
    }
}

/* One row of add_squares, over some pairs of one square. */
INLINE vi32 v_pair_sums(const square *a, int a_column, const square *b, int b_column, int first, int end) {
    vi32 sums = {0};
    for (int pair = first; pair < end; pair++)
        sums = v_madd_add(sums, v_load(&b->pairs[pair][b_column]), v_splat_word(&a->pairs[pair][a_column]));
    return sums;
}

INLINE vi32 v_clamp(vi32 v, int32_t low, int32_t high) { return v_max(v_min(v, v_splat(high)), v_splat(low)); }
INLINE vi32 v_over_pivot(vi32 v, int32_t pivot) { return v_mul_rnd(v, v_splat((1 << 30) / pivot), 30); }

/* Where the square holds zeros so far. */
INLINE void set_entries(square *to, int column, int depth, vi32 values) {
    int32_t *at = &to->pairs[depth / 2][column];
    vu32 half = v_shift_all_left((vu32)values & 0xFFFF, 16 * (depth & 1));
    v_store(at, v_load(at) | (vi32)half);
}

/* One square of Cholesky's factor, which starts as zeros: its columns are the factor's rows. `rest` is the covariance
 * less what the squares before account for. `diagonal` may be the square itself. */
static void factor_square(square *own, const square *diagonal, const square_sums *rest, int32_t damping) {
    for (int k = 0; k < SIDE; k++) {
        int32_t left[SIDE];
        for (int i = 0; i < SIDE; i += LANES) {
            vu32 explained = (vu32)v_pair_sums(diagonal, k, own, i, 0, (k + 1) / 2);
            v_store(left + i, (vi32)((vu32)v_load(&rest->at[k][i]) - explained));
        }
        const bool on_diagonal = own == diagonal;
        int32_t pivot = entry_of(diagonal, k, k);
        if (on_diagonal) pivot = (int32_t)min64(floor_sqrt(max64((int64_t)left[k] + damping, damping / 2)), INT16_MAX);
        for (int i = 0; i < SIDE; i += LANES) {
            vi32 entries = v_clamp(v_over_pivot(v_load(left + i), pivot), -INT16_MAX, INT16_MAX);
            if (on_diagonal) entries = v_select(v_iota() + i == k, v_splat(pivot), entries & (v_iota() + i > k));
            set_entries(own, i, k, entries);
        }
    }
}

/* Rounds a square of weights, from its last depth to its first; its columns are the matrix's rows. `fed` has the errors
 * of the squares after it, times the factor. `errors` starts as zeros, and `codes` is [depth][row]. */
static void round_square(int8_t codes[SIDE][SIDE], square *errors, const square *weights, const square *diagonal,
                         const square_sums *fed, const int8_t *nearest) {
    for (int k = SIDE - 1; k >= 0; k--) {
        const int32_t pivot = entry_of(diagonal, k, k);
        int32_t plain[SIDE], places[SIDE];
        for (int r = 0; r < SIDE; r += LANES) {
            vu32 sums = (vu32)v_load(&fed->at[k][r]) + (vu32)v_pair_sums(diagonal, k, errors, r, k / 2, SIDE / 2);
            vi32 weight = (vi32)v_shift_all_left((vu32)v_load(&weights->pairs[k / 2][r]), k & 1 ? 0 : 16) >> 16;
            vi32 target = weight + v_over_pivot((vi32)sums, pivot);
            v_store(plain + r, weight);
            v_store(places + r, v_clamp(target >> (WEIGHT_FRACTION_BITS - 1), -256, 255) + 256);
        }
        for (int r = 0; r < SIDE; r++) {
            codes[k][r] = nearest[places[r]];
            KEEP_LOOP;
        }
        for (int r = 0; r < SIDE; r += LANES)
            set_entries(errors, r, k, v_load(plain + r) - v_load_bytes(&codes[k][r]) * (1 << WEIGHT_FRACTION_BITS));
    }
}
