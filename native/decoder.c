/* The forward pass. Steps on single tokens alternate with matrix products; each is one parallel region. */
#include <stdlib.h>

#include "tier.h"

#define TOKEN_RUN 4 /* tokens a task, in the steps between products */
#define PRODUCT_TOKENS 48 /* tokens a task in a product: whole tiles on every tier */
#define PRODUCT_BYTES 65536 /* weights a task */

typedef struct pass pass;
typedef void token_step(pass *p, int64_t token, int32_t *scratch);

struct pass {
    const intattn_tier *tier;
    const intattn_network *network;
    const intattn_step *step;
    const intattn_hidden *hidden;
    const intattn_layer *layer, *before; /* `before`'s MLP output has yet to join the residual */
    int threads;
    int64_t *nanoseconds, clock;

    operand input; /* of the next product, or of the last one */
    const intattn_matrix *matrix; /* the last one */
    scale *output_scales; /* [tokens] */
    int32_t *output; /* [tokens, output_stride] */
    int64_t output_stride, panel_run;
    int32_t *attended; /* [tokens, heads, head_dim] */
    scale *query_scales, *attended_scales; /* [tokens, heads] */
    int32_t *scratch; /* [threads, 3, widest] */
    int64_t widest;
    token_step *current;
    int32_t *logits;
};

static void charge(pass *p, intattn_stage stage) {
    int64_t now = now_nanoseconds();
    p->nanoseconds[stage] += now - p->clock, p->clock = now;
}

static void token_task(void *context, int64_t task, int worker) {
    pass *p = context;
    for (int64_t token = task * TOKEN_RUN; token < min64(p->hidden->tokens, (task + 1) * TOKEN_RUN); token++)
        p->current(p, token, p->scratch + worker * 3 * p->widest);
}

/* `width` is that of the product whose input the step prepares, if any. */
static void each_token(pass *p, token_step *step, int64_t width, intattn_stage stage) {
    p->current = step, p->input.width = round_up(width, 64);
    parallel_for(p->threads, ceil_div(p->hidden->tokens, TOKEN_RUN), token_task, p);
    charge(p, stage);
}

static void product_task(void *context, int64_t task, int worker) {
    pass *p = context;
    (void)worker;
    int64_t token_runs = ceil_div(p->hidden->tokens, PRODUCT_TOKENS), panels = ceil_div(p->matrix->rows, BLOCK);
    int64_t token = task % token_runs * PRODUCT_TOKENS, panel = task / token_runs * p->panel_run;
    p->tier->linear(&p->input, token, min64(PRODUCT_TOKENS, p->hidden->tokens - token), p->matrix, panel,
                    min64(p->panel_run, panels - panel), p->output, p->output_stride);
}

static void multiply(pass *p, const intattn_matrix *matrix, intattn_stage stage) {
    int64_t panels = ceil_div(matrix->rows, BLOCK);
    p->matrix = matrix, p->output_stride = (panels | 1) * BLOCK;
    p->panel_run = max64(PRODUCT_BYTES / (BLOCK * p->input.width) & ~1, 2);
    parallel_for(p->threads, ceil_div(panels, p->panel_run) * ceil_div(p->hidden->tokens, PRODUCT_TOKENS), product_task,
                 p);
    for (int64_t token = 0; token < p->hidden->tokens; token++)
        p->output_scales[token] = scale_shift(p->input.scales[token], matrix->exponent + linear_shift(&p->input));
    charge(p, stage);
}

static row vector_row(intattn_vector vector) { return wide_row(vector.codes, vector.scale); }
static int32_t *output_at(const pass *p, int64_t token) { return p->output + token * p->output_stride; }

/* The last product's row, with its bias. */
static row take_output(const pass *p, int64_t token) {
    row y = wide_row(output_at(p, token), p->output_scales[token]);
    if (p->matrix->bias.codes)
        y.scale = p->tier->residual(output_at(p, token), y, vector_row(p->matrix->bias), p->matrix->rows);
    return y;
}

static row normed(const pass *p, int32_t *out, row x, intattn_vector gain, int64_t width) {
    return gain.codes ? wide_row(out, p->tier->rmsnorm(out, x, vector_row(gain), p->network->eps, width)) : x;
}

static void set_input(pass *p, int64_t token, row x, int64_t width, int32_t *scratch) {
    scale unit = p->tier->rotate(scratch, x, width);
    p->input.scales[token] = p->tier->requant(scratch, wide_row(scratch, unit), p->input.width, p->input.limit);
    p->tier->set_operand(&p->input, token, scratch);
}

static row hidden_row(const pass *p, int64_t token) {
    return wide_row(p->hidden->codes + token * p->network->hidden, p->hidden->scales[token]);
}

static void add_output(pass *p, int64_t token, intattn_vector norm) {
    int64_t width = p->network->hidden;
    row y = normed(p, output_at(p, token), take_output(p, token), norm, width);
    p->hidden->scales[token] = p->tier->residual(p->hidden->codes + token * width, hidden_row(p, token), y, width);
}

static void set_normed_input(pass *p, int64_t token, intattn_vector gain, int32_t *scratch) {
    int64_t width = p->network->hidden;
    set_input(p, token, normed(p, scratch + 2 * p->widest, hidden_row(p, token), gain, width), width, scratch);
}

static void enter_layer(pass *p, int64_t token, int32_t *scratch) {
    if (p->before) add_output(p, token, p->before->mlp_output_norm);
    if (p->layer) set_normed_input(p, token, p->layer->attention_norm, scratch);
}

static scale turn_head(const pass *p, int64_t token, int32_t *codes, scale unit, intattn_vector gain) {
    int64_t dim = p->layer->store->head_dim;
    const int32_t *turn = p->step->turns + (p->layer->rope * p->hidden->tokens + token) * dim;
    return p->tier->rope(codes, normed(p, codes, wide_row(codes, unit), gain, dim).scale, turn, dim);
}

static void place_heads(pass *p, int64_t token, int32_t *scratch) {
    const intattn_store *store = p->layer->store;
    int64_t heads = p->network->heads, dim = store->head_dim;
    scale unit = take_output(p, token).scale;
    int32_t *q = output_at(p, token), *k = q + heads * dim, *v = k + store->kv_heads * dim;
    for (int64_t head = 0; head < heads; head++)
        p->query_scales[token * heads + head] = turn_head(p, token, q + head * dim, unit, p->layer->q_norm);
    for (int64_t head = 0; head < store->kv_heads; head++) {
        row key = wide_row(k + head * dim, turn_head(p, token, k + head * dim, unit, p->layer->k_norm));
        p->tier->store_token(store, p->step->slots[token], head, key, wide_row(v + head * dim, unit), 0, 0, scratch);
    }
}

static intattn_status attend(pass *p) {
    int64_t heads = p->network->heads, head_bytes = p->layer->store->head_dim * (int64_t)sizeof(int32_t);
    intattn_request request = {
        .q = {p->output, INTATTN_INT32, 0, head_bytes, p->output_stride * (int64_t)sizeof(int32_t)},
        .y = {p->attended, INTATTN_INT32, 0, head_bytes, heads * head_bytes},
        .batch = 1,
        .heads = heads,
        .queries = p->hidden->tokens,
        .spans = p->step->spans,
        .span_count = p->step->span_count,
        .left = p->layer->window,
        .right = 0,
        .scale = p->layer->score_scale,
        .softcap = p->layer->softcap,
        .scalar_sites = p->layer->scalar_sites,
        .threads = p->threads};
    intattn_status status = run_attention(p->tier, (attention_call){.request = &request,
                                                                    .store = p->layer->store,
                                                                    .table = &p->step->table,
                                                                    .q_scales = p->query_scales,
                                                                    .y_scales = p->attended_scales});
    charge(p, INTATTN_STAGE_ATTENTION);
    return status;
}

static void join(pass *p, int64_t token, int32_t *scratch) {
    int64_t heads = p->network->heads, dim = p->layer->store->head_dim;
    int32_t *codes = p->attended + token * heads * dim;
    scale unit = p->tier->join_heads(codes, p->attended_scales + token * heads, heads, dim);
    set_input(p, token, wide_row(codes, unit), heads * dim, scratch);
}

static void enter_mlp(pass *p, int64_t token, int32_t *scratch) {
    add_output(p, token, p->layer->attention_output_norm);
    set_normed_input(p, token, p->layer->mlp_norm, scratch);
}

static void gate(pass *p, int64_t token, int32_t *scratch) {
    int64_t width = p->network->mlp;
    row both = take_output(p, token);
    scale unit =
        p->tier->swiglu(output_at(p, token), both, wide_row(both.codes + width, both.scale), p->network->gelu, width);
    set_input(p, token, wide_row(both.codes, unit), width, scratch);
}

static intattn_status run_layer(pass *p) {
    const intattn_layer *layer = p->layer;
    const intattn_network *network = p->network;
    each_token(p, enter_layer, network->hidden, INTATTN_STAGE_NORM);
    multiply(p, &layer->qkv, INTATTN_STAGE_LINEAR);
    each_token(p, place_heads, 0, INTATTN_STAGE_ROPE);
    intattn_status status = attend(p);
    if (status) return status;
    each_token(p, join, network->heads * layer->store->head_dim, INTATTN_STAGE_JOIN);
    multiply(p, &layer->out, INTATTN_STAGE_LINEAR);
    each_token(p, enter_mlp, network->hidden, INTATTN_STAGE_NORM);
    multiply(p, &layer->gate_up, INTATTN_STAGE_LINEAR);
    each_token(p, gate, network->mlp, INTATTN_STAGE_GATE);
    multiply(p, &layer->down, INTATTN_STAGE_LINEAR);
    return INTATTN_OK;
}

/* Gives the pass its buffers, for products of up to `outputs` rows. Returns what to free, or null. */
static void *allocate(pass *p, int64_t outputs) {
    const intattn_network *network = p->network;
    int64_t tokens = p->hidden->tokens, query_width = network->heads * network->layers->store->head_dim;
    p->widest = round_up(max64(max64(network->hidden, network->mlp), query_width), 64);
    arena memory = {0};
    for (int round = 0; round < 2; round++) {
        p->input.codes = carve(&memory, tokens * p->widest, sizeof *p->input.codes);
        p->input.offsets = carve(&memory, tokens, sizeof *p->input.offsets);
        p->input.scales = carve(&memory, tokens, sizeof(scale));
        p->output = carve(&memory, tokens * (outputs + 2 * BLOCK), sizeof *p->output);
        p->output_scales = carve(&memory, tokens, sizeof(scale));
        p->attended = carve(&memory, tokens * query_width, sizeof *p->attended);
        p->query_scales = carve(&memory, tokens * network->heads, sizeof(scale));
        p->attended_scales = carve(&memory, tokens * network->heads, sizeof(scale));
        p->scratch = carve(&memory, p->threads * 3 * p->widest, sizeof *p->scratch);
        if (round == 0 && !arena_allocate(&memory)) return NULL;
    }
    p->clock = now_nanoseconds();
    return memory.base;
}

intattn_status intattn_run_layers(const intattn_tier *tier, const intattn_network *network, int64_t first, int64_t last,
                                  const intattn_step *step, const intattn_hidden *hidden, int32_t threads,
                                  int64_t *nanoseconds) {
    pass p = {.tier = tier,
              .network = network,
              .step = step,
              .hidden = hidden,
              .threads = thread_count(threads),
              .nanoseconds = nanoseconds,
              .input.limit = 127};
    void *memory = allocate(&p, max64(max64(network->layers->qkv.rows, 2 * network->mlp), network->hidden));
    if (!memory) return INTATTN_NO_MEMORY;
    intattn_status status = INTATTN_OK;
    for (p.layer = network->layers + first; !status && p.layer < network->layers + last; p.before = p.layer++)
        status = run_layer(&p);
    p.layer = NULL;
    if (!status) each_token(&p, enter_layer, 0, INTATTN_STAGE_NORM);
    free(memory);
    return status;
}

static void enter_head(pass *p, int64_t token, int32_t *scratch) {
    set_normed_input(p, token, p->network->final_norm, scratch);
}

static void leave_head(pass *p, int64_t token, int32_t *scratch) {
    (void)scratch;
    scale cap = signed_scale(&p->network->logit_softcap);
    p->tier->to_logits(p->logits + token * p->matrix->rows, take_output(p, token), p->matrix->rows,
                       cap.mantissa ? cap_in_units(cap, 16) : 0);
}

intattn_status intattn_logits(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                              int32_t *logits, int32_t threads, int64_t *nanoseconds) {
    pass p = {.tier = tier,
              .network = network,
              .hidden = hidden,
              .threads = thread_count(threads),
              .nanoseconds = nanoseconds,
              .input.limit = HEAD_LIMIT,
              .logits = logits};
    void *memory = allocate(&p, network->head.rows);
    if (!memory) return INTATTN_NO_MEMORY;
    each_token(&p, enter_head, network->hidden, INTATTN_STAGE_NORM);
    multiply(&p, &network->head, INTATTN_STAGE_HEAD);
    each_token(&p, leave_head, 0, INTATTN_STAGE_HEAD);
    free(memory);
    return INTATTN_OK;
}
