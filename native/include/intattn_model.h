/* intattn: whole language models, with the same bits as from Python. `intattn export` writes the files that this opens.
 *
 * A model never changes once it is open, so threads may share it. It must outlive its sequences and samplers, each of
 * which is for one thread at a time. Logits are int32, in units of 2^-16 nats. */
#ifndef INTATTN_MODEL_H
#define INTATTN_MODEL_H

#include <stddef.h>

#include "intattn.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Models ---- */

typedef struct intattn_model intattn_model;

/* Null options are the same as zeroed ones. Neither option changes a result. */
typedef struct {
    const char *tier; /* null for the best */
    int32_t threads; /* 0 for intattn_default_threads() */
} intattn_model_options;

/* Copies `count` bytes of the file, and returns 0. Calls may come from any thread, but never two at once. */
typedef int intattn_reader(void *context, int64_t offset, void *buffer, size_t count);

/* Each checks the whole file, and keeps nothing of it but a copy. Paths are UTF-8 on Windows too. */
intattn_status intattn_model_open(const char *path, const intattn_model_options *options, intattn_model **model);
intattn_status intattn_model_open_memory(const void *data, size_t size, const intattn_model_options *options,
                                         intattn_model **model);
intattn_status intattn_model_open_reader(intattn_reader *read, void *context, int64_t size,
                                         const intattn_model_options *options, intattn_model **model);
void intattn_model_close(intattn_model *model);

typedef struct {
    char digest[65], export_digest[65]; /* in hex; the second covers the first, and what the export derived */
    const char *weights; /* "int8", "even8", "fit8", "fit6" or "fit4" */
    const intattn_tier *tier;
    int32_t threads, layers, vocab;
    int64_t context, longest_context; /* the checkpoint's own, and how far a sequence may go */
} intattn_model_facts;

const intattn_model_facts *intattn_model_describe(const intattn_model *model);
/* "int8" or "fast", as it was exported. Both digests cover it. */
const char *intattn_model_precision(const intattn_model *model);
/* What a token adds to a text, which may be part of a character. Some tokenizers drop the space before a text's first
 * word, so a token that `opens_text` may add less. The bytes last as long as the model, and end in no NUL. */
intattn_status intattn_token_bytes(const intattn_model *model, int32_t token, int opens_text, const char **bytes,
                                   size_t *size);

/* ---- Sequences. A call that fails leaves the tokens as they were. ---- */

typedef struct intattn_sequence intattn_sequence;

/* A sequence grows as it must. With room `reserved` for all its tokens, no frame has to pay for that. */
intattn_status intattn_sequence_new(const intattn_model *model, int64_t reserved, intattn_sequence **sequence);
void intattn_sequence_free(intattn_sequence *sequence);
int64_t intattn_sequence_length(const intattn_sequence *sequence);
/* These two give arrays that last until the sequence next changes. After a rewind, the logits cost one pass. */
const int32_t *intattn_sequence_tokens(const intattn_sequence *sequence);
intattn_status intattn_sequence_logits(intattn_sequence *sequence, const int32_t **logits);

intattn_status intattn_sequence_feed(intattn_sequence *sequence, const int32_t *tokens, int64_t count);
/* The same, and it writes the logits that follow each of them: [count, vocab]. */
intattn_status intattn_sequence_feed_all_logits(intattn_sequence *sequence, const int32_t *tokens, int64_t count,
                                                int32_t *logits);
/* A feed, spread over several steps. It takes effect with the last, and any other change abandons it. */
intattn_status intattn_sequence_begin(intattn_sequence *sequence, const int32_t *tokens, int64_t count);
/* Runs up to that many layers on up to that many tokens, where 0 is no limit. */
intattn_status intattn_sequence_step(intattn_sequence *sequence, int64_t layers, int64_t tokens, int *done);
/* Keeps the first `length` tokens. What a window or a state has forgotten of them, the next use computes again. */
intattn_status intattn_sequence_rewind(intattn_sequence *sequence, int64_t length);

/* A saved state is the same bytes on every machine, and the same as Python's. */
size_t intattn_sequence_saved_size(const intattn_sequence *sequence);
intattn_status intattn_sequence_save(intattn_sequence *sequence, void *state, size_t room);
intattn_status intattn_sequence_restore(const intattn_model *model, const void *state, size_t size,
                                        intattn_sequence **sequence);

/* ---- Samplers. Each chooses the tokens of one reply, and keeps its digest chain. ---- */

typedef struct intattn_sampler intattn_sampler;

typedef struct {
    int32_t token;
    double nats;
} intattn_bias;

typedef struct {
    const char *utf8;
    size_t size;
} intattn_text;

/* Those of Python's `generate`, with its limits. Doubles are read as bit patterns; nothing computes with them.
 * A later release may add members at the end, without padding. Zero in one of those always means its default. */
typedef struct {
    int64_t max_tokens, top_k;
    uint64_t seed;
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    const int32_t *stop_tokens;
    const intattn_bias *biases;
    int64_t stop_token_count, bias_count;
    int64_t context; /* 0 for the checkpoint's own. The digest holds any other, as a receipt that names one does */

    /* The digest only records these. It is the host that looks for stop strings, and makes a constraint's masks. */
    const intattn_text *stops;
    int64_t stop_count;
    intattn_text schema, regex, grammar;
    int64_t thinking_budget;
    intattn_text think_start, think_end, call_start;
} intattn_settings;

typedef enum { INTATTN_UNFINISHED, INTATTN_FINISHED_BY_STOP, INTATTN_FINISHED_BY_LENGTH } intattn_finish;

/* `size` is that of the caller's intattn_settings, so a program runs with an older or a newer library than its header.
 * One that lacks a setting which is not zero returns INTATTN_NEWER_VERSION. C and C++ call the two inline functions. */
void intattn_default_settings_sized(const intattn_model *model, intattn_settings *settings, size_t size);
intattn_status intattn_sampler_new_sized(const intattn_model *model, const intattn_settings *settings, size_t size,
                                         const int32_t *prompt, int64_t count, intattn_sampler **sampler);

/* Greedy, for up to 256 tokens, with the model's stop tokens. */
static inline intattn_settings intattn_default_settings(const intattn_model *model) {
    intattn_settings settings;
    intattn_default_settings_sized(model, &settings, sizeof settings);
    return settings;
}

static inline intattn_status intattn_sampler_new(const intattn_model *model, const intattn_settings *settings,
                                                 const int32_t *prompt, int64_t count, intattn_sampler **sampler) {
    return intattn_sampler_new_sized(model, settings, sizeof *settings, prompt, count, sampler);
}

void intattn_sampler_free(intattn_sampler *sampler);
/* `logits` follow the prompt and the reply so far. `mask` is null, or allows token t by bit t % 8 of byte t / 8. */
intattn_status intattn_sampler_next(intattn_sampler *sampler, const int32_t *logits, const uint8_t *mask,
                                    int32_t *token);
/* A stop token is part of the reply's tokens, but not of its text. */
intattn_finish intattn_sampler_finish_reason(const intattn_sampler *sampler);
/* The chain's latest link in hex, until the next token. The last is Python's `out.digest`. */
const char *intattn_sampler_digest(const intattn_sampler *sampler);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
