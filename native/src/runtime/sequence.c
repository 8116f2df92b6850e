/* A run of tokens, fed through the same forward pass as Python's. */
#include "sequence.h"

#include <stdlib.h>

#define LOGIT_ROWS 48

/* ---- Passes ---- */

/* Once the arena has memory, the pass is placed too. */
static void carve_pass(arena *memory, running_pass *pass, intattn_sequence *s, int64_t start) {
    const int64_t count = pass->hidden.tokens;
    pass->hidden.codes = carve(memory, count * s->network.hidden, sizeof *pass->hidden.codes);
    pass->hidden.scales = carve(memory, count, sizeof *pass->hidden.scales);
    int32_t *turns = carve(memory, count * s->model->rope_channels, sizeof *turns);
    int64_t *ids = carve(memory, count, sizeof *ids), *pages = carve(memory, s->ring / BLOCK + 1, sizeof *pages);
    if (!memory->base) return;
    for (int64_t i = 0; i < count; i++) ids[i] = s->tokens[start + i];
    write_turns(s->model, start, count, turns);
    pass->placement = (intattn_placement){.tokens = ids, .turns = turns};
    place_pass(s, pass, start, pages);
}

static intattn_status begin_pass(intattn_sequence *s, running_pass *pass, int64_t start, int64_t count) {
    *pass = (running_pass){.hidden.tokens = count};
    if (start == s->recent.done) keep_snapshot(s);
    arena memory = {0};
    carve_pass(&memory, pass, s, start);
    if (!arena_allocate(&memory)) return INTATTN_NO_MEMORY;
    pass->memory = memory.base;
    carve_pass(&memory, pass, s, start);
    int64_t clocks[INTATTN_STAGES] = {0};
    return intattn_embed(s->model->facts.tier, &s->network, pass->placement.tokens, &pass->hidden, clocks);
}

static intattn_status run_pass(intattn_sequence *s, running_pass *pass, int64_t layers, bool ends_only) {
    const intattn_model_facts *facts = &s->model->facts;
    const int64_t first = pass->layers_done;
    int64_t clocks[INTATTN_STAGES] = {0};
    pass->layers_done += layers;
    pass->placement.ends_only = ends_only;
    const intattn_status status = intattn_run_layers(facts->tier, &s->network, first, pass->layers_done,
                                                     &pass->placement, &pass->hidden, NULL, facts->threads, clocks);
    const bool is_through = !status && pass->layers_done == facts->layers;
    if (is_through) s->recent.done = max64(s->recent.done, pass->spans->keys);
    s->is_spoilt = s->model->state_words && !is_through;
    return status;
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

/* A whole pass, apart from any feed's. `logits` is null, or gets the last token's. */
static intattn_status run_again(intattn_sequence *s, int64_t start, int64_t count, int32_t *logits) {
    running_pass again;
    intattn_status status = begin_pass(s, &again, start, count);
    if (!status) status = run_pass(s, &again, s->network.layer_count, true);
    if (!status && logits) status = write_logits(s, &again, count - 1, logits);
    end_pass(&again);
    return status;
}

/* A feed that is under way loses its progress, and no more. */
intattn_status catch_up(intattn_sequence *s, int64_t tokens) {
    if (caches_serve(s, tokens)) return INTATTN_OK;
    end_pass(&s->pass);
    fall_back(s, tokens);
    intattn_status status = INTATTN_OK;
    while (!status && s->recent.done < tokens)
        status = run_again(s, s->recent.done, min64(longest_pass(s->model), tokens - s->recent.done), NULL);
    return status;
}

/* ---- Feeds ---- */

static void end_feed(intattn_sequence *s) {
    end_pass(&s->pass);
    fall_back(s, s->feed_end = s->length);
}

/* `rows` is null, or has room for the logits of the whole feed. */
static intattn_status finish_pass(intattn_sequence *s, int32_t *rows) {
    const int64_t start = s->pass.spans->offset, end = s->pass.spans->keys, vocab = s->model->facts.vocab;
    const int64_t first = max64(start, s->length);
    intattn_status status = INTATTN_OK;
    if (rows) status = write_logits(s, &s->pass, first - start, rows + (first - s->length) * vocab);
    if (!status && end == s->feed_end) {
        if (rows)
            memcpy(s->logits, rows + (end - s->length - 1) * vocab, (size_t)vocab * sizeof *rows);
        else
            status = write_logits(s, &s->pass, end - start - 1, s->logits);
        if (!status) s->length = end;
        s->has_logits = !status;
    }
    end_pass(&s->pass);
    return status;
}

static intattn_status advance_feed(intattn_sequence *s, int64_t layers, int64_t tokens, int32_t *rows) {
    intattn_status status = INTATTN_OK;
    while (!status && layers > 0 && tokens > 0 && s->length < s->feed_end) {
        if (!s->pass.memory) {
            fall_back(s, s->recent.done); /* which does nothing, unless a pass has failed */
            const int64_t start = s->recent.done, most = min64(longest_pass(s->model), tokens);
            status = begin_pass(s, &s->pass, start, min64(most, s->feed_end - start));
        }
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
    intattn_status status = grow_caches(s, s->length + count);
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
        if (s->layers[i].store) s->layers[i].store = s->stores + (model->layers[i].store - model->store_shapes);
    }
    if (!status) status = grow_caches(s, reserved);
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
    free_caches(s);
    free(s);
}

int64_t intattn_sequence_length(const intattn_sequence *s) { return s ? s->length : 0; }
const int32_t *intattn_sequence_tokens(const intattn_sequence *s) { return s ? s->tokens : NULL; }

intattn_status intattn_sequence_logits(intattn_sequence *s, const int32_t **logits) {
    if (!s || !s->length || !logits) return INTATTN_BAD_ARGUMENT;
    intattn_status status = INTATTN_OK;
    if (!s->has_logits) { /* running the last token again rewrites its keys and values as they are */
        status = catch_up(s, s->length - 1);
        if (!status) status = run_again(s, s->length - 1, 1, s->logits);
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
