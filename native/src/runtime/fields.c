#include "fields.h"

static int64_t choice_version(slice name, const stored_choice *choice) {
    while (choice->name && !slice_is(name, choice->name)) choice++;
    if (!choice->name) return FIELDS_UNKNOWN;
    return choice->since ? choice->since : FIELDS_MALFORMED;
}

static int64_t items_version(slice array, const stored_field *table) {
    int64_t version = 1;
    slice rest = json_inside(array, "[]"), item;
    while (json_next_item(&rest, &item)) version = max64(version, lowest_version(item, table));
    return rest.start && !rest.size ? version : max64(version, FIELDS_MALFORMED);
}

static int64_t value_version(slice value, const stored_field *field) {
    const char opening = value.start[0];
    if (!memchr(field->openings, opening, strlen(field->openings))) return FIELDS_MALFORMED;
    if (field->choices) return choice_version(json_inside(value, "\"\""), field->choices);
    if (!field->fields) return 1;
    return (opening == '[' ? items_version : lowest_version)(value, field->fields);
}

int64_t lowest_version(slice object, const stored_field *table) {
    int64_t version = 1, missing = 0;
    for (const stored_field *field = table; field->name; field++) missing += field->since == 1;
    slice rest = json_inside(object, "{}"), key, value;
    for (const stored_field *last = NULL; json_next_member(&rest, &key, &value);) {
        const stored_field *field = table;
        while (field->name && !slice_is(key, field->name)) field++;
        if (!field->name) return FIELDS_UNKNOWN;
        if (last && field <= last) return max64(version, FIELDS_MALFORMED); /* the table rises, as the keys must */
        last = field;
        missing -= field->since == 1;
        version = max64(version, max64(field->since, value_version(value, field)));
    }
    return rest.start && !rest.size && !missing ? version : max64(version, FIELDS_MALFORMED);
}
