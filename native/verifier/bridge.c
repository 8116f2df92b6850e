/* The C API as engine.js calls it: one model and one reply at a time, and no struct whose layout could surprise. */
#include <stdlib.h>

#include "../src/kernels/constants.h"
#include "../src/runtime/formats.h"
#include "../src/runtime/model.h"

#define EXPORT(type, name) __attribute__((export_name(#name))) type name

__attribute__((import_module("page"), import_name("read"))) int read_model(int64_t offset, void *buffer, size_t count);

static intattn_model *model;
static intattn_sequence *sequence;
static intattn_sampler *sampler;
static int32_t *scratch; /* [vocab], padded */
static char hex[HASH_DIGITS + 1];

static int reader(void *context, int64_t offset, void *buffer, size_t count) {
    (void)context;
    return read_model(offset, buffer, count);
}

EXPORT(void *, reserve)(size_t size) { return malloc(size ? size : 1); }
EXPORT(void, give_back)(void *room) { free(room); }
EXPORT(const char *, message)(intattn_status status) { return intattn_status_message(status); }
EXPORT(int, is_out_of_memory)(intattn_status status) { return status == INTATTN_NO_MEMORY; }
EXPORT(int, is_not_exported)(intattn_status status) { return status == INTATTN_NOT_EXPORTED; }
EXPORT(int, is_damage)(intattn_status status) { return status == INTATTN_TRUNCATED || status == INTATTN_CORRUPTED; }

EXPORT(intattn_status, open_model)(int64_t size) {
    const intattn_status status = intattn_model_open_reader(reader, NULL, size, NULL, &model);
    if (status) return status;
    scratch = allocate(round_up(model->facts.vocab, 32) * sizeof *scratch);
    return scratch ? INTATTN_OK : INTATTN_NO_MEMORY;
}

EXPORT(const char *, model_digest)(void) { return intattn_model_describe(model)->digest; }
EXPORT(const char *, export_digest)(void) { return intattn_model_describe(model)->export_digest; }
EXPORT(const char *, weights)(void) { return intattn_model_describe(model)->weights; }
EXPORT(const char *, precision)(void) { return intattn_model_precision(model); }
EXPORT(int32_t, vocab)(void) { return intattn_model_describe(model)->vocab; }
EXPORT(int64_t, context)(void) { return intattn_model_describe(model)->context; }

/* The start in the low half, and the size in the high one. */
EXPORT(uint64_t, token_bytes)(int32_t token, int opens_text) {
    const char *bytes;
    size_t size;
    return intattn_token_bytes(model, token, opens_text, &bytes, &size) ? 0 : (uint64_t)size << 32 | (uintptr_t)bytes;
}

/* `whole`, `real` and `texts` hold the settings of each kind, in the order of the generated tables. */
EXPORT(intattn_status, start_reply)
(const uint64_t *whole, const double *real, int64_t context, const int32_t *stop_tokens, int32_t stop_token_count,
 const intattn_bias *biases, int32_t bias_count, const intattn_text *stops, int32_t stop_count,
 const intattn_text *texts, const int32_t *prompt, int32_t count) {
    intattn_settings settings = {
        .context = context,
        .stop_tokens = stop_tokens,
        .stop_token_count = stop_token_count,
        .biases = biases,
        .bias_count = bias_count,
        .stops = stops,
        .stop_count = stop_count,
    };
#define TAKE_WHOLE(name, ...) settings.name = *whole++;
#define TAKE_REAL(name, ...) settings.name = *real++;
#define TAKE_TEXT(name) settings.name = *texts++;
    INTEGER_SETTINGS(TAKE_WHOLE)
    REAL_SETTINGS(TAKE_REAL)
    CONSTRAINTS(TAKE_TEXT)
    TAGS(TAKE_TEXT)
    intattn_sampler_free(sampler);
    return intattn_sampler_new(model, &settings, prompt, count, &sampler);
}

/* The results in a file often share a long start, and no bit depends on how tokens are fed. Returns how many of the
 * first `most` tokens need no feeding, or a negated status. */
EXPORT(int32_t, keep_start)(const int32_t *tokens, int32_t most, int32_t total) {
    int32_t kept = 0;
    const int64_t held = sequence ? intattn_sequence_length(sequence) : 0;
    while (kept < most && kept < held && intattn_sequence_tokens(sequence)[kept] == tokens[kept]) kept++;
    if (!kept) intattn_sequence_free(sequence);
    const intattn_status status =
        kept ? intattn_sequence_rewind(sequence, kept) : intattn_sequence_new(model, total, &sequence);
    return status ? -(int32_t)status : kept;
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

/* A logit less this is its log-probability, as docs/generation.md specifies. */
EXPORT(int64_t, log_total)(const int32_t *logits) {
    const intattn_tier *tier = model->facts.tier;
    const int64_t total = tier->token_weights(logits, model->facts.vocab, power_of_two(-16), scratch);
    int64_t log2 = bit_length(total) - 31;
    uint64_t mantissa = (uint64_t)total >> log2; /* Q30 in [1, 2): each squaring gives one more bit of the logarithm */
    for (int i = 0; i < 24; i++) {
        mantissa = mantissa * mantissa >> 30;
        const int bit = (int)(mantissa >> 31);
        log2 = 2 * log2 + bit;
        mantissa >>= bit;
    }
    return logits[tier->best_token(logits, model->facts.vocab)] + rnd_shift(log2 * LN2_Q31, 39);
}

EXPORT(const char *, sha256_of)(const void *data, size_t size) {
    sha256 hasher = sha256_start();
    sha256_add(&hasher, data, size);
    sha256_finish(&hasher, hex);
    return hex;
}

EXPORT(const char *, blake3_of)(const void *data, size_t size) {
    const hash_words hash = blake3(model->facts.tier, data, size);
    hash_to_hex(hex, &hash);
    return hex;
}

EXPORT(const char *, link_digest)(void) { return intattn_sampler_digest(sampler); }

EXPORT(const char *, ending)(void) {
    const intattn_finish finish = intattn_sampler_finish_reason(sampler);
    return finish == INTATTN_UNFINISHED ? "" : finish == INTATTN_FINISHED_BY_STOP ? "stop" : "length";
}
