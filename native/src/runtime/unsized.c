/* The two calls on settings as exported functions, for callers that do not compile the header's inline ones. They
 * cannot say how large their struct is, so it ends with `grammar`, as it did when these were first exported. */
#define intattn_default_settings inline_default_settings
#define intattn_sampler_new inline_sampler_new
#include "settings.h"
#undef intattn_default_settings
#undef intattn_sampler_new

typedef struct {
    _Alignas(intattn_settings) char bytes[FIRST_SETTINGS_BYTES];
} first_settings;

#pragma GCC visibility push(default)

first_settings intattn_default_settings(const intattn_model *model) {
    const intattn_settings all = inline_default_settings(model);
    first_settings first;
    memcpy(&first, &all, sizeof first);
    return first;
}

intattn_status intattn_sampler_new(const intattn_model *model, const void *settings, const int32_t *prompt,
                                   int64_t count, intattn_sampler **sampler) {
    return intattn_sampler_new_sized(model, settings, sizeof(first_settings), prompt, count, sampler);
}

#pragma GCC visibility pop
