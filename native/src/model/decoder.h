/* A decoder's pass, as its mixers and its MLPs see it. */
#pragma once
#include "pass.h"

/* What attention takes and gives, besides the queries themselves. */
typedef struct {
    int64_t *slots[2]; /* by group, [tokens]: where each one's key and value go */
    scale *query_scales; /* [tokens, heads] */
    int32_t *output; /* [tokens, heads, head_dim] */
    scale *output_scales; /* [tokens, heads] */
    intattn_span *end_spans[2]; /* by group, [spans] */
    bool has_only_ends; /* the pass goes on with each span's last token alone */
} attention_buffers;

/* What convolutions and delta nets pass from one stage to the next. */
typedef struct {
    int64_t *spans; /* [tokens]: the one that each is in */
    const intattn_segment **segments; /* [spans + 1]: each one's first */
    int32_t *grids; /* [tokens] of the filter's inputs, as a state keeps them */
    int32_t *filtered; /* [tokens, channels] of a delta net */
    delta_gates *gates; /* [heads, tokens], so that threads with different heads share no cache line */
    int32_t *ones; /* [MAX_DELTA_DIM] */
    int32_t *step_offsets, *rate_logs; /* [heads], in Q16 */
} recurrent_buffers;

/* For layers that have an embedding of their own. */
typedef struct {
    intattn_hidden embedded; /* the model's, for each of the placement's tokens */
    intattn_hidden rows; /* the layer's */
} own_buffers;

/* Some choices of one expert. A choice is a token's number times the active experts, plus the expert's place in those.
 */
typedef struct {
    const intattn_expert *expert;
    const int64_t *choices;
    int64_t count;
} expert_run;

typedef struct {
    int16_t *inputs; /* [tokens, padded hidden]: the router's codes, which the experts take too */
    int32_t *chosen; /* by choice: the expert's number. Each token's rise */
    scale *shares; /* by choice */
    int32_t *outputs; /* [choices, hidden] */
    scale *output_scales;
    int64_t *ends; /* [experts] in `sorted` */
    int64_t *sorted; /* the choices, by expert */
    expert_run *runs;
    pass *workers; /* [threads]: each has the products of one run at a time */
} expert_buffers;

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
    int64_t *positions; /* [tokens] */
    int64_t *origins; /* [tokens]: each one's number in the placement */
    scale *gate_scales; /* [tokens] of the first product, whose later rows a mixer reads at its end */
    team crew;
    projection linear;
    attention_buffers attention;
    recurrent_buffers recurrent;
    expert_buffers experts;
    own_buffers own;
    const pass *whole; /* of an expert's worker, whose tokens are the choices of its run */
    expert_run run;
    stopwatch clock;
};

/* The most that any of some layers needs. */
typedef struct {
    int64_t width, rows; /* of a matrix */
    int64_t head_dim, experts, active_experts, expert_rows;
    int64_t taps, delta_channels, delta_heads, own_width;
} layer_sizes;

/* Each leaves its output in a product, and starts by adding the one before it to the stream. */
intattn_status mix(pass *p);
void feed_forward(pass *p);
void add_own_embedding(pass *p);
/* Adds the unfinished layer's last output, if there is one. */
void finish_layer(pass *p, int64_t token, int32_t *scratch);
/* Undoes what `mix` did to the stream for a placement that wants only its ends. */
void put_ends_back(pass *p);

void carve_recurrent(arena *memory, pass *p, layer_sizes most);
void find_segments(pass *p);
/* Each goes on from the mixer's first product. */
void mix_by_convolution(pass *p);
void mix_by_delta_net(pass *p);

void carve_experts(arena *memory, pass *p, layer_sizes most);
/* Once the router has made its product. */
void run_experts(pass *p);
row sum_of_experts(const pass *p, int64_t token, int32_t *room);

INLINE void charge(stopwatch *clock, intattn_stage stage) {
    int64_t now = now_nanoseconds();
    clock->nanoseconds[stage] += now - clock->last_reading;
    clock->last_reading = now;
}

static inline void begin_product(pass *p, token_function *make_input, intattn_stage input_stage, int64_t width,
                                 const intattn_matrix *matrix) {
    fill_input(&p->crew, &p->linear.input, matrix, width, make_input);
    if (p->taps) p->taps += width;
    charge(&p->clock, input_stage);
}

/* Only this overwrites the last product's rows. */
static inline void end_product(pass *p, const intattn_matrix *matrix) {
    multiply_input(&p->crew, &p->linear, matrix);
    charge(&p->clock, matrix == &p->network->head ? INTATTN_STAGE_HEAD : INTATTN_STAGE_LINEAR);
}

/* A product, after `make_input` has given each token its `width` codes. */
static inline void project(pass *p, token_function *make_input, intattn_stage input_stage, int64_t width,
                           const intattn_matrix *matrix) {
    begin_product(p, make_input, input_stage, width, matrix);
    end_product(p, matrix);
}

static inline void each_token(pass *p, token_function *function, intattn_stage stage) {
    for_each_token(&p->crew, function);
    charge(&p->clock, stage);
}

/* ---- One token's rows ---- */

/* Of the input of a layer's output product. */
INLINE int64_t mixed_width(const intattn_network *network, const intattn_layer *layer) {
    if (layer->mixer_kind == INTATTN_MIXER_ATTENTION) return network->heads * layer->store->head_dim;
    return layer->mixer_kind == INTATTN_MIXER_DELTA_NET ? layer->state.heads * layer->state.dim : network->hidden;
}

INLINE int32_t *hidden_at(const pass *p, int64_t token) { return p->hidden->codes + token * p->network->hidden; }
INLINE row hidden_row(const pass *p, int64_t token) { return int32_row(hidden_at(p, token), p->hidden->scales[token]); }
INLINE int32_t *output_at(const pass *p, int64_t token) { return product_at(&p->linear, token); }

INLINE int32_t *tap_at(const pass *p, int64_t token) {
    const int64_t active = p->layer->active_experts, mlp = max64(active, 1) * p->layer->mlp_width + active;
    const int64_t hidden = p->network->hidden, own = p->layer->own_gate.outputs;
    return p->taps + token * (2 * hidden + mixed_width(p->network, p->layer) + mlp + (own ? 2 * hidden + own : 0));
}

/* The last product's row with its bias: where it is, or in `room`. */
static inline row take_output(const pass *p, int64_t token, int32_t *room) {
    const product_row product = product_of(&p->linear, token);
    const int64_t width = product.matrix->outputs;
    const bool has_planes = product.matrix->rows > width;
    row y = p->steps->take_product(has_planes ? output_at(p, token) : room, &product);
    if (has_planes) y = int32_row(room, p->steps->residual(room, y, int32_row(y.codes + width, y.scale), width));
    const row bias = vector_row(product.matrix->bias);
    return bias.codes ? int32_row(room, p->steps->residual(room, y, bias, width)) : y;
}

/* RMSNorm into `out`; or x itself, where the model has no such norm. */
static inline row normed(const pass *p, int32_t *out, row x, intattn_vector gain, int64_t width) {
    if (!gain.codes) return x;
    return int32_row(out, p->steps->rmsnorm(out, x, vector_row(gain), p->network->eps, width));
}

/* A token's row of the stream, as the mixer, the MLP or the head reads it. LayerNorm keeps 32 bits at either precision,
 * since a balance can leave some gains far below the rest. */
static inline row normed_stream(const pass *p, int64_t token, const intattn_norm *norm, int32_t *out) {
    const row x = hidden_row(p, token), gain = vector_row(norm->gain), bias = vector_row(norm->bias);
    const int64_t width = p->network->hidden;
    if (norm->only_gains) return int32_row(out, p->tier->apply_gains(out, x, gain, width));
    if (!bias.codes) return normed(p, out, x, norm->gain, width);
    return int32_row(out, p->tier->int8_steps->layer_norm(out, x, gain, bias, p->network->eps, width));
}

static inline void set_input(pass *p, int64_t token, row x, int64_t width, int32_t *scratch) {
    if (p->taps) memcpy(tap_at(p, token), x.codes, width * sizeof *x.codes);
    p->steps->set_decoder_input(&p->linear.input, token, x, width, scratch);
}

/* By way of the spare row, if there are gains. */
static inline void set_gained_input(pass *p, int64_t token, row x, intattn_vector gain, int64_t width,
                                    int32_t *scratch) {
    int32_t *room = spare_row(&p->crew, scratch);
    if (gain.codes) x = int32_row(room, p->tier->apply_gains(room, x, vector_row(gain), width));
    set_input(p, token, x, width, scratch);
}

static inline void set_normed_input(pass *p, int64_t token, const intattn_norm *norm, int32_t *scratch) {
    set_input(p, token, normed_stream(p, token, norm, spare_row(&p->crew, scratch)), p->network->hidden, scratch);
}

static inline void add_to_stream(pass *p, int64_t token, row y, intattn_vector gain, int32_t *scratch) {
    const int64_t width = p->network->hidden;
    y = normed(p, scratch, y, gain, width);
    p->hidden->scales[token] = p->steps->residual(hidden_at(p, token), hidden_row(p, token), y, width);
}

/* The last product's gate, activated and times its up half, in the spare row. */
static inline row activated(const pass *p, int64_t token, int32_t *scratch) {
    const int64_t width = p->layer->mlp_width;
    int32_t *codes = spare_row(&p->crew, scratch);
    const row gate = take_output(p, token, scratch);
    const bool is_plain = p->layer->mlp_kind == INTATTN_MLP_PLAIN;
    const row up = is_plain ? vector_row(p->layer->up_gain) : int32_row(gate.codes + width, gate.scale);
    return int32_row(codes, p->steps->swiglu(codes, gate, up, p->network->gelu, width));
}
