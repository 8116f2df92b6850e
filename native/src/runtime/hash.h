/* SHA-256, which names a model, and BLAKE3, which chains a reply and checks a saved state. */
#pragma once
#include "../tier.h"

#define HASH_BYTES 32
#define HASH_DIGITS 64

typedef struct {
    uint32_t state[8];
    uint8_t pending[64];
    uint64_t bytes;
} sha256;

sha256 sha256_start(void);
void sha256_add(sha256 *hasher, const void *data, size_t size);
INLINE void sha256_add_text(sha256 *hasher, const char *text) { sha256_add(hasher, text, strlen(text)); }
/* Into HASH_DIGITS characters and a NUL. */
void sha256_finish(sha256 *hasher, char *hex);
/* Does nothing, and returns false, on a CPU without instructions for it. */
bool sha256_in_hardware(uint32_t state[8], const uint8_t *blocks, size_t count);

/* Of up to 4 TiB. */
hash_words blake3(const intattn_tier *tier, const void *data, int64_t size);

INLINE void hash_to_hex(char *hex, const void *hash) {
    for (int i = 0; i < HASH_DIGITS; i++)
        hex[i] = "0123456789abcdef"[((const uint8_t *)hash)[i / 2] >> (i % 2 ? 0 : 4) & 15];
    hex[HASH_DIGITS] = '\0';
}
