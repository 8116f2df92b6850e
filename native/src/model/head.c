/* From each text's rows to its vector or its logits: pooling, and then dense layers. It has the int8 steps and fine
 * inputs at either precision, since nothing averages its noise. */
#include "pass.h"

#define ONE_Q16 65536

struct pass {
    const intattn_tier *tier;
    const intattn_head *head;
    const intattn_hidden *rows, *results;
    const int64_t *ranges;
    const intattn_dense *dense; /* the one under way */
    int64_t width; /* of each text's row so far */
    int32_t *codes; /* [texts, crew.max_width] */
    int64_t *totals; /* [threads, the head's width] */
    team crew;
    projection linear;
};

static int32_t *codes_at(const pass *p, int64_t text) { return p->codes + text * p->crew.max_width; }
static row row_at(const pass *p, int64_t text) { return int32_row(codes_at(p, text), p->results->scales[text]); }

static void pool_text(void *context, int64_t text, int worker) {
    const pass *p = context;
    const int64_t width = p->width, first = p->ranges[2 * text], end = p->ranges[2 * text + 1];
    const scale *scales = p->rows->scales;
    scale unit = first < end ? scales[first] : power_of_two(0);
    for (int64_t token = first; token < end; token++)
        unit.exponent = (int32_t)max64(unit.exponent, scales[token].exponent);
    int64_t *totals = memset(p->totals + worker * width, 0, width * sizeof *totals);
    for (int64_t token = first; token < end; token++) {
        const int32_t *codes = p->rows->codes + token * width;
        const int drop = (int)min64(unit.exponent - scales[token].exponent, 31);
        if (p->head->takes_max && token > first)
            for (int64_t i = 0; i < width; i++) totals[i] = max64(totals[i], codes[i] >> drop);
        else
            for (int64_t i = 0; i < width; i++) totals[i] += codes[i] >> drop;
    }
    const int64_t count = p->head->takes_max ? 1 : max64(end - first, 1);
    for (int64_t i = 0; i < width; i++) codes_at(p, text)[i] = (int32_t)(totals[i] / count);
    p->results->scales[text] = unit;
}

static void enter_dense(pass *p, int64_t text, int32_t *scratch) {
    p->linear.input.fine[text] = true;
    p->tier->int8_steps->set_encoder_input(&p->linear.input, text, row_at(p, text), p->width, scratch);
}

static scale activate(const pass *p, int32_t *out, const product_row *y) {
    const row_steps *steps = p->tier->int8_steps;
    if (p->dense->activation == INTATTN_GELU) return steps->gelu(out, y);
    const row x = int32_row(out, steps->add_bias(out, y, (row){0}));
    switch (p->dense->activation) {
    case INTATTN_TANH:
        p->tier->to_logits(out, x, p->width, ONE_Q16); /* a softcap of 1 is tanh */
        return power_of_two(-16);
    case INTATTN_RELU:
        for (int64_t i = 0; i < p->width; i++) out[i] = (int32_t)max64(out[i], 0);
        return x.scale;
    case INTATTN_SILU: return p->tier->sigmoid_gate(out, x, x, p->width);
    default: return x.scale;
    }
}

static void leave_dense(pass *p, int64_t text, int32_t *scratch) {
    (void)scratch;
    const product_row y = product_of(&p->linear, text);
    const row gain = vector_row(p->dense->norm.gain), bias = vector_row(p->dense->norm.bias);
    scale *unit = &p->results->scales[text];
    *unit = activate(p, codes_at(p, text), &y);
    if (gain.codes)
        *unit = p->tier->int8_steps->layer_norm(codes_at(p, text), row_at(p, text), gain, bias, p->head->eps, p->width);
}

static void write_result(pass *p, int64_t text, int32_t *scratch) {
    (void)scratch;
    const row gain = vector_row(p->head->unit_gain);
    int32_t *codes = codes_at(p, text);
    scale *unit = &p->results->scales[text];
    if (gain.codes) *unit = p->tier->rmsnorm(codes, row_at(p, text), gain, (scale){0}, p->width);
    if (p->head->gives_vectors) *unit = power_of_two(p->tier->land(codes, row_at(p, text), p->width, p->width, 30));
    memcpy(p->results->codes + text * p->width, codes, p->width * sizeof *codes);
}

static void carve_buffers(arena *memory, pass *p) {
    carve_schedule(memory, &p->crew, &p->linear, p->crew.max_width);
    p->codes = carve(memory, p->crew.tokens * p->crew.max_width, sizeof *p->codes);
    p->totals = carve(memory, p->crew.threads * p->width, sizeof *p->totals);
}

intattn_status intattn_apply_head(const intattn_tier *tier, const intattn_head *head, const intattn_hidden *rows,
                                  const int64_t *ranges, const intattn_hidden *results, int32_t threads) {
    pass p = {.tier = tier, .head = head, .rows = rows, .results = results, .ranges = ranges, .width = head->width};
    int64_t widest = head->width;
    for (int64_t i = 0; i < head->dense_count; i++) widest = max64(widest, head->dense[i].matrix.rows);
    p.crew = new_team(tier, &p, thread_count(threads), results->tokens, widest, 0);
    arena memory = {0};
    carve_buffers(&memory, &p);
    if (!arena_allocate(&memory)) return INTATTN_NO_MEMORY;
    carve_buffers(&memory, &p);

    parallel_ranges(p.crew.threads, results->tokens, pool_text, &p);
    for (int64_t i = 0; i < head->dense_count; i++) {
        p.dense = &head->dense[i];
        fill_input(&p.crew, &p.linear.input, &p.dense->matrix, p.width, enter_dense);
        multiply_input(&p.crew, &p.linear, &p.dense->matrix);
        p.width = p.dense->matrix.rows;
        for_each_token(&p.crew, leave_dense);
    }
    for_each_token(&p.crew, write_result);
    release(memory.base);
    return INTATTN_OK;
}
