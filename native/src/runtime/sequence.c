/* A run of tokens with its keys and values, fed through the same forward pass as Python's. */
#include "sequence.h"

#include <stdlib.h>

#define LEAST_ROOM 256
#define TOKENS_A_THREAD 48 /* in a pass: enough for each thread to keep its own tokens throughout */
#define LOGIT_ROWS 48

/* ---- Room ---- */

static int64_t slot_bytes(const intattn_store *store) { return round_up(store->head_dim, BLOCK) * planes_of(store); }

static intattn_store carve_store(arena *memory, intattn_store store, int64_t slots) {
    store.slots = slots;
    store.keys = carve(memory, store.kv_heads * slots * slot_bytes(&store), 1);
    store.values = carve(memory, store.kv_heads * slots * slot_bytes(&store), 1);
    store.key_steps = carve(memory, store.kv_heads * slots, sizeof *store.key_steps);
    store.value_steps = carve(memory, store.kv_heads * slots, sizeof *store.value_steps);
    return store;
}

static void copy_store(const intattn_store *to, const intattn_store *from, int64_t slots) {
    for (int64_t i = 0; i < 2 * from->kv_heads; i++) {
        const head_codes old = codes_of(from, i / 2, i % 2), new = codes_of(to, i / 2, i % 2);
        memcpy(new.codes, old.codes, (size_t)(slots * slot_bytes(from)));
        memcpy(new.steps, old.steps, (size_t)slots * sizeof *old.steps);
    }
}

static intattn_status make_room(intattn_sequence *s, int64_t needed) {
    if (needed <= s->room) return INTATTN_OK;
    const int64_t ample = min64(max64(s->room + s->room / 2, LEAST_ROOM), longest_sequence(s->model));
    const int64_t room = round_up(max64(needed, ample), BLOCK), layers = s->network.layer_count;
    arena memory = {0};
    carve(&memory, room, sizeof *s->tokens);
    for (int64_t i = 0; i < layers; i++) carve_store(&memory, s->stores[i], room);
    void *block = arena_allocate_zeroed(&memory);
    if (!block) return INTATTN_NO_MEMORY;

    int32_t *tokens = carve(&memory, room, sizeof *tokens);
    if (s->length) memcpy(tokens, s->tokens, (size_t)s->length * sizeof *tokens);
    for (int64_t i = 0; i < layers; i++) {
        const intattn_store larger = carve_store(&memory, s->stores[i], room);
        if (s->length) copy_store(&larger, &s->stores[i], round_up(s->length, BLOCK));
        s->stores[i] = larger;
    }
    free(s->memory);
    s->memory = block;
    s->tokens = tokens;
    s->room = room;
    return INTATTN_OK;
}

/* ---- Passes ---- */

static void carve_pass(arena *memory, running_pass *pass, const intattn_model *model) {
    const int64_t count = pass->hidden.tokens;
    pass->hidden.codes = carve(memory, count * model->network.hidden, sizeof *pass->hidden.codes);
    pass->hidden.scales = carve(memory, count, sizeof *pass->hidden.scales);
    pass->turns = carve(memory, model->ropes * count * model->network.head_dim, sizeof *pass->turns);
}

static intattn_status begin_pass(intattn_sequence *s, running_pass *pass, int64_t start, int64_t count) {
    *pass = (running_pass){.start = start, .hidden.tokens = count};
    arena memory = {0};
    carve_pass(&memory, pass, s->model);
    carve(&memory, count, sizeof(int64_t));
    if (!arena_allocate(&memory)) return INTATTN_NO_MEMORY;
    pass->memory = memory.base;
    carve_pass(&memory, pass, s->model);
    int64_t *ids = carve(&memory, count, sizeof *ids), clocks[INTATTN_STAGES] = {0};
    for (int64_t i = 0; i < count; i++) ids[i] = s->tokens[start + i];
    write_turns(s->model, start, count, pass->turns);
    return intattn_embed(s->model->facts.tier, &s->network, ids, &pass->hidden, clocks);
}

static intattn_status run_pass(intattn_sequence *s, running_pass *pass, int64_t layers, bool ends_only) {
    const int64_t count = pass->hidden.tokens, page = 0, first = pass->layers_done;
    const intattn_span span = {.queries = count, .keys = pass->start + count, .offset = pass->start};
    const intattn_placement placement = {pass->turns, &span, 1, {&page, 1, s->room}, ends_only};
    const intattn_model_facts *facts = &s->model->facts;
    int64_t clocks[INTATTN_STAGES] = {0};
    pass->layers_done += layers;
    return intattn_run_layers(facts->tier, &s->network, first, pass->layers_done, &placement, &pass->hidden, NULL,
                              facts->threads, clocks);
}

/* Of the rows from `first` on, once no layer is left. */
static intattn_status write_logits(const intattn_sequence *s, const running_pass *pass, int64_t first, int32_t *out) {
    const intattn_model_facts *facts = &s->model->facts;
    int64_t clocks[INTATTN_STAGES] = {0};
    intattn_status status = INTATTN_OK;
    for (int64_t at = first; !status && at < pass->hidden.tokens; at += LOGIT_ROWS) {
        const intattn_hidden rows = {pass->hidden.codes + at * s->network.hidden, pass->hidden.scales + at,
                                     min64(LOGIT_ROWS, pass->hidden.tokens - at)};
        status =
            intattn_logits(facts->tier, &s->network, &rows, out + (at - first) * facts->vocab, facts->threads, clocks);
    }
    return status;
}

static void end_pass(running_pass *pass) {
    release(pass->memory);
    pass->memory = NULL;
}

/* ---- Feeds ---- */

static void end_feed(intattn_sequence *s) {
    end_pass(&s->pass);
    s->fed = s->feed_end = s->length;
}

/* `rows` is null, or has room for the logits of the whole feed. */
static intattn_status finish_pass(intattn_sequence *s, int32_t *rows) {
    const int64_t count = s->pass.hidden.tokens, vocab = s->model->facts.vocab;
    intattn_status status = INTATTN_OK;
    if (rows) status = write_logits(s, &s->pass, 0, rows + (s->fed - s->length) * vocab);
    s->fed += count;
    if (!status && s->fed == s->feed_end) {
        if (rows)
            memcpy(s->logits, rows + (s->fed - s->length - 1) * vocab, (size_t)vocab * sizeof *rows);
        else
            status = write_logits(s, &s->pass, count - 1, s->logits);
        if (!status) s->length = s->fed;
        s->has_logits = !status;
    }
    end_pass(&s->pass);
    return status;
}

static intattn_status advance_feed(intattn_sequence *s, int64_t layers, int64_t tokens, int32_t *rows) {
    /* Sized for 4 to 16 threads: for fewer a pass would waste reads of the weights, and for more, memory. */
    const int64_t chunk = TOKENS_A_THREAD * clamp64(s->model->facts.threads, 4, 16);
    intattn_status status = INTATTN_OK;
    while (!status && layers > 0 && tokens > 0 && s->length < s->feed_end) {
        if (!s->pass.memory)
            status = begin_pass(s, &s->pass, s->fed, min64(min64(chunk, tokens), s->feed_end - s->fed));
        const int64_t count = min64(layers, s->network.layer_count - s->pass.layers_done);
        if (!status) status = run_pass(s, &s->pass, count, !rows);
        layers -= count;
        tokens -= s->pass.hidden.tokens;
        if (!status && s->pass.layers_done == s->network.layer_count) status = finish_pass(s, rows);
    }
    if (status) end_feed(s);
    return status;
}

intattn_status intattn_sequence_begin(intattn_sequence *s, const int32_t *tokens, int64_t count) {
    if (!s || !tokens || count < 1) return INTATTN_BAD_ARGUMENT;
    if (count > longest_sequence(s->model) - s->length) return INTATTN_PAST_CONTEXT;
    if (!tokens_are_valid(s->model, tokens, count)) return INTATTN_BAD_TOKEN;
    int32_t *copy = allocate(count * sizeof *copy); /* they may be the sequence's own, which growing moves */
    if (!copy) return INTATTN_NO_MEMORY;
    memcpy(copy, tokens, (size_t)count * sizeof *copy);
    end_feed(s);
    intattn_status status = make_room(s, s->length + count);
    if (!status) {
        memcpy(s->tokens + s->length, copy, (size_t)count * sizeof *copy);
        s->feed_end += count;
    }
    release(copy);
    return status;
}

intattn_status intattn_sequence_step(intattn_sequence *s, int64_t layers, int64_t tokens, int *done) {
    if (!s || layers < 0 || tokens < 0 || !done) return INTATTN_BAD_ARGUMENT;
    if (s->length == s->feed_end) return INTATTN_ALREADY_OVER;
    intattn_status status = advance_feed(s, layers ? layers : INT64_MAX, tokens ? tokens : INT64_MAX, NULL);
    *done = !status && s->length == s->feed_end;
    return status;
}

intattn_status intattn_sequence_feed(intattn_sequence *s, const int32_t *tokens, int64_t count) {
    intattn_status status = intattn_sequence_begin(s, tokens, count);
    return status ? status : advance_feed(s, INT64_MAX, INT64_MAX, NULL);
}

intattn_status intattn_sequence_feed_all_logits(intattn_sequence *s, const int32_t *tokens, int64_t count,
                                                int32_t *logits) {
    intattn_status status = logits ? intattn_sequence_begin(s, tokens, count) : INTATTN_BAD_ARGUMENT;
    return status ? status : advance_feed(s, INT64_MAX, INT64_MAX, logits);
}

/* ---- The rest ---- */

intattn_status intattn_sequence_new(const intattn_model *model, int64_t reserved, intattn_sequence **out) {
    if (out) *out = NULL;
    if (!model || reserved < 0 || !out) return INTATTN_BAD_ARGUMENT;
    if (reserved > longest_sequence(model)) return INTATTN_PAST_CONTEXT;
    intattn_sequence *s = calloc(1, sizeof *s);
    if (!s) return INTATTN_NO_MEMORY;
    s->model = model;
    s->network = model->network;
    s->network.layers = s->layers = calloc(model->facts.layers, sizeof *s->layers);
    s->stores = calloc(model->facts.layers, sizeof *s->stores);
    s->logits = allocate(model->facts.vocab * sizeof *s->logits);
    intattn_status status = s->layers && s->stores && s->logits ? INTATTN_OK : INTATTN_NO_MEMORY;
    for (int i = 0; !status && i < model->facts.layers; i++) {
        s->stores[i] = model->store_shapes[i];
        s->layers[i] = model->layers[i];
        s->layers[i].store = &s->stores[i];
    }
    if (!status) status = make_room(s, reserved);
    if (status)
        intattn_sequence_free(s);
    else
        *out = s;
    return status;
}

void intattn_sequence_free(intattn_sequence *s) {
    if (!s) return;
    end_pass(&s->pass);
    release(s->logits);
    free(s->layers);
    free(s->stores);
    free(s->memory);
    free(s);
}

int64_t intattn_sequence_length(const intattn_sequence *s) { return s ? s->length : 0; }
const int32_t *intattn_sequence_tokens(const intattn_sequence *s) { return s ? s->tokens : NULL; }

intattn_status intattn_sequence_logits(intattn_sequence *s, const int32_t **logits) {
    if (!s || !s->length || !logits) return INTATTN_BAD_ARGUMENT;
    intattn_status status = INTATTN_OK;
    if (!s->has_logits) { /* running the last token again rewrites its keys and values as they are */
        running_pass again;
        status = begin_pass(s, &again, s->length - 1, 1);
        if (!status) status = run_pass(s, &again, s->network.layer_count, true);
        if (!status) status = write_logits(s, &again, 0, s->logits);
        end_pass(&again);
        s->has_logits = !status;
    }
    *logits = status ? NULL : s->logits;
    return status;
}

intattn_status intattn_sequence_rewind(intattn_sequence *s, int64_t length) {
    if (!s || length < 0 || length > s->length) return INTATTN_BAD_ARGUMENT;
    if (length == s->length) return INTATTN_OK;
    s->length = length;
    s->has_logits = false;
    end_feed(s);
    return INTATTN_OK;
}
