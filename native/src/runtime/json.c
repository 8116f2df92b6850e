#include "json.h"

slice json_inside(slice value, const char *ends) {
    bool enclosed = value.size >= 2 && value.start[0] == ends[0] && value.start[value.size - 1] == ends[1];
    return enclosed ? (slice){value.start + 1, value.size - 2} : (slice){0};
}

/* Takes all up to the first `separator` outside strings and brackets, or else all that is left. */
static bool take_until(slice *rest, char separator, slice *part) {
    int64_t depth = 0;
    bool in_string = false;
    size_t size = 0;
    for (; size < rest->size && (depth || in_string || rest->start[size] != separator); size++) {
        const char c = rest->start[size];
        if (in_string && c == '\\') size++;
        if (c == '"') in_string = !in_string;
        if (!in_string) depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    }
    if (!size || depth || in_string || size + 1 == rest->size) return false; /* the last is a trailing separator */
    *part = (slice){rest->start, size};
    size += size < rest->size;
    *rest = (slice){rest->start + size, rest->size - size};
    return true;
}

bool json_next_item(slice *rest, slice *item) { return take_until(rest, ',', item); }

bool json_next_member(slice *rest, slice *key, slice *value) {
    slice after = *rest, quoted;
    if (!json_next_item(&after, value) || !take_until(value, ':', &quoted) || !value->size) return false;
    *key = json_inside(quoted, "\"\"");
    if (key->start) *rest = after;
    return key->start;
}

slice json_field(slice object, const char *key) {
    for (slice rest = json_inside(object, "{}"), found, value; json_next_member(&rest, &found, &value);) {
        if (slice_is(found, key)) return value;
    }
    return (slice){0};
}

bool json_has_only(slice object, const char *const *known) {
    slice rest = json_inside(object, "{}"), key, value;
    while (json_next_member(&rest, &key, &value)) {
        while (*known && !slice_is(key, *known)) known++;
        if (!*known++) return false;
    }
    return rest.start && !rest.size;
}

bool json_integer(slice value, int64_t low, int64_t high, int64_t *out) {
    const size_t first = value.size && value.start[0] == '-', digits = value.size - first;
    if (!digits || digits > 18 || (value.start[first] == '0' && value.size > 1)) return false;
    int64_t size = 0;
    for (size_t i = first; i < value.size; i++) {
        if (value.start[i] < '0' || value.start[i] > '9') return false;
        size = 10 * size + (value.start[i] - '0');
    }
    *out = first ? -size : size;
    return *out >= low && *out <= high;
}

int64_t json_integers(slice array, int64_t low, int64_t high, int64_t *out, int64_t room) {
    slice rest = json_inside(array, "[]"), item;
    int64_t count = 0;
    while (json_next_item(&rest, &item)) {
        if (count == room || !json_integer(item, low, high, &out[count++])) return -1;
    }
    return rest.start && !rest.size ? count : -1;
}
