/* The forward pass: what happens to each token between the matrix products. schedule.c shares it between threads. */
#include "schedule.h"

/* What attention takes and gives, besides the queries themselves. */
typedef struct {
    int64_t *slots; /* [tokens] where each one's key and value go */
    scale *query_scales; /* [tokens, heads] */
    int32_t *output; /* [tokens, heads, head_dim] */
    scale *output_scales; /* [tokens, heads] */
    const intattn_span *spans; /* the placement's, or `end_spans` */
    intattn_span *end_spans; /* [spans] */
} attention_buffers;

typedef struct {
    int64_t *nanoseconds; /* [INTATTN_STAGES] */
    int64_t last_reading;
} stopwatch;

struct pass {
    const intattn_tier *tier;
    const row_steps *steps;
    const intattn_network *network;
    const intattn_placement *placement;
    const intattn_hidden *hidden; /* the residual stream */
    const intattn_layer *layer;
    const intattn_layer *unfinished; /* the layer whose MLP output has yet to join the stream */
    int32_t *logits; /* [tokens, vocabulary] */
    int32_t *taps; /* null, or where token 0's input to the next product is copied */
    team crew;
    projection linear;
    attention_buffers attention;
    stopwatch clock;
};

static void charge(stopwatch *clock, intattn_stage stage) {
    int64_t now = now_nanoseconds();
    clock->nanoseconds[stage] += now - clock->last_reading;
    clock->last_reading = now;
}

static void each_token(pass *p, token_function *function, intattn_stage stage) {
    for_each_token(&p->crew, function);
    charge(&p->clock, stage);
}

/* A product, after `make_input` has given each token its `width` codes. */
static void project(pass *p, token_function *make_input, intattn_stage input_stage, int64_t width,
                    const intattn_matrix *matrix) {
    fill_input(&p->crew, &p->linear.input, matrix, width, make_input);
    if (p->taps) p->taps += width;
    charge(&p->clock, input_stage);
    multiply_input(&p->crew, &p->linear, matrix);
    charge(&p->clock, matrix == &p->network->head ? INTATTN_STAGE_HEAD : INTATTN_STAGE_LINEAR);
}

/* ---- One token's rows ---- */

static int64_t query_width(const intattn_network *network) { return network->heads * network->layers->store->head_dim; }
static int64_t tap_width(const intattn_network *network) {
    return 2 * network->hidden + query_width(network) + network->mlp;
}
static int32_t *hidden_at(const pass *p, int64_t token) { return p->hidden->codes + token * p->network->hidden; }
static row hidden_row(const pass *p, int64_t token) { return int32_row(hidden_at(p, token), p->hidden->scales[token]); }
static int32_t *output_at(const pass *p, int64_t token) { return product_at(&p->linear, token); }

/* The last product's row with its bias: where it is, or in `room`. */
static row take_output(const pass *p, int64_t token, int32_t *room) {
    const product_row product = product_of(&p->linear, token);
    const row y = p->steps->take_product(room, &product), bias = vector_row(product.matrix->bias);
    return bias.codes ? int32_row(room, p->steps->residual(room, y, bias, product.matrix->rows)) : y;
}

/* RMSNorm into `out`; or x itself, where the model has no such norm. */
static row normed(const pass *p, int32_t *out, row x, intattn_vector gain, int64_t width) {
    if (!gain.codes) return x;
    return int32_row(out, p->steps->rmsnorm(out, x, vector_row(gain), p->network->eps, width));
}

static void set_input(pass *p, int64_t token, row x, int64_t width, int32_t *scratch) {
    if (p->taps) memcpy(p->taps + token * tap_width(p->network), x.codes, width * sizeof *x.codes);
    p->steps->set_decoder_input(&p->linear.input, token, x, width, scratch);
}

static void set_normed_input(pass *p, int64_t token, intattn_vector gain, int32_t *scratch) {
    int64_t width = p->network->hidden;
    set_input(p, token, normed(p, spare_row(&p->crew, scratch), hidden_row(p, token), gain, width), width, scratch);
}

/* Adds the last product's row to the residual stream. */
static void add_output(pass *p, int64_t token, intattn_vector gain, int32_t *scratch) {
    int64_t width = p->network->hidden;
    row y = normed(p, scratch, take_output(p, token, scratch), gain, width);
    p->hidden->scales[token] = p->steps->residual(hidden_at(p, token), hidden_row(p, token), y, width);
}

/* ---- A layer, in order ---- */

static void finish_layer(pass *p, int64_t token, int32_t *scratch) {
    if (p->unfinished) add_output(p, token, p->unfinished->mlp_output_norm, scratch);
}

/* Finishing the layer before here saves a parallel region. */
static void enter_layer(pass *p, int64_t token, int32_t *scratch) {
    finish_layer(p, token, scratch);
    set_normed_input(p, token, p->layer->attention_norm, scratch);
}

/* A query's or key's own norm, then RoPE, in place. */
static scale turn_head(const pass *p, int64_t token, int32_t *codes, scale unit, intattn_vector gain) {
    int64_t dim = p->layer->store->head_dim;
    const int32_t *turn = p->placement->turns + (p->layer->rope * p->hidden->tokens + token) * dim;
    row head = normed(p, codes, int32_row(codes, unit), gain, dim);
    return p->steps->rope(codes, head.scale, turn, dim);
}

/* Queries stay in the product's output; keys and values go to the store, a batch of heads at a time. */
static void place_heads(pass *p, int64_t first, int64_t end, int32_t *scratch) {
    const intattn_store *store = p->layer->store;
    int64_t heads = p->network->heads, dim = store->head_dim;
    head_batch batch;
    start_batch(&batch, INTATTN_INT32, INTATTN_INT32);
    for (int64_t token = first; token < end; token++) {
        int32_t *q = output_at(p, token);
        scale unit = take_output(p, token, q).scale, *query_scales = p->attention.query_scales + token * heads;
        int32_t *k = q + heads * dim;
        int32_t *v = k + store->kv_heads * dim;
        for (int64_t head = 0; head < heads; head++)
            query_scales[head] = turn_head(p, token, q + head * dim, unit, p->layer->q_norm);
        for (int64_t head = 0; head < store->kv_heads; head++) {
            batch.keys.data[batch.count] = (const char *)(k + head * dim);
            batch.keys.scales[batch.count] = turn_head(p, token, k + head * dim, unit, p->layer->k_norm);
            batch.values.data[batch.count] = (const char *)(v + head * dim);
            batch.values.scales[batch.count] = unit;
            batch.places[batch.count++] = head * store->slots + p->attention.slots[token];
            if (batch.count == MAX_HEAD_BATCH) store_batch(p->tier, store, &batch, scratch);
        }
    }
    store_batch(p->tier, store, &batch, scratch);
}

static intattn_status attend(pass *p) {
    int64_t heads = p->network->heads;
    int64_t head_bytes = p->layer->store->head_dim * (int64_t)sizeof(int32_t);
    int64_t qkv_bytes = p->linear.output_stride * (int64_t)sizeof(int32_t);
    intattn_request request = {.q = {p->linear.output, INTATTN_INT32, 0, head_bytes, qkv_bytes},
                               .y = {p->attention.output, INTATTN_INT32, 0, head_bytes, heads * head_bytes},
                               .batch = 1,
                               .heads = heads,
                               .queries = p->crew.tokens,
                               .spans = p->attention.spans,
                               .span_count = p->placement->span_count,
                               .left = p->layer->window,
                               .right = 0,
                               .scale = p->layer->score_scale,
                               .softcap = p->layer->softcap,
                               .scalar_sites = p->layer->scalar_sites,
                               .threads = p->crew.threads};
    attention_call call = {.request = &request,
                           .store = p->layer->store,
                           .table = &p->placement->table,
                           .q_scales = p->attention.query_scales,
                           .y_scales = p->attention.output_scales};
    intattn_status status = run_attention(p->tier, call);
    charge(&p->clock, INTATTN_STAGE_ATTENTION);
    return status;
}

static void join_heads(pass *p, int64_t token, int32_t *scratch) {
    int64_t heads = p->network->heads, dim = p->layer->store->head_dim;
    int32_t *codes = p->attention.output + token * heads * dim;
    scale unit = p->steps->join_heads(codes, p->attention.output_scales + token * heads, heads, dim);
    set_input(p, token, int32_row(codes, unit), heads * dim, scratch);
}

static void enter_mlp(pass *p, int64_t token, int32_t *scratch) {
    add_output(p, token, p->layer->attention_output_norm, scratch);
    set_normed_input(p, token, p->layer->mlp_norm, scratch);
}

static void apply_gate(pass *p, int64_t token, int32_t *scratch) {
    int64_t width = p->network->mlp;
    int32_t *codes = spare_row(&p->crew, scratch);
    row gate = take_output(p, token, scratch);
    row up = int32_row(gate.codes + width, gate.scale);
    scale unit = p->steps->swiglu(codes, gate, up, p->network->gelu, width);
    set_input(p, token, int32_row(codes, unit), width, scratch);
}

/* Products take finer inputs where nothing averages their noise: in the last layer and the head, and for a sequence's
 * first token, on which all later ones lean. So does a wide layer, whose biases multiply that noise. */
static void choose_fine(pass *p, bool all) {
    bool *fine = p->linear.input.fine;
    memset(fine, all, p->hidden->tokens);
    if (all) return;
    for (int64_t i = 0; i < p->placement->span_count; i++) {
        const intattn_span *span = &p->placement->spans[i];
        fine[span->first_query] = span->offset == 0;
    }
}

INLINE int64_t last_token(const intattn_span *span) { return span->first_query + span->queries - 1; }

static void move_hidden(pass *p, int64_t to, int64_t from) {
    memmove(hidden_at(p, to), hidden_at(p, from), p->network->hidden * sizeof(int32_t));
    p->hidden->scales[to] = p->hidden->scales[from];
}

/* Once the last layer has every key and value, the pass goes on with each span's last token alone, as token i. */
static void keep_ends(pass *p) {
    const int64_t heads = p->network->heads, query_bytes = heads * p->layer->store->head_dim * sizeof(int32_t);
    attention_buffers *attention = &p->attention;
    for (int64_t i = 0; i < p->placement->span_count; i++) {
        intattn_span span = p->placement->spans[i];
        int64_t last = last_token(&span);
        move_hidden(p, i, last);
        memmove(output_at(p, i), output_at(p, last), query_bytes);
        memmove(attention->query_scales + i * heads, attention->query_scales + last * heads, heads * sizeof(scale));
        span.offset += span.queries - 1;
        span.first_query = i;
        span.queries = 1;
        attention->end_spans[i] = span;
    }
    attention->spans = attention->end_spans;
    p->crew.tokens = p->placement->span_count;
}

static void put_ends_back(pass *p) {
    for (int64_t i = p->placement->span_count - 1; i >= 0; i--) move_hidden(p, last_token(&p->placement->spans[i]), i);
}

static intattn_status run_layer(pass *p, int64_t index) {
    const intattn_network *network = p->network;
    const intattn_layer *layer = &network->layers[index];
    p->layer = layer;
    const bool is_last = index == network->layer_count - 1;
    choose_fine(p, is_last || store_is_wide(layer->store));

    project(p, enter_layer, INTATTN_STAGE_NORM, network->hidden, &layer->qkv);
    for_each_run(&p->crew, place_heads);
    charge(&p->clock, INTATTN_STAGE_ROPE);
    if (is_last && p->placement->ends_only) keep_ends(p);
    intattn_status status = attend(p);
    if (status) return status;
    project(p, join_heads, INTATTN_STAGE_JOIN, network->heads * layer->store->head_dim, &layer->out);
    project(p, enter_mlp, INTATTN_STAGE_NORM, network->hidden, &layer->gate_up);
    project(p, apply_gate, INTATTN_STAGE_GATE, network->mlp, &layer->down);
    p->unfinished = layer;
    return INTATTN_OK;
}

/* ---- The head ---- */

static void enter_head(pass *p, int64_t token, int32_t *scratch) {
    set_normed_input(p, token, p->network->final_norm, scratch);
}

static void write_logits(pass *p, int64_t token, int32_t *scratch) {
    (void)scratch;
    int64_t vocabulary = p->network->head.rows;
    scale cap = signed_scale(&p->network->logit_softcap);
    int64_t cap_q16 = cap.mantissa ? cap_in_units(cap, 16) : 0;
    row y = take_output(p, token, output_at(p, token));
    p->tier->to_logits(p->logits + token * vocabulary, y, vocabulary, cap_q16);
}

/* ---- A whole pass ---- */

static void carve_buffers(arena *memory, pass *p, int64_t max_rows) {
    int64_t tokens = p->hidden->tokens, heads = p->network->heads;
    attention_buffers *attention = &p->attention;
    carve_schedule(memory, &p->crew, &p->linear, max_rows);
    attention->slots = carve(memory, tokens, sizeof *attention->slots);
    attention->query_scales = carve(memory, tokens * heads, sizeof *attention->query_scales);
    attention->output = carve(memory, tokens * query_width(p->network), sizeof *attention->output);
    attention->output_scales = carve(memory, tokens * heads, sizeof *attention->output_scales);
    attention->end_spans = carve(memory, p->placement ? p->placement->span_count : 0, sizeof *attention->end_spans);
}

/* Sets up the threads, the clock, and buffers for matrices of up to `max_rows`. Returns what to release, or null. */
static void *begin_pass(pass *p, int32_t threads, int64_t max_rows, int64_t *nanoseconds) {
    int64_t max_width = max64(max64(p->network->hidden, p->network->mlp), query_width(p->network));
    p->crew =
        new_team(p->tier, p, thread_count(threads), p->hidden->tokens, max_width, p->network->layers->store->head_dim);
    p->linear.input.limit = 127;
    p->linear.input.bare_sums = p->steps->takes_bare_sums;
    arena memory = {0};
    carve_buffers(&memory, p, max_rows);
    if (!arena_allocate(&memory)) return NULL;
    carve_buffers(&memory, p, max_rows);
    p->clock = (stopwatch){nanoseconds, now_nanoseconds()};
    return memory.base;
}

static void find_slots(int64_t *slots, const intattn_placement *placement) {
    const intattn_page_table *table = &placement->table;
    for (int64_t i = 0; i < placement->span_count; i++) {
        const intattn_span *span = &placement->spans[i];
        for (int64_t query = 0; query < span->queries; query++) {
            int64_t position = span->offset + query;
            int64_t page = table->pages[span->first_page + position / table->page_size];
            slots[span->first_query + query] = page * table->page_size + position % table->page_size;
        }
    }
}

intattn_status intattn_run_layers(const intattn_tier *tier, const intattn_network *network, int64_t first, int64_t last,
                                  const intattn_placement *placement, const intattn_hidden *hidden, int32_t *taps,
                                  int32_t threads, int64_t *nanoseconds) {
    pass p = {.tier = tier, .network = network, .placement = placement, .hidden = hidden, .taps = taps};
    p.steps = steps_of(tier, network->precision);
    int64_t max_rows = max64(max64(network->layers->qkv.rows, 2 * network->mlp), network->hidden);
    void *memory = begin_pass(&p, threads, max_rows, nanoseconds);
    if (!memory) return INTATTN_NO_MEMORY;
    find_slots(p.attention.slots, placement);
    p.attention.spans = placement->spans;
    intattn_status status = INTATTN_OK;
    for (int64_t index = first; !status && index < last; index++) status = run_layer(&p, index);
    if (!status) each_token(&p, finish_layer, INTATTN_STAGE_NORM);
    if (p.attention.spans != placement->spans) put_ends_back(&p);
    release(memory);
    return status;
}

intattn_status intattn_logits(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                              int32_t *logits, int32_t threads, int64_t *nanoseconds) {
    pass p = {.tier = tier, .network = network, .hidden = hidden, .logits = logits};
    p.steps = tier->int8_steps; /* at either precision: few tokens reach the head, and nothing averages its noise */
    void *memory = begin_pass(&p, threads, network->head.rows, nanoseconds);
    if (!memory) return INTATTN_NO_MEMORY;
    choose_fine(&p, true);
    project(&p, enter_head, INTATTN_STAGE_NORM, network->hidden, &network->head);
    each_token(&p, write_logits, INTATTN_STAGE_HEAD);
    release(memory);
    return INTATTN_OK;
}

intattn_status intattn_decode(const intattn_tier *tier, const intattn_network *network, const int64_t *tokens,
                              int64_t count, const intattn_placement *placement, int32_t *logits, int32_t threads,
                              int64_t *nanoseconds) {
    intattn_hidden hidden = {.codes = allocate(count * network->hidden * sizeof(int32_t)),
                             .scales = allocate(count * sizeof(scale)),
                             .tokens = count};
    intattn_status status = hidden.codes && hidden.scales ? INTATTN_OK : INTATTN_NO_MEMORY;
    if (!status) status = intattn_embed(tier, network, tokens, &hidden, nanoseconds);
    if (!status)
        status =
            intattn_run_layers(tier, network, 0, network->layer_count, placement, &hidden, NULL, threads, nanoseconds);
    if (!status) status = intattn_logits(tier, network, &hidden, logits, threads, nanoseconds);
    release(hidden.codes);
    release(hidden.scales);
    return status;
}
