/* Which blocks a fast tile's rows see, and for rows in lanes which keys. */
#pragma once
#include "weights.h"

/* HALVES halves of as many rows, from `first` on, to a vector for each place. `zipped` rows lie in zip order. */
INLINE void turn_halves(vi16 *out, int64_t stride, const int16_t *const *rows, int64_t first, const bool zipped) {
    vi32 words[2][LANES];
    UNROLLED for (int side = 0; side < 2; side++) {
        EACH_LANE(i) words[side][i] = v_load(rows[word_of_half(2 * i + side)] + first);
        v_transpose(words[side]);
    }
    EACH_LANE(i) {
        const vu32 even_rows = (vu32)words[0][i], odd_rows = (vu32)words[1][i];
        const int place = zipped ? word_of_half(2 * i) : 2 * i;
        out[place * stride] = v_join_halves(even_rows, odd_rows << 16);
        out[(zipped ? word_of_half(2 * i + 1) : place + 1) * stride] = v_join_halves(even_rows >> 16, odd_rows);
    }
}

/* From a row each to a block each. */
static void turn_seen_bits(tile *t) {
    const int64_t groups = t->bands.padded_rows / HALVES;
    vi16 *out = (vi16 *)t->bands.seen_in_lanes;
    const int16_t *rows[MAX_TILE_ROWS];
    for (int r = 0; r < t->bands.padded_rows; r++) rows[r] = (const int16_t *)seen_by(t, r < t->rows ? r : 0);
    for (int64_t first = 0; first < t->blocks; first += HALVES) {
        for (int64_t g = 0; g < groups; g++)
            turn_halves(out + first * groups + g, groups, rows + g * HALVES, first, false);
    }
    for (int64_t b = 0; b < t->blocks; b++, out += groups) {
        vi16 by_all = out[0], by_any = by_all;
        for (int64_t g = 1; g < groups; g++) by_all &= out[g], by_any |= out[g];
        t->bands.sight[b] = !v_sign_bits((vi32)by_all != -1) ? SEEN_BY_ALL
                            : v_sign_bits((vi32)by_any != 0) ? SEEN_BY_SOME
                                                             : UNSEEN;
    }
}

static void find_masked_sight(tile *t) {
    const int64_t blocks = t->blocks;
    int alike = 1;
    while (alike < t->rows && seen_by(t, alike) == seen_by(t, 0)) alike++;
    t->bands.see_alike = alike == t->rows;
    if (t->bands.rows_in_lanes && !t->bands.see_alike) {
        turn_seen_bits(t);
        return;
    }
    for (int64_t b = 0; b < blocks; b++) {
        uint16_t by_all = seen_by(t, 0)[b], by_any = by_all;
        for (int r = alike; r < t->rows; r++) by_all &= seen_by(t, r)[b], by_any |= seen_by(t, r)[b];
        t->bands.sight[b] = by_all == 0xFFFF ? SEEN_BY_ALL : by_any ? SEEN_BY_SOME : UNSEEN;
    }
}

/* Without a mask a row sees a range, and both its ends rise from row to row. */
static void find_ranged_sight(tile *t) {
    const tile_row *first = t->row, *last = t->row + t->rows - 1;
    bool partly = false;
    for (int64_t b = 0; b < t->blocks; b++) {
        const int64_t start = t->position[b] * BLOCK, end = start + BLOCK;
        const bool some = start < last->end_key && end > first->first_key;
        t->bands.sight[b] = start >= last->first_key && end <= first->end_key ? SEEN_BY_ALL
                            : some                                            ? SEEN_BY_SOME
                                                                              : UNSEEN;
        partly |= t->bands.sight[b] == SEEN_BY_SOME;
    }
    for (int r = 0; partly && t->bands.rows_in_lanes && r < t->bands.padded_rows; r++) {
        const tile_row *row = r < t->rows ? &t->row[r] : last;
        t->bands.ranges[0][r] = (int32_t)min64(row->first_key, INTATTN_MAX_KEYS);
        t->bands.ranges[1][r] = (int32_t)max64(row->end_key, 0);
    }
}

/* Bit i of a row's lane says whether it sees key i of the block. */
INLINE vi16 v_seen_bits(const tile *t, int first_row, int64_t block) {
    if (t->call->request->mask.data) {
        if (t->bands.see_alike) return v_splat16(seen_by(t, 0)[block]);
        return v_load16(t->bands.seen_in_lanes + block * t->bands.padded_rows + first_row);
    }
    vu16 below[2];
    UNROLLED for (int side = 0; side < 2; side++) {
        const int32_t *ends = t->bands.ranges[side] + first_row, block_end = (int32_t)(t->position[block] + 1) * BLOCK;
        const vi16 missing = v_narrow(block_end - v_load(ends), block_end - v_load(ends + LANES));
        below[side] = v_shift_right16((vu16)v_splat16(-1), (vu16)v_max16(missing, v_splat16(0)));
    }
    return (vi16)(below[1] & ~below[0]);
}
