/* The second half of a decoder's layer. */
#include "decoder.h"

static void enter_mlp(pass *p, int64_t token, int32_t *scratch) {
    add_to_stream(p, token, take_output(p, token, scratch), p->layer->attention_output_norm, scratch);
    set_normed_input(p, token, &p->layer->mlp_norm, scratch);
}

static void enter_router(pass *p, int64_t token, int32_t *scratch) {
    const int64_t width = p->linear.input.width;
    enter_mlp(p, token, scratch);
    memcpy(p->experts.inputs + token * width, scratch + width, width * sizeof *p->experts.inputs);
}

static void apply_gate(pass *p, int64_t token, int32_t *scratch) {
    set_input(p, token, activated(p, token, scratch), p->layer->mlp_width, scratch);
}

void feed_forward(pass *p) {
    const intattn_layer *layer = p->layer;
    if (layer->mlp_kind == INTATTN_MLP_EXPERTS) {
        project(p, enter_router, INTATTN_STAGE_NORM, p->network->hidden, &layer->router);
        run_experts(p);
        charge(&p->clock, INTATTN_STAGE_LINEAR);
    } else {
        project(p, enter_mlp, INTATTN_STAGE_NORM, p->network->hidden, &layer->gate_up);
        project(p, apply_gate, INTATTN_STAGE_GATE, layer->mlp_width, &layer->down);
    }
}

void finish_layer(pass *p, int64_t token, int32_t *scratch) {
    const intattn_layer *layer = p->unfinished;
    if (!layer) return;
    const row y = (layer->mlp_kind == INTATTN_MLP_EXPERTS ? sum_of_experts : take_output)(p, token, scratch);
    add_to_stream(p, token, y, layer->own_table.rows ? layer->own_output_norm : layer->mlp_output_norm, scratch);
    if (!layer->layer_gain.codes) return;
    const row gain = vector_row(layer->layer_gain);
    p->hidden->scales[token] =
        p->tier->apply_gains(hidden_at(p, token), hidden_row(p, token), gain, p->network->hidden);
}
