/* libFuzzer's targets: the model reader, or with FUZZ_STATES the state reader. Whatever opens is then run. */
#include "../src/runtime/hash.h"
#include "portable.h"

#include <intattn_model.h>

/* These displace the library's SHA-256. Every hash is zeros, so every file has valid checksums, as a forged one may. */
sha256 sha256_start(void) { return (sha256){.bytes = 0}; }
void sha256_add(sha256 *hasher, const void *data, size_t size) { (void)hasher, (void)data, (void)size; }
void sha256_finish(sha256 *hasher, char *hex) { hash_to_hex(hex, memset(hasher->state, 0, HASH_BYTES)); }

static const intattn_model_options ONE_THREAD = {.threads = 1};

/* A step may refuse, as when a score is out of range. None may misbehave. */
static void go_on(const intattn_model *model, intattn_sequence *sequence) {
    intattn_settings settings = intattn_default_settings(model);
    settings.max_tokens = 2;
    settings.temperature = 0.7;
    int32_t prompt[] = {0, intattn_model_describe(model)->vocab - 1, 0}, token;
    const int32_t *logits;
    const char *bytes;
    size_t size;
    intattn_sampler *sampler = NULL;
    intattn_status status = intattn_sequence_feed(sequence, prompt, 3);
    if (!status) status = intattn_sampler_new(model, &settings, prompt, 3, &sampler);
    while (!status && !intattn_sampler_finish_reason(sampler)) {
        if (intattn_sequence_logits(sequence, &logits) || intattn_sampler_next(sampler, logits, NULL, &token) ||
            intattn_token_bytes(model, token, 1, &bytes, &size))
            abort();
        (void)blake3(intattn_model_describe(model)->tier, bytes, size);
        status = intattn_sequence_feed(sequence, &token, 1);
    }
    intattn_sampler_free(sampler);
}

#ifdef FUZZ_STATES

enum { MOST_MODELS = 15 };
static intattn_model *models[MOST_MODELS + 1]; /* a null ends them */

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    for (int i = 1, opened = 0; i < *count; i++) { /* libFuzzer passes over flags with two dashes */
        if (strncmp((*arguments)[i], "--model=", 8)) continue;
        require(opened < MOST_MODELS, "too many models");
        require(!intattn_model_open((*arguments)[i] + 8, &ONE_THREAD, &models[opened++]), "bad model");
    }
    require(models[0] != NULL, "no --model=FILE");
    return 0;
}

static void try_state(const intattn_model *model, const uint8_t *state, size_t size) {
    intattn_sequence *sequence;
    if (intattn_sequence_restore(model, state, size, &sequence)) return;
    uint8_t *again = malloc(size);
    if (intattn_sequence_save(sequence, again, size) || memcmp(again, state, size)) abort();
    free(again);
    go_on(model, sequence);
    intattn_sequence_free(sequence);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_state(models[0], data, size);
    if (size < HASH_BYTES) return 0;
    uint8_t *sealed = memcpy(malloc(size), data, size);
    const hash_words checksum = blake3(intattn_model_describe(models[0])->tier, data, size - HASH_BYTES);
    memcpy(sealed + size - HASH_BYTES, &checksum, HASH_BYTES);
    for (intattn_model **model = models; *model; model++) try_state(*model, sealed, size);
    free(sealed);
    return 0;
}

#else

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

/* Half of the mutations stay inside the header, and then mend its length, which few would otherwise survive. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    uint64_t length = 0;
    if (size > 8) memcpy(&length, data, 8);
    if (seed % 2 || !length || length > size - 8 || room < size + 72) return LLVMFuzzerMutate(data, size, room);
    const size_t tensor_bytes = size - 8 - length;
    uint8_t *header = data + 8, *tensors = memmove(header + length + 72, header + length, tensor_bytes);
    length = LLVMFuzzerMutate(header, length, length + 64);
    while (length && header[length - 1] == ' ') length--;
    while (length % 8) header[length++] = ' ';
    memcpy(data, &length, 8);
    memmove(header + length, tensors, tensor_bytes);
    return 8 + length + tensor_bytes;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    intattn_model *model;
    intattn_sequence *sequence;
    if (intattn_model_open_memory(data, size, &ONE_THREAD, &model)) return 0;
    if (!intattn_sequence_new(model, 0, &sequence)) go_on(model, sequence);
    intattn_sequence_free(sequence);
    intattn_model_close(model);
    return 0;
}

#endif
