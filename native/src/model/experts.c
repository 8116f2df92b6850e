/* A mixture of experts. The pass's tokens are grouped by expert, so that each matrix is read once, and only if it is
 * chosen. The grouping decides no bit: a token's outputs are kept apart, and added by rising number. */
#include "decoder.h"
#include "gates.h"

#define LONGEST_RUN 192 /* choices, which bounds each worker's buffers */

void carve_experts(arena *memory, pass *p, layer_sizes most) {
    expert_buffers *e = &p->experts;
    const int64_t tokens = p->crew.tokens, choices = tokens * most.active_experts, hidden = p->network->hidden;
    e->inputs = carve(memory, tokens * round_up(hidden, 64), sizeof *e->inputs);
    e->chosen = carve(memory, choices, sizeof *e->chosen);
    e->shares = carve(memory, choices, sizeof *e->shares);
    e->outputs = carve(memory, choices * hidden, sizeof *e->outputs);
    e->output_scales = carve(memory, choices, sizeof *e->output_scales);
    e->ends = carve(memory, most.experts, sizeof *e->ends);
    e->sorted = carve(memory, choices, sizeof *e->sorted);
    e->runs = carve(memory, most.experts + choices / LONGEST_RUN, sizeof *e->runs);
    e->workers = carve(memory, p->crew.threads, sizeof *e->workers);
    for (int i = 0; i < p->crew.threads; i++) {
        pass worker = {.tier = p->tier, .steps = p->steps, .network = p->network, .crew = p->crew, .whole = p};
        worker.linear.input = p->linear.input;
        worker.crew.tokens = min64(tokens, LONGEST_RUN);
        if (i) worker.crew.threads = 1; /* the first may lead the whole crew */
        carve_schedule(memory, &worker.crew, &worker.linear, most.expert_rows);
        if (!e->workers) continue;
        worker.crew.pass = &e->workers[i];
        e->workers[i] = worker;
    }
}

/* ---- The router ---- */

/* Keeps the best so far by rising number. Of equals, the later one is the first to go. */
static void choose_best(int32_t *chosen, int64_t active, const int32_t *logits, int64_t experts) {
    for (int32_t i = 0; i < active; i++) chosen[i] = i;
    for (int64_t next = active; next < experts;) {
        int64_t worst = 0;
        for (int64_t i = 1; i < active; i++) worst = logits[chosen[i]] <= logits[chosen[worst]] ? i : worst;
        while (next < experts && logits[next] <= logits[chosen[worst]]) next++;
        if (next == experts) break;
        memmove(chosen + worst, chosen + worst + 1, (active - 1 - worst) * sizeof *chosen);
        chosen[active - 1] = (int32_t)next++;
    }
}

/* A shared expert is the last of all and of the active, and takes no part in the choice. */
static void route(pass *p, int64_t token, int32_t *scratch) {
    const int64_t shared = p->layer->shared_expert, all_active = p->layer->active_experts;
    const int64_t experts = p->layer->router.outputs - shared, active = all_active - shared;
    int32_t *logits = scratch, *weights = spare_row(&p->crew, scratch),
            *chosen = p->experts.chosen + token * all_active;
    scale *shares = p->experts.shares + token * all_active;
    p->tier->to_logits(logits, take_output(p, token, scratch), experts + shared, 0);
    choose_best(chosen, active, logits, experts);
    int64_t total = p->tier->token_weights(logits, experts, power_of_two(-16), weights);
    if (!p->layer->softmax_of_all) {
        total = 0;
        for (int64_t i = 0; i < active; i++) total += weights[chosen[i]];
    }
    for (int64_t i = 0; i < active; i++)
        shares[i] = scale_div(make_scale(max64(weights[chosen[i]], 1), 0), make_scale(total, 0));
    if (shared) chosen[active] = (int32_t)experts, shares[active] = sigmoid(logits[experts]);
    if (p->taps) memcpy(tap_at(p, token) + all_active * p->layer->mlp_width, chosen, all_active * sizeof *chosen);
}

/* Returns how many there are. */
static int64_t find_runs(pass *p) {
    expert_buffers *e = &p->experts;
    const int64_t experts = p->layer->router.outputs, choices = p->crew.tokens * p->layer->active_experts;
    memset(e->ends, 0, experts * sizeof *e->ends);
    for (int64_t i = 0; i < choices; i++) e->ends[e->chosen[i]]++;
    int64_t runs = 0;
    for (int64_t expert = 0, start = 0; expert < experts; expert++) {
        const int64_t count = e->ends[expert], parts = ceil_div(count, LONGEST_RUN);
        for (int64_t part = 0; part < parts; part++) {
            const int64_t first = count * part / parts, end = count * (part + 1) / parts;
            e->runs[runs++] = (expert_run){&p->layer->experts[expert], e->sorted + start + first, end - first};
        }
        e->ends[expert] = start; /* until its choices are in */
        start += count;
    }
    for (int64_t i = 0; i < choices; i++) e->sorted[e->ends[e->chosen[i]]++] = i;
    return runs;
}

/* ---- One run, in a worker ---- */

INLINE int64_t token_of(const pass *worker, int64_t i) {
    return worker->run.choices[i] / worker->layer->active_experts;
}

static void gather_input(pass *worker, int64_t i, int32_t *scratch) {
    (void)scratch;
    const operand *to = &worker->linear.input, *from = &worker->whole->linear.input;
    const int64_t token = token_of(worker, i);
    to->fine[i] = from->fine[token];
    to->scales[i] = from->scales[token];
    worker->tier->set_operand(to, i, worker->whole->experts.inputs + token * to->width);
}

static void apply_gate_and_share(pass *worker, int64_t i, int32_t *scratch) {
    const pass *p = worker->whole;
    const int64_t choice = worker->run.choices[i], width = p->layer->mlp_width;
    row x = activated(worker, i, scratch);
    if (p->taps) {
        int32_t *tap = tap_at(p, token_of(worker, i)) + choice % p->layer->active_experts * width;
        memcpy(tap, x.codes, width * sizeof *tap);
    }
    x.scale = scale_mul(x.scale, p->experts.shares[choice]);
    set_input(worker, i, x, width, scratch);
}

static void keep_output(pass *worker, int64_t i, int32_t *scratch) {
    const expert_buffers *e = &worker->whole->experts;
    const int64_t choice = worker->run.choices[i], width = worker->network->hidden;
    const row y = take_output(worker, i, scratch);
    memcpy(e->outputs + choice * width, y.codes, width * sizeof *y.codes);
    e->output_scales[choice] = y.scale;
}

static void run_expert(pass *worker, expert_run run, int threads) {
    team *crew = &worker->crew;
    worker->layer = worker->whole->layer;
    worker->run = run;
    crew->tokens = run.count;
    crew->threads = threads;
    fill_input(crew, &worker->linear.input, &run.expert->gate_up, worker->network->hidden, gather_input);
    multiply_input(crew, &worker->linear, &run.expert->gate_up);
    fill_input(crew, &worker->linear.input, &run.expert->down, worker->layer->mlp_width, apply_gate_and_share);
    multiply_input(crew, &worker->linear, &run.expert->down);
    for_each_token(crew, keep_output);
}

static void run_alone(void *context, int64_t run, int worker) {
    expert_buffers *e = context;
    run_expert(&e->workers[worker], e->runs[run], 1);
}

/* A thread that has a whole run waits for no other. With too few runs for that, the crew shares each. */
void run_experts(pass *p) {
    for_each_token(&p->crew, route);
    const int64_t runs = find_runs(p);
    if (2 * runs > p->crew.threads) {
        parallel_for(p->crew.threads, runs, run_alone, &p->experts);
        return;
    }
    for (int64_t run = 0; run < runs; run++) run_expert(p->experts.workers, p->experts.runs[run], p->crew.threads);
}

row sum_of_experts(const pass *p, int64_t token, int32_t *room) {
    const expert_buffers *e = &p->experts;
    const int64_t width = p->network->hidden, first = token * p->unfinished->active_experts;
    row sum = int32_row(e->outputs + first * width, e->output_scales[first]);
    for (int64_t choice = first + 1; choice < first + p->unfinished->active_experts; choice++) {
        const row y = int32_row(e->outputs + choice * width, e->output_scales[choice]);
        sum = int32_row(room, p->steps->residual(room, sum, y, width));
    }
    return sum;
}
