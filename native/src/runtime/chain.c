/* The digest chain of a reply. docs/receipts.md specifies it. */
#include "settings.h"

/* With no start, it only measures. */
typedef struct {
    char *start;
    int64_t size;
} message;

static void put(message *m, const void *data, int64_t size) {
    if (m->start && size) memcpy(m->start + m->size, data, (size_t)size);
    m->size += size;
}

static void put_u32(message *m, int64_t number) { put(m, &(uint32_t){(uint32_t)number}, 4); }
static void put_i64(message *m, int64_t number) { put(m, &number, 8); }

static void put_counted(message *m, const void *items, int64_t count, int item_bytes) {
    put_u32(m, count);
    put(m, items, count * item_bytes);
}

static void put_name(message *m, const char *name) { put_counted(m, name, strlen(name), 1); }

/* A later setting is left out at its default. */
static void put_later_number(message *m, const char *name, int64_t bits) {
    if (!bits) return;
    put_name(m, name);
    put_i64(m, bits);
}

static void put_later_text(message *m, const char *name, intattn_text text) {
    if (!text.utf8) return;
    put_name(m, name);
    put_counted(m, text.utf8, text.size, 1);
}

static void put_later_biases(message *m, const char *name, const intattn_bias *biases, int64_t count) {
    if (!count) return;
    put_name(m, name);
    put_u32(m, count);
    for (int64_t i = 0; i < count; i++) {
        put_u32(m, 2);
        put_i64(m, biases[i].token);
        put_i64(m, bits_of(&biases[i].nats));
    }
}

static void put_later_settings(message *m, const intattn_settings *s) {
#define PUT_integer(name) put_later_number(m, #name, s->name);
#define PUT_real(name) put_later_number(m, #name, bits_of(&s->name));
#define PUT_text(name) put_later_text(m, #name, s->name);
#define PUT_biases(name) put_later_biases(m, #name, s->biases, s->bias_count);
#define PUT(name, kind) PUT_##kind(name)
    LATER_SETTINGS(PUT)
}

static void put_request(message *m, const intattn_model *model, const intattn_settings *s, const int32_t *prompt,
                        int64_t count) {
    message later = {0};
    put_later_settings(&later, s);
    put(m, "intattn receipt", strlen("intattn receipt"));
    put_u32(m, later.size ? 2 : 1);
    put_u32(m, ARITHMETIC_VERSION);
    put(m, &model->key, HASH_BYTES);
    const int64_t numbers[] = {s->max_tokens,
                               s->top_k,
                               (int64_t)s->seed,
                               bits_of(&s->temperature),
                               bits_of(&s->top_p),
                               bits_of(&s->min_p),
                               bits_of(&s->repetition_penalty)};
    put(m, numbers, sizeof numbers);
    put_u32(m, s->stop_count);
    for (int64_t i = 0; i < s->stop_count; i++) put_counted(m, s->stops[i].utf8, s->stops[i].size, 1);
    put_counted(m, s->stop_tokens, s->stop_token_count, 4);
    put_counted(m, prompt, count, 4);
    put_later_settings(m, s);
}

bool first_link(const intattn_model *model, const intattn_settings *settings, const int32_t *prompt, int64_t count,
                hash_words *link) {
    message m = {0};
    put_request(&m, model, settings, prompt, count);
    m = (message){.start = allocate(m.size)};
    if (!m.start) return false;
    put_request(&m, model, settings, prompt, count);
    *link = blake3(model->facts.tier, m.start, m.size);
    release(m.start);
    return true;
}

static void put_hash(message *m, const intattn_model *model, const void *data, int64_t size) {
    const hash_words hash = blake3(model->facts.tier, data, size);
    put(m, &hash, HASH_BYTES);
}

hash_words next_link(const intattn_model *model, hash_words link, const int32_t *logits, const uint8_t *mask,
                     int32_t token) {
    char room[3 * HASH_BYTES + 4];
    message m = {.start = room};
    put(&m, &link, HASH_BYTES);
    put_hash(&m, model, logits, 4 * model->facts.vocab);
    if (mask) put_hash(&m, model, mask, ceil_div(model->facts.vocab, 8));
    put_u32(&m, token);
    return blake3(model->facts.tier, room, m.size);
}
