/* What a reply does to every row of logits: find its best token, and hash it. */
#pragma once
#include "../base.h"
#include "../../simd/transpose.h"

/* The first, of equals. */
static int64_t best_token(const int32_t *logits, int64_t length) {
    int32_t best = INT32_MIN;
    for (int64_t i = 0; i < length; i++) best = logits[i] > best ? logits[i] : best;
    int64_t at = 0;
    while (at + LANES <= length && !v_sign_bits(v_load(logits + at) == best)) at += LANES;
    while (logits[at] != best) at++;
    return at;
}

/* ---- BLAKE3's compression, with one input in each lane ---- */

INLINE vu32 v_turn_right(vu32 x, int bits) { return x >> bits | x << (32 - bits); }

/* Half of a round: the columns of the 4 x 4 state, or with a slant of 1 its diagonals. */
INLINE void mix_words(vu32 state[16], const vu32 message[8], const int slant) {
    UNROLLED for (int i = 0; i < 4; i++) {
        vu32 *a = state + i, *b = state + 4 + (i + slant) % 4;
        vu32 *c = state + 8 + (i + 2 * slant) % 4, *d = state + 12 + (i + 3 * slant) % 4;
        UNROLLED for (int half = 0; half < 2; half++) {
            *a += *b + message[2 * i + half];
            *d = v_turn_right(*d ^ *a, half ? 8 : 16);
            *c += *d;
            *b = v_turn_right(*b ^ *c, half ? 7 : 12);
        }
    }
}

INLINE void compress_block(vu32 chain[8], const char *const blocks[LANES], vu32 counters, uint32_t bytes,
                           uint32_t flags) {
    static const int next_order[16] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};
    vu32 state[16], message[16];
    UNROLLED for (int i = 0; i < 16; i += 4) v_load_fours((vi32 *)message + i, blocks, 4 * i);
    UNROLLED for (int i = 0; i < 8; i++) state[i] = chain[i];
    UNROLLED for (int i = 0; i < 4; i++) state[8 + i] = (vu32){0} + SHA256_START[i];
    state[12] = counters;
    state[13] = (vu32){0};
    state[14] = (vu32){0} + bytes;
    state[15] = (vu32){0} + flags;
    UNROLLED for (int round = 0; round < 7; round++) {
        mix_words(state, message, 0);
        mix_words(state, message + 8, 1);
        vu32 before[16];
        UNROLLED for (int i = 0; i < 16; i++) before[i] = message[i];
        UNROLLED for (int i = 0; i < 16; i++) message[i] = before[next_order[i]];
    }
    UNROLLED for (int i = 0; i < 8; i++) chain[i] = state[i] ^ state[i + 8];
}

/* The outputs may lie over the inputs, if they are no longer. */
static void compress_nodes(hash_words *out, hash_nodes nodes) {
    for (int64_t first = 0; first < nodes.count; first += LANES) {
        const vu32 counters = nodes.counter + (nodes.are_chunks ? (uint32_t)first + (vu32)v_iota() : (vu32){0});
        vu32 chain[8];
        UNROLLED for (int i = 0; i < 8; i++) chain[i] = (vu32){0} + SHA256_START[i];
        for (int64_t at = 0; at == 0 || at < nodes.bytes; at += 64) {
            const uint32_t bytes = (uint32_t)min64(nodes.bytes - at, 64);
            const uint32_t flags = (at == 0 ? nodes.first_flags : 0) | (at + 64 >= nodes.bytes ? nodes.last_flags : 0);
            const char *blocks[LANES];
            EACH_LANE(i) blocks[i] = nodes.data + min64(first + i, nodes.count - 1) * nodes.bytes + at;
            char padded[64];
            if (bytes < 64) {
                memcpy(memset(padded, 0, 64), blocks[0], bytes);
                EACH_LANE(i) blocks[i] = padded;
            }
            compress_block(chain, blocks, counters, bytes, flags);
        }
        uint32_t words[8][LANES];
        memcpy(words, chain, sizeof words);
        for (int lane = 0; lane < min64(LANES, nodes.count - first); lane++) {
            for (int i = 0; i < 8; i++) out[first + lane].words[i] = words[i][lane];
        }
    }
}
