/* The rows of the tables in formats.h. Each table ends with a null name. */
#pragma once
#include <limits.h>

#include "json.h"

typedef struct {
    const char *name;
    int layer_bits, table_bits; /* of a weight in the layers, and in the embedding and the head */
    bool is_fitted;
} weight_format;

typedef struct {
    const char *name;
    int since; /* 0 for the one that is left out, and never stored */
} stored_choice;

typedef struct stored_field {
    const char *name;
    const char *openings; /* the characters that its value may start with */
    int since; /* the version that brought it. One of version 1 is always there */
    const struct stored_field *fields; /* null, or those of an object, or of each in a list */
    const stored_choice *choices; /* null, or the names that it may hold */
} stored_field;

/* Both are past every version, so the largest of several findings is the one to report. */
enum { FIELDS_MALFORMED = INT_MAX - 1, FIELDS_UNKNOWN = INT_MAX };

/* The lowest version that has all of an object's fields and choices, or one of those two. */
int64_t lowest_version(slice object, const stored_field *table);
