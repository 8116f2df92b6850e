/* SHA-256, as FIPS 180-4 defines it. */
#include "hash.h"

INLINE uint32_t turn_right(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void compress(uint32_t state[8], const uint8_t *block) {
    uint32_t schedule[64], v[8];
    memcpy(schedule, block, 64);
    for (int i = 0; i < 16; i++) schedule[i] = __builtin_bswap32(schedule[i]);
    memcpy(v, state, sizeof v);
#pragma GCC unroll 64
    for (int i = 0; i < 64; i++) {
        if (i >= 16) {
            uint32_t far = schedule[i - 15], near = schedule[i - 2];
            schedule[i] = schedule[i - 16] + (turn_right(far, 7) ^ turn_right(far, 18) ^ far >> 3) + schedule[i - 7] +
                          (turn_right(near, 17) ^ turn_right(near, 19) ^ near >> 10);
        }
        /* The eight words stay where they are, and their names move round. */
        const uint32_t a = v[-i & 7], b = v[(1 - i) & 7], c = v[(2 - i) & 7];
        const uint32_t e = v[(4 - i) & 7], f = v[(5 - i) & 7], g = v[(6 - i) & 7], h = v[(7 - i) & 7];
        uint32_t chosen = g ^ (e & (f ^ g)), majority = (a & b) | (c & (a | b));
        uint32_t sum = h + (turn_right(e, 6) ^ turn_right(e, 11) ^ turn_right(e, 25)) + chosen;
        sum += SHA256_ROUNDS[i] + schedule[i];
        v[(3 - i) & 7] += sum;
        v[(7 - i) & 7] = sum + (turn_right(a, 2) ^ turn_right(a, 13) ^ turn_right(a, 22)) + majority;
    }
    for (int i = 0; i < 8; i++) state[i] += v[i];
}

static void compress_blocks(uint32_t state[8], const uint8_t *blocks, size_t count) {
    if (sha256_in_hardware(state, blocks, count)) return;
    for (size_t i = 0; i < count; i++) compress(state, blocks + 64 * i);
}

sha256 sha256_start(void) {
    sha256 hasher = {.bytes = 0};
    memcpy(hasher.state, SHA256_START, sizeof hasher.state);
    return hasher;
}

void sha256_add(sha256 *hasher, const void *data, size_t size) {
    for (const uint8_t *bytes = data; size;) {
        const size_t held = hasher->bytes % 64;
        size_t taken = size / 64 * 64;
        if (taken && !held) {
            compress_blocks(hasher->state, bytes, taken / 64);
        } else {
            taken = size < 64 - held ? size : 64 - held;
            memcpy(hasher->pending + held, bytes, taken);
            if (held + taken == 64) compress_blocks(hasher->state, hasher->pending, 1);
        }
        hasher->bytes += taken;
        bytes += taken;
        size -= taken;
    }
}

void sha256_finish(sha256 *hasher, char *hex) {
    static const uint8_t padding[64] = {0x80};
    const uint64_t bits = __builtin_bswap64(8 * hasher->bytes);
    sha256_add(hasher, padding, 1 + ((55 - hasher->bytes) & 63));
    sha256_add(hasher, &bits, sizeof bits);
    for (int i = 0; i < 8; i++) hasher->state[i] = __builtin_bswap32(hasher->state[i]);
    hash_to_hex(hex, hasher->state);
}
