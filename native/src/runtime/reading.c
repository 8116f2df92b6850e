/* Streams a file's tensors to their places. Each piece is hashed, checked and packed while it is in cache. */
#include "model.h"

#define PIECE_BYTES (1 << 18)

typedef struct {
    const model_source *source;
    const model_header *header;
    tensor_plan *plans;
    const intattn_tier *tier;
    monitor turn; /* at the source */
    _Atomic int status;
} reading;

/* The source is not asked again after any fault, since its reader may have been cancelled. */
static intattn_status fetch(reading *r, int64_t offset, void *buffer, int64_t bytes, sha256 *hasher) {
    monitor_enter(&r->turn);
    if (!r->status && r->source->read(r->source->context, offset, buffer, (size_t)bytes))
        refuse(&r->status, INTATTN_CANNOT_READ);
    monitor_leave(&r->turn);
    const intattn_status status = (intattn_status)r->status;
    if (!status) sha256_add(hasher, buffer, (size_t)bytes);
    return status;
}

static bool is_in_range(const tensor_entry *entry, const tensor_plan *plan) {
    for (int64_t i = 0; entry->type != TYPE_U8 && i < entry->rows; i++) {
        int64_t value = 0;
        const int bytes = type_bytes(entry->type), spare_bits = 64 - 8 * bytes;
        memcpy(&value, (const char *)plan->destination + i * bytes, bytes);
        value = shift_left(value, spare_bits) >> spare_bits;
        if (value < plan->low || value > plan->high) return false;
    }
    return true;
}

static intattn_status read_whole(reading *r, const tensor_entry *entry, const tensor_plan *plan, sha256 *hasher) {
    intattn_status status = fetch(r, entry->offset, plan->destination, entry->bytes, hasher);
    return status || is_in_range(entry, plan) ? status : INTATTN_CORRUPTED;
}

static bool pack_rows(reading *r, const tensor_entry *entry, const tensor_plan *plan, const uint8_t *piece,
                      int64_t first, int64_t count) {
    const int64_t width = entry->width * 8 / plan->bits;
    if (plan->bits < 8) {
        intattn_pack_indices(r->tier, piece, first, count, entry->rows, width, plan->bits, plan->destination);
        return true;
    }
    if (memchr(piece, 0x80, (size_t)(count * width))) return false; /* the kernels' bounds rest on ±127 */
    intattn_pack(r->tier, (const int8_t *)piece, first, count, entry->rows, width, plan->destination, plan->energies);
    return true;
}

static intattn_status read_in_pieces(reading *r, const tensor_entry *entry, const tensor_plan *plan, sha256 *hasher) {
    const int64_t row_bytes = max64(entry->width, 1);
    const int64_t run = min64(padded_rows(PIECE_BYTES / row_bytes), entry->rows);
    uint8_t *piece = allocate(run * row_bytes);
    intattn_status status = piece ? INTATTN_OK : INTATTN_NO_MEMORY;
    for (int64_t first = 0; !status && first < entry->rows; first += run) {
        const int64_t count = min64(run, entry->rows - first);
        status = fetch(r, entry->offset + first * row_bytes, piece, count * row_bytes, hasher);
        if (!status && plan->bits && !pack_rows(r, entry, plan, piece, first, count)) status = INTATTN_CORRUPTED;
    }
    release(piece);
    return status;
}

static void read_tensor(void *context, int64_t index, int worker) {
    reading *r = context;
    (void)worker;
    const tensor_entry *entry = &r->header->tensors[index];
    tensor_plan *plan = &r->plans[index];
    sha256 hasher = sha256_start();
    intattn_status status = (plan->destination && !plan->bits ? read_whole : read_in_pieces)(r, entry, plan, &hasher);
    if (status) refuse(&r->status, status);
    sha256_finish(&hasher, plan->hash);
}

/* Both digests hash `{HEAD VALUE TAIL"tensors":{NAME:HASH,...}}`, each with its own tensors. */
static bool matches(const reading *r, slice claimed, const char *head, slice value, const char *tail, bool derived) {
    sha256 hasher = sha256_start();
    sha256_add_text(&hasher, head);
    sha256_add(&hasher, value.start, value.size);
    sha256_add_text(&hasher, tail);
    const char *opening = "\"tensors\":{\"";
    for (int64_t i = 0; i < r->header->tensor_count; i++) {
        const slice name = r->header->tensors[i].name;
        if ((name.size > 8 && !memcmp(name.start, "derived.", 8)) != derived) continue;
        sha256_add_text(&hasher, opening);
        sha256_add(&hasher, name.start, name.size);
        sha256_add_text(&hasher, "\":\"");
        sha256_add_text(&hasher, r->plans[i].hash);
        opening = "\",\"";
    }
    sha256_add_text(&hasher, "\"}}");
    char digest[HASH_DIGITS + 1];
    sha256_finish(&hasher, digest);
    return slice_is(claimed, digest);
}

intattn_status read_tensors(const model_source *source, const model_header *header, tensor_plan *plans,
                            const intattn_model_facts *facts) {
    reading r = {.source = source, .header = header, .plans = plans, .tier = facts->tier};
    monitor_init(&r.turn);
    parallel_for(facts->threads, header->tensor_count, read_tensor, &r);
    monitor_destroy(&r.turn);
    if (r.status) return (intattn_status)r.status;
    _Static_assert(ARITHMETIC_VERSION == 1, "the digest names it");
    bool whole = matches(&r, header->plain_digest, "{\"arithmetic\":1,\"config\":", header->config_json, ",", false) &&
                 matches(&r, header->export_digest, "{\"model\":\"", slice_of(header->digest), "\",", true);
    return whole ? INTATTN_OK : INTATTN_CORRUPTED;
}
