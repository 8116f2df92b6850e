/* The C API as engine.js calls it: one model and one reply at a time, and no struct whose layout could surprise. */
#include <stdlib.h>

#include <intattn_model.h>

#define EXPORT(type, name) __attribute__((export_name(#name))) type name

__attribute__((import_module("page"), import_name("read"))) int read_model(int64_t offset, void *buffer, size_t count);

static intattn_model *model;
static intattn_sequence *sequence;
static intattn_sampler *sampler;

static int reader(void *context, int64_t offset, void *buffer, size_t count) {
    (void)context;
    return read_model(offset, buffer, count);
}

EXPORT(void *, reserve)(size_t size) { return malloc(size ? size : 1); }
EXPORT(void, give_back)(void *room) { free(room); }
EXPORT(const char *, message)(intattn_status status) { return intattn_status_message(status); }
EXPORT(int, is_out_of_memory)(intattn_status status) { return status == INTATTN_NO_MEMORY; }

EXPORT(intattn_status, open_model)(int64_t size) { return intattn_model_open_reader(reader, NULL, size, NULL, &model); }
EXPORT(const char *, model_digest)(void) { return intattn_model_describe(model)->digest; }
EXPORT(const char *, export_digest)(void) { return intattn_model_describe(model)->export_digest; }
EXPORT(const char *, weights)(void) { return intattn_model_describe(model)->weights; }
EXPORT(int32_t, vocab)(void) { return intattn_model_describe(model)->vocab; }
EXPORT(int64_t, context)(void) { return intattn_model_describe(model)->context; }

/* The start in the low half, and the size in the high one. */
EXPORT(uint64_t, token_bytes)(int32_t token, int opens_text) {
    const char *bytes;
    size_t size;
    return intattn_token_bytes(model, token, opens_text, &bytes, &size) ? 0 : (uint64_t)size << 32 | (uintptr_t)bytes;
}

/* `whole` and `real` are in the order of WHOLE_SETTINGS and REAL_SETTINGS; `constraints` in that of CONSTRAINTS. */
EXPORT(intattn_status, start_reply)
(const int64_t *whole, const double *real, int64_t context, const int32_t *stop_tokens, int32_t stop_token_count,
 const intattn_bias *biases, int32_t bias_count, const intattn_text *stops, int32_t stop_count,
 const intattn_text *constraints, const int32_t *prompt, int32_t count, int32_t reply_count) {
    const intattn_settings settings = {
        .max_tokens = whole[0],
        .top_k = whole[1],
        .seed = (uint64_t)whole[2],
        .temperature = real[0],
        .top_p = real[1],
        .min_p = real[2],
        .repetition_penalty = real[3],
        .presence_penalty = real[4],
        .frequency_penalty = real[5],
        .context = context,
        .stop_tokens = stop_tokens,
        .stop_token_count = stop_token_count,
        .biases = biases,
        .bias_count = bias_count,
        .stops = stops,
        .stop_count = stop_count,
        .schema = constraints[0],
        .regex = constraints[1],
        .grammar = constraints[2],
    };
    intattn_sampler_free(sampler);
    intattn_sequence_free(sequence);
    sequence = NULL;
    const intattn_status status = intattn_sampler_new(model, &settings, prompt, count, &sampler);
    return status ? status : intattn_sequence_new(model, (int64_t)count + reply_count, &sequence);
}

EXPORT(intattn_status, feed)(const int32_t *tokens, int32_t count, int32_t *rows) {
    return rows ? intattn_sequence_feed_all_logits(sequence, tokens, count, rows)
                : intattn_sequence_feed(sequence, tokens, count);
}

/* The token, or a negated status. */
EXPORT(int32_t, choose)(const int32_t *logits, const uint8_t *mask) {
    int32_t token;
    const intattn_status status = intattn_sampler_next(sampler, logits, mask, &token);
    return status ? -(int32_t)status : token;
}

EXPORT(const char *, link_digest)(void) { return intattn_sampler_digest(sampler); }

EXPORT(const char *, ending)(void) {
    const intattn_finish finish = intattn_sampler_finish_reason(sampler);
    return finish == INTATTN_UNFINISHED ? "" : finish == INTATTN_FINISHED_BY_STOP ? "stop" : "length";
}
