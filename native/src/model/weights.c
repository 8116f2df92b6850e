/* Converting and packing weight matrices, and reading a row back as an embedding. */
#include <stdlib.h>

#include "../tier.h"

#define CONVERT_RUN 64 /* rows a task */

typedef struct {
    const intattn_tier *tier;
    const intattn_tensor *weights;
    int64_t rows, width, padded;
    int8_t *codes;
    scale *scales;
    int32_t *scratch; /* [threads, 3, padded] */
    _Atomic int status;
} conversion;

static void convert_run(void *context, int64_t task, int worker) {
    conversion *c = context;
    int32_t *rotated = c->scratch + worker * 3 * c->padded;
    int32_t *plain = rotated + 2 * c->padded;
    for (int64_t r = task * CONVERT_RUN; r < min64(c->rows, (task + 1) * CONVERT_RUN); r++) {
        scale unit = c->tier->read_floats(plain, tensor_at(c->weights, 0, 0, r), c->weights->dtype, c->width);
        if (!unit.mantissa) {
            refuse(&c->status, INTATTN_WEIGHT_NOT_FINITE);
            return;
        }
        unit = c->tier->rotate(rotated, int32_row(plain, unit), c->width);
        c->scales[r] = c->tier->requant(rotated, int32_row(rotated, unit), c->padded, 127);
        c->tier->narrow(c->codes + r * c->padded, rotated, c->padded);
    }
}

intattn_status intattn_quantise_weights(const intattn_tier *tier, const intattn_tensor *weights, int64_t rows,
                                        int64_t width, int8_t *codes, scale *scales, int32_t threads) {
    conversion c = {.tier = tier,
                    .weights = weights,
                    .rows = rows,
                    .width = width,
                    .padded = round_up(width, 64),
                    .codes = codes,
                    .scales = scales};
    threads = thread_count(threads);
    c.scratch = aligned_alloc(64, threads * 3 * c.padded * sizeof *c.scratch);
    if (!c.scratch) return INTATTN_NO_MEMORY;
    parallel_for(threads, ceil_div(rows, CONVERT_RUN), convert_run, &c);
    free(c.scratch);
    return (intattn_status)c.status;
}

typedef int16_t signed_halves __attribute__((vector_size(BLOCK)));
typedef uint16_t halves __attribute__((vector_size(BLOCK)));
typedef uint32_t words __attribute__((vector_size(BLOCK)));

static uint32_t sum_of_squares(signed_halves codes) {
    words squares = (words)(codes * codes);
    words sums = (squares & 0xFFFF) + (squares >> 16);
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* Depths 0, 1, 2, 3 to the stored order, 0, 2, 1, 3. */
static words swap_middle_bytes(words quads) {
    return (quads & 0xFF0000FF) | (quads >> 8 & 0xFF00) | (quads << 8 & 0xFF0000);
}

int32_t intattn_pack(const intattn_tier *tier, const int8_t *codes, int64_t rows, int64_t width, uint8_t *panels) {
    uint32_t flip = tier->flip;
    int strip = tier->strip;
    int64_t energy = 0;
    for (int64_t r = 0; r < rows; r++) {
        uint8_t *column = panels + weight_panel_at(r / BLOCK, strip, width) + code_offset(r % BLOCK, 0);
        for (int64_t d = 0; d < width; d += BLOCK) {
            words quads;
            memcpy(&quads, codes + r * width + d, BLOCK);
            signed_halves even_codes = (signed_halves)((halves)quads << 8) >> 8;
            signed_halves odd_codes = (signed_halves)quads >> 8;
            energy = max64(energy, sum_of_squares(even_codes));
            energy = max64(energy, sum_of_squares(odd_codes));
            quads = swap_middle_bytes(quads) ^ flip;
            uint8_t *block = column + weight_block_at(d / BLOCK, strip, stream_bytes(rows, width, strip));
            for (int quad = 0; quad < 4; quad++) memcpy(block + 64 * quad, (uint32_t *)&quads + quad, 4);
        }
    }
    return (int32_t)energy;
}

intattn_status intattn_embed(const intattn_tier *tier, const intattn_network *network, const int64_t *tokens,
                             const intattn_hidden *hidden, int64_t *nanoseconds) {
    const intattn_matrix *table = &network->embedding;
    int64_t start = now_nanoseconds();
    int64_t padded = round_up(network->hidden, 64);
    int64_t stream = stream_bytes(table->rows, padded, tier->strip);
    uint32_t flip = tier->flip;
    int32_t *scratch = malloc(2 * padded * sizeof *scratch);
    if (!scratch) return INTATTN_NO_MEMORY;
    for (int64_t i = 0; i < hidden->tokens; i++) {
        int64_t column = tokens[i] % BLOCK;
        const uint8_t *panel = table->panels + weight_panel_at(tokens[i] / BLOCK, tier->strip, padded);
        for (int64_t d = 0; d < padded; d += BLOCK) {
            const uint8_t *block = panel + weight_block_at(d / BLOCK, tier->strip, stream);
            for (int depth = 0; depth < BLOCK; depth++)
                scratch[padded + d + depth] = code_at(block, column, depth, flip);
        }
        tier->unrotate(scratch, network->hidden);
        memcpy(hidden->codes + i * network->hidden, scratch, network->hidden * sizeof *scratch);
        scale row_scale = make_scale(table->row_scales[tokens[i]], table->exponent - 6);
        hidden->scales[i] = scale_mul(row_scale, network->embedding_scale);
    }
    free(scratch);
    nanoseconds[INTATTN_STAGE_EMBED] += now_nanoseconds() - start;
    return INTATTN_OK;
}
