/* The stages of an attention tile, built from the row sites' bodies. */
#pragma once
#include "precision.h"
#include "prob_v.h"
#include "store.h"

#define CHUNK_BYTES 16384 /* of keys or values that a tile's rows share in the first cache */

INLINE int16_t *operands_of(const tile *t, int piece, int r) {
    return t->operands + (piece * t->rows + r) * t->keys.width;
}
INLINE int16_t *weights_of(const tile *t, int piece, int r) { return t->weights + (piece * t->rows + r) * t->stride; }
INLINE int64_t *sums_of(const tile *t, int64_t part, int r) { return t->sums + (part * t->rows + r) * t->values.width; }
/* At most one key in eight is heavy, so the list fits where the dot products were. */
INLINE heavy_key *heavy_of(const tile *t, int r) { return (heavy_key *)dots_of(t, 0, r); }
INLINE int query_pieces(const tile *t) {
    if (t->ratios) return t->plan.pieces;
    return is_wide(t) ? 2 : 1;
}
INLINE int64_t part_start(const tile *t, int64_t part) { return t->blocks * part / t->parts; }

/* A tile's rows lie far apart in the caller's tensors, where nothing else would foresee them. */
INLINE void prefetch_row(const intattn_tensor *tensor, int64_t batch, int64_t head, int64_t token, int64_t width) {
    const char *data = tensor_at(tensor, batch, head, token);
    for (int64_t at = 0; at <= width * (int64_t)sizeof(int32_t); at += 64) prefetch(data, at);
}

static void place_row(tile *t, int r) {
    const intattn_request *request = t->call->request;
    const intattn_span *span = t->span;
    int64_t group = request->heads / t->call->store->kv_heads, query = (t->first_row + r) / group;
    int64_t head = t->kv_head * group + (t->first_row + r) % group, token = span->first_query + query;
    tile_row *row = &t->row[r];
    *row = (tile_row){
        .token = token, .head = head, .index = (span->batch * request->heads + head) * request->queries + token};
    row->served = !(t->call->noisy && is_wide(t)) || t->call->noisy[row->index];
    if (!row->served) return;
    prefetch_row(&request->q, span->batch, head, token, t->keys.width);
    row->first_key = request->left < 0 ? 0 : max64(span->offset + query - request->left, 0);
    row->end_key = request->right < 0 ? span->keys : min64(span->offset + query + request->right + 1, span->keys);
    if (!request->mask.data) return;
    row->mask = tensor_at(&request->mask, span->batch, head, token);
    row->end_key = min64(row->end_key, request->mask_keys);
}

/* Wide dot products count in units of 256; rotating both sides multiplies by the block size. */
INLINE int dot_exponent(const tile *t) {
    if (is_wide(t)) return 8;
    return t->ratios ? 0 : 1 - bit_length(hadamard_size(t->keys.width));
}

static void quantise_query(tile *t, int r, int32_t *scratch) {
    const attention_call *call = t->call;
    tile_row *place = &t->row[r];
    int64_t dim = call->store->head_dim, width = t->keys.width;
    int32_t *codes = t->query + r * width;
    row q = scaled_query(t, place, scratch);
    head_step step = quantise_head(codes, q, dim, KEY_BITS, is_wide(t), !t->ratios, call->request->scalar_sites);
    for (int64_t d = 0; call->score_scale.mantissa < 0 && d < width; d++) codes[d] = -codes[d];
    place->exponent = step.exponent + dot_exponent(t);
    place->mantissa = step.mantissa;
    place->peak = step.peak;
    place->spike = call->careful && query_is_spike(t, q, step);
}

static void split_operands(tile *t, int r) {
    int64_t width = t->keys.width;
    const int32_t *codes = t->query + r * width;
    int16_t *first = operands_of(t, 0, r);
    if (t->ratios) {
        split_query(first, t->rows * width, codes, t->ratios, t->call->store->head_dim, t->plan);
    } else if (is_wide(t)) {
        int16_t *second = operands_of(t, 1, r);
        for (int64_t d = 0; d < width; d++) {
            first[d] = (int16_t)((codes[d] + 128) >> 8);
            second[d] = (int8_t)codes[d];
        }
    } else {
        to_operand(first, codes, width);
    }
    for (int piece = 0; piece < query_pieces(t); piece++)
        t->offsets[piece][r] = flip_offset(operands_of(t, piece, r), width);
    if (!t->ratios && !is_wide(t)) to_byte_operand(first, width);
}

static void tile_begin(tile *t, row_scratch *scratch) {
    const intattn_store *store = t->call->store;
    uint32_t scalar_sites = t->call->request->scalar_sites;
    t->keys = codes_of(store, t->kv_head, false);
    t->values = codes_of(store, t->kv_head, true);
    t->ratios = store->ratios ? store->ratios + t->kv_head * store->head_dim : NULL;
    if (t->ratios) t->plan = plan_ratios(t->ratios, store->head_dim, 127);
    bool dots_fit_lanes = t->ratios ? t->plan.pieces > 0 : !is_wide(t) || t->keys.width <= MAX_PIECE_WIDTH;
    t->fast_scores = allows(scalar_sites, INTATTN_SITE_SCORE) && dots_fit_lanes;
    t->fast_values = allows(scalar_sites, INTATTN_SITE_PROB_V);
    bool any = false;
    for (int r = 0; r < t->rows; r++) {
        place_row(t, r);
        any |= t->row[r].served;
    }
    t->blocks = 0;
    if (!any) return;
    find_blocks(t);
    if (t->call->careful) survey_keys(t);
    for (int r = 0; r < t->rows; r++) {
        quantise_query(t, r, scratch->lanes);
        if (t->fast_scores) split_operands(t, r);
    }
}

INLINE bool is_short(const tile *t) { return t->rows <= 2 * TILE_ROWS; }

/* A short tile waits for memory, so it asks early for what the next stages read first. */
static void prefetch_steps(const tile *t, int64_t first, int64_t end) {
    for (const int64_t *group = t->group + first; group < t->group + end; group++) {
        prefetch_far(t->keys.steps + *group * BLOCK, 0);
        prefetch_far(t->values.steps + *group * BLOCK, 0);
    }
}

static void prefetch_first_values(const tile *t, int64_t first, int64_t end) {
    int64_t bytes = t->values.group_bytes;
    for (int64_t b = first; b < end && (b - first) * bytes < PREFETCH_BYTES; b++) {
        for (int64_t at = 0; at < bytes; at += 64) prefetch_far(t->values.codes + t->group[b] * bytes, at);
    }
}

static void tile_scores(tile *t, int64_t part) {
    if (!t->fast_scores) return;
    int64_t chunk = round_up(max64(CHUNK_BYTES / t->keys.group_bytes, 1), TILE_PANELS), end = part_start(t, part + 1);
    for (int64_t b = part_start(t, part); b < end; b += chunk) {
        if (is_short(t)) prefetch_steps(t, b, min64(b + chunk, end));
        /* Wide: the query's high piece meets all three planes, and its low piece the top one. */
        for (int i = 0; i < (is_wide(t) ? WIDE_PRODUCTS : query_pieces(t)); i++) {
            int piece = is_wide(t) ? i == 3 : i, plane = is_wide(t) ? (int)min64(i, 2) : 0;
            multiply_panels(&(product){.operands = operands_of(t, piece, 0),
                                       .operand_stride = t->keys.width,
                                       .rows = t->rows,
                                       .offsets = t->offsets[piece],
                                       .bytes = !t->ratios && !is_wide(t),
                                       .codes = t->keys.codes + plane * t->keys.plane_bytes,
                                       .panel_table = t->group + b,
                                       .panels = min64(chunk, end - b),
                                       .panel_stride = t->keys.group_bytes,
                                       .blocks = t->keys.width / BLOCK,
                                       .block_stride = BLOCK_BYTES,
                                       .at_once = is_short(t) ? 1 : 0,
                                       .prefetch = is_wide(t) ? chunk * t->keys.group_bytes : PREFETCH_BYTES,
                                       .out = dots_of(t, i, 0) + b * BLOCK,
                                       .out_stride = t->stride});
        }
    }
    if (is_short(t)) prefetch_first_values(t, part_start(t, part), end);
}

/* Leaves the row's logits in the scratch's amounts. Returns a coarsest step of 0 for a row that needs no weights. */
static logit_summary row_logits(tile *t, int r, row_scratch *scratch) {
    const attention_call *call = t->call;
    tile_row *row = &t->row[r];
    if (t->fast_scores && t->ratios) join_pieces(dots_of(t, 0, r), t->rows * t->stride, t->blocks * BLOCK, t->plan);
    bool narrow = allows(call->request->scalar_sites, INTATTN_SITE_SOFTMAX) && t->fast_scores && !is_wide(t) &&
                  products_fit_lanes(t) && !row->biased && !call->softcap && !call->score_kind;
    const logit_summary none = {0};
    logit_summary summary = narrow ? narrow_logits(t, r, scratch->amounts) : none;
    int32_t coarsest = narrow ? summary.coarsest : largest_seen(t, r, t->keys.steps);
    if (coarsest >= BAD_VALUE) {
        refuse(call->status, coarsest >= BAD_KEY ? INTATTN_KEY_NOT_FINITE : INTATTN_VALUE_NOT_FINITE);
        return none;
    }
    if (coarsest && call->noisy && !is_wide(t) && needs_wide(t, r, coarsest, scratch)) {
        call->noisy[row->index] = true;
        row->served = false;
        return none;
    }
    if (!coarsest && !call->score_kind) return none;
    takes_fast_path(INTATTN_SITE_SCORE, t->fast_scores);
    if (takes_fast_path(INTATTN_SITE_SOFTMAX, narrow && logits_fit_lanes(row, coarsest))) return summary;
    summary = general_logits(t, r, coarsest, scratch->logits, scratch->amounts);
    if (coarsest && magnitude(summary.best) >> (LOGIT_LIMIT_BITS - 1 + logit_bits(is_wide(t)))) {
        refuse(call->status, INTATTN_SCORE_OUT_OF_RANGE);
        return none;
    }
    return summary;
}

/* In Q60, from the 64-bit logits. */
static void report_probabilities(const tile *t, int r, const int64_t *logits, int64_t best, scale total) {
    int64_t *out = t->call->scores + t->row[r].index * t->call->score_stride;
    int bits = logit_bits(is_wide(t));
    scale share = scale_div(power_of_two(0), total);
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) {
        if (!(seen_by(t, r)[j / BLOCK] >> j % BLOCK & 1)) continue;
        int64_t gap = min64(best - logits[j], FAR << bits);
        out[position_of(t, j)] = probability(gap, share, is_wide(t));
    }
}

/* The scalar form of prob.V. */
static void sum_values(const tile *t, const int32_t *amounts, int shift, int fraction_bits, int64_t *sums) {
    for (int64_t j = 0; j < t->blocks * BLOCK; j++) {
        int64_t weight = rnd_shift(amounts[j], shift), fraction = weight & ((1 << fraction_bits) - 1);
        const uint8_t *group = t->values.codes + t->group[j / BLOCK] * t->values.group_bytes;
        for (int plane = 0; plane < t->values.planes; plane++, group += t->values.plane_bytes) {
            int64_t factor = weight >> fraction_bits << 8 * plane;
            if (plane == 2) factor += fraction << (16 - fraction_bits);
            for (int64_t d = 0; d < t->values.width; d++)
                sums[d] += factor * code_at(group + d / BLOCK * BLOCK_BYTES, d % BLOCK, j % BLOCK, CODE_FLIP);
        }
    }
}

static void tile_weigh(tile *t, int r, row_scratch *scratch) {
    tile_row *row = &t->row[r];
    bool wide = is_wide(t);
    int64_t length = padded_keys(t), *sums = sums_of(t, 0, r);
    memset(sums, 0, t->values.width * sizeof *sums);
    logit_summary logits = row->served && t->blocks ? row_logits(t, r, scratch) : (logit_summary){0};
    if (!logits.coarsest) {
        for (int piece = 0; length && piece <= wide; piece++)
            memset(weights_of(t, piece, r), 0, length * sizeof *t->weights);
        return;
    }
    prefetch_row(&t->call->request->y, t->span->batch, row->head, row->token, t->values.width);
    value_steps steps = {t->values.steps, t->group, logits.top};
    mass total = wide ? exponentiate(scratch->amounts, length, logits.best_lane, steps, true, true)
                      : exponentiate(scratch->amounts, length, logits.best_lane, steps, true, false);
    scale divisor = denominator(t, row, logits.best, total.exponentials);
    if (t->call->score_kind == INTATTN_SCORES_SOFTMAX)
        report_probabilities(t, r, scratch->logits, logits.best, divisor);

    int shift = mass_shift(total), gain = wide ? 0 : 17 - bit_length(hadamard_size(t->values.width));
    row->unit = scale_div(power_of_two(logits.top - STEP_BIAS + shift + gain), divisor);
    row->fraction_bits = wide ? (int)min64(shift, 15) : 0;
    shift -= row->fraction_bits;
    const int32_t *amounts = scratch->amounts;
    int16_t *low = weights_of(t, 0, r);
    if (!takes_fast_path(INTATTN_SITE_PROB_V, t->fast_values))
        sum_values(t, amounts, shift, row->fraction_bits, sums);
    else if (wide)
        row->heavy_keys =
            split_weights(amounts, length, shift, row->fraction_bits, weights_of(t, 1, r), low, heavy_of(t, r));
    else
        row->heavy_keys = split_weights(amounts, length, shift, 0, NULL, low, heavy_of(t, r));
}

static void tile_values(tile *t, int64_t part, row_scratch *scratch) {
    int64_t width = t->values.width, end = part_start(t, part + 1);
    int64_t chunk = clamp64(CHUNK_BYTES / t->values.plane_bytes, 16, VALUE_CHUNK_BLOCKS);
    if (part) memset(sums_of(t, part, 0), 0, t->rows * width * sizeof *t->sums);
    value_blocks from = {t->values, t->group};
    for (int64_t b = part_start(t, part); t->fast_values && b < end; b += chunk) {
        /* Wide: whole weights meet all three planes, and their fractions the top one. */
        for (int i = 0; i < (is_wide(t) ? WIDE_PRODUCTS : 1); i++) {
            weigh_values(scratch->lanes, weights_of(t, i == 3, 0), t->stride, t->rows, &from, (int)min64(i, 2), b,
                         min64(chunk, end - b));
            for (int r = 0; r < t->rows; r++)
                add_shifted(sums_of(t, part, r), scratch->lanes + r * width, width,
                            i == 3 ? 16 - t->row[r].fraction_bits : 8 * i);
        }
    }
    for (int r = 0; r < t->rows; r++) /* last, when their values are in the cache */
        add_heavy_keys(sums_of(t, part, r), heavy_of(t, r), t->row[r].heavy_keys, part_start(t, part) * BLOCK,
                       end * BLOCK, &from, scratch->lanes);
}

/* Sums to int32 codes of `bits` bits. Returns the shift. */
static int narrow_sums(int32_t *restrict codes, const int64_t *restrict sums, int64_t width, int bits) {
    uint64_t any = 0;
    for (int64_t d = 0; d < width; d++) any |= magnitude(sums[d]);
    int drop = bit_length(any) - bits, left = (int)max64(-drop, 0), right = (int)max64(drop, 0);
    uint64_t half = 1ull << right >> 1;
    for (int64_t d = 0; d < width; d++) {
        uint64_t size = ((magnitude(sums[d]) << left) + half) >> right;
        codes[d] = (int32_t)with_sign((int64_t)size, sums[d]);
    }
    return drop;
}

static void tile_finish(tile *t, int r, row_scratch *scratch) {
    const attention_call *call = t->call;
    const tile_row *row = &t->row[r];
    if (!row->served) return;
    int64_t width = t->values.width, dim = call->store->v_head_dim, *sums = sums_of(t, 0, r);
    for (int64_t part = 1; part < t->parts; part++) {
        const int64_t *more = sums_of(t, part, r);
        for (int64_t d = 0; d < width; d++) sums[d] += more[d];
    }
    int32_t *codes = scratch->lanes;
    int drop = narrow_sums(codes, sums, width, is_wide(t) ? 30 : 23);
    if (!is_wide(t)) unspread(codes, width, 0);
    scale unit = row->unit.mantissa ? scale_shift(row->unit, drop) : power_of_two(0);
    char *out = tensor_at(&call->request->y, t->span->batch, row->head, row->token);
    if (call->y_scales) {
        memcpy(out, codes, dim * sizeof *codes);
        call->y_scales[row->token * call->request->heads + row->head] = unit;
    } else {
        int exponent = land(codes, int32_row(codes, unit), dim, dim, 30);
        write_floats(out, call->request->y.dtype, codes, exponent, dim);
    }
}
