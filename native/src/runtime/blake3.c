/* BLAKE3's tree. The tier compresses its nodes, several at a time. */
#include "hash.h"

#define CHUNK_BYTES 1024
#define BATCH_CHUNKS 256 /* a subtree of up to this many is hashed level by level */

enum { CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8 };

/* In place. An odd one out moves up as it is, which gives the tree its shape. */
static hash_words join(const intattn_tier *tier, hash_words *level, int64_t count, uint32_t root) {
    for (; count > 1; count = (count + 1) / 2) {
        hash_nodes pairs = {.data = (const char *)level, .count = count / 2, .bytes = 2 * HASH_BYTES};
        pairs.last_flags = PARENT | (count == 2 ? root : 0);
        tier->compress_nodes(level, pairs);
        if (count % 2) level[count / 2] = level[count - 1];
    }
    return level[0];
}

static hash_words hash_batch(const intattn_tier *tier, const char *data, int64_t size, uint32_t first, uint32_t root) {
    hash_words level[BATCH_CHUNKS];
    int64_t count = size / CHUNK_BYTES;
    hash_nodes chunks = {data, count, CHUNK_BYTES, first, CHUNK_START, CHUNK_END, true};
    if (size <= CHUNK_BYTES) chunks.last_flags |= root;
    tier->compress_nodes(level, chunks);
    if (size % CHUNK_BYTES || !size) {
        chunks.data += count * CHUNK_BYTES;
        chunks.counter += (uint32_t)count;
        chunks.count = 1;
        chunks.bytes = size % CHUNK_BYTES;
        tier->compress_nodes(level + count++, chunks);
    }
    return join(tier, level, count, root);
}

static hash_words hash_tree(const intattn_tier *tier, const char *data, int64_t size, uint32_t first, uint32_t root) {
    if (size <= BATCH_CHUNKS * CHUNK_BYTES) return hash_batch(tier, data, size, first, root);
    const int64_t left = (int64_t)1 << (bit_length(size - 1) - 1);
    hash_words halves[2] = {hash_tree(tier, data, left, first, 0),
                            hash_tree(tier, data + left, size - left, first + (uint32_t)(left / CHUNK_BYTES), 0)};
    return join(tier, halves, 2, root);
}

hash_words blake3(const intattn_tier *tier, const void *data, int64_t size) {
    return hash_tree(tier, data, size, 0, ROOT);
}
