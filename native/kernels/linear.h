/* The int8 linear layer, and the steps on either side of it. */
#pragma once
#include "dot.h"
#include "softmax.h"

static void set_operand(const operand *to, int64_t token, const int32_t *codes) {
    int16_t *out = to->codes + token * to->width;
    to_operand(out, codes, to->width);
    to->offsets[token] = flip_offset(out, to->width);
    if (to->limit == 127) to_byte_operand(out, to->width);
}

/* `out` is token 0, column 0, and has room for whole panels; so have the row scales. */
static void linear(const operand *x, int64_t first_token, int64_t tokens, const intattn_matrix *matrix,
                   int64_t first_panel, int64_t panels, int32_t *out, int64_t out_stride) {
    out += first_token * out_stride + first_panel * BLOCK;
    multiply_panels(&(product){.operands = x->codes + first_token * x->width,
                               .operand_stride = x->width,
                               .rows = tokens,
                               .offsets = x->offsets + first_token,
                               .bytes = x->limit == 127,
                               .codes = matrix->panels + first_panel * BLOCK * x->width,
                               .panels = panels,
                               .panel_stride = BLOCK * x->width,
                               .blocks = x->width / BLOCK,
                               .block_stride = BLOCK_BYTES,
                               .prefetch = PREFETCH_BYTES,
                               .out = out,
                               .out_stride = out_stride});
    const int32_t *row_scales = matrix->row_scales + first_panel * BLOCK;
    int shift = linear_shift(x);
    for (int64_t token = 0; token < tokens; token++, out += out_stride) {
        for (int64_t i = 0; i < panels * BLOCK; i += LANES)
            v_store(out + i, v_mul_rnd(v_load(out + i), v_load(row_scales + i), shift));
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
    for (int64_t i = 0; i < width; i++) out[i] = (int32_t)softcap(out[i], plan);
}
