/* The mixers that keep a state of a fixed size: see docs/arithmetic-recurrent.md. */
#include "decoder.h"
#include "gates.h"
#include "state_layout.h"

void carve_recurrent(arena *memory, pass *p, layer_sizes most) {
    recurrent_buffers *r = &p->recurrent;
    const int64_t tokens = p->crew.tokens;
    r->spans = carve(memory, tokens, sizeof *r->spans);
    r->segments = carve(memory, p->placement->span_count + 1, sizeof *r->segments);
    r->grids = carve(memory, tokens, sizeof *r->grids);
    r->filtered = carve(memory, tokens * most.delta_channels, sizeof *r->filtered);
    r->gates = carve(memory, tokens * most.delta_heads, sizeof *r->gates);
    r->ones = carve(memory, MAX_DELTA_DIM, sizeof *r->ones);
    r->step_offsets = carve(memory, most.delta_heads, sizeof *r->step_offsets);
    r->rate_logs = carve(memory, most.delta_heads, sizeof *r->rate_logs);
}

INLINE const intattn_span *span_at(const pass *p, int64_t span) { return &p->placement->groups->spans[span]; }

void find_segments(pass *p) {
    recurrent_buffers *r = &p->recurrent;
    const intattn_segment *segment = r->segments[0] = p->placement->segments;
    for (int64_t span = 0, token = 0; span < p->placement->span_count; span++) {
        for (int64_t query = 0; query < span_at(p, span)->queries; query++) r->spans[token++] = span;
        while (segment->end < token) segment++;
        r->segments[span + 1] = ++segment;
    }
    for (int i = 0; i < MAX_DELTA_DIM; i++) r->ones[i] = 1 << 29;
}

/* ---- The filter. Its inputs start the rows of the mixer's first product. ---- */

static void set_filter_input(pass *p, int64_t token, scale unit) {
    int32_t *codes = output_at(p, token);
    const int64_t channels = p->layer->state.channels;
    const int grid = p->tier->land(codes, int32_row(codes, unit), channels, channels, INPUT_BITS);
    p->recurrent.grids[token] = (int32_t)clamp64(grid, -STATE_REACH, STATE_REACH) + STATE_REACH;
}

typedef struct {
    const int32_t *codes;
    int32_t grid;
} filter_input;

/* That of a token, which may be up to taps - 1 before the span's first. */
static filter_input input_of(const pass *p, int64_t span, int64_t token) {
    const intattn_state_shape *shape = &p->layer->state;
    const int64_t kept = token - span_at(p, span)->first_query + shape->taps - 1;
    if (kept >= shape->taps - 1) return (filter_input){output_at(p, token), p->recurrent.grids[token]};
    const int32_t *state = p->recurrent.segments[span]->from + p->layer->state_offset;
    return (filter_input){state + inputs_at(shape) + kept * shape->channels, state[grids_at(shape) + kept]};
}

/* Returns the unit of their sum. */
static scale find_taps(const pass *p, int64_t token, filter_tap taps[MAX_TAPS]) {
    const intattn_state_shape *shape = &p->layer->state;
    filter_input inputs[MAX_TAPS];
    int32_t top = 0;
    for (int64_t i = 0; i < shape->taps; i++) {
        inputs[i] = input_of(p, p->recurrent.spans[token], token + i + 1 - shape->taps);
        top = (int32_t)max64(top, inputs[i].grid);
    }
    for (int64_t i = 0; i < shape->taps; i++) {
        const int32_t *weights = p->layer->filter.codes + i * shape->channels;
        taps[i] = (filter_tap){inputs[i].codes, weights, (int)min64(top - inputs[i].grid, 31)};
    }
    return scale_shift(p->layer->filter.scale, top - STATE_REACH + 32);
}

/* The last segment goes first and the oldest input first, so that a state can be its own source. */
static void keep_inputs(void *context, int64_t span, int worker) {
    (void)worker;
    const pass *p = context;
    const intattn_state_shape *shape = &p->layer->state;
    for (const intattn_segment *segment = p->recurrent.segments[span + 1]; segment-- > p->recurrent.segments[span];) {
        int32_t *state = segment->to + p->layer->state_offset;
        for (int64_t kept = 0; kept < shape->taps - 1; kept++) {
            const filter_input input = input_of(p, span, segment->end + kept + 1 - shape->taps);
            memcpy(state + inputs_at(shape) + kept * shape->channels, input.codes, shape->channels * sizeof *state);
            state[grids_at(shape) + kept] = input.grid;
        }
    }
}

static void keep_all_inputs(pass *p) {
    parallel_for(p->crew.threads, p->placement->span_count, keep_inputs, p);
    charge(&p->clock, INTATTN_STAGE_FILTER);
}

/* ---- A gated convolution. Its product's row has two factors of the filter's input, and then one of its output. ----
 */

static void enter_convolution(pass *p, int64_t token, int32_t *scratch) {
    (void)scratch;
    const int64_t width = p->network->hidden;
    int32_t *codes = output_at(p, token);
    const scale unit = p->gate_scales[token] = take_output(p, token, codes).scale;
    set_filter_input(p, token,
                     p->tier->apply_gains(codes, int32_row(codes, unit), int32_row(codes + width, unit), width));
}

static void leave_convolution(pass *p, int64_t token, int32_t *scratch) {
    const int64_t width = p->network->hidden;
    const row gate = int32_row(output_at(p, token) + 2 * width, p->gate_scales[token]);
    const row bias = vector_row(p->layer->filter_bias);
    int32_t *codes = spare_row(&p->crew, scratch);
    filter_tap taps[MAX_TAPS];
    row y = int32_row(codes, find_taps(p, token, taps));
    p->tier->convolve(codes, taps, p->layer->state.taps, 0, width);
    if (bias.codes) y.scale = p->steps->residual(codes, y, bias, width);
    y.scale = p->tier->apply_gains(codes, y, gate, width);
    set_input(p, token, y, width, scratch);
}

void mix_by_convolution(pass *p) {
    each_token(p, enter_convolution, INTATTN_STAGE_FILTER);
    begin_product(p, leave_convolution, INTATTN_STAGE_FILTER, p->network->hidden, &p->layer->out);
    keep_all_inputs(p);
    end_product(p, &p->layer->out);
}

/* ---- A delta net. Its product's row has the filter's inputs, the gate, the steps and the strengths. ---- */

INLINE int64_t keys_at(const intattn_state_shape *s) { return s->key_heads * s->key_dim; }
INLINE int64_t values_at(const intattn_state_shape *s) { return 2 * keys_at(s); }
INLINE int32_t *filtered_at(const pass *p, int64_t token) {
    return p->recurrent.filtered + token * p->layer->state.channels;
}
INLINE delta_gates *gates_at(const pass *p, int64_t token, int64_t head) {
    return p->recurrent.gates + head * p->hidden->tokens + token;
}
INLINE row ones_row(const pass *p) { return int32_row(p->recurrent.ones, power_of_two(-29)); }

static void enter_delta_net(pass *p, int64_t token, int32_t *scratch) {
    const intattn_state_shape *shape = &p->layer->state;
    int32_t *codes = output_at(p, token), *steps = scratch, *strengths = steps + shape->heads;
    const scale unit = p->gate_scales[token] = take_output(p, token, codes).scale;
    set_filter_input(p, token, unit);
    p->tier->to_logits(steps, int32_row(codes + shape->channels + shape->heads * shape->dim, unit), 2 * shape->heads,
                       0);
    for (int64_t head = 0; head < shape->heads; head++) {
        delta_gates *gates = gates_at(p, token, head);
        gates->decay = decay_of((int64_t)steps[head] + p->recurrent.step_offsets[head], p->recurrent.rate_logs[head]);
        gates->strength = sigmoid(strengths[head]);
    }
}

/* Each head is activated by itself, so that a large one costs the others no digits. */
static void filter_heads(pass *p, int64_t token, int32_t *scratch) {
    const intattn_state_shape *shape = &p->layer->state;
    filter_tap taps[MAX_TAPS];
    const scale unit = find_taps(p, token, taps);
    for (int64_t head = -2 * shape->key_heads, first = 0; head < shape->heads; head++) {
        const int64_t width = head < 0 ? shape->key_dim : shape->dim;
        int32_t *codes = filtered_at(p, token) + first;
        if (first + 3 * width <= shape->channels) p->tier->claim(codes + 2 * width, width);
        p->tier->convolve(scratch, taps, shape->taps, first, width);
        const scale active =
            p->steps->swiglu(head < 0 ? scratch : codes, int32_row(scratch, unit), ones_row(p), false, width);
        if (head < 0)
            p->tier->unit_codes(codes, scratch, active, width);
        else
            gates_at(p, token, head)->unit = active;
        first += width;
    }
}

static void run_head(void *context, int64_t task, int worker) {
    (void)worker;
    const pass *p = context;
    const intattn_state_shape *shape = &p->layer->state;
    const int64_t span = task / shape->heads, head = task % shape->heads, offset = p->layer->state_offset;
    const int64_t key = head / (shape->heads / shape->key_heads) * shape->key_dim;
    const int64_t codes_at = offset + head * head_words(shape), unit_at = offset + units_at(shape) + 2 * head;
    int64_t first = span_at(p, span)->first_query;
    for (const intattn_segment *s = p->recurrent.segments[span]; s < p->recurrent.segments[span + 1];
         first = s++->end) {
        int32_t *filtered = filtered_at(p, first);
        const delta_run run = {.from = s->from + codes_at,
                               .to = s->to + codes_at,
                               .queries = filtered + key,
                               .keys = filtered + keys_at(shape) + key,
                               .values = filtered + values_at(shape) + head * shape->dim,
                               .gates = gates_at(p, first, head),
                               .tokens = s->end - first,
                               .key_dim = shape->key_dim,
                               .dim = shape->dim,
                               .stride = shape->channels};
        const scale unit = p->tier->delta_rule(&run, (scale){s->from[unit_at], s->from[unit_at + 1]});
        memcpy(s->to + unit_at, &unit, sizeof unit);
    }
}

/* Queries were left √key_dim too long, which only the norm's epsilon can tell. */
static void leave_delta_net(pass *p, int64_t token, int32_t *scratch) {
    const intattn_state_shape *shape = &p->layer->state;
    const int64_t dim = shape->dim;
    const scale plain_eps = p->network->eps;
    const scale eps = plain_eps.mantissa ? scale_mul(plain_eps, make_scale(shape->key_dim, 0)) : plain_eps;
    int32_t *all = spare_row(&p->crew, scratch), *result = filtered_at(p, token) + values_at(shape);
    scale *scales = (scale *)scratch;
    for (int64_t head = 0; head < shape->heads; head++, result += dim) {
        const row gate = int32_row(output_at(p, token) + shape->channels + head * dim, p->gate_scales[token]);
        const row gain = table_row(p->layer->mixed_gain, head, dim);
        const scale normed =
            p->steps->rmsnorm(result, int32_row(result, gates_at(p, token, head)->unit), gain, eps, dim);
        const scale gated = p->steps->swiglu(all + head * dim, gate, int32_row(result, power_of_two(0)), false, dim);
        scales[head] = scale_mul(gated, normed);
    }
    const scale unit = p->steps->join_heads(all, scales, shape->heads, dim);
    set_input(p, token, int32_row(all, unit), shape->heads * dim, scratch);
}

void mix_by_delta_net(pass *p) {
    const intattn_layer *layer = p->layer;
    p->tier->to_logits(p->recurrent.step_offsets, vector_row(layer->step_offsets), layer->state.heads, 0);
    p->tier->to_logits(p->recurrent.rate_logs, vector_row(layer->rate_logs), layer->state.heads, 0);
    for_each_token(&p->crew, enter_delta_net);
    for_each_token(&p->crew, filter_heads);
    keep_all_inputs(p);
    parallel_ranges(p->crew.threads, p->placement->span_count * layer->state.heads, run_head, p);
    charge(&p->clock, INTATTN_STAGE_RECURRENCE);
    project(p, leave_delta_net, INTATTN_STAGE_JOIN, mixed_width(p->network, layer), &layer->out);
}
