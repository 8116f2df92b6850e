#include "header.h"

#define MAX_FILE_BYTES (1ll << 48) /* so that no sum or product of sizes overflows */
#define MAX_TENSORS (64 * MAX_LAYERS + 6 * MAX_ALL_EXPERTS)

static const char SIGNATURE[] = "{\"__metadata__\":{\"intattn\":";
enum { SIGNATURE_BYTES = sizeof SIGNATURE - 1 };

/* The header's length, and the header. */
static intattn_status read_text(const model_source *source, model_header *header, int64_t *bytes) {
    char start[8 + SIGNATURE_BYTES];
    const int64_t present = min64(source->size, sizeof start);
    if (present && source->read(source->context, 0, start, (size_t)present)) return INTATTN_CANNOT_READ;
    if (present > 8 && memcmp(start + 8, SIGNATURE, (size_t)present - 8)) return INTATTN_WRONG_FORMAT;
    if (present < (int64_t)sizeof start) return INTATTN_TRUNCATED;
    uint64_t length;
    memcpy(&length, start, 8);
    if (length <= SIGNATURE_BYTES || length > MAX_HEADER_BYTES || length % 8) return INTATTN_CORRUPTED;
    *bytes = 8 + (int64_t)length;
    if (*bytes > source->size) return INTATTN_TRUNCATED;
    if (!(header->text = allocate(*bytes))) return INTATTN_NO_MEMORY;
    return source->read(source->context, 0, header->text, (size_t)*bytes) ? INTATTN_CANNOT_READ : INTATTN_OK;
}

/* The metadata is JSON in a string. It is printable ASCII, so only its quotes and backslashes are escaped. */
static slice unescape(char *out, slice escaped) {
    size_t size = 0;
    for (size_t i = 0; i < escaped.size; i++) {
        i += escaped.start[i] == '\\' && i + 1 < escaped.size;
        out[size++] = escaped.start[i];
    }
    return (slice){out, size};
}

/* Where a character of the unescaped string came from. */
static const char *escaped_place(const char *escaped, size_t index) {
    for (; index; index--) escaped += 1 + (*escaped == '\\');
    return escaped;
}

static slice hash_field(slice fields, const char *name) {
    slice digits = json_inside(json_field(fields, name), "\"\"");
    return digits.size == HASH_DIGITS ? digits : (slice){0};
}

/* It was taken with zeros in its own place. */
static bool matches_checksum(const model_header *header, int64_t bytes, slice escaped, slice fields) {
    const slice claimed = hash_field(fields, "checksum");
    if (!claimed.start) return false;
    const char *place = escaped_place(escaped.start, claimed.start - fields.start), *after = place + HASH_DIGITS;
    char digits[HASH_DIGITS + 1];
    sha256 hasher = sha256_start();
    sha256_add(&hasher, header->text, place - header->text);
    sha256_add(&hasher, memset(digits, '0', HASH_DIGITS), HASH_DIGITS);
    sha256_add(&hasher, after, header->text + bytes - after);
    sha256_finish(&hasher, digits);
    return slice_is(claimed, digits);
}

/* The header holds the digest at the plain precision, from which any other's follows. */
static void find_digest(model_header *header, slice fields) {
    const slice precision = json_field(fields, "precision"), stored = json_field(fields, "text_amendments");
    const slice amendments = stored.start ? stored : slice_of("{}");
    header->is_fast = slice_is(precision, "\"fast\"");
    if (!precision.start) {
        memcpy(header->digest, header->plain_digest.start, HASH_DIGITS);
        return;
    }
    sha256 hasher = sha256_start();
    sha256_add_text(&hasher, "{\"model\":\"");
    sha256_add(&hasher, header->plain_digest.start, HASH_DIGITS);
    sha256_add_text(&hasher, "\",\"precision\":");
    sha256_add(&hasher, precision.start, precision.size);
    sha256_add_text(&hasher, ",\"text_amendments\":");
    sha256_add(&hasher, amendments.start, amendments.size);
    sha256_add_text(&hasher, "}");
    sha256_finish(&hasher, header->digest);
}

static intattn_status read_metadata(model_header *header, int64_t bytes, slice metadata) {
    static const char *const only_ours[] = {"intattn", NULL};
    const slice escaped = json_inside(json_field(metadata, "intattn"), "\"\"");
    if (!escaped.start || !json_has_only(metadata, only_ours)) return INTATTN_CORRUPTED;
    if (!(header->metadata = allocate(escaped.size))) return INTATTN_NO_MEMORY;
    const slice fields = unescape(header->metadata, escaped);

    /* Versions come first, since a newer format may change all the rest. */
    int64_t format, arithmetic;
    if (!json_integer(json_field(fields, "format"), 1, INT64_MAX, &format) ||
        !json_integer(json_field(fields, "arithmetic"), 1, INT64_MAX, &arithmetic))
        return INTATTN_CORRUPTED;
    if (format > NEWEST_MODEL_FILE_VERSION || arithmetic > ARITHMETIC_VERSION) return INTATTN_NEWER_VERSION;
    if (!matches_checksum(header, bytes, escaped, fields)) return INTATTN_CORRUPTED;
    if (!json_field(fields, "export").start) return INTATTN_NOT_EXPORTED;
    const int64_t needed = lowest_version(fields, MODEL_FILE_FIELDS);
    if (needed == FIELDS_UNKNOWN) return INTATTN_NEWER_VERSION;

    header->config_json = json_field(fields, "config");
    header->plain_digest = hash_field(fields, "digest");
    header->export_digest = hash_field(fields, "export");
    const bool is_whole = format == needed && header->plain_digest.start && header->export_digest.start;
    if (!is_whole || !read_config(header->config_json, &header->config)) return INTATTN_CORRUPTED;
    find_digest(header, fields);
    return INTATTN_OK;
}

static bool read_entry(slice json, tensor_entry *entry) {
    static const char *const fields[] = {"data_offsets", "dtype", "shape", NULL};
    static const char *const types[TENSOR_TYPES] = {"\"I64\"", "\"I32\"", "\"I8\"", "\"U8\""};
    int64_t offsets[2], shape[2] = {0};
    if (!json_has_only(json, fields) || json_integers(json_field(json, "shape"), 1, MAX_FILE_BYTES, shape, 2) < 1 ||
        json_integers(json_field(json, "data_offsets"), 0, MAX_FILE_BYTES, offsets, 2) != 2)
        return false;
    entry->type = 0;
    while (entry->type < TENSOR_TYPES && !slice_is(json_field(json, "dtype"), types[entry->type])) entry->type++;
    entry->rows = shape[0];
    entry->width = shape[1];
    entry->offset = offsets[0];
    return entry->type < TENSOR_TYPES &&
           !__builtin_mul_overflow(shape[0] * type_bytes(entry->type), max64(shape[1], 1), &entry->bytes) &&
           entry->bytes == offsets[1] - offsets[0];
}

static intattn_status read_entries(model_header *header, slice members) {
    slice name, json;
    for (slice rest = members; json_next_member(&rest, &name, &json);) header->tensor_count++;
    if (header->tensor_count > MAX_TENSORS) return INTATTN_CORRUPTED;
    if (!(header->tensors = allocate(header->tensor_count * sizeof *header->tensors))) return INTATTN_NO_MEMORY;
    for (tensor_entry *entry = header->tensors; json_next_member(&members, &name, &json); entry++) {
        bool rises = entry == header->tensors || compare_slices(entry[-1].name, name) < 0;
        if (!rises || !read_entry(json, entry)) return INTATTN_CORRUPTED;
        entry->name = name;
    }
    return members.size ? INTATTN_CORRUPTED : INTATTN_OK;
}

/* The tensors must fill the rest of the file, by type and then by name. Their offsets become the file's. */
static intattn_status place_entries(model_header *header, int64_t start, int64_t size) {
    int64_t end = 0;
    for (tensor_type type = 0; type < TENSOR_TYPES; type++) {
        for (tensor_entry *entry = header->tensors; entry < header->tensors + header->tensor_count; entry++) {
            if (entry->type != type) continue;
            if (entry->offset != end) return INTATTN_CORRUPTED;
            end += entry->bytes;
            entry->offset += start;
        }
    }
    if (start + end > size) return INTATTN_TRUNCATED;
    return start + end < size ? INTATTN_CORRUPTED : INTATTN_OK;
}

intattn_status read_header(const model_source *source, model_header *header) {
    int64_t bytes = 0;
    intattn_status status = read_text(source, header, &bytes);
    if (status) return status;
    slice json = {header->text + 8, (size_t)bytes - 8};
    for (int padding = 0; padding < 7 && json.start[json.size - 1] == ' '; padding++) json.size--;
    slice members = json_inside(json, "{}"), key, metadata;
    if (!json_next_member(&members, &key, &metadata)) return INTATTN_CORRUPTED;
    status = read_metadata(header, bytes, metadata);
    if (!status) status = read_entries(header, members);
    return status ? status : place_entries(header, bytes, source->size);
}

void free_header(model_header *header) {
    release(header->text);
    release(header->metadata);
    release(header->tensors);
}

int64_t find_tensor(const model_header *header, const char *name) {
    for (int64_t low = 0, high = header->tensor_count; low < high;) {
        const int64_t middle = (low + high) / 2;
        const int order = compare_slices(header->tensors[middle].name, slice_of(name));
        if (!order) return middle;
        if (order < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return -1;
}
