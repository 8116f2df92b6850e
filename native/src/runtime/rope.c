/* Rotary tables from their frequencies. docs/arithmetic-rope.md specifies the bits. */
#include "model.h"

#define HALF_PI_Q30 1686629713

INLINE uint64_t nearest(uint64_t x, int shift) { return (x + (1ull << (shift - 1))) >> shift; }

/* In Q31, from x^2: cos x if `last_power` is even, else sin x / x. */
INLINE uint64_t taylor(uint64_t square, const int last_power) {
    uint64_t total = 1ull << 31;
#pragma GCC unroll 6
    for (int n = last_power; n > 1; n -= 2) {
        const uint64_t divisor = (uint64_t)(n * (n - 1)) << 31;
        total = (1ull << 31) - (square * total + divisor / 2) / divisor;
    }
    return total;
}

/* The angle is in 2^-64 turns. */
static void cos_sin(uint64_t angle, int32_t *cosine, int32_t *sine) {
    const uint64_t quadrant = (angle + (1ull << 61)) >> 62;
    const int64_t rest = (int64_t)(angle - (quadrant << 62));
    const uint64_t x = nearest(nearest(magnitude(rest), 29) * HALF_PI_Q30, 32), square = nearest(x * x, 31);
    const int32_t c = (int32_t)nearest(taylor(square, 12), 1);
    const int32_t s = (int32_t)with_sign((int64_t)nearest(x * taylor(square, 11), 32), rest);
    const int32_t cosines[4] = {c, -s, -c, s};
    *cosine = cosines[quadrant];
    *sine = cosines[(quadrant + 3) % 4];
}

void write_turns(const intattn_model *model, int64_t start, int64_t count, int32_t *turns) {
    const uint64_t *frequencies = model->frequencies;
    for (int64_t rope = 0; rope < model->ropes; frequencies += model->rope_dims[rope++] / 2) {
        const int64_t pairs = model->rope_dims[rope] / 2;
        for (int64_t position = start; position < start + count; position++, turns += 2 * pairs) {
            for (int64_t i = 0; i < pairs; i++)
                cos_sin((uint64_t)position * frequencies[i], turns + i, turns + pairs + i);
        }
    }
}
