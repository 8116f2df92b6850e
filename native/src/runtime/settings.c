#include "settings.h"

#include <stdlib.h>

#define MAX_STOPS 64
#define MAX_STOP_BYTES 1024 /* Python's 256 characters */
#define MAX_LISTED (1 << 24) /* stop tokens or biases, and the bytes of a constraint */

static const double ONE = 1, HUNDRED = 100;

intattn_settings intattn_default_settings(const intattn_model *model) {
    return (intattn_settings){.max_tokens = 256,
                              .top_p = ONE,
                              .repetition_penalty = ONE,
                              .stop_tokens = model ? model->stop_tokens : NULL,
                              .stop_token_count = model ? model->stop_token_count : 0};
}

static bool within(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }
static bool is_list(const void *items, int64_t count, int64_t most) { return within(count, 0, items ? most : 0); }

/* Each of these makes -0 into 0. */
static bool settle_signed(double *number, const double *largest) {
    const int64_t size = bits_of(number) & INT64_MAX;
    if (!size) memset(number, 0, sizeof *number);
    return size <= bits_of(largest);
}

static bool settle_unsigned(double *number, const double *largest) {
    return settle_signed(number, largest) && bits_of(number) >= 0;
}

static bool settle_numbers(const intattn_model *model, intattn_settings *s) {
    static const double hottest = 1e6, least_penalty = 0.01;
    if (s->context == model->facts.context) s->context = 0;
    return within(s->max_tokens, 0, MAX_CONTEXT) && within(s->top_k, 0, MAX_CONTEXT) &&
           within(s->context, 0, model->facts.longest_context) && settle_unsigned(&s->temperature, &hottest) &&
           settle_unsigned(&s->top_p, &ONE) && settle_unsigned(&s->min_p, &ONE) &&
           within(bits_of(&s->repetition_penalty), bits_of(&least_penalty), bits_of(&HUNDRED)) &&
           settle_signed(&s->presence_penalty, &HUNDRED) && settle_signed(&s->frequency_penalty, &HUNDRED);
}

static bool texts_are_valid(const intattn_settings *s) {
    const int constraints = !!s->schema.utf8 + !!s->regex.utf8 + !!s->grammar.utf8;
    if (!is_list(s->stops, s->stop_count, MAX_STOPS) || constraints + (s->stop_count > 0) > 1) return false;
    for (int64_t i = 0; i < s->stop_count; i++) {
        if (!s->stops[i].size || !is_list(s->stops[i].utf8, s->stops[i].size, MAX_STOP_BYTES)) return false;
    }
    return is_list(s->schema.utf8, s->schema.size, MAX_LISTED) && is_list(s->regex.utf8, s->regex.size, MAX_LISTED) &&
           is_list(s->grammar.utf8, s->grammar.size, MAX_LISTED);
}

/* Of tokens, and of biases, which start with theirs. */
static int compare_tokens(const void *a, const void *b) {
    const int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    return (first > second) - (first < second);
}

/* UTF-8 is in the order of its code points. */
static int compare_texts(const void *a, const void *b) {
    const intattn_text *first = a, *second = b;
    return compare_slices((slice){first->utf8, first->size}, (slice){second->utf8, second->size});
}

/* Copies, sorts and drops repeats. Returns how many are left. */
static int64_t as_set(void *out, const void *items, int64_t count, size_t size,
                      int compare(const void *, const void *)) {
    if (!count) return 0;
    char *start = memcpy(out, items, (size_t)count * size), *last = start;
    qsort(start, (size_t)count, size, compare);
    for (char *item = start + size; item < start + count * size; item += size) {
        if (compare(last, item)) memmove(last += size, item, size);
    }
    return (last - start) / (int64_t)size + 1;
}

static intattn_status settle_biases(const intattn_model *model, intattn_settings *s, intattn_bias *biases) {
    const int64_t count = s->bias_count;
    if (as_set(biases, s->biases, count, sizeof *biases, compare_tokens) != count) return INTATTN_BAD_ARGUMENT;
    s->biases = biases;
    s->bias_count = 0;
    for (intattn_bias *bias = biases; bias < biases + count; bias++) {
        if (!tokens_are_valid(model, &bias->token, 1)) return INTATTN_BAD_TOKEN;
        if (!settle_signed(&bias->nats, &HUNDRED)) return INTATTN_BAD_ARGUMENT;
        if (bits_of(&bias->nats)) biases[s->bias_count++] = *bias;
    }
    return INTATTN_OK;
}

intattn_status settle_settings(const intattn_model *model, const intattn_settings *given, intattn_settings *s,
                               void **memory) {
    *s = *given;
    *memory = NULL;
    if (!settle_numbers(model, s) || !texts_are_valid(s) || !is_list(s->stop_tokens, s->stop_token_count, MAX_LISTED) ||
        !is_list(s->biases, s->bias_count, MAX_LISTED))
        return INTATTN_BAD_ARGUMENT;
    if (!tokens_are_valid(model, s->stop_tokens, s->stop_token_count)) return INTATTN_BAD_TOKEN;

    const int64_t stop_bytes = s->stop_count * sizeof *s->stops, bias_bytes = s->bias_count * sizeof *s->biases;
    char *room = *memory = allocate(stop_bytes + bias_bytes + s->stop_token_count * sizeof *s->stop_tokens);
    if (!room) return INTATTN_NO_MEMORY;
    void *stops = room, *biases = room + stop_bytes, *stop_tokens = room + stop_bytes + bias_bytes;
    s->stop_count = as_set(stops, s->stops, s->stop_count, sizeof *s->stops, compare_texts);
    s->stops = stops;
    s->stop_token_count = as_set(stop_tokens, s->stop_tokens, s->stop_token_count, sizeof(int32_t), compare_tokens);
    s->stop_tokens = stop_tokens;
    return settle_biases(model, s, biases);
}
