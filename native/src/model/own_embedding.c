/* A layer's own embedding of each token, which joins the stream through a gate, after the MLP. */
#include "decoder.h"

INLINE int64_t own_width(const pass *p) { return p->layer->own_gate.outputs; }
INLINE int32_t *own_at(const pass *p, int64_t token) { return p->own.rows.codes + token * own_width(p); }

static void enter_projection(pass *p, int64_t token, int32_t *scratch) {
    const int64_t width = p->network->hidden, origin = p->origins[token];
    const row embedded = int32_row(p->own.embedded.codes + origin * width, p->own.embedded.scales[origin]);
    add_to_stream(p, token, take_output(p, token, scratch), p->layer->mlp_output_norm, scratch);
    set_gained_input(p, token, embedded, p->layer->own_projection_gain, width, scratch);
}

static void enter_gate(pass *p, int64_t token, int32_t *scratch) {
    const int64_t width = own_width(p), id = p->placement->tokens[p->origins[token]];
    const row projected = normed(p, own_at(p, token), take_output(p, token, scratch), p->network->own_norm, width);
    const row looked_up = matrix_row(scratch, p->tier, &p->layer->own_table, id, width);
    p->own.rows.scales[token] = p->steps->residual(own_at(p, token), projected, looked_up, width);
    set_gained_input(p, token, hidden_row(p, token), p->layer->own_gate_gain, p->network->hidden, scratch);
}

static void apply_gate(pass *p, int64_t token, int32_t *scratch) {
    const row own = int32_row(own_at(p, token), p->own.rows.scales[token]);
    int32_t *codes = spare_row(&p->crew, scratch);
    const scale unit = p->steps->swiglu(codes, take_output(p, token, scratch), own, p->network->gelu, own_width(p));
    set_input(p, token, int32_row(codes, unit), own_width(p), scratch);
}

void add_own_embedding(pass *p) {
    project(p, enter_projection, INTATTN_STAGE_NORM, p->network->hidden, &p->layer->own_projection);
    project(p, enter_gate, INTATTN_STAGE_EMBED, p->network->hidden, &p->layer->own_gate);
    project(p, apply_gate, INTATTN_STAGE_GATE, own_width(p), &p->layer->own_out);
}
