/* An encoder's pass: whole texts, end to end, through the decoder's products and attention. */
#include "pass.h"

#define SHORT_TEXT 6 /* tokens, which are too few to average their noise */
#define INPUT_LIMIT 104 /* with which byte_dot.h seldom needs a patch */

/* One layer's keys and values. Each text starts a block. */
typedef struct {
    intattn_store store;
    intattn_page_table table;
    intattn_span *spans; /* [texts] */
    int64_t *pages; /* [blocks], which count up */
    int64_t *block_texts; /* [blocks] */
    scale *query_scales, *output_scales; /* [tokens, heads] */
    int32_t *output; /* [tokens, hidden] */
} attention_buffers;

struct pass {
    const intattn_tier *tier;
    const row_steps *steps;
    const intattn_encoder *encoder;
    intattn_encoding job;
    const intattn_encoder_layer *layer;
    const intattn_encoder_layer *unfinished; /* the layer whose MLP output has yet to join the stream */
    int64_t tap; /* where a token's input to the next product goes in its row of taps */
    team crew;
    projection linear;
    intattn_matrix joined; /* the last product's, once its two planes are one */
    attention_buffers attention;
};

static bool is_fine(const intattn_encoder *e) { return e->precision == INTATTN_ARITHMETIC_WIDE; }

/* ---- One token's rows ---- */

static int32_t *hidden_at(const pass *p, int64_t token) { return p->job.hidden.codes + token * p->encoder->hidden; }
static row hidden_row(const pass *p, int64_t token) {
    return int32_row(hidden_at(p, token), p->job.hidden.scales[token]);
}
static int32_t *output_at(const pass *p, int64_t token) { return product_at(&p->linear, token); }

/* The last product's row with its bias; and with `stream`, if that has codes. */
static row biased_output(const pass *p, int64_t token, int32_t *out, row stream) {
    const product_row y = product_of(&p->linear, token);
    return int32_row(out, p->steps->add_bias(out, &y, stream));
}

static void set_hidden(pass *p, int64_t token, row x, const intattn_norm *norm) {
    const intattn_encoder *e = p->encoder;
    p->job.hidden.scales[token] =
        p->steps->layer_norm(hidden_at(p, token), x, vector_row(norm->gain), vector_row(norm->bias), e->eps, e->hidden);
}

static void set_input(pass *p, int64_t token, row x, int64_t width, int32_t *scratch) {
    const int64_t tap_width = encoder_tap_width(p->encoder);
    if (p->job.taps) memcpy(p->job.taps + token * tap_width + p->tap, x.codes, width * sizeof *x.codes);
    p->steps->set_encoder_input(&p->linear.input, token, x, width, scratch);
}

static void join_planes(pass *p, int64_t token, int32_t *scratch) {
    (void)scratch;
    int32_t *y = output_at(p, token);
    for (int64_t i = 0, outputs = p->joined.rows; i < outputs; i++) y[i] = (y[i] >> 1) + (y[outputs + i] >> 1);
    p->linear.output_scales[token] = scale_shift(p->linear.output_scales[token], 1);
}

/* A product, after `make_input` has given each token its `width` codes. */
static void project(pass *p, token_function *make_input, int64_t width, const intattn_matrix *matrix) {
    fill_input(&p->crew, &p->linear.input, matrix, width, make_input);
    p->tap += width;
    multiply_input(&p->crew, &p->linear, matrix);
    if (!is_fine(p->encoder)) return;
    p->joined = *matrix;
    p->joined.rows = matrix->outputs;
    p->linear.matrix = &p->joined;
    for_each_token(&p->crew, join_planes);
}

/* ---- A layer, in order ---- */

static row word_row(const pass *p, int64_t word, int32_t *scratch) {
    const intattn_encoder *e = p->encoder;
    const int64_t padded = round_up(e->hidden, 64);
    p->tier->widen(scratch + padded, e->words + word * padded, padded);
    p->tier->unrotate(scratch, e->hidden);
    return int32_row(scratch, make_scale(e->word_scales[word], e->word_exponent - 6));
}

static void embed_token(pass *p, int64_t token, int32_t *scratch) {
    const intattn_encoder *e = p->encoder;
    const intattn_token *of = &p->job.tokens[token];
    row x = word_row(p, of->word, scratch);
    if (is_fine(e)) {
        const row first = int32_row(memcpy(hidden_at(p, token), scratch, e->hidden * sizeof *scratch), x.scale);
        x.scale = p->tier->residual(scratch, word_row(p, e->vocab + of->word, scratch), first, e->hidden);
    }
    if (e->types.codes) x.scale = p->tier->residual(scratch, x, table_row(e->types, of->type, e->hidden), e->hidden);
    if (e->positions.codes)
        x.scale = p->tier->residual(scratch, x, table_row(e->positions, of->position, e->hidden), e->hidden);
    set_hidden(p, token, x, &e->embedding_norm);
}

static void add_mlp_output(pass *p, int64_t token, int32_t *scratch) {
    set_hidden(p, token, biased_output(p, token, scratch, hidden_row(p, token)), &p->unfinished->mlp_norm);
}

/* Finishing what came before here saves a parallel region. */
static void enter_layer(pass *p, int64_t token, int32_t *scratch) {
    if (p->layer == p->encoder->layers) embed_token(p, token, scratch);
    if (p->unfinished) add_mlp_output(p, token, scratch);
    set_input(p, token, hidden_row(p, token), p->encoder->hidden, scratch);
}

/* A token's queries and keys pass RoPE, in place. Returns the scale of them all. */
static scale turn_heads(const pass *p, int64_t token, scale unit) {
    const int64_t dim = p->attention.store.head_dim;
    const int32_t *turn = p->encoder->turns + p->job.tokens[token].position * dim;
    scale turned = unit;
    for (int64_t head = 0; head < 2 * p->encoder->heads; head++)
        turned = p->steps->rope(output_at(p, token) + head * dim, unit, turn, dim);
    return turned;
}

/* Queries stay in the product's output. A text's last token also fills the rest of its block, which no query sees,
 * since whole sets of lanes are the quickest to store. */
static void place_block(void *context, int64_t block, int worker) {
    pass *p = context;
    attention_buffers *a = &p->attention;
    const intattn_span *span = &a->spans[a->block_texts[block]];
    const int64_t heads = p->encoder->heads, hidden = p->encoder->hidden, dim = a->store.head_dim;
    const int64_t done = (block - span->first_page) * BLOCK, first = span->first_query + done;
    const int64_t count = min64(span->keys - done, BLOCK), filled = round_up(count, p->tier->lanes);
    scale units[BLOCK], key_units[BLOCK];
    for (int64_t i = 0; i < count; i++) {
        units[i] = biased_output(p, first + i, output_at(p, first + i), (row){0}).scale;
        key_units[i] = p->encoder->turns ? turn_heads(p, first + i, units[i]) : units[i];
        for (int64_t head = 0; head < heads; head++) a->query_scales[(first + i) * heads + head] = key_units[i];
    }
    int32_t *scratch = p->crew.scratch + worker * p->crew.scratch_words;
    head_batch batch;
    start_batch(&batch, INTATTN_INT32, INTATTN_INT32);
    for (int64_t head = 0; head < heads; head++) {
        for (int64_t slot = 0; slot < filled; slot++) {
            const int64_t i = min64(slot, count - 1);
            const int32_t *key = output_at(p, first + i) + hidden + head * dim;
            batch.keys.data[batch.count] = (const char *)key;
            batch.values.data[batch.count] = (const char *)(key + hidden);
            batch.keys.scales[batch.count] = key_units[i];
            batch.values.scales[batch.count] = units[i];
            batch.places[batch.count++] = head * a->store.slots + block * BLOCK + slot;
            if (batch.count == MAX_HEAD_BATCH) store_batch(p->tier, &a->store, &batch, scratch);
        }
    }
    store_batch(p->tier, &a->store, &batch, scratch);
}

/* Each query's row is the one before, moved on by a key. */
static intattn_tensor offset_mask(const intattn_encoder *e) {
    const int64_t word = sizeof *e->offset_biases;
    if (!e->offset_biases) return (intattn_tensor){0};
    return (intattn_tensor){(void *)(e->offset_biases + e->reach), INTATTN_FLOAT32, 0, (2 * e->reach + 1) * word,
                            -word};
}

static intattn_status attend(pass *p) {
    const attention_buffers *a = &p->attention;
    const intattn_request request = {.heads = p->encoder->heads,
                                     .spans = a->spans,
                                     .span_count = p->job.texts,
                                     .mask = offset_mask(p->encoder),
                                     .mask_keys = p->encoder->reach + 1,
                                     .left = -1,
                                     .right = -1,
                                     .scale = p->encoder->score_scale,
                                     .scalar_sites = p->encoder->scalar_sites};
    const attention_call call = {.store = &a->store,
                                 .table = &a->table,
                                 .q_scales = a->query_scales,
                                 .y_scales = a->output_scales,
                                 .mask_by_span = true};
    return attend_from_product(&p->crew, &p->linear, request, call, a->output);
}

static void join_heads(pass *p, int64_t token, int32_t *scratch) {
    const int64_t heads = p->encoder->heads, hidden = p->encoder->hidden;
    int32_t *codes = p->attention.output + token * hidden;
    scale unit = p->steps->join_heads(codes, p->attention.output_scales + token * heads, heads, hidden / heads);
    set_input(p, token, int32_row(codes, unit), hidden, scratch);
}

static void enter_mlp(pass *p, int64_t token, int32_t *scratch) {
    set_hidden(p, token, biased_output(p, token, scratch, hidden_row(p, token)), &p->layer->attention_norm);
    set_input(p, token, hidden_row(p, token), p->encoder->hidden, scratch);
}

static void activate(pass *p, int64_t token, int32_t *scratch) {
    const product_row y = product_of(&p->linear, token);
    int32_t *codes = spare_row(&p->crew, scratch);
    scale unit = p->steps->gelu(codes, &y);
    set_input(p, token, int32_row(codes, unit), p->encoder->mlp, scratch);
}

static void apply_gate(pass *p, int64_t token, int32_t *scratch) {
    const int64_t mlp = p->encoder->mlp;
    const row gate = biased_output(p, token, output_at(p, token), (row){0});
    int32_t *codes = spare_row(&p->crew, scratch);
    scale unit = p->steps->swiglu(codes, gate, int32_row(gate.codes + mlp, gate.scale), false, mlp);
    set_input(p, token, int32_row(codes, unit), mlp, scratch);
}

static void move_hidden(pass *p, int64_t to, int64_t from) {
    memmove(hidden_at(p, to), hidden_at(p, from), p->encoder->hidden * sizeof(int32_t));
    p->job.hidden.scales[to] = p->job.hidden.scales[from];
}

/* Where only first tokens are pooled, the last layer goes on with those alone, as token i of text i. */
static void keep_firsts(pass *p) {
    const int64_t heads = p->encoder->heads, bytes = p->encoder->hidden * sizeof(int32_t);
    attention_buffers *a = &p->attention;
    for (int64_t text = 0; text < p->job.texts; text++) {
        const int64_t first = a->spans[text].first_query;
        move_hidden(p, text, first);
        memmove(output_at(p, text), output_at(p, first), bytes);
        memmove(a->query_scales + text * heads, a->query_scales + first * heads, heads * sizeof(scale));
        a->spans[text].first_query = text;
        a->spans[text].queries = 1;
        p->linear.input.fine[text] = true;
    }
    p->crew.tokens = p->job.texts;
}

static void put_firsts_back(pass *p) {
    for (int64_t text = p->job.texts - 1, first = p->job.hidden.tokens; text >= 0; text--)
        move_hidden(p, first -= p->job.lengths[text], text);
}

static intattn_status run_layer(pass *p, int64_t index) {
    const intattn_encoder *e = p->encoder;
    p->layer = &e->layers[index];
    project(p, enter_layer, e->hidden, &p->layer->qkv);
    parallel_ranges(p->crew.threads, p->attention.table.count, place_block, p);
    if (p->job.firsts_only && index == e->layer_count - 1) keep_firsts(p);
    intattn_status status = attend(p);
    if (status) return status;
    project(p, join_heads, e->hidden, &p->layer->out);
    project(p, enter_mlp, e->hidden, &p->layer->up);
    project(p, p->layer->up.outputs > e->mlp ? apply_gate : activate, e->mlp, &p->layer->down);
    p->unfinished = p->layer;
    return INTATTN_OK;
}

/* ---- A whole pass ---- */

static void carve_buffers(arena *memory, pass *p, int64_t blocks) {
    const intattn_encoder *e = p->encoder;
    const int64_t tokens = p->crew.tokens, dim = e->hidden / e->heads, vectors = e->heads * blocks * BLOCK;
    attention_buffers *a = &p->attention;
    carve_schedule(memory, &p->crew, &p->linear, max64(e->layers->qkv.rows, e->layers->up.rows));
    a->spans = carve(memory, p->job.texts, sizeof *a->spans);
    a->pages = carve(memory, blocks, sizeof *a->pages);
    a->table = (intattn_page_table){a->pages, blocks, BLOCK};
    a->block_texts = carve(memory, blocks, sizeof *a->block_texts);
    a->query_scales = carve(memory, tokens * e->heads, sizeof *a->query_scales);
    a->output_scales = carve(memory, tokens * e->heads, sizeof *a->output_scales);
    a->output = carve(memory, tokens * e->hidden, sizeof *a->output);

    const int64_t store_start = memory->used;
    a->store = (intattn_store){.slots = blocks * BLOCK, .kv_heads = e->heads, .head_dim = dim, .v_head_dim = dim};
    a->store.wide = e->precision;
    a->store.keys = carve(memory, vectors, round_up(dim, BLOCK) * planes_of(&a->store));
    a->store.values = carve(memory, vectors, round_up(dim, BLOCK) * planes_of(&a->store));
    a->store.key_steps = carve(memory, vectors, sizeof(int32_t));
    a->store.value_steps = carve(memory, vectors, sizeof(int32_t));
    if (memory->base) memset(a->store.keys, 0, memory->used - store_start);
}

static void place_texts(pass *p) {
    attention_buffers *a = &p->attention;
    for (int64_t text = 0, token = 0, block = 0; text < p->job.texts; token += p->job.lengths[text++]) {
        const int64_t length = p->job.lengths[text];
        a->spans[text] = (intattn_span){.first_query = token, .queries = length, .keys = length, .first_page = block};
        memset(p->linear.input.fine + token, length <= SHORT_TEXT || is_fine(p->encoder), length);
        for (int64_t end = block + ceil_div(length, BLOCK); block < end; block++) {
            a->pages[block] = block;
            a->block_texts[block] = text;
        }
    }
}

/* Sets up the threads and the buffers. Returns what to release, or null. */
static void *begin_pass(pass *p, int threads) {
    const intattn_encoder *e = p->encoder;
    p->crew = new_team(p->tier, p, threads, p->job.hidden.tokens, max64(e->hidden, e->mlp), e->hidden / e->heads);
    p->linear.input.limit = INPUT_LIMIT;
    p->linear.input.bare_sums = p->steps->takes_bare_sums;
    int64_t blocks = 0;
    for (int64_t text = 0; text < p->job.texts; text++) blocks += ceil_div(p->job.lengths[text], BLOCK);
    arena memory = {0};
    carve_buffers(&memory, p, blocks);
    if (!arena_allocate(&memory)) return NULL;
    carve_buffers(&memory, p, blocks);
    place_texts(p);
    return memory.base;
}

intattn_status encode_texts(const intattn_tier *tier, const intattn_encoder *encoder, intattn_encoding job,
                            int threads) {
    pass p = {.tier = tier, .steps = steps_of(tier, encoder->precision), .encoder = encoder, .job = job};
    void *memory = begin_pass(&p, threads);
    if (!memory) return INTATTN_NO_MEMORY;
    intattn_status status = INTATTN_OK;
    for (int64_t index = job.first_layer; !status && index < job.end_layer; index++) status = run_layer(&p, index);
    if (!status) for_each_token(&p.crew, add_mlp_output);
    if (!status && job.firsts_only) put_firsts_back(&p);
    release(memory);
    return status;
}
