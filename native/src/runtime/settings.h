/* A reply's settings in their one spelling, and the link that its chain starts from. */
#pragma once
#include "model.h"

/* No caller's struct is smaller. */
#define FIRST_SETTINGS_BYTES (offsetof(intattn_settings, grammar) + sizeof(intattn_text))

/* `given` has `size` bytes. Checks them, and gives a copy whose lists are sorted and without repeats, as Python's are.
 * The caller releases `memory`, whatever comes of it. */
intattn_status settle_settings(const intattn_model *model, const intattn_settings *given, size_t size,
                               intattn_settings *settled, void **memory);
/* Of settled settings. False without memory. */
bool first_link(const intattn_model *model, const intattn_settings *settings, const int32_t *prompt, int64_t count,
                hash_words *link);
hash_words next_link(const intattn_model *model, hash_words link, const int32_t *logits, const uint8_t *mask,
                     int32_t token);
