/* Which keys each row of a tile sees, a bit a key, and which blocks the tile therefore needs. */
#pragma once
#include "../base.h"

#define HIDING_GAP (1ll << 48) /* 2^24 nats in Q24: a bias this far below the row's largest hides its key */

INLINE const uint16_t *seen_by(const tile *t, int r) { return t->row[r].seen; }

INLINE bool sees_a_key(const tile *t, int r) {
    const tile_row *row = &t->row[r];
    if (!row->mask) return row->first_key < row->end_key;
    for (int64_t b = 0; b < t->blocks; b++) {
        if (row->seen[b]) return true;
    }
    return false;
}

/* The keys of a block that lie in [first, end). */
INLINE uint16_t range_bits(int64_t block, int64_t first, int64_t end) {
    int64_t low = clamp64(first - block * BLOCK, 0, BLOCK);
    int64_t high = clamp64(end - block * BLOCK, low, BLOCK);
    return (uint16_t)((1u << high) - (1u << low));
}

/* A bit for each of eight bytes that is not zero. */
INLINE uint32_t true_bytes(const char *mask) {
    const uint64_t low_bits = 0x7F7F7F7F7F7F7F7F;
    const uint64_t gather = 0x0002040810204081; /* moves each byte's top bit into the last byte */
    uint64_t bytes;
    memcpy(&bytes, mask, 8);
    uint64_t top_bits = (((bytes & low_bits) + low_bits) | bytes) & ~low_bits;
    return (uint32_t)(top_bits * gather >> 56);
}

/* In each of these, `seen` is indexed by the sequence's blocks less `base`, and starts as the row's range. */
static void apply_bool_mask(uint16_t *seen, int64_t base, const tile_row *row) {
    int64_t b = row->first_key / BLOCK;
    for (; (b + 1) * BLOCK <= row->end_key; b++)
        seen[b - base] &= (uint16_t)(true_bytes(row->mask + b * BLOCK) | true_bytes(row->mask + b * BLOCK + 8) << 8);
    for (int64_t j = b * BLOCK; j < row->end_key; j++) seen[b - base] &= (uint16_t)~(!row->mask[j] << j % BLOCK);
}

/* Float bits as integers in the same order. */
INLINE int64_t order_of(const char *mask, int64_t j, intattn_dtype dtype) {
    int64_t bits = 0;
    memcpy((char *)&bits + 8 - float_bytes(dtype), mask + j * float_bytes(dtype), float_bytes(dtype));
    return bits < 0 ? bits ^ INT64_MAX : bits;
}

INLINE bool apply_float_mask(uint16_t *seen, int64_t base, tile_row *row, const intattn_dtype dtype) {
    int64_t best = row->first_key;
    for (int64_t j = row->first_key; j < row->end_key; j++) {
        unpacked bias = unpack_float(row->mask, j, dtype);
        if (!bias.finite && !is_minus_infinity(bias, dtype)) return false;
        if (order_of(row->mask, j, dtype) > order_of(row->mask, best, dtype)) best = j;
    }
    row->largest_bias = to_q24(unpack_float(row->mask, best, dtype));
    memcpy(&row->largest_entry, row->mask + best * float_bytes(dtype), float_bytes(dtype));
    bool saturated = magnitude(row->largest_bias) >= Q24_LIMIT / 2; /* only equal biases can be told to be near */
    for (int64_t j = row->first_key; j < row->end_key; j++) {
        unpacked bias = unpack_float(row->mask, j, dtype);
        int64_t gap = row->largest_bias - to_q24(bias);
        bool near = saturated ? order_of(row->mask, j, dtype) == order_of(row->mask, best, dtype) : gap < HIDING_GAP;
        if (!bias.finite || !near)
            seen[j / BLOCK - base] &= (uint16_t)~(1 << j % BLOCK);
        else if (gap)
            row->biased = true;
    }
    return true;
}

/* Float32 bits as integers in the same order, and back. */
INLINE vi32 v_order(vi32 bits) { return bits ^ (vi32)((vu32)(bits >> 31) >> 1); }
INLINE int32_t bits_of_order(int32_t order) { return order < 0 ? order ^ INT32_MAX : order; }

enum { TWO_TO_22 = 0x4A800000, TWO_TO_23 = 0x4B000000, TWO_TO_25 = 0x4C000000, INFINITE = 0x7F800000 };

/* Of a row's float32 biases, as orders. */
typedef struct {
    vi32 largest, smallest_near, unusual;
} bias_range;

/* Returns a bit for each lane that is hidden. */
INLINE uint32_t take_biases(bias_range *range, vi32 order) {
    vi32 far = order <= ~TWO_TO_23;
    range->largest = v_max(range->largest, order);
    uint32_t hidden = v_sign_bits(far);
    if (hidden) {
        vi32 borderline = far & (order > ~TWO_TO_25), negative_nan = order < ~INFINITE;
        range->unusual |= borderline | negative_nan;
        order = v_select(far, v_splat(INT32_MAX), order);
    }
    range->smallest_near = v_min(range->smallest_near, order);
    return hidden;
}

/* Returns false, having taken nothing, if any of a band's keys is hidden or near to that. */
INLINE bool take_band(bias_range *range, const int32_t *entries, const uint16_t *seen) {
    uint64_t bits;
    memcpy(&bits, seen, sizeof bits);
    if (~bits) return false;
    vi32 largest = range->largest, smallest = range->smallest_near;
    UNROLLED_IN_SIMD for (int i = 0; i < BAND; i += LANES) {
        const vi32 order = v_order(v_load(entries + i));
        if (i % BLOCK == 0) prefetch(entries + i, 2048);
        largest = v_max(largest, order);
        smallest = v_min(smallest, order);
    }
    if (v_sign_bits(smallest <= ~TWO_TO_23)) return false;
    range->largest = largest;
    range->smallest_near = smallest;
    return true;
}

/* The usual float32 row has no bias near the hiding gap, so comparing bit patterns settles it. Returns false, having
 * hidden only keys that are hidden, for any other row. */
static bool apply_usual_mask(uint16_t *seen, int64_t base, tile_row *row) {
    const int32_t *mask = (const int32_t *)row->mask;
    bias_range range = {.largest = v_splat(INT32_MIN), .smallest_near = v_splat(INT32_MAX)};
    for (int64_t b = row->first_key / BLOCK, end = row->end_key; b * BLOCK < end; b++) {
        if (b % BAND_BLOCKS == 0 && b * BLOCK + BAND <= end && take_band(&range, mask + b * BLOCK, seen + (b - base))) {
            b += BAND_BLOCKS - 1;
            continue;
        }
        uint32_t bits = seen[b - base], hidden = 0;
        prefetch(mask + b * BLOCK, 2048);
        UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
            int64_t j = b * BLOCK + i;
            vi32 order = v_splat(~INFINITE);
            if (__builtin_expect(bits == 0xFFFF, 1))
                order = v_order(v_load(mask + j));
            else if (j < end)
                order = v_select(v_mask_of(bits >> i), v_order(v_load_upto(mask + j, end - j)), order);
            hidden |= take_biases(&range, order) << i;
        }
        seen[b - base] = (uint16_t)(bits & ~hidden);
    }
    int32_t best = v_largest(range.largest), bits = bits_of_order(best);
    if (v_sign_bits(range.unusual) || (bits & INT32_MAX) >= TWO_TO_22) return false;
    row->largest_bias = to_q24(unpack_float(&bits, 0, INTATTN_FLOAT32));
    row->largest_entry = (uint32_t)bits;
    row->biased = ~v_largest(~range.smallest_near) != best;
    return true;
}

static void see_range(uint16_t *seen, int64_t base, int64_t blocks, const tile_row *row) {
    if (row->first_key <= base * BLOCK && row->end_key >= (base + blocks) * BLOCK) {
        memset(seen, 0xFF, blocks * sizeof *seen);
        return;
    }
    memset(seen, 0, blocks * sizeof *seen);
    if (row->first_key >= row->end_key) return;
    int64_t first = row->first_key / BLOCK, last = (row->end_key - 1) / BLOCK;
    memset(seen + (first - base), 0xFF, (last - first) * sizeof *seen);
    seen[first - base] = range_bits(first, row->first_key, row->end_key);
    seen[last - base] = range_bits(last, row->first_key, row->end_key);
}

static void see_row(tile *t, int r, int64_t base) {
    tile_row *row = &t->row[r];
    const tile_row *before = r && row[-1].seen ? row - 1 : NULL;
    if (before && before->mask == row->mask && before->first_key == row->first_key && before->end_key == row->end_key) {
        row->seen = before->seen;
        row->biased = before->biased;
        row->lane_bias = before->lane_bias;
        row->largest_bias = before->largest_bias;
        row->largest_entry = before->largest_entry;
        return;
    }
    uint16_t *seen = t->seen + r * (t->stride / BLOCK);
    row->seen = seen;
    see_range(seen, base, t->blocks, row);
    if (!row->mask || row->first_key >= row->end_key) return;
    intattn_dtype dtype = t->call->request->mask.dtype;
    if (dtype == INTATTN_BOOL) {
        apply_bool_mask(seen, base, row);
        return;
    }
    row->lane_bias = dtype == INTATTN_FLOAT32 && apply_usual_mask(seen, base, row);
    if (!row->lane_bias) {
        see_range(seen, base, t->blocks, row);
        bool valid = dtype == INTATTN_FLOAT64 ? apply_float_mask(seen, base, row, INTATTN_FLOAT64)
                                              : apply_float_mask(seen, base, row, INTATTN_FLOAT32);
        if (!valid) refuse(t->call->status, INTATTN_BAD_MASK);
    }
}

INLINE bool is_seen(const tile *t, int64_t first_block, int blocks) {
    for (int r = 0; r < t->rows; r++) {
        for (int b = 0; b < blocks; b++) {
            if (seen_by(t, r)[first_block + b]) return true;
        }
    }
    return false;
}

/* Drops the runs of blocks that no row sees. */
static void keep_seen_blocks(tile *t, int run) {
    int64_t kept = 0;
    for (int64_t first = 0; first < t->blocks; first += run) {
        if (!is_seen(t, first, run)) continue;
        for (int64_t b = first; b < first + run; b++) {
            for (int r = 0; kept < b && r < t->rows; r++) t->row[r].seen[kept] = t->row[r].seen[b];
            t->position[kept++] = t->position[b];
        }
    }
    t->blocks = kept;
}

/* In whole runs of `run` blocks. Without a mask, the rows' bits can be left for `see_row` to set when they are needed.
 */
static void find_blocks(tile *t, int run, bool sets_bits) {
    const attention_call *call = t->call;
    bool all = call->score_kind == INTATTN_SCORES_RAW || call->score_kind == INTATTN_SCORES_CAPPED;
    int64_t first = all ? 0 : t->span->keys;
    int64_t end = all ? t->span->keys : 0;
    for (const tile_row *row = t->row; row < t->row + t->rows; row++) {
        if (row->first_key >= row->end_key) continue;
        first = min64(first, row->first_key);
        end = max64(end, row->end_key);
    }
    const int64_t base = first / BLOCK & -run, last = (end - 1) / BLOCK;
    t->blocks = first < end ? (last | (run - 1)) + 1 - base : 0;
    t->stride = (t->blocks | 1) * BLOCK + 2 * BLOCK; /* an odd number of cache lines, so that rows do not collide */
    for (int64_t b = 0; b < t->blocks; b++) t->position[b] = base + b;
    for (int r = 0; sets_bits && r < t->rows; r++) see_row(t, r, base);
    if (call->request->mask.data && !all) keep_seen_blocks(t, run);

    const int64_t *pages = call->table->pages + t->span->first_page;
    uint32_t per_page = (uint32_t)(call->table->page_size / BLOCK);
    for (int64_t b = 0, page = 0, start = 0; b < t->blocks; b++) {
        const int64_t position = min64(t->position[b], last); /* what fills a run may have no page */
        while (position >= start + per_page) {
            page++;
            start += per_page;
        }
        t->group[b] = pages[page] * per_page + position - start;
    }
    t->group[t->blocks] = t->blocks ? t->group[0] : 0;
}
