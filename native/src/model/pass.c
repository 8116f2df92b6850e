/* Cuts a pass's work into tasks: runs of tokens, and for a product runs of panels too. None of it decides a bit. */
#include "pass.h"

#define TOKEN_RUN 4 /* tokens a task, between products */
#define OPERAND_PADDING 32 /* rows lie an odd number of cache lines apart, so that they do not collide */
#define SLAB_OVERHANG (BLOCK * GROUP / 2) /* matrix_dot.h reads 16 tokens at a time, even of the last few */
#define MIN_BYTE_TOKENS 3 /* with fewer, finding patches costs more than byte products save */
#define MIN_RUN_TOKENS 48 /* even if the second cache holds the inputs of fewer, which would wait for the weights */
#define PRODUCT_BYTES 262144 /* weights a task */

void carve_schedule(arena *memory, team *crew, projection *buffers, int64_t max_rows) {
    int64_t tokens = crew->tokens, width = crew->max_width;
    operand *input = &buffers->input;
    input->codes = carve(memory, tokens * (width + OPERAND_PADDING) + SLAB_OVERHANG, sizeof *input->codes);
    input->byte_blocks = carve(memory, tokens * width / BLOCK, sizeof *input->byte_blocks);
    input->patches = carve(memory, tokens * patch_stride(width), sizeof *input->patches);
    input->patch_counts = carve(memory, tokens, sizeof *input->patch_counts);
    input->block_table = carve(memory, width / BLOCK, sizeof *input->block_table);
    input->energy_limits = carve(memory, width / BLOCK + BLOCK, sizeof *input->energy_limits);
    input->fine = carve(memory, tokens, sizeof *input->fine);
    input->offsets = carve(memory, tokens, sizeof *input->offsets);
    input->scales = carve(memory, tokens, sizeof *input->scales);
    buffers->output = carve(memory, tokens * (padded_rows(max_rows) + BLOCK), sizeof *buffers->output);
    buffers->output_scales = carve(memory, tokens, sizeof *buffers->output_scales);
    buffers->output_shifts = carve(memory, tokens, sizeof *buffers->output_shifts);
    crew->scratch = carve(memory, crew->threads * crew->scratch_words, sizeof *crew->scratch);
}

/* ---- Runs of tokens ---- */

/* One of the two functions is set. */
typedef struct {
    const team *crew;
    token_function *for_token;
    run_function *for_run;
} token_job;

static void token_task(void *context, int64_t task, int worker) {
    const token_job *job = context;
    const team *crew = job->crew;
    int32_t *scratch = crew->scratch + worker * crew->scratch_words;
    int64_t first = task * TOKEN_RUN, end = min64(crew->tokens, first + TOKEN_RUN);
    if (job->for_run) job->for_run(crew->pass, first, end, scratch);
    for (int64_t token = first; job->for_token && token < end; token++) job->for_token(crew->pass, token, scratch);
}

static void share_tokens(token_job job) {
    parallel_ranges(job.crew->threads, ceil_div(job.crew->tokens, TOKEN_RUN), token_task, &job);
}

void for_each_run(const team *crew, run_function *function) { share_tokens((token_job){crew, NULL, function}); }
void for_each_token(const team *crew, token_function *function) { share_tokens((token_job){crew, function, NULL}); }

/* ---- Runs of panels ---- */

/* A matrix cut into equal runs of whole strips. */
typedef struct {
    int64_t count, strips;
    int strip;
} panel_runs;

static panel_runs cut_matrix(const team *crew, const intattn_matrix *matrix, int64_t width) {
    int strip = crew->tier->strip;
    int64_t strips = ceil_div(matrix->rows, strip * BLOCK);
    int64_t wanted =
        round_up(ceil_div(padded_rows(matrix->rows) * width * matrix->bits / 8, PRODUCT_BYTES), crew->threads);
    return (panel_runs){.count = min64(wanted, strips), .strips = strips, .strip = strip};
}

static int64_t first_panel(panel_runs runs, int64_t run) { return runs.strips * run / runs.count * runs.strip; }

/* ---- A product's input ---- */

/* While one thread makes the input of a few tokens, the others read the weights that they will need first. */
typedef struct {
    token_job tokens;
    const intattn_matrix *matrix;
    int64_t width, tasks;
    panel_runs runs;
    _Alignas(64) atomic_bool input_ready;
} read_ahead_job;

static void read_ahead(read_ahead_job *job, int64_t run) {
    const volatile uint8_t *weights = job->matrix->panels;
    const int bits = job->matrix->bits;
    const int streams = matrix_streams(bits, job->runs.strip);
    const int64_t panel_bytes = streamed_panel_bytes(job->width, bits, job->runs.strip);
    const int64_t stream = padded_rows(job->matrix->rows) / BLOCK * panel_bytes;
    const int64_t start = first_panel(job->runs, run) * panel_bytes,
                  end = first_panel(job->runs, run + 1) * panel_bytes;
    for (int64_t at = start; at < end && !atomic_load_explicit(&job->input_ready, memory_order_relaxed); at += 64) {
        for (int i = 0; i < streams; i++) (void)weights[at + i * stream];
    }
}

static void fill_or_read_ahead(void *context, int64_t task, int worker) {
    read_ahead_job *job = context;
    if (task == 0) {
        token_task(&job->tokens, 0, worker);
        atomic_store_explicit(&job->input_ready, true, memory_order_relaxed);
    } else {
        read_ahead(job, job->runs.count * task / job->tasks);
    }
}

static void shape_input(const team *crew, operand *input, const intattn_matrix *matrix, int64_t width) {
    input->width = round_up(width, 64);
    input->stride = input->width + OPERAND_PADDING;
    input->tokens = crew->tokens;
    input->few = crew->tokens < MIN_BYTE_TOKENS;
    input->bits = matrix->bits;
    if (matrix->bits < 8) return;
    int strip = crew->tier->strip;
    int64_t stream = stream_bytes(matrix->rows, input->width, strip), blocks = input->width / BLOCK;
    for (int64_t b = 0; b < blocks; b++) input->block_table[b] = weight_block_at(b, strip, stream);
    for (int64_t b = 0; !input->few && b < blocks; b++) {
        uint32_t energy = (uint32_t)max64(matrix->energies[b], 1);
        input->energy_limits[b] = (int16_t)min64(32767u * 32767 / 4 / energy, INT16_MAX);
    }
}

void fill_input(const team *crew, operand *input, const intattn_matrix *matrix, int64_t width,
                token_function *function) {
    shape_input(crew, input, matrix, width);
    if (crew->tokens > TOKEN_RUN) {
        for_each_token(crew, function);
        return;
    }
    panel_runs runs = cut_matrix(crew, matrix, input->width);
    read_ahead_job job = {.tokens = {crew, function, NULL},
                          .matrix = matrix,
                          .width = input->width,
                          .tasks = min64(crew->threads, runs.count),
                          .runs = runs};
    parallel_ranges(crew->threads, job.tasks, fill_or_read_ahead, &job);
}

/* ---- The product ---- */

/* Its tasks are numbered [token runs][panel runs], so a thread's own range of them has the tokens that it made. */
typedef struct {
    const team *crew;
    projection buffers;
    panel_runs panels;
    int64_t token_runs;
} product_job;

/* With tokens enough, each thread keeps its own throughout the pass; with fewer, neighbours share a run, and each takes
 * a part of the weights. A run's inputs fill half of the second cache at most, and stay while the weights pass. */
static int64_t count_token_runs(const team *crew, int64_t width) {
    int64_t owners = clamp64(crew->tokens / crew->tier->owned_tokens, 1, crew->threads);
    int64_t cached_tokens = max64(second_cache_bytes() / 2 / width, MIN_RUN_TOKENS);
    return owners * ceil_div(crew->tokens, owners * cached_tokens);
}

static void product_task(void *context, int64_t task, int worker) {
    const product_job *job = context;
    const projection *buffers = &job->buffers;
    (void)worker;
    int64_t token_run = task / job->panels.count, panel_run = task % job->panels.count;
    int64_t token = job->crew->tokens * token_run / job->token_runs;
    int64_t end_token = job->crew->tokens * (token_run + 1) / job->token_runs;
    int64_t panel = first_panel(job->panels, panel_run);
    int64_t end_panel = first_panel(job->panels, panel_run + 1);
    job->crew->tier->linear(&buffers->input, token, end_token - token, buffers->matrix, panel, end_panel - panel,
                            buffers->output, buffers->output_stride);
}

void multiply_input(const team *crew, projection *buffers, const intattn_matrix *matrix) {
    const operand *input = &buffers->input;
    int64_t odd_panels = padded_rows(matrix->rows) / BLOCK | 1; /* so that tokens do not collide in the cache */
    buffers->matrix = matrix;
    buffers->output_stride = odd_panels * BLOCK;

    product_job job = {.crew = crew,
                       .buffers = *buffers,
                       .panels = cut_matrix(crew, matrix, input->width),
                       .token_runs = count_token_runs(crew, input->width)};
    parallel_ranges(crew->threads, job.panels.count * job.token_runs, product_task, &job);

    for (int64_t token = 0; token < crew->tokens; token++) {
        const int shift = buffers->output_shifts[token] = linear_shift(input, token);
        buffers->output_scales[token] = scale_shift(input->scales[token], matrix->exponent + shift);
    }
}

/* ---- Attention ---- */

intattn_status attend_from_product(const team *crew, const projection *buffers, intattn_request request,
                                   attention_call call, int32_t *output) {
    const int64_t word = sizeof *output, head_bytes = call.store->head_dim * word;
    request.q = (intattn_tensor){buffers->output, INTATTN_INT32, 0, head_bytes, buffers->output_stride * word};
    request.y = (intattn_tensor){output, INTATTN_INT32, 0, head_bytes, request.heads * head_bytes};
    request.batch = 1;
    request.queries = crew->tokens;
    request.threads = crew->threads;
    call.request = &request;
    return run_attention(crew->tier, call);
}
