/* Moves between vectors that run along one row, and vectors that hold one word of many rows. A quad is four lanes. */
#pragma once
#include "lanes.h"

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

INLINE void transpose_words(four_words x[4]) {
    four_words low[2] = {SHUFFLE(x[0], x[1], 0, 4, 1, 5), SHUFFLE(x[2], x[3], 0, 4, 1, 5)};
    four_words high[2] = {SHUFFLE(x[0], x[1], 2, 6, 3, 7), SHUFFLE(x[2], x[3], 2, 6, 3, 7)};
    x[0] = SHUFFLE(low[0], low[1], 0, 1, 4, 5);
    x[1] = SHUFFLE(low[0], low[1], 2, 3, 6, 7);
    x[2] = SHUFFLE(high[0], high[1], 0, 1, 4, 5);
    x[3] = SHUFFLE(high[0], high[1], 2, 3, 6, 7);
}

#if HAS_SIMD
/* Single words, or pairs, of two vectors in turn, from the lower (0) or upper (2) half of each quad. */
#define WORDS_IN_TURN(i, half) (i / 4 * 4 + half + i % 4 / 2 + i % 2 * LANES)
#define PAIRS_IN_TURN(i, half) (i / 4 * 4 + half + i % 2 + i % 4 / 2 * LANES)
/* The same for runs of `length` lanes, from the even or the odd runs. */
#define EVEN_RUNS(i, length) (i & length ? LANES + i - length : i)
#define ODD_RUNS(i, length) (i & length ? LANES + i : i + length)

/* transpose_words in every quad. */
INLINE void v_transpose_quads(vi32 v[4]) {
    vi32 low[2] = {PICK(v[0], v[1], WORDS_IN_TURN, 0), PICK(v[2], v[3], WORDS_IN_TURN, 0)};
    vi32 high[2] = {PICK(v[0], v[1], WORDS_IN_TURN, 2), PICK(v[2], v[3], WORDS_IN_TURN, 2)};
    v[0] = PICK(low[0], low[1], PAIRS_IN_TURN, 0);
    v[1] = PICK(low[0], low[1], PAIRS_IN_TURN, 2);
    v[2] = PICK(high[0], high[1], PAIRS_IN_TURN, 0);
    v[3] = PICK(high[0], high[1], PAIRS_IN_TURN, 2);
}

#define EXCHANGE_RUNS(v, length)                                                                                       \
    UNROLLED for (int i = 0; i < LANES; i++) {                                                                         \
        if (i & length) continue;                                                                                      \
        vi32 even = PICK(v[i], v[i + length], EVEN_RUNS, length);                                                      \
        v[i + length] = PICK(v[i], v[i + length], ODD_RUNS, length);                                                   \
        v[i] = even;                                                                                                   \
    }

#ifndef v_join_quads
#define v_join_quads(quads) ((vi32)(quads)[0])
#define v_quad_of(v, i) ((four_words)(v))
#endif

/* Lane i of v[k] is word k at from[i] + offset. */
INLINE void v_load_fours(vi32 v[4], const char *const from[LANES], int64_t offset) {
    UNROLLED for (int k = 0; k < 4; k++) {
        four_words quads[LANES / 4];
        UNROLLED for (int q = 0; q < LANES / 4; q++) memcpy(&quads[q], from[4 * q + k] + offset, 16);
        v[k] = v_join_quads(quads);
    }
    v_transpose_quads(v);
}
#else
INLINE void v_load_fours(vi32 v[4], const char *const from[LANES], int64_t offset) { memcpy(v, *from + offset, 16); }
#endif

INLINE void v_transpose(vi32 v[LANES]) {
    (void)v;
#if LANES >= 4
    UNROLLED for (int i = 0; i < LANES; i += 4) v_transpose_quads(v + i);
#endif
#if LANES >= 8
    EXCHANGE_RUNS(v, 4)
#endif
#if LANES >= 16
    EXCHANGE_RUNS(v, 8)
#endif
}

INLINE vi32 v_combine(vi32 a, vi32 b, const bool largest) { return largest ? v_max(a, b) : (vi32)((vu32)a + (vu32)b); }

#define FOLD_STAGE(v, count, low, low_d, high, high_d)                                                                 \
    UNROLLED for (int i = 0; i < count; i++) v[i] =                                                                    \
        v_combine(PICK(v[2 * i], v[2 * i + 1], low, low_d), PICK(v[2 * i], v[2 * i + 1], high, high_d), largest);

/* Lane i gets the largest lane of vectors[i], or their wrapped sum: a third of the work of doing each alone. */
INLINE vi32 v_fold(const vi32 vectors[LANES], const bool largest) {
    vi32 v[LANES];
    (void)largest;
    EACH_LANE(i) v[i] = vectors[i];
#if LANES >= 4
    FOLD_STAGE(v, LANES / 2, WORDS_IN_TURN, 0, WORDS_IN_TURN, 2)
    FOLD_STAGE(v, LANES / 4, PAIRS_IN_TURN, 0, PAIRS_IN_TURN, 2)
#endif
#if LANES >= 8
    FOLD_STAGE(v, LANES / 8, EVEN_RUNS, 4, ODD_RUNS, 4)
#endif
#if LANES >= 16
    FOLD_STAGE(v, LANES / 16, EVEN_RUNS, 8, ODD_RUNS, 8)
#endif
    return v[0];
}
