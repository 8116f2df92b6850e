/* A decoder's pass: its buffers, its layers in turn, and its head. pass.c shares the work between threads. */
#include "decoder.h"

static void add_position(pass *p, int64_t token, int32_t *scratch) {
    (void)scratch;
    const int64_t width = p->network->hidden;
    const row position = table_row(p->network->positions, p->positions[token], width);
    p->hidden->scales[token] = p->tier->residual(hidden_at(p, token), hidden_row(p, token), position, width);
}

/* Nothing averages the noise of a sequence's first token, on which all later ones lean. */
static intattn_status run_layer(pass *p, const intattn_layer *layer) {
    p->layer = layer;
    for (int64_t token = 0; token < p->crew.tokens; token++)
        p->linear.input.fine[token] = layer->fine_inputs || p->positions[token] == 0;
    const intattn_status status = mix(p);
    if (status) return status;
    feed_forward(p);
    if (layer->own_table.rows) add_own_embedding(p);
    p->unfinished = layer;
    return INTATTN_OK;
}

/* ---- The head ---- */

static void enter_head(pass *p, int64_t token, int32_t *scratch) {
    p->linear.input.fine[token] = true;
    set_normed_input(p, token, &p->network->final_norm, scratch);
}

static void write_logits(pass *p, int64_t token, int32_t *scratch) {
    (void)scratch;
    int64_t vocabulary = p->network->head.outputs;
    scale cap = signed_scale(&p->network->logit_softcap);
    int64_t cap_q16 = cap.mantissa ? cap_in_units(cap, 16) : 0;
    row y = take_output(p, token, output_at(p, token));
    p->tier->to_logits(p->logits + token * vocabulary, y, vocabulary, cap_q16);
}

/* ---- A whole pass ---- */

static layer_sizes sizes_of(const intattn_network *network, int64_t first, int64_t last) {
    layer_sizes most = {.width = network->hidden};
    for (int64_t index = first; index < last; index++) {
        const intattn_layer *layer = &network->layers[index];
        const intattn_matrix *matrices[] = {&layer->qkv,  &layer->out,    &layer->gate_up,
                                            &layer->down, &layer->router, &layer->own_gate};
        for (size_t i = 0; i < sizeof matrices / sizeof *matrices; i++) most.rows = max64(most.rows, matrices[i]->rows);
        most.width = max64(most.width, max64(layer->mlp_width, layer->router.outputs));
        most.width = max64(most.width, max64(mixed_width(network, layer), layer->own_gate.outputs));
        most.width = max64(most.width, layer->state.key_dim);
        most.own_width = max64(most.own_width, layer->own_gate.outputs);
        most.taps = max64(most.taps, layer->state.taps);
        if (layer->store) most.head_dim = max64(most.head_dim, layer->store->head_dim);
        if (layer->state.heads) most.delta_heads = layer->state.heads, most.delta_channels = layer->state.channels;
        if (layer->mlp_kind != INTATTN_MLP_EXPERTS) continue;
        most.experts = max64(most.experts, layer->router.outputs);
        most.active_experts = max64(most.active_experts, layer->active_experts);
        most.expert_rows = max64(most.expert_rows, max64(layer->experts->gate_up.rows, layer->experts->down.rows));
    }
    return most;
}

static intattn_hidden carve_rows(arena *memory, int64_t tokens, int64_t width) {
    int32_t *codes = carve(memory, tokens * width, sizeof *codes);
    return (intattn_hidden){codes, carve(memory, tokens, sizeof(scale)), tokens};
}

static void carve_buffers(arena *memory, pass *p, layer_sizes most) {
    const int64_t tokens = p->hidden->tokens, heads = p->network->heads;
    attention_buffers *attention = &p->attention;
    carve_schedule(memory, &p->crew, &p->linear, most.rows);
    if (!p->placement) return;
    p->positions = carve(memory, tokens, sizeof *p->positions);
    p->origins = carve(memory, tokens, sizeof *p->origins);
    p->gate_scales = carve(memory, tokens, sizeof *p->gate_scales);
    for (int group = 0; group < 2; group++) {
        attention->slots[group] = carve(memory, tokens, sizeof **attention->slots);
        attention->end_spans[group] = carve(memory, p->placement->span_count, sizeof **attention->end_spans);
    }
    attention->query_scales = carve(memory, tokens * heads, sizeof *attention->query_scales);
    attention->output = carve(memory, tokens * heads * most.head_dim, sizeof *attention->output);
    attention->output_scales = carve(memory, tokens * heads, sizeof *attention->output_scales);
    if (most.taps) carve_recurrent(memory, p, most);
    if (most.experts) carve_experts(memory, p, most);
    if (!most.own_width) return;
    p->own.embedded = carve_rows(memory, tokens, p->network->hidden);
    p->own.rows = carve_rows(memory, tokens, most.own_width);
}

/* Sets up the threads, the clock and the buffers. Returns what to release, or null. */
static void *begin_pass(pass *p, int32_t threads, layer_sizes most, int64_t *nanoseconds) {
    p->crew = new_team(p->tier, p, thread_count(threads), p->hidden->tokens, most.width, most.head_dim);
    p->linear.input.limit = 127;
    p->linear.input.bare_sums = p->steps->takes_bare_sums;
    arena memory = {0};
    carve_buffers(&memory, p, most);
    if (!arena_allocate(&memory)) return NULL;
    carve_buffers(&memory, p, most);
    p->clock = (stopwatch){nanoseconds, now_nanoseconds()};
    return memory.base;
}

static void find_slots(int64_t *slots, const intattn_span *span, const intattn_page_table *table) {
    for (int64_t query = 0, key = span->offset; query < span->queries; query++, key++) {
        const int64_t page = table->pages[span->first_page + key / table->page_size];
        slots[span->first_query + query] = page * table->page_size + key % table->page_size;
    }
}

static void place_tokens(pass *p) {
    const intattn_cache_group *groups = p->placement->groups;
    for (int64_t i = 0, token = 0; i < p->placement->span_count; i++) {
        for (int64_t query = 0; query < groups->spans[i].queries; query++, token++) {
            p->positions[token] = groups->spans[i].offset + query;
            p->origins[token] = token;
        }
        for (int g = 0; g < 2; g++) {
            if (groups[g].table.count) find_slots(p->attention.slots[g], &groups[g].spans[i], &groups[g].table);
        }
    }
}

intattn_status intattn_run_layers(const intattn_tier *tier, const intattn_network *network, int64_t first, int64_t last,
                                  const intattn_placement *placement, const intattn_hidden *hidden, int32_t *taps,
                                  int32_t threads, int64_t *nanoseconds) {
    pass p = {.tier = tier, .network = network, .placement = placement, .hidden = hidden, .taps = taps};
    p.steps = steps_of(tier, network->precision);
    const layer_sizes most = sizes_of(network, first, last);
    intattn_status status = INTATTN_OK;
    void *memory = begin_pass(&p, threads, most, nanoseconds);
    if (!memory) return INTATTN_NO_MEMORY;
    place_tokens(&p);
    if (most.taps) find_segments(&p);
    if (most.own_width) {
        status = intattn_embed(tier, network, placement->tokens, &p.own.embedded, nanoseconds);
        p.clock.last_reading = now_nanoseconds();
    }
    if (first == 0 && network->positions.codes) each_token(&p, add_position, INTATTN_STAGE_EMBED);
    for (int64_t index = first; !status && index < last; index++) status = run_layer(&p, &network->layers[index]);
    if (!status) each_token(&p, finish_layer, INTATTN_STAGE_NORM);
    put_ends_back(&p);
    release(memory);
    return status;
}

/* It has the int8 steps at either precision: few tokens reach it, and nothing averages its noise. */
static pass head_pass(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden) {
    return (pass){.tier = tier, .steps = tier->int8_steps, .network = network, .hidden = hidden};
}

void intattn_head_inputs(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                         const intattn_hidden *inputs) {
    const pass p = head_pass(tier, network, hidden);
    for (int64_t token = 0; token < hidden->tokens; token++)
        inputs->scales[token] =
            normed_stream(&p, token, &network->final_norm, inputs->codes + token * network->hidden).scale;
}

intattn_status intattn_logits(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                              int32_t *logits, int32_t threads, int64_t *nanoseconds) {
    pass p = head_pass(tier, network, hidden);
    p.logits = logits;
    void *memory =
        begin_pass(&p, threads, (layer_sizes){.width = network->hidden, .rows = network->head.rows}, nanoseconds);
    if (!memory) return INTATTN_NO_MEMORY;
    project(&p, enter_head, INTATTN_STAGE_NORM, network->hidden, &network->head);
    each_token(&p, write_logits, INTATTN_STAGE_HEAD);
    release(memory);
    return INTATTN_OK;
}

intattn_status intattn_decode(const intattn_tier *tier, const intattn_network *network, int64_t count,
                              const intattn_placement *placement, int32_t *logits, int32_t threads,
                              int64_t *nanoseconds) {
    intattn_hidden hidden = {.codes = allocate(count * network->hidden * sizeof(int32_t)),
                             .scales = allocate(count * sizeof(scale)),
                             .tokens = count};
    intattn_status status = hidden.codes && hidden.scales ? INTATTN_OK : INTATTN_NO_MEMORY;
    if (!status) status = intattn_embed(tier, network, placement->tokens, &hidden, nanoseconds);
    if (!status)
        status =
            intattn_run_layers(tier, network, 0, network->layer_count, placement, &hidden, NULL, threads, nanoseconds);
    if (!status) status = intattn_logits(tier, network, &hidden, logits, threads, nanoseconds);
    release(hidden.codes);
    release(hidden.scales);
    return status;
}
