/* Cuts the fit's three steps into squares, and shares them between threads. Sums are exact, so no cut decides a bit. */
#include "../tier.h"

#define ROW_RUN 64 /* rows a task */

/* ---- Scaling rows ---- */

typedef struct {
    const intattn_tier *tier;
    const intattn_tensor *source;
    const intattn_normalising *how;
    int64_t rows;
    int16_t *codes;
    scale *scales;
    int32_t *scratch; /* [threads, 3, padded] */
    _Atomic int status;
} normalising;

static scale read_row(const normalising *job, int32_t *out, int64_t r) {
    const char *data = tensor_at(job->source, 0, 0, r);
    if (is_float(job->source->dtype)) return job->tier->read_floats(out, data, job->source->dtype, job->how->width);
    row x = int32_row((const int32_t *)data, power_of_two(0));
    return power_of_two(job->tier->land(out, x, job->how->width, job->how->width, 30));
}

static void normalise_run(void *context, int64_t task, int worker) {
    normalising *job = context;
    const int64_t padded = round_up(job->how->width, 64);
    int32_t *x = job->scratch + worker * 3 * padded;
    for (int64_t r = task * ROW_RUN; r < min64(job->rows, (task + 1) * ROW_RUN); r++) {
        scale unit = read_row(job, x, r);
        if (!unit.mantissa) {
            refuse(&job->status, INTATTN_WEIGHT_NOT_FINITE);
            return;
        }
        job->scales[r] = job->tier->normalise(job->codes + r * padded, x, unit, job->how, x + padded);
    }
}

intattn_status intattn_normalise_rows(const intattn_tier *tier, const intattn_tensor *source, int64_t rows,
                                      const intattn_normalising *how, int16_t *codes, scale *scales, int32_t threads) {
    normalising job = {.tier = tier, .source = source, .how = how, .rows = rows, .codes = codes, .scales = scales};
    threads = thread_count(threads);
    job.scratch = allocate(threads * 3 * round_up(how->width, 64) * sizeof *job.scratch);
    if (!job.scratch) return INTATTN_NO_MEMORY;
    parallel_for(threads, ceil_div(rows, ROW_RUN), normalise_run, &job);
    release(job.scratch);
    return (intattn_status)job.status;
}

/* ---- Squares from rows ---- */

INLINE int32_t joined(int16_t low, int16_t high) { return (int32_t)((uint16_t)low | (uint32_t)(uint16_t)high << 16); }

/* A matrix [depth, width] as squares [width / SIDE][depth / SIDE, rounded up], with zeros past its end. */
typedef struct {
    const int16_t *rows;
    int64_t depth, width;
    square *squares;
} slabs;

INLINE square *slab(const slabs *matrix, int64_t index) {
    return matrix->squares + index * ceil_div(matrix->depth, SIDE);
}

static void cut_rows(void *context, int64_t task, int worker) {
    static const int16_t zeros[SIDE];
    const slabs *matrix = context;
    (void)worker;
    for (int64_t column = 0; column < matrix->width; column += SIDE) {
        square *out = slab(matrix, column / SIDE) + task;
        for (int pair = 0; pair < SIDE / 2; pair++) {
            const int64_t r = task * SIDE + 2 * pair;
            const int16_t *even = r < matrix->depth ? matrix->rows + r * matrix->width + column : zeros;
            const int16_t *odd = r + 1 < matrix->depth ? even + matrix->width : zeros;
            for (int i = 0; i < SIDE; i++) out->pairs[pair][i] = joined(even[i], odd[i]);
        }
    }
}

INLINE int64_t squares_of(const slabs *matrix) { return matrix->width / SIDE * ceil_div(matrix->depth, SIDE); }

/* ---- The factor, a square's width of columns at a time ---- */

typedef struct {
    const intattn_tier *tier;
    slabs inputs;
    int64_t count, current; /* of squares along a side; and the one being finished in each row */
    square *squares; /* [count, count], of which only the lower half is touched */
    square_sums *rests; /* [count] */
    int32_t damping;
    int16_t *factor;
} factoring;

static void find_rest(void *context, int64_t task, int worker) {
    const factoring *job = context;
    const int64_t j = job->current, i = j + task, depth = ceil_div(job->inputs.depth, SIDE);
    square_sums *rest = job->rests + i, explained = {0};
    (void)worker;
    *rest = explained;
    job->tier->add_squares(rest, slab(&job->inputs, j), slab(&job->inputs, i), depth);
    job->tier->add_squares(&explained, job->squares + j * job->count, job->squares + i * job->count, j);
    for (int k = 0; k < SIDE; k++)
        for (int c = 0; c < SIDE; c++) rest->at[k][c] = (int32_t)((uint32_t)rest->at[k][c] - explained.at[k][c]);
}

static void finish_square(const factoring *job, int64_t i) {
    const int64_t j = job->current, width = job->inputs.width;
    square *own = job->squares + i * job->count + j;
    memset(own, 0, sizeof *own);
    job->tier->factor_square(own, job->squares + j * job->count + j, job->rests + i, job->damping);
    for (int r = 0; r < SIDE; r++) {
        int16_t *out = job->factor + (i * SIDE + r) * width + j * SIDE;
        for (int k = 0; k < SIDE; k++) out[k] = entry_of(own, r, k);
    }
}

static void finish_lower_square(void *context, int64_t task, int worker) {
    const factoring *job = context;
    (void)worker;
    finish_square(job, job->current + 1 + task);
}

static void carve_factoring(arena *memory, factoring *job) {
    job->inputs.squares = carve(memory, squares_of(&job->inputs), sizeof(square));
    job->squares = carve(memory, job->count * job->count, sizeof(square));
    job->rests = carve(memory, job->count, sizeof(square_sums));
}

intattn_status intattn_factorise(const intattn_tier *tier, const int16_t *inputs, int64_t tokens, int64_t width,
                                 int32_t damping, int16_t *factor, int32_t threads) {
    factoring job = {.tier = tier,
                     .inputs = {inputs, tokens, width, NULL},
                     .count = width / SIDE,
                     .damping = damping,
                     .factor = factor};
    arena memory = {0};
    carve_factoring(&memory, &job);
    if (!arena_allocate(&memory)) return INTATTN_NO_MEMORY;
    carve_factoring(&memory, &job);
    threads = thread_count(threads);
    parallel_for(threads, ceil_div(tokens, SIDE), cut_rows, &job.inputs);
    for (; job.current < job.count; job.current++) {
        parallel_for(threads, job.count - job.current, find_rest, &job);
        finish_square(&job, job.current);
        parallel_for(threads, job.count - job.current - 1, finish_lower_square, &job);
    }
    release(memory.base);
    return INTATTN_OK;
}

/* ---- Rounding, a square's height of rows at a time ---- */

typedef struct {
    const intattn_tier *tier;
    const int16_t *weights;
    int64_t rows;
    slabs factor;
    const int8_t *nearest;
    square *errors; /* [threads, width / SIDE] */
    int8_t *codes;
} rounding;

static void round_rows(void *context, int64_t task, int worker) {
    const rounding *job = context;
    const int64_t width = job->factor.width, count = width / SIDE, first = task * SIDE;
    const int64_t rows = min64(SIDE, job->rows - first);
    square *errors = job->errors + worker * count, weights = {0};
    memset(errors, 0, count * sizeof *errors);
    for (int64_t k = count - 1; k >= 0; k--) {
        const square *diagonal = slab(&job->factor, k) + k;
        square_sums fed = {0};
        int8_t codes[SIDE][SIDE];
        job->tier->add_squares(&fed, diagonal + 1, errors + k + 1, count - 1 - k);
        for (int64_t r = 0; r < rows; r++) {
            const int16_t *in = job->weights + (first + r) * width + k * SIDE;
            for (int pair = 0; pair < SIDE / 2; pair++) weights.pairs[pair][r] = joined(in[2 * pair], in[2 * pair + 1]);
        }
        job->tier->round_square(codes, errors + k, &weights, diagonal, &fed, job->nearest);
        for (int64_t r = 0; r < rows; r++) {
            int8_t *out = job->codes + (first + r) * width + k * SIDE;
            for (int depth = 0; depth < SIDE; depth++) out[depth] = codes[depth][r];
        }
    }
}

static void carve_rounding(arena *memory, rounding *job, int threads) {
    job->factor.squares = carve(memory, squares_of(&job->factor), sizeof(square));
    job->errors = carve(memory, threads * job->factor.width / SIDE, sizeof(square));
}

intattn_status intattn_round_weights(const intattn_tier *tier, const int16_t *weights, int64_t rows, int64_t width,
                                     const int16_t *factor, const int8_t *nearest, int8_t *codes, int32_t threads) {
    rounding job = {.tier = tier,
                    .weights = weights,
                    .rows = rows,
                    .factor = {factor, width, width, NULL},
                    .nearest = nearest,
                    .codes = codes};
    threads = thread_count(threads);
    arena memory = {0};
    carve_rounding(&memory, &job, threads);
    if (!arena_allocate(&memory)) return INTATTN_NO_MEMORY;
    carve_rounding(&memory, &job, threads);
    parallel_for(threads, width / SIDE, cut_rows, &job.factor);
    parallel_for(threads, ceil_div(rows, SIDE), round_rows, &job);
    release(memory.base);
    return INTATTN_OK;
}
