/* Each precision's table of the steps between a model's products. */
#pragma once
#include "fast_rows.h"
#include "requant.h"

static row scaled_product(int32_t *room, const product_row *y) {
    (void)room;
    return int32_row(y->codes, y->scale);
}

static scale add_product_bias(int32_t *out, const product_row *y, row stream) {
    return add_bias(out, int32_row(y->codes, y->scale), vector_row(y->matrix->bias), stream, y->matrix->rows);
}

static scale product_gelu(int32_t *out, const product_row *y) {
    return gelu(out, int32_row(y->codes, y->scale), vector_row(y->matrix->bias), y->matrix->rows);
}

/* From the scratch's first row, by way of its second. */
static void set_long_codes(const operand *to, int64_t token, int32_t *scratch) {
    int16_t *codes = (int16_t *)(scratch + to->width);
    to_operand(codes, scratch, to->width);
    set_operand(to, token, codes);
}

static void set_decoder_input(const operand *to, int64_t token, row x, int64_t width, int32_t *scratch) {
    row rotated = int32_row(scratch, rotate(scratch, x, width));
    to->scales[token] = requant(scratch, rotated, to->width, limit_of(to, token));
    set_long_codes(to, token, scratch);
}

static void set_encoder_input(const operand *to, int64_t token, row x, int64_t width, int32_t *scratch) {
    to->scales[token] = quantise_grid(scratch, x, width, limit_of(to, token));
    set_long_codes(to, token, scratch);
}

static void set_fast_input(const operand *to, int64_t token, row x, int64_t width, int32_t *scratch) {
    to->scales[token] = quantise_fast(scratch, x, width, limit_of(to, token));
    set_operand(to, token, (int16_t *)(scratch + to->width));
}

static const row_steps int8_steps = {
    .join_heads = join_heads,
    .set_decoder_input = set_decoder_input,
    .take_product = scaled_product,
    .residual = residual,
    .rmsnorm = rmsnorm,
    .swiglu = swiglu,
    .rope = rope,
    .set_encoder_input = set_encoder_input,
    .add_bias = add_product_bias,
    .layer_norm = layer_norm,
    .gelu = product_gelu,
};

static const row_steps fast_steps = {
    .takes_bare_sums = true,
    .join_heads = fast_join_heads,
    .set_decoder_input = set_fast_input,
    .take_product = fast_product,
    .residual = fast_residual,
    .rmsnorm = fast_rmsnorm,
    .swiglu = fast_swiglu,
    .rope = fast_rope,
    .set_encoder_input = set_fast_input,
    .add_bias = fast_add_bias,
    .layer_norm = fast_layer_norm,
    .gelu = fast_gelu,
};
