#include "settings.h"

#include <stdlib.h>

void intattn_default_settings_sized(const intattn_model *model, intattn_settings *settings, size_t size) {
    const intattn_settings defaults = {DEFAULT_SETTINGS, .stop_tokens = model ? model->stop_tokens : NULL,
                                       .stop_token_count = model ? model->stop_token_count : 0};
    if (settings) memcpy(memset(settings, 0, size), &defaults, size < sizeof defaults ? size : sizeof defaults);
}

/* What the caller's struct lacks is zero. What it has beyond ours must be, or we would ignore a setting. */
static intattn_status copy_known(intattn_settings *s, const void *given, size_t size) {
    if (size < FIRST_SETTINGS_BYTES) return INTATTN_BAD_ARGUMENT;
    for (size_t i = sizeof *s; i < size; i++) {
        if (((const char *)given)[i]) return INTATTN_NEWER_VERSION;
    }
    memcpy(memset(s, 0, sizeof *s), given, size < sizeof *s ? size : sizeof *s);
    return INTATTN_OK;
}

static bool within(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }
static bool is_list(const void *items, int64_t count, int64_t most) { return within(count, 0, items ? most : 0); }

/* A negative one is past every limit. */
static bool is_integer_within(uint64_t value, uint64_t low, uint64_t high) { return value >= low && value <= high; }

/* Doubles are in the order of these. Infinities and NaNs lie beyond all others. */
static int64_t ordinal_of(const double *number) {
    const int64_t bits = bits_of(number);
    return bits < 0 ? -(bits & INT64_MAX) : bits;
}

/* It makes -0 into 0. The bounds are ordinals. */
static bool settle_real(double *number, int64_t low, int64_t high) {
    const int64_t ordinal = ordinal_of(number);
    if (!ordinal) memset(number, 0, sizeof *number);
    return within(ordinal, low, high);
}

static bool settle_numbers(const intattn_model *model, intattn_settings *s) {
    if (s->context == model->facts.context) s->context = 0;
    bool valid = within(s->context, 0, model->facts.longest_context);
#define CHECK_INTEGER(name, low, high) valid &= is_integer_within((uint64_t)s->name, low, high);
#define SETTLE_REAL(name, low, high) valid &= settle_real(&s->name, low, high);
    INTEGER_SETTINGS(CHECK_INTEGER)
    REAL_SETTINGS(SETTLE_REAL)
    return valid;
}

/* The bytes of the character that starts a text, or 0 if that is not valid UTF-8. */
static size_t character_bytes(const uint8_t *text, size_t size) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000}; /* by bytes: a smaller one has a shorter form */
    if (text[0] < 0x80) return 1;
    const size_t bytes = 8 - (size_t)bit_length(text[0] ^ 0xFF);
    if (bytes < 2 || bytes > 4 || bytes > size) return 0;
    uint32_t point = text[0] & 0x7F >> bytes;
    for (size_t i = 1; i < bytes; i++) {
        if (text[i] >> 6 != 2) return 0;
        point = point << 6 | (text[i] & 0x3F);
    }
    return within(point, least[bytes], 0x10FFFF) && !within(point, 0xD800, 0xDFFF) ? bytes : 0;
}

/* Its length is in code points, as in Python. */
static bool is_text(intattn_text text, int64_t shortest, int64_t longest) {
    int64_t length = 0;
    for (size_t at = 0, bytes; at < text.size; at += bytes) {
        bytes = text.utf8 ? character_bytes((const uint8_t *)text.utf8 + at, text.size - at) : 0;
        if (!bytes || ++length > longest) return false;
    }
    return length >= shortest;
}

static bool texts_are_valid(const intattn_settings *s) {
    if (!is_list(s->stops, s->stop_count, MAX_STOPS)) return false;
    for (int64_t i = 0; i < s->stop_count; i++) {
        if (!is_text(s->stops[i], 1, MAX_STOP_CHARACTERS)) return false;
    }
#define CHECK_TAG(name)                                                                                                \
    if (s->name.utf8 ? !is_text(s->name, 1, MAX_TAG_CHARACTERS) : s->name.size) return false;
    TAGS(CHECK_TAG)
    if ((s->think_start.utf8 || s->thinking_budget) && !s->think_end.utf8) return false;
    /* A stop string could cut a reply before its constraint is met, unless that is a grammar of calls. */
    int endings = s->stop_count > 0 && !(s->call_start.utf8 && s->grammar.utf8);
#define CHECK_CONSTRAINT(name)                                                                                         \
    if (!is_text(s->name, 0, MAX_CONSTRAINT_CHARACTERS)) return false;                                                 \
    endings += s->name.utf8 != NULL;
    CONSTRAINTS(CHECK_CONSTRAINT)
    return endings <= 1;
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
        if (!settle_real(&bias->nats, BIAS_BOUNDS)) return INTATTN_BAD_ARGUMENT;
        if (bits_of(&bias->nats)) biases[s->bias_count++] = *bias;
    }
    return INTATTN_OK;
}

intattn_status settle_settings(const intattn_model *model, const intattn_settings *given, size_t size,
                               intattn_settings *s, void **memory) {
    *memory = NULL;
    const intattn_status status = copy_known(s, given, size);
    if (status) return status;
    if (!settle_numbers(model, s) || !texts_are_valid(s) ||
        !is_list(s->stop_tokens, s->stop_token_count, MAX_STOP_TOKENS) || !is_list(s->biases, s->bias_count, MAX_VOCAB))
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
