/* Converting and packing weight matrices, and reading a row back as an embedding. */
#include "pass.h"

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
    c.scratch = allocate(threads * 3 * c.padded * sizeof *c.scratch);
    if (!c.scratch) return INTATTN_NO_MEMORY;
    parallel_for(threads, ceil_div(rows, CONVERT_RUN), convert_run, &c);
    release(c.scratch);
    return (intattn_status)c.status;
}

typedef uint8_t bytes __attribute__((vector_size(BLOCK)));
typedef int16_t signed_halves __attribute__((vector_size(BLOCK)));
typedef uint16_t halves __attribute__((vector_size(BLOCK)));
typedef int32_t signed_words __attribute__((vector_size(BLOCK)));
typedef uint32_t words __attribute__((vector_size(BLOCK)));

#ifdef __clang__
#define PICK(type, a, b, ...) (halves) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define PICK(type, a, b, ...) (halves) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

/* Each is one instruction in SSE2, which has no general shuffle, and in NEON. */
INLINE halves zip_low(halves a, halves b) { return PICK(halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE halves zip_high(halves a, halves b) { return PICK(halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15); }
INLINE halves swap_sides(halves a) { return PICK(words, a, a, 2, 3, 0, 1); }
INLINE halves zip_bytes(halves a, halves b) {
    return PICK(bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE halves squared(signed_halves codes) { return (halves)(codes * codes); }

INLINE signed_words larger(signed_words a, signed_words b) {
    signed_words is_a = a > b;
    return (a & is_a) | (b & ~is_a);
}

/* Lanes r and r + 4 hold the two parts of row r's sum, which needs 17 bits. */
INLINE signed_words row_sums(halves parts) {
    halves zero = {0};
    return (signed_words)zip_low(parts, zero) + (signed_words)zip_high(parts, zero);
}

/* 16 codes from each of four rows, to four neighbouring columns of a block. Returns each row's energy. */
INLINE signed_words pack_columns(uint8_t *columns, const int8_t *const rows[4], int64_t depth, uint32_t flip) {
    halves in[4];
    for (int r = 0; r < 4; r++) memcpy(&in[r], rows[r] + depth, BLOCK);
    halves front[2] = {zip_low(in[0], in[2]), zip_low(in[1], in[3])};
    halves back[2] = {zip_high(in[0], in[2]), zip_high(in[1], in[3])};
    /* Depths 0 and 1 of the four rows, then their depths 2 and 3. */
    halves quads[4] = {zip_low(front[0], front[1]), zip_high(front[0], front[1]), zip_low(back[0], back[1]),
                       zip_high(back[0], back[1])};
    halves even = {0}; /* 4 * 127^2 < 2^16 */
    halves odd = {0};
    for (int quad = 0; quad < 4; quad++) {
        even += squared((signed_halves)(quads[quad] << 8) >> 8);
        odd += squared((signed_halves)quads[quad] >> 8);
        words stored = (words)zip_bytes(quads[quad], swap_sides(quads[quad])) ^ flip;
        memcpy(columns + 64 * quad, &stored, BLOCK);
    }
    return larger(row_sums(even), row_sums(odd));
}

/* Up to 16 rows, a cache line of each at a time: rows are often a power of two apart, and so evict each other. */
INLINE void pack_panel(uint8_t *panel, int32_t *energies, const int8_t *codes, int64_t count, int64_t width, int strip,
                       int64_t stream, uint32_t flip) {
    const int8_t *rows[BLOCK]; /* the last one fills its group of four, in columns that no result comes from */
    for (int r = 0; r < BLOCK; r++) rows[r] = codes + min64(r, count - 1) * width;
    for (int64_t line = 0; line < width; line += 64, energies += 4) {
        uint8_t *blocks[4];
        signed_words by_row[4] = {0};
        for (int b = 0; b < 4; b++) blocks[b] = panel + weight_block_at(line / BLOCK + b, strip, stream);
        for (int r = 0; r < count; r += 4)
            for (int b = 0; b < 4; b++)
                by_row[b] = larger(by_row[b], pack_columns(blocks[b] + 4 * r, rows + r, line + b * BLOCK, flip));
        for (int b = 0; b < 4; b++) {
            signed_words two = larger(by_row[b], (signed_words)swap_sides((halves)by_row[b]));
            energies[b] = (int32_t)max64(energies[b], max64(two[0], two[1]));
        }
    }
}

void intattn_pack(const intattn_tier *tier, const int8_t *codes, int64_t first, int64_t count, int64_t rows,
                  int64_t width, uint8_t *panels, int32_t *energies) {
    int strip = tier->strip;
    int64_t stream = stream_bytes(rows, width, strip);
    for (int64_t r = 0; r < count; r += BLOCK) {
        uint8_t *panel = panels + weight_panel_at((first + r) / BLOCK, strip, width);
        pack_panel(panel, energies, codes + r * width, min64(BLOCK, count - r), width, strip, stream, tier->flip);
    }
}

void intattn_pack_indices(const intattn_tier *tier, const uint8_t *indices, int64_t first, int64_t count, int64_t rows,
                          int64_t width, int32_t bits, uint8_t *panels) {
    const int64_t stream = packed_stream_bytes(rows, width), row_bytes = width * bits / 8;
    for (int64_t r = 0; r < count; r += 4) {
        const int8_t *four_rows[4];
        for (int i = 0; i < 4; i++) four_rows[i] = (const int8_t *)indices + min64(r + i, count - 1) * row_bytes;
        uint8_t *columns =
            panels + packed_panel_at((first + r) / BLOCK, tier->strip, width) + code_offset(r % BLOCK, 0);
        for (int64_t at = 0; at < row_bytes; columns += tier->strip * BLOCK_BYTES) {
            for (int s = 0; s < stored_blocks(bits); s++, at += BLOCK)
                pack_columns(columns + s * stream, four_rows, at, 0);
        }
    }
}

static void read_codes(int32_t *out, const intattn_tier *tier, const intattn_matrix *matrix, int64_t r, int64_t width) {
    const int64_t stream = stream_bytes(matrix->rows, width, tier->strip);
    const uint8_t *panel = matrix->panels + weight_panel_at(r / BLOCK, tier->strip, width);
    for (int64_t d = 0; d < width; d += BLOCK) {
        const uint8_t *block = panel + weight_block_at(d / BLOCK, tier->strip, stream);
        for (int depth = 0; depth < BLOCK; depth++) out[d + depth] = code_at(block, r % BLOCK, depth, tier->flip);
    }
}

static void read_packed_codes(int32_t *out, const intattn_tier *tier, const intattn_matrix *matrix, int64_t r,
                              int64_t width) {
    const int64_t stream = packed_stream_bytes(matrix->rows, width);
    const uint8_t *group = matrix->panels + packed_panel_at(r / BLOCK, tier->strip, width);
    for (int64_t d = 0; d < width; d += GROUP, group += tier->strip * BLOCK_BYTES) {
        for (int depth = 0; depth < BLOCK; depth++) {
            int32_t *codes = out + d + depth;
            int last_index = 0;
            for (int s = 0; s < stored_blocks(matrix->bits); s++) {
                const int stored = group[s * stream + code_offset(r % BLOCK, depth)];
                codes[s * BLOCK] = matrix->bits == 4 ? FOUR_BIT_CODES[stored & 15] : SIX_BIT_CODES[stored & 63];
                if (matrix->bits == 4) codes[(s + 2) * BLOCK] = FOUR_BIT_CODES[stored >> 4];
                last_index |= stored >> 6 << 2 * s;
            }
            if (matrix->bits == 6) codes[3 * BLOCK] = SIX_BIT_CODES[last_index];
        }
    }
}

row matrix_row(int32_t *scratch, const intattn_tier *tier, const intattn_matrix *table, int64_t r, int64_t width) {
    const int64_t padded = round_up(width, 64);
    (table->bits < 8 ? read_packed_codes : read_codes)(scratch + padded, tier, table, r, padded);
    tier->unrotate(scratch, width);
    return int32_row(scratch, make_scale(table->row_scales[r], table->exponent - 6));
}

static row read_embedding(int32_t *scratch, const intattn_tier *tier, const intattn_network *network,
                          const intattn_matrix *table, int64_t r) {
    const row x = matrix_row(scratch, tier, table, r, network->hidden);
    return int32_row(x.codes, scale_mul(x.scale, network->embedding_scale));
}

intattn_status intattn_embed(const intattn_tier *tier, const intattn_network *network, const int64_t *tokens,
                             const intattn_hidden *hidden, int64_t *nanoseconds) {
    const int64_t start = now_nanoseconds(), width = network->hidden;
    const row gain = vector_row(network->embedding_gain);
    const intattn_norm *norm = &network->embedding_norm;
    int32_t *scratch = allocate(2 * round_up(width, 64) * sizeof *scratch);
    if (!scratch) return INTATTN_NO_MEMORY;
    for (int64_t i = 0; i < hidden->tokens; i++) {
        int32_t *codes = hidden->codes + i * width;
        row x = read_embedding(scratch, tier, network, &network->embedding, tokens[i]);
        x.codes = memcpy(codes, scratch, width * sizeof *codes);
        if (network->embedding_rest.rows) {
            const row rest = read_embedding(scratch, tier, network, &network->embedding_rest, tokens[i]);
            x.scale = tier->residual(codes, x, rest, width);
        }
        if (norm->gain.codes) {
            x.scale = power_of_two(tier->land(codes, x, width, width, 29));
            x.scale = tier->int8_steps->layer_norm(codes, x, vector_row(norm->gain), vector_row(norm->bias),
                                                   network->eps, width);
        }
        hidden->scales[i] = gain.codes ? tier->apply_gains(codes, x, gain, width) : x.scale;
    }
    release(scratch);
    nanoseconds[INTATTN_STAGE_EMBED] += now_nanoseconds() - start;
    return INTATTN_OK;
}
