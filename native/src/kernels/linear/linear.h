/* The linear layer, and the work on either side of it. */
#pragma once
#include "../dot.h"
#include "packed_dot.h"
#include "../rows/softcap.h"

/* Either of these supplies `takes_strips` and `multiply_strip`, which come before the tile. */
#ifdef v_madd_bytes
#include "byte_dot.h"
#elif LANES == BLOCK
#include "stream_dot.h"
#endif
#ifdef HAS_MATRICES
#include "matrix_dot.h"
#endif

#define RUN_PANELS 32

static void set_operand(const operand *to, int64_t token, const int16_t *codes) {
#ifdef HAS_MATRICES
    if (takes_matrices(to)) {
        set_matrix_operand(to, token, codes);
        return;
    }
#endif
    if (to->bits < 8) {
        set_packed_operand(to, token, codes);
        return;
    }
#ifdef v_madd_bytes
    if (takes_bytes(to, token)) {
        to_byte_blocks(to, token, codes);
        return;
    }
#endif
    int16_t *out = to->codes + token * to->stride;
    to->offsets[token] = flip_offset(codes, to->width);
    if (HAS_DOT4 && !to->fine[token])
        store_low_bytes(out, codes, to->width);
    else
        memcpy(out, codes, to->width * sizeof *codes);
}

/* The rows of some panels, with where each lies in `codes`. */
typedef struct {
    const uint8_t *codes;
    const int64_t *places;
    const int32_t *row_scales;
    int64_t panels;
} weight_run;

/* For tokens that are all fine, or all not. */
static void multiply_weights(const operand *x, int64_t first_token, int64_t tokens, weight_run run, int32_t *out,
                             int64_t out_stride) {
#ifdef HAS_STRIPS
    if (takes_strips(x, first_token, tokens)) {
        for (int64_t panel = 0; panel < run.panels; panel += STRIP)
            multiply_strip(x, first_token, tokens, run.codes + run.places[panel], run.row_scales + panel * BLOCK,
                           out + panel * BLOCK, out_stride);
        return;
    }
#endif
    for (int64_t panel = 0; panel < run.panels; panel++) prefetch(run.row_scales + panel * BLOCK, 0);
    multiply_panels(&(product){.operands = x->codes + first_token * x->stride,
                               .operand_stride = x->stride,
                               .rows = tokens,
                               .offsets = x->offsets + first_token,
                               .bytes = !x->fine[first_token],
                               .codes = run.codes,
                               .panel_table = run.places,
                               .panels = run.panels,
                               .panel_stride = 1,
                               .block_table = x->block_table,
                               .blocks = x->width / BLOCK,
                               .block_stride = 1,
                               .at_once = tokens <= TILE_ROWS ? STRIP : 0,
                               .prefetch = FAR_AHEAD,
                               .out = out,
                               .out_stride = out_stride});
    int shift = output_shift(x, first_token);
    for (; shift && tokens > 0; tokens--, out += out_stride) {
        for (int64_t i = 0; i < run.panels * BLOCK; i += LANES)
            store_scaled(out + i, v_load(out + i), run.row_scales + i, shift);
    }
}

/* The start of the tokens before `end` that are all fine, or all not. */
INLINE int64_t start_of_alike(const operand *x, int64_t first_token, int64_t end) {
    if (!memchr(x->fine + first_token, !x->fine[end - 1], end - first_token)) return first_token;
    int64_t start = end - 1;
    while (x->fine[start - 1] == x->fine[end - 1]) start--;
    return start;
}

/* Takes whole strips. `out` is token 0, column 0, and has room for the padded rows; so have the row scales. */
static void linear(const operand *x, int64_t first_token, int64_t tokens, const intattn_matrix *matrix,
                   int64_t first_panel, int64_t panels, int32_t *out, int64_t out_stride) {
#ifdef HAS_MATRICES
    if (takes_matrices(x)) {
        multiply_matrices(x, first_token, tokens, matrix, first_panel, panels, out, out_stride);
        return;
    }
#endif
    const int64_t end_panel = first_panel + panels;
    int64_t places[RUN_PANELS];
    for (int panel = 0; panel < RUN_PANELS; panel++) places[panel] = weight_panel_at(panel, STRIP, x->width);
    for (int64_t panel = first_panel; panel < end_panel; panel += RUN_PANELS) {
        const int64_t count = min64(RUN_PANELS, end_panel - panel);
        /* Backwards, so that a sequence's one fine token finds the weights in the cache. */
        for (int64_t end = first_token + tokens, token; end > first_token; end = token) {
            token = start_of_alike(x, first_token, end);
            if (matrix->bits < 8) {
                multiply_packed(x, token, end - token, matrix, panel, count, out + token * out_stride, out_stride);
                continue;
            }
            weight_run run = {.codes = matrix->panels + weight_panel_at(panel, STRIP, x->width),
                              .places = places,
                              .row_scales = matrix->row_scales + panel * BLOCK,
                              .panels = count};
            multiply_weights(x, token, end - token, run, out + token * out_stride + panel * BLOCK, out_stride);
        }
    }
}

/* Moves every head of an attention output to the grid of the largest. */
static scale join_heads(int32_t *x, const scale *scales, int64_t heads, int64_t width) {
    int grid = INT32_MIN;
    for (int64_t head = 0; head < heads; head++) {
        int64_t peak = peak_of(x + head * width, width);
        if (peak) grid = (int)max64(grid, scales[head].exponent + landing_shift(peak, scales[head], 29));
    }
    if (grid == INT32_MIN) return power_of_two(-29);
    for (int64_t head = 0; head < heads; head++)
        rescale(x + head * width, x + head * width, width, scales[head].mantissa, grid - scales[head].exponent);
    return power_of_two(grid);
}

/* To Q16 nats, under a softcap if that is not 0. */
static void to_logits(int32_t *out, row x, int64_t width, int64_t cap) {
    q16_map map = map_to_q16(x.scale, 1 << 30);
    for (int64_t i = 0; i < width; i += LANES) {
        vi32 codes = v_load_upto(x.codes + i, width - i);
        v_store_upto(out + i, v_with_sign((vu32)v_q16_size(codes, map), codes), width - i);
    }
    if (!cap) return;
    softcap_plan plan = plan_softcap(cap);
    int64_t done = HAS_SIMD && softcap_fits_lanes(plan) ? width / LANES * LANES : 0;
    softcap_in_lanes(out, done, plan);
    for (int64_t i = done; i < width; i++) out[i] = (int32_t)softcap(out[i], plan);
}
