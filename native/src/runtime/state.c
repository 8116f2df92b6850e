/* A sequence as bytes that are the same on every tier. docs/saved-state.md specifies them. */
#include "../model/state_layout.h"
#include "sequence.h"

#define KEY_STEP_BITS 4
#define VALUE_STEP_BITS 15
#define LEAST_FAST_VALUE_STEP 8192 /* that quantising gives */
#define LARGEST_FAST_VALUE_STEP 58427
#define ZERO_STEP ((STEP_BIAS - EXPONENT_LIMIT) << 16 | 1) /* of a vector of zeros */

typedef struct {
    char magic[8];
    uint32_t format, arithmetic;
    hash_words model;
    uint64_t tokens;
} state_header;

/* The first format has every token's keys, so it fits only until a layer has forgotten some. */
static state_header header_of(const intattn_model *model, int64_t tokens) {
    const uint32_t format = tokens && (model->state_words || window_start(model, tokens)) ? 2 : 1;
    return (state_header){{'I', 'A', 'T', 'T', 'N', 'S', 'E', 'Q'}, format, ARITHMETIC_VERSION, model->key, tokens};
}

/* The tokens whose caches it holds. The second format leaves out the last, so that it can be run again. */
INLINE int64_t cached_tokens(const state_header *header) { return (int64_t)header->tokens - (header->format > 1); }

static int64_t first_key(const intattn_model *model, const state_header *header, int64_t layer) {
    return header->format > 1 && model->layers[layer].window >= 0 ? window_start(model, cached_tokens(header)) : 0;
}

/* A state need not be aligned. */
static int32_t word_at(const uint8_t *words, int64_t index) {
    int32_t word;
    memcpy(&word, words + 4 * index, 4);
    return word;
}

static int64_t vector_bytes(const intattn_store *store) {
    return round_up(store->head_dim, BLOCK) * (store_is_wide(store) ? 4 : 1);
}

static int64_t layer_bytes(const intattn_store *store, int64_t tokens) {
    return 2 * tokens * store->kv_heads * (vector_bytes(store) + 4);
}

static int64_t state_bytes(const intattn_model *model, const state_header *header) {
    const int64_t tokens = (int64_t)header->tokens;
    int64_t bytes = sizeof *header + 4 * (tokens ? tokens + model->facts.vocab : 0) + HASH_BYTES;
    for (int i = 0; tokens && i < model->facts.layers; i++) {
        bytes += layer_bytes(&model->store_shapes[i], cached_tokens(header) - first_key(model, header, i));
        bytes += 4 * state_words(&model->layers[i].state);
    }
    return bytes;
}

/* ---- One key or value ---- */

typedef struct {
    const intattn_store *store;
    bool is_value;
    uint8_t flip;
    int64_t slot;
    head_codes head;
    uint8_t *saved_codes, *saved_step;
} stored_vector;

static uint8_t *code_place(const stored_vector *v, int64_t channel) {
    uint8_t *group = v->head.codes + v->slot / BLOCK * v->head.group_bytes;
    if (!v->is_value) return group + code_offset(v->slot % BLOCK, channel);
    return group + channel / BLOCK * BLOCK_BYTES + code_offset(channel % BLOCK, v->slot % BLOCK);
}

static bool save_vector(const stored_vector *v) {
    memcpy(v->saved_step, v->head.steps + v->slot, 4);
    for (int64_t channel = 0; channel < v->head.width; channel++) {
        const uint8_t *place = code_place(v, channel);
        int32_t code = 0;
        for (int plane = v->head.planes - 1; plane >= 0; plane--)
            code = 256 * code + (int8_t)(place[plane * v->head.plane_bytes] ^ v->flip);
        if (store_is_wide(v->store))
            memcpy(v->saved_codes + 4 * channel, &code, 4);
        else
            v->saved_codes[channel] = (uint8_t)code;
    }
    return true;
}

static bool is_fast_value(const stored_vector *v) {
    return v->is_value && arithmetic_of(v->store) == INTATTN_ARITHMETIC_FAST;
}

/* The largest code that a vector with this step may have, or -1 if none has it. */
static int32_t code_limit(const stored_vector *v, int32_t step) {
    if (is_fast_value(v)) return step >= LEAST_FAST_VALUE_STEP && step <= LARGEST_FAST_VALUE_STEP ? 127 : -1;
    const bool wide = store_is_wide(v->store);
    const int step_bits = wide ? 1 : v->is_value ? VALUE_STEP_BITS : KEY_STEP_BITS;
    if (bit_length(step_mantissa(step)) != step_bits) return step == ZERO_STEP ? 0 : -1;
    if (magnitude((step >> 16) - STEP_BIAS) > EXPONENT_LIMIT) return -1;
    return wide ? 1 << 22 : 127;
}

/* False unless it lies in the ranges that quantising gives, on which the kernels' bounds rest. */
static bool restore_vector(const stored_vector *v) {
    const bool wide = store_is_wide(v->store), is_rotated = !wide && (v->is_value || !v->store->ratios);
    const int32_t step = word_at(v->saved_step, 0), limit = code_limit(v, step);
    if (limit < 0) return false;
    v->head.steps[v->slot] = step;

    const int64_t filled = is_rotated ? v->head.width : v->store->head_dim; /* only a rotation fills the padding */
    for (int64_t channel = 0; channel < v->head.width; channel++) {
        const int32_t code = wide ? word_at(v->saved_codes, channel) : (int8_t)v->saved_codes[channel];
        if (magnitude(code) > (uint32_t)(channel < filled ? limit : 0)) return false;
        uint8_t *place = code_place(v, channel);
        for (int plane = 0; plane < v->head.planes; plane++) {
            const int32_t rounding = 0x8080 >> (16 - 8 * plane); /* so that the lower planes make up the rest */
            place[plane * v->head.plane_bytes] = (uint8_t)((code + rounding) >> 8 * plane) ^ v->flip;
        }
    }
    return true;
}

/* Pairs each key and value with its place in `saved`, which starts at the first layer. Returns where they end, or null.
 */
static uint8_t *each_vector(const intattn_sequence *s, const state_header *header, uint8_t *saved,
                            bool visit(const stored_vector *)) {
    for (int64_t layer = 0; layer < s->network.layer_count; layer++) {
        const intattn_store *store = &s->stores[layer];
        const int64_t first = first_key(s->model, header, layer), tokens = cached_tokens(header) - first;
        const int64_t vectors = tokens * store->kv_heads;
        stored_vector v = {.store = store};
        for (int64_t i = 0; i < 2 * vectors; i++) {
            v.is_value = i >= vectors;
            v.flip = is_fast_value(&v) ? 0 : (uint8_t)s->model->facts.tier->flip;
            v.slot = (first + i % vectors / store->kv_heads) % store->slots;
            v.head = codes_of(store, i % store->kv_heads, v.is_value);
            v.saved_codes = saved + i * vector_bytes(store);
            v.saved_step = saved + 2 * vectors * vector_bytes(store) + 4 * i;
            if (!visit(&v)) return NULL;
        }
        saved += layer_bytes(store, tokens);
    }
    return saved;
}

/* ---- Convolutions and delta nets ---- */

INLINE int32_t *state_of(const intattn_sequence *s, const intattn_layer *layer) {
    return (int32_t *)s->recent.memory + layer->state_offset;
}

static void save_states(const intattn_sequence *s, uint8_t *saved) {
    for (const intattn_layer *layer = s->layers; layer < s->layers + s->network.layer_count; layer++) {
        memcpy(saved, state_of(s, layer), 4 * (size_t)state_words(&layer->state));
        saved += 4 * state_words(&layer->state);
    }
}

/* A head's codes may be any. */
static bool state_is_valid(const int32_t *state, const intattn_state_shape *shape) {
    bool is_valid = true;
    for (int64_t i = inputs_at(shape); i < units_at(shape); i++) is_valid &= magnitude(state[i]) <= 1 << INPUT_BITS;
    for (int64_t i = units_at(shape); i < grids_at(shape); i += 2)
        is_valid &= (!state[i] || state[i] >= 1 << 30) && magnitude(state[i + 1]) <= STATE_REACH;
    for (int64_t i = grids_at(shape); i < state_words(shape); i++) is_valid &= (uint32_t)state[i] <= 2 * STATE_REACH;
    return is_valid;
}

static bool restore_states(const intattn_sequence *s, const uint8_t *saved) {
    for (const intattn_layer *layer = s->layers; layer < s->layers + s->network.layer_count; layer++) {
        memcpy(state_of(s, layer), saved, 4 * (size_t)state_words(&layer->state));
        saved += 4 * state_words(&layer->state);
        if (!state_is_valid(state_of(s, layer), &layer->state)) return false;
    }
    return true;
}

/* ---- The whole state ---- */

size_t intattn_sequence_saved_size(const intattn_sequence *s) {
    if (!s) return 0;
    const state_header header = header_of(s->model, s->length);
    const int64_t bytes = state_bytes(s->model, &header);
    return fits_address_space(bytes) ? (size_t)bytes : SIZE_MAX;
}

intattn_status intattn_sequence_save(intattn_sequence *s, void *state, size_t room) {
    if (!s || !state) return INTATTN_BAD_ARGUMENT;
    const state_header header = header_of(s->model, s->length);
    const int64_t hashed = state_bytes(s->model, &header) - HASH_BYTES;
    if (room < (uint64_t)hashed + HASH_BYTES) return INTATTN_BAD_ARGUMENT;
    uint8_t *tokens = (uint8_t *)memcpy(state, &header, sizeof header) + sizeof header;
    if (s->length) {
        const int32_t *logits;
        intattn_status status = intattn_sequence_logits(s, &logits);
        if (status || (status = catch_up(s, cached_tokens(&header)))) return status;
        const size_t token_bytes = 4 * (size_t)s->length, logit_bytes = 4 * (size_t)s->model->facts.vocab;
        memcpy(tokens, s->tokens, token_bytes);
        memcpy(tokens + token_bytes, logits, logit_bytes);
        save_states(s, each_vector(s, &header, tokens + token_bytes + logit_bytes, save_vector));
    }
    const hash_words checksum = blake3(s->model->facts.tier, state, hashed);
    memcpy((char *)state + hashed, &checksum, HASH_BYTES);
    return INTATTN_OK;
}

static intattn_status check_envelope(const intattn_model *model, const uint8_t *state, size_t size,
                                     state_header *header) {
    const state_header own = header_of(model, 0);
    if (memcmp(state, own.magic, size < sizeof own.magic ? size : sizeof own.magic)) return INTATTN_WRONG_FORMAT;
    if (size < sizeof own + HASH_BYTES) return INTATTN_TRUNCATED;
    memcpy(header, state, sizeof *header);
    if (header->format > NEWEST_SAVED_STATE_VERSION || header->arithmetic > own.arithmetic)
        return INTATTN_NEWER_VERSION;
    if (!header->format || !header->arithmetic) return INTATTN_CORRUPTED;
    if (memcmp(&header->model, &own.model, HASH_BYTES)) return INTATTN_OTHER_MODEL;
    if (header->tokens > (uint64_t)longest_sequence(model)) return INTATTN_PAST_CONTEXT;
    const bool has_all_keys = header->format == 1 && !model->state_words;
    if (!has_all_keys && header->format != header_of(model, (int64_t)header->tokens).format) return INTATTN_CORRUPTED;
    const uint64_t expected = (uint64_t)state_bytes(model, header);
    if (size != expected) return size < expected ? INTATTN_TRUNCATED : INTATTN_CORRUPTED;
    const hash_words checksum = blake3(model->facts.tier, state, (int64_t)size - HASH_BYTES);
    return memcmp(&checksum, state + size - HASH_BYTES, HASH_BYTES) ? INTATTN_CORRUPTED : INTATTN_OK;
}

static bool restore_contents(intattn_sequence *s, const state_header *header, const uint8_t *contents) {
    const int64_t tokens = (int64_t)header->tokens;
    const size_t token_bytes = 4 * (size_t)tokens, logit_bytes = 4 * (size_t)s->model->facts.vocab;
    memcpy(s->tokens, contents, token_bytes);
    memcpy(s->logits, contents + token_bytes, logit_bytes);
    s->length = s->feed_end = tokens;
    s->recent.done = cached_tokens(header);
    if (s->ring)
        s->recent.oldest = header->format > 1 ? window_start(s->model, s->recent.done) : max64(tokens - s->ring, 0);
    s->has_logits = true;
    for (int32_t i = 0; i < s->model->facts.vocab; i++) {
        if (magnitude(s->logits[i]) > MAX_LOGIT) return false;
    }
    uint8_t *layers = (uint8_t *)contents + token_bytes + logit_bytes; /* restoring only reads them */
    const uint8_t *states = each_vector(s, header, layers, restore_vector);
    return tokens_are_valid(s->model, s->tokens, tokens) && states && restore_states(s, states);
}

intattn_status intattn_sequence_restore(const intattn_model *model, const void *state, size_t size,
                                        intattn_sequence **out) {
    if (out) *out = NULL;
    if (!model || !state || !out) return INTATTN_BAD_ARGUMENT;
    state_header header = {0};
    intattn_status status = check_envelope(model, state, size, &header);
    if (!status) status = intattn_sequence_new(model, (int64_t)header.tokens, out);
    if (status || !header.tokens || restore_contents(*out, &header, (const uint8_t *)state + sizeof header))
        return status;
    intattn_sequence_free(*out);
    *out = NULL;
    return INTATTN_CORRUPTED;
}
