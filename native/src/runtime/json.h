/* Finds values in canonical JSON: no white space, and keys in rising order. It never reads outside a slice. */
#pragma once
#include "../fixed.h"

/* Null where a value is missing, which every function here passes on or refuses. */
typedef struct {
    const char *start;
    size_t size;
} slice;

INLINE slice slice_of(const char *text) { return (slice){text, strlen(text)}; }

INLINE int compare_slices(slice a, slice b) {
    int order = a.size && b.size ? memcmp(a.start, b.start, a.size < b.size ? a.size : b.size) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

INLINE bool slice_is(slice value, const char *text) { return !compare_slices(value, slice_of(text)); }

/* What lies between a value's brackets or quotes, which are the two characters of `ends`. */
slice json_inside(slice value, const char *ends);
/* Each takes the next part off the inside of an array or an object. At a fault they stop early, and leave the rest. */
bool json_next_item(slice *rest, slice *item);
bool json_next_member(slice *rest, slice *key, slice *value);

slice json_field(slice object, const char *key);
/* Whether the keys rise, and all are among `known`: a rising list that ends in null. */
bool json_has_only(slice object, const char *const *known);
bool json_integer(slice value, int64_t low, int64_t high, int64_t *out);
/* Reads an array of up to `room` integers, and returns their number, or -1. */
int64_t json_integers(slice array, int64_t low, int64_t high, int64_t *out, int64_t room);
