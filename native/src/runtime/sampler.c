/* One reply: its penalties and masks, its end and its chain. docs/generation.md specifies the sampler. */
#include <stdlib.h>

#include "settings.h"

#define Q16_ONE (1 << 16)

typedef struct {
    int64_t offset; /* its bias, less its presence and frequency penalties */
    bool is_listed, is_seen, is_said, is_stop; /* in `adjusted`; in the prompt or the reply; in the reply */
} token_state;

struct intattn_sampler {
    const intattn_model *model;
    bool is_greedy;
    intattn_draw_rule rule;
    uint64_t seed;
    int64_t repetition, presence, frequency; /* in Q16 */
    int64_t position, end;
    intattn_finish finish;
    hash_words link;
    char digest[HASH_DIGITS + 1];
    token_state *tokens; /* [vocab] */
    int32_t *adjusted; /* the tokens whose logits change */
    int64_t adjusted_count;
    int32_t *logits, *allowed, *scratch;
    void *memory;
};

static int64_t in_units(const double *number, int fraction_bits) {
    const unpacked x = unpack_float(number, 0, INTATTN_FLOAT64);
    return rnd_shift(x.significand, -fraction_bits - x.exponent);
}

/* The nearest scale to 2^-16 / temperature, but no more than 64: there only the best tokens have any weight left. */
static scale over_temperature(const double *temperature) {
    const unpacked t = unpack_float(temperature, 0, INTATTN_FLOAT64);
    if (bit_length(t.significand) + t.exponent <= -22) return power_of_two(6);
    return make_scale((uint64_t)(((unsigned __int128)1 << 100) / (uint64_t)t.significand), -116 - t.exponent);
}

static token_state *adjust(intattn_sampler *s, int32_t token) {
    if (!s->tokens[token].is_listed) s->adjusted[s->adjusted_count++] = token;
    s->tokens[token].is_listed = true;
    return &s->tokens[token];
}

static void note_seen(intattn_sampler *s, int32_t token) {
    if (s->repetition != Q16_ONE) adjust(s, token)->is_seen = true;
}

static void note_said(intattn_sampler *s, int32_t token) {
    note_seen(s, token);
    if (!s->presence && !s->frequency) return;
    token_state *state = adjust(s, token);
    state->offset -= s->frequency + (state->is_said ? 0 : s->presence);
    state->is_said = true;
}

static int64_t penalised(int64_t logit, int64_t penalty) {
    const int64_t z = logit > 0 ? (2 * Q16_ONE * logit + penalty) / (2 * penalty) : rnd_shift(logit * penalty, 16);
    return clamp64(z, -MAX_LOGIT, MAX_LOGIT);
}

static const int32_t *adjusted_logits(intattn_sampler *s, const int32_t *logits) {
    if (!s->adjusted_count) return logits;
    memcpy(s->logits, logits, s->model->facts.vocab * sizeof *logits);
    for (const int32_t *token = s->adjusted; token < s->adjusted + s->adjusted_count; token++) {
        const token_state *state = &s->tokens[*token];
        const int64_t z = state->is_seen ? penalised(logits[*token], s->repetition) : logits[*token];
        s->logits[*token] = (int32_t)clamp64(z + state->offset, -MAX_LOGIT, MAX_LOGIT);
    }
    return s->logits;
}

/* Moves them to the front of the sampler's own logits, and returns their number. */
static int64_t keep_allowed(intattn_sampler *s, const int32_t *logits, const uint8_t *mask) {
    int64_t count = 0;
    for (int32_t token = 0; token < s->model->facts.vocab; token++) {
        s->logits[count] = logits[token];
        s->allowed[count] = token;
        count += mask[token / 8] >> token % 8 & 1;
    }
    return count;
}

static int64_t choose(intattn_sampler *s, const int32_t *logits, int64_t count) {
    const intattn_tier *tier = s->model->facts.tier;
    if (s->is_greedy) return tier->best_token(logits, count);
    char draw[28] = "intattn draw";
    memcpy(draw + 12, &s->seed, 8);
    memcpy(draw + 20, &s->position, 8);
    const hash_words bits = blake3(tier, draw, sizeof draw);
    return intattn_choose(tier, logits, count, &s->rule, (uint64_t)bits.words[1] << 32 | bits.words[0], s->scratch);
}

static bool are_logits(const int32_t *logits, int32_t count) {
    int outside = 0;
    for (int32_t i = 0; i < count; i++) outside |= (logits[i] > MAX_LOGIT) | (logits[i] < -MAX_LOGIT);
    return !outside;
}

intattn_status intattn_sampler_next(intattn_sampler *s, const int32_t *logits, const uint8_t *mask, int32_t *token) {
    if (!s || !logits || !token) return INTATTN_BAD_ARGUMENT;
    if (s->finish) return INTATTN_ALREADY_OVER;
    const int32_t vocab = s->model->facts.vocab;
    if (!are_logits(logits, vocab)) return INTATTN_BAD_ARGUMENT;
    const int32_t *adjusted = adjusted_logits(s, logits);
    if (mask) {
        const int64_t count = keep_allowed(s, adjusted, mask);
        if (!count || (vocab % 8 && mask[vocab / 8] >> vocab % 8)) return INTATTN_BAD_TOKEN_MASK;
        *token = s->allowed[choose(s, s->logits, count)];
    } else {
        *token = (int32_t)choose(s, adjusted, vocab);
    }
    note_said(s, *token);
    s->link = next_link(s->model, s->link, logits, mask, *token);
    hash_to_hex(s->digest, &s->link);
    if (++s->position == s->end) s->finish = INTATTN_FINISHED_BY_LENGTH;
    if (s->tokens[*token].is_stop) s->finish = INTATTN_FINISHED_BY_STOP;
    return INTATTN_OK;
}

static void carve_sampler(arena *memory, intattn_sampler *s) {
    const int64_t vocab = s->model->facts.vocab;
    s->tokens = carve(memory, vocab, sizeof *s->tokens);
    s->adjusted = carve(memory, vocab, sizeof *s->adjusted);
    s->logits = carve(memory, vocab, sizeof *s->logits);
    s->allowed = carve(memory, vocab, sizeof *s->allowed);
    s->scratch = carve(memory, 3 * round_up(vocab, 32), sizeof *s->scratch);
}

static intattn_status start_reply(intattn_sampler *s, const intattn_settings *settings, const int32_t *prompt,
                                  int64_t count) {
    const int64_t context = settings->context ? settings->context : s->model->facts.context;
    if (count >= context) return INTATTN_PAST_CONTEXT;
    if (!tokens_are_valid(s->model, prompt, count)) return INTATTN_BAD_TOKEN;
    arena memory = {0};
    carve_sampler(&memory, s);
    s->memory = arena_allocate_zeroed(&memory);
    if (!s->memory || !first_link(s->model, settings, prompt, count, &s->link)) return INTATTN_NO_MEMORY;
    carve_sampler(&memory, s);
    hash_to_hex(s->digest, &s->link);

    s->is_greedy = !bits_of(&settings->temperature);
    if (!s->is_greedy) s->rule.scale = over_temperature(&settings->temperature);
    s->rule.top_k = settings->top_k;
    s->rule.top_p = (int32_t)in_units(&settings->top_p, 30);
    s->rule.min_weight = (int32_t)in_units(&settings->min_p, 30);
    s->seed = settings->seed;
    s->repetition = in_units(&settings->repetition_penalty, 16);
    s->presence = in_units(&settings->presence_penalty, 16);
    s->frequency = in_units(&settings->frequency_penalty, 16);
    s->position = count;
    s->end = min64(count + settings->max_tokens, context);
    if (s->position == s->end) s->finish = INTATTN_FINISHED_BY_LENGTH;
    for (int64_t i = 0; i < count; i++) note_seen(s, prompt[i]);
    for (int64_t i = 0; i < settings->stop_token_count; i++) s->tokens[settings->stop_tokens[i]].is_stop = true;
    for (int64_t i = 0; i < settings->bias_count; i++)
        adjust(s, settings->biases[i].token)->offset = in_units(&settings->biases[i].nats, 16);
    return INTATTN_OK;
}

intattn_status intattn_sampler_new_sized(const intattn_model *model, const intattn_settings *settings, size_t size,
                                         const int32_t *prompt, int64_t count, intattn_sampler **out) {
    if (out) *out = NULL;
    if (!model || !settings || !prompt || count < 1 || !out) return INTATTN_BAD_ARGUMENT;
    intattn_sampler *s = calloc(1, sizeof *s);
    if (!s) return INTATTN_NO_MEMORY;
    s->model = model;
    intattn_settings settled;
    void *lists;
    intattn_status status = settle_settings(model, settings, size, &settled, &lists);
    if (!status) status = start_reply(s, &settled, prompt, count);
    release(lists);
    if (status)
        intattn_sampler_free(s);
    else
        *out = s;
    return status;
}

void intattn_sampler_free(intattn_sampler *s) {
    if (s) free(s->memory);
    free(s);
}

intattn_finish intattn_sampler_finish_reason(const intattn_sampler *s) {
    return s ? s->finish : INTATTN_FINISHED_BY_STOP;
}
const char *intattn_sampler_digest(const intattn_sampler *s) { return s ? s->digest : NULL; }
