/* The machine's limits, as the benchmark reports them. */
#pragma once
#include "dot.h"

/* The tile's own instructions with nothing else around them. Returns the multiply-adds done. */
static int64_t probe_multiply(int64_t rounds) {
    vi32 sums[12], codes = v_iota(), operands = v_splat((int32_t)rounds);
    UNROLLED for (int i = 0; i < 12; i++) sums[i] = v_splat(i);
    for (int64_t round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < 12; i++) {
#ifdef VECTOR_REGISTER
            PIN(codes); /* or the one product would serve all twelve sums */
#else
            codes = sums[(i + 6) % 12];
#endif
            sums[i] = v_multiply_add(sums[i], codes, operands, HAS_DOT4);
            PIN(sums[i]);
        }
    }
    volatile vi32 kept;
    UNROLLED for (int i = 0; i < 12; i++) kept = sums[i];
    (void)kept;
    const int per_lane = HAS_DOT4 ? 4 : 2;
    return rounds * 12 * LANES * per_lane;
}

/* In streams, as weights are read. */
static int64_t probe_read(const uint8_t *data, int64_t bytes) {
    vi32 mixed = {0};
    for (int64_t b = 0; b < bytes / (4 * BLOCK_BYTES) * streams_of(STRIP); b++) {
        const uint8_t *block = data + weight_block_at(b, STRIP, bytes / streams_of(STRIP));
        UNROLLED for (int i = 0; i < STRIP * BLOCK_BYTES; i += 4 * LANES) mixed ^= v_load(block + i);
    }
    return v_largest(mixed);
}
