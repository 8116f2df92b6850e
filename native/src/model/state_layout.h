/* What a convolution or a delta net keeps of a sequence, as int32 words that are the same on every tier: each head's
 * codes, the inputs of the last taps - 1 tokens, each head's unit, and those tokens' grids. Zeros are an empty state.
 */
#pragma once
#include "../fixed.h"
#include "../runtime/formats.h"

#define INPUT_BITS 29 /* of a filter's inputs, so that the products of MAX_TAPS sum within 2^30 */
#define STATE_REACH 2048 /* of a unit's exponent, and of a grid, which is kept with this added */

INLINE int64_t head_words(const intattn_state_shape *s) { return s->key_dim * s->dim; }
INLINE int64_t inputs_at(const intattn_state_shape *s) { return s->heads * head_words(s); }
INLINE int64_t units_at(const intattn_state_shape *s) { return inputs_at(s) + (s->taps - 1) * s->channels; }
INLINE int64_t grids_at(const intattn_state_shape *s) { return units_at(s) + 2 * s->heads; }
INLINE int64_t state_words(const intattn_state_shape *s) { return s->taps ? grids_at(s) + s->taps - 1 : 0; }
