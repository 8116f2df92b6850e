/* The forward pass. Steps on single tokens alternate with matrix products; each is one parallel region. */
#include <stdlib.h>

#include "../tier.h"

#define TOKEN_RUN 4 /* tokens a task, in the steps between products */
#define OPERAND_PADDING 32 /* rows lie an odd number of cache lines apart, so that they do not collide */
#define MIN_BYTE_TOKENS 3 /* with fewer, finding patches costs more than byte products save */
#define MIN_OWNED_TOKENS 40 /* for each thread; fewer would wait for all the weights that they must read */
#define PRODUCT_BYTES 262144 /* weights a task */

typedef struct pass pass;
typedef void token_step(pass *p, int64_t token, int32_t *scratch);

struct pass {
    const intattn_tier *tier;
    const intattn_network *network;
    const intattn_placement *placement;
    const intattn_hidden *hidden;
    const intattn_layer *layer, *before; /* `before`'s MLP output has yet to join the residual */
    int threads;
    int64_t *nanoseconds, clock;

    operand input; /* of the next product, or of the last one */
    const intattn_matrix *matrix, *next; /* the last one, and the one to come */
    scale *output_scales; /* [tokens] */
    int32_t *output; /* [tokens, output_stride] */
    int64_t *slots; /* [tokens] */

    int64_t output_stride, panel_runs, token_runs;
    int64_t own_runs; /* token runs that share each run of panels while it is in the cache */
    int32_t *attended; /* [tokens, heads, head_dim] */
    scale *query_scales, *attended_scales; /* [tokens, heads] */
    int32_t *scratch; /* [threads, 3, widest] */
    int64_t widest;
    token_step *current;
    int32_t *logits;
    _Alignas(64) atomic_bool stepped;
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

static void each_token(pass *p, token_step *step, intattn_stage stage) {
    p->current = step;
    parallel_ranges(p->threads, ceil_div(p->hidden->tokens, TOKEN_RUN), token_task, p);
    charge(p, stage);
}

static int64_t strips_of(const pass *p, const intattn_matrix *matrix) {
    return ceil_div(matrix->rows, p->tier->strip * BLOCK);
}

/* The first panel of a run. Runs are equal, in whole strips. */
static int64_t run_start(const pass *p, const intattn_matrix *matrix, int64_t run) {
    return strips_of(p, matrix) * run / p->panel_runs * p->tier->strip;
}

static void product_task(void *context, int64_t task, int worker) {
    pass *p = context;
    (void)worker;
    int64_t tokens = p->hidden->tokens, panel_run = task / p->own_runs % p->panel_runs;
    int64_t token_run = task / (p->own_runs * p->panel_runs) * p->own_runs + task % p->own_runs;
    int64_t token = tokens * token_run / p->token_runs, end_token = tokens * (token_run + 1) / p->token_runs;
    int64_t panel = run_start(p, p->matrix, panel_run);
    p->tier->linear(&p->input, token, end_token - token, p->matrix, panel,
                    run_start(p, p->matrix, panel_run + 1) - panel, p->output, p->output_stride);
}

/* While one thread takes a few tokens through a step, the others read the weights that they will need first. */
static void step_or_read_ahead(void *context, int64_t task, int worker) {
    pass *p = context;
    if (!task) {
        token_task(p, 0, worker);
        atomic_store_explicit(&p->stepped, true, memory_order_relaxed);
        return;
    }
    int64_t first_run = p->panel_runs * task / min64(p->threads, p->panel_runs);
    int64_t width = p->input.width, stream = stream_bytes(p->next->rows, width, p->tier->strip);
    int64_t at = weight_panel_at(run_start(p, p->next, first_run), p->tier->strip, width);
    int64_t end = weight_panel_at(run_start(p, p->next, first_run + 1), p->tier->strip, width);
    for (int streams = streams_of(p->tier->strip); at < end && !atomic_load_explicit(&p->stepped, memory_order_relaxed);
         at += 64) {
        for (int i = 0; i < streams; i++) (void)((const volatile uint8_t *)p->next->panels)[at + i * stream];
    }
}

/* A product, after the step that makes its input of `width` codes. */
static void multiply(pass *p, token_step *step, intattn_stage step_stage, int64_t width, const intattn_matrix *matrix) {
    int64_t tokens = p->hidden->tokens, panels = padded_rows(matrix->rows) / BLOCK;
    operand *input = &p->input;
    input->width = round_up(width, 64), input->stride = input->width + OPERAND_PADDING;
    input->weight_energy = matrix->energy, input->few = tokens < MIN_BYTE_TOKENS;
    for (int64_t b = 0; b < input->width / BLOCK; b++)
        input->block_table[b] =
            weight_block_at(b, p->tier->strip, stream_bytes(matrix->rows, input->width, p->tier->strip));
    int64_t runs = round_up(ceil_div(panels * BLOCK * input->width, PRODUCT_BYTES), p->threads);
    p->panel_runs = min64(runs, strips_of(p, matrix));
    /* With tokens enough, each thread keeps its own from step to step. Else each takes a share of the weights. */
    int64_t owners = tokens >= MIN_OWNED_TOKENS * p->threads ? p->threads : 1;
    p->own_runs = ceil_div(tokens, PRODUCT_TOKENS * owners), p->token_runs = p->own_runs * owners;
    if (tokens > TOKEN_RUN) {
        each_token(p, step, step_stage);
    } else {
        p->current = step, p->next = matrix, p->stepped = false;
        parallel_ranges(p->threads, min64(p->threads, p->panel_runs), step_or_read_ahead, p);
        charge(p, step_stage);
    }

    p->matrix = matrix, p->output_stride = (panels | 1) * BLOCK;
    parallel_ranges(p->threads, p->panel_runs * p->token_runs, product_task, p);
    for (int64_t token = 0; token < tokens; token++)
        p->output_scales[token] = scale_shift(input->scales[token], matrix->exponent + linear_shift(input, token));
    charge(p, p->logits ? INTATTN_STAGE_HEAD : INTATTN_STAGE_LINEAR);
}

static row vector_row(intattn_vector vector) { return int32_row(vector.codes, vector.scale); }
static int32_t *output_at(const pass *p, int64_t token) { return p->output + token * p->output_stride; }

/* The last product's row, with its bias. */
static row take_output(const pass *p, int64_t token) {
    row y = int32_row(output_at(p, token), p->output_scales[token]);
    if (p->matrix->bias.codes)
        y.scale = p->tier->residual(output_at(p, token), y, vector_row(p->matrix->bias), p->matrix->rows);
    return y;
}

static row normed(const pass *p, int32_t *out, row x, intattn_vector gain, int64_t width) {
    return gain.codes ? int32_row(out, p->tier->rmsnorm(out, x, vector_row(gain), p->network->eps, width)) : x;
}

static void set_input(pass *p, int64_t token, row x, int64_t width, int32_t *scratch) {
    scale unit = p->tier->rotate(scratch, x, width);
    p->input.scales[token] =
        p->tier->requant(scratch, int32_row(scratch, unit), p->input.width, limit_of(&p->input, token));
    p->tier->set_operand(&p->input, token, scratch);
}

static row hidden_row(const pass *p, int64_t token) {
    return int32_row(p->hidden->codes + token * p->network->hidden, p->hidden->scales[token]);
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
    const int32_t *turn = p->placement->turns + (p->layer->rope * p->hidden->tokens + token) * dim;
    return p->tier->rope(codes, normed(p, codes, int32_row(codes, unit), gain, dim).scale, turn, dim);
}

static void place_heads(pass *p, int64_t token, int32_t *scratch) {
    const intattn_store *store = p->layer->store;
    int64_t heads = p->network->heads, dim = store->head_dim;
    scale unit = take_output(p, token).scale;
    int32_t *q = output_at(p, token), *k = q + heads * dim, *v = k + store->kv_heads * dim;
    for (int64_t head = 0; head < heads; head++)
        p->query_scales[token * heads + head] = turn_head(p, token, q + head * dim, unit, p->layer->q_norm);
    for (int64_t head = 0; head < store->kv_heads; head++) {
        row key = int32_row(k + head * dim, turn_head(p, token, k + head * dim, unit, p->layer->k_norm));
        p->tier->store_token(store, p->slots[token], head, key, int32_row(v + head * dim, unit), 0, 0, scratch);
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
        .spans = p->placement->spans,
        .span_count = p->placement->span_count,
        .left = p->layer->window,
        .right = 0,
        .scale = p->layer->score_scale,
        .softcap = p->layer->softcap,
        .scalar_sites = p->layer->scalar_sites,
        .threads = p->threads};
    intattn_status status = run_attention(p->tier, (attention_call){.request = &request,
                                                                    .store = p->layer->store,
                                                                    .table = &p->placement->table,
                                                                    .q_scales = p->query_scales,
                                                                    .y_scales = p->attended_scales});
    charge(p, INTATTN_STAGE_ATTENTION);
    return status;
}

static void join(pass *p, int64_t token, int32_t *scratch) {
    int64_t heads = p->network->heads, dim = p->layer->store->head_dim;
    int32_t *codes = p->attended + token * heads * dim;
    scale unit = p->tier->join_heads(codes, p->attended_scales + token * heads, heads, dim);
    set_input(p, token, int32_row(codes, unit), heads * dim, scratch);
}

static void enter_mlp(pass *p, int64_t token, int32_t *scratch) {
    add_output(p, token, p->layer->attention_output_norm);
    set_normed_input(p, token, p->layer->mlp_norm, scratch);
}

static void gate(pass *p, int64_t token, int32_t *scratch) {
    int64_t width = p->network->mlp;
    row both = take_output(p, token);
    scale unit =
        p->tier->swiglu(output_at(p, token), both, int32_row(both.codes + width, both.scale), p->network->gelu, width);
    set_input(p, token, int32_row(both.codes, unit), width, scratch);
}

/* Products take finer inputs where nothing averages their noise: in the last layer and the head, and for a sequence's
 * first token, on which all later ones lean. So does a wide layer, whose biases multiply that noise. */
static void choose_fine(pass *p, bool all) {
    memset(p->input.fine, all, p->hidden->tokens);
    for (int64_t i = 0; !all && i < p->placement->span_count; i++)
        p->input.fine[p->placement->spans[i].first_query] = !p->placement->spans[i].offset;
}

static intattn_status run_layer(pass *p) {
    const intattn_layer *layer = p->layer;
    const intattn_network *network = p->network;
    choose_fine(p, layer == network->layers + network->layer_count - 1 || layer->store->wide);
    multiply(p, enter_layer, INTATTN_STAGE_NORM, network->hidden, &layer->qkv);
    each_token(p, place_heads, INTATTN_STAGE_ROPE);
    intattn_status status = attend(p);
    if (status) return status;
    multiply(p, join, INTATTN_STAGE_JOIN, network->heads * layer->store->head_dim, &layer->out);
    multiply(p, enter_mlp, INTATTN_STAGE_NORM, network->hidden, &layer->gate_up);
    multiply(p, gate, INTATTN_STAGE_GATE, network->mlp, &layer->down);
    return INTATTN_OK;
}

/* Gives the pass its buffers, for products of up to `outputs` rows. Returns what to free, or null. */
static void *allocate(pass *p, int64_t outputs) {
    const intattn_network *network = p->network;
    int64_t tokens = p->hidden->tokens, query_width = network->heads * network->layers->store->head_dim;
    p->widest = round_up(max64(max64(network->hidden, network->mlp), query_width), 64);
    arena memory = {0};
    for (int round = 0; round < 2; round++) {
        p->input.codes = carve(&memory, tokens * (p->widest + OPERAND_PADDING), sizeof *p->input.codes);
        p->input.patches = carve(&memory, tokens * patch_stride(p->widest), sizeof *p->input.patches);
        p->input.patch_counts = carve(&memory, tokens, sizeof *p->input.patch_counts);
        p->input.block_table = carve(&memory, p->widest / BLOCK, sizeof *p->input.block_table);
        p->slots = carve(&memory, tokens, sizeof *p->slots);
        p->input.fine = carve(&memory, tokens, sizeof *p->input.fine);
        p->input.offsets = carve(&memory, tokens, sizeof *p->input.offsets);
        p->input.scales = carve(&memory, tokens, sizeof(scale));
        p->output = carve(&memory, tokens * (padded_rows(outputs) + BLOCK), sizeof *p->output);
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

static void find_slots(pass *p) {
    const intattn_page_table *table = &p->placement->table;
    for (const intattn_span *span = p->placement->spans; span < p->placement->spans + p->placement->span_count;
         span++) {
        for (int64_t query = 0, position = span->offset; query < span->queries; query++, position++) {
            int64_t page = table->pages[span->first_page + position / table->page_size];
            p->slots[span->first_query + query] = page * table->page_size + position % table->page_size;
        }
    }
}

intattn_status intattn_run_layers(const intattn_tier *tier, const intattn_network *network, int64_t first, int64_t last,
                                  const intattn_placement *placement, const intattn_hidden *hidden, int32_t threads,
                                  int64_t *nanoseconds) {
    pass p = {.tier = tier,
              .network = network,
              .placement = placement,
              .hidden = hidden,
              .threads = thread_count(threads),
              .nanoseconds = nanoseconds};
    void *memory = allocate(&p, max64(max64(network->layers->qkv.rows, 2 * network->mlp), network->hidden));
    if (!memory) return INTATTN_NO_MEMORY;
    find_slots(&p);
    intattn_status status = INTATTN_OK;
    for (p.layer = network->layers + first; !status && p.layer < network->layers + last; p.before = p.layer++)
        status = run_layer(&p);
    p.layer = NULL;
    if (!status) each_token(&p, enter_layer, INTATTN_STAGE_NORM);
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
              .logits = logits};
    void *memory = allocate(&p, network->head.rows);
    if (!memory) return INTATTN_NO_MEMORY;
    choose_fine(&p, true);
    multiply(&p, enter_head, INTATTN_STAGE_NORM, network->hidden, &network->head);
    each_token(&p, leave_head, INTATTN_STAGE_HEAD);
    free(memory);
    return INTATTN_OK;
}

intattn_status intattn_decode(const intattn_tier *tier, const intattn_network *network, const int64_t *tokens,
                              int64_t count, const intattn_placement *placement, int32_t *logits, int32_t threads,
                              int64_t *nanoseconds) {
    intattn_hidden hidden = {aligned_alloc(64, round_up(count * network->hidden * sizeof(int32_t), 64)),
                             malloc(count * sizeof(scale)), count};
    intattn_status status = hidden.codes && hidden.scales ? INTATTN_OK : INTATTN_NO_MEMORY;
    if (!status) status = intattn_embed(tier, network, tokens, &hidden, nanoseconds);
    if (!status)
        status = intattn_run_layers(tier, network, 0, network->layer_count, placement, &hidden, threads, nanoseconds);
    if (!status) status = intattn_logits(tier, network, &hidden, logits, threads, nanoseconds);
    free(hidden.codes), free(hidden.scales);
    return status;
}
