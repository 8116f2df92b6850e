/* The public calls on a model. */
#include "model.h"

#include <stdlib.h>

intattn_status intattn_model_open_reader(intattn_reader *read, void *context, int64_t size,
                                         const intattn_model_options *options, intattn_model **out) {
    if (out) *out = NULL;
    const intattn_model_options chosen = options ? *options : (intattn_model_options){0};
    if (!read || size < 0 || !out || chosen.threads < 0 || chosen.threads > INTATTN_MAX_THREADS)
        return INTATTN_BAD_ARGUMENT;
    const model_source source = {read, context, size};
    intattn_model *model = calloc(1, sizeof *model);
    model_header *header = calloc(1, sizeof *header);
    intattn_status status = model && header ? intattn_tier_open(chosen.tier, &model->facts.tier) : INTATTN_NO_MEMORY;
    if (!status) status = read_header(&source, header);
    if (!status) {
        model->facts.threads = thread_count(chosen.threads);
        status = build_model(model, &source, header);
    }
    if (header) free_header(header);
    free(header);
    if (status)
        intattn_model_close(model);
    else
        *out = model;
    return status;
}

static int read_memory(void *data, int64_t offset, void *buffer, size_t count) {
    memcpy(buffer, (const char *)data + offset, count);
    return 0;
}

intattn_status intattn_model_open_memory(const void *data, size_t size, const intattn_model_options *options,
                                         intattn_model **model) {
    return intattn_model_open_reader(data ? read_memory : NULL, (void *)data, (int64_t)size, options, model);
}

static int read_file(void *file, int64_t offset, void *buffer, size_t count) {
    return !read_at(file, offset, buffer, count);
}

intattn_status intattn_model_open(const char *path, const intattn_model_options *options, intattn_model **model) {
    if (model) *model = NULL;
    if (!path || !model) return INTATTN_BAD_ARGUMENT;
    int64_t size;
    FILE *file = open_binary(path, &size);
    if (!file) return INTATTN_CANNOT_READ;
    intattn_status status = intattn_model_open_reader(read_file, file, size, options, model);
    fclose(file);
    return status;
}

void intattn_model_close(intattn_model *model) {
    if (!model) return;
    free(model->layers);
    free(model->experts);
    free(model->store_shapes);
    free(model->stop_tokens);
    free(model->memory);
    free(model);
}

const intattn_model_facts *intattn_model_describe(const intattn_model *model) { return model ? &model->facts : NULL; }

const char *intattn_model_precision(const intattn_model *model) {
    if (!model) return NULL;
    return model->network.precision == INTATTN_ARITHMETIC_FAST ? "fast" : "int8";
}

intattn_status intattn_token_bytes(const intattn_model *model, int32_t token, int opens_text, const char **bytes,
                                   size_t *size) {
    if (!model || !bytes || !size) return INTATTN_BAD_ARGUMENT;
    if (!tokens_are_valid(model, &token, 1)) return INTATTN_BAD_TOKEN;
    const int32_t index = token + (opens_text ? model->facts.vocab : 0);
    const int32_t start = index ? model->token_ends[index - 1] : 0;
    *bytes = model->token_bytes + start;
    *size = (size_t)(model->token_ends[index] - start);
    return INTATTN_OK;
}
