/* What a decoder's pass and an encoder's share: how threads divide them.
 * Work on single tokens alternates with matrix products; each is one parallel region. */
#pragma once
#include "../tier.h"

#define ROW_SCRATCH_ROWS 3

typedef struct pass pass; /* the decoder's, the encoder's or a head's, and only handed back to it */
typedef void token_function(pass *p, int64_t token, int32_t *scratch);
typedef void run_function(pass *p, int64_t first_token, int64_t end_token, int32_t *scratch);

/* The threads of one pass. */
typedef struct {
    const intattn_tier *tier;
    pass *pass;
    int threads;
    int64_t tokens;
    int32_t *scratch; /* [threads, scratch_words] */
    int64_t scratch_words;
    int64_t max_width; /* of any product's input */
} team;

/* The buffers that every product uses in turn. Tokens read the last one's output while they write the next's input. */
typedef struct {
    operand input;
    const intattn_matrix *matrix; /* that made the output */
    int32_t *output; /* [tokens, output_stride] */
    scale *output_scales; /* [tokens] */
    int32_t *output_shifts; /* [tokens] */
    int64_t output_stride;
} projection;

INLINE int32_t *product_at(const projection *buffers, int64_t token) {
    return buffers->output + token * buffers->output_stride;
}

INLINE product_row product_of(const projection *buffers, int64_t token) {
    return (product_row){product_at(buffers, token), buffers->output_scales[token], buffers->output_shifts[token],
                         buffers->matrix};
}

/* Its scratch suits products of up to `max_width` columns, and heads of `head_dim`. */
static inline team new_team(const intattn_tier *tier, pass *p, int threads, int64_t tokens, int64_t max_width,
                            int64_t head_dim) {
    const int64_t width = round_up(max_width, 64);
    const int64_t words = max64(ROW_SCRATCH_ROWS * width, HEAD_SCRATCH_ROWS * round_up(head_dim, BLOCK));
    return (team){
        .tier = tier, .pass = p, .threads = threads, .tokens = tokens, .scratch_words = words, .max_width = width};
}

/* The scratch's third row, which stays as it is while a product's input is made in the first two. */
INLINE int32_t *spare_row(const team *crew, int32_t *scratch) { return scratch + 2 * crew->max_width; }

/* Carves the team's scratch, and the buffers for matrices of up to `max_rows`. */
void carve_schedule(arena *memory, team *crew, projection *buffers, int64_t max_rows);
void for_each_run(const team *crew, run_function *function);
void for_each_token(const team *crew, token_function *function);
/* Shapes `input` for a matrix of `width` columns, and has `function` set each token's row of it. */
void fill_input(const team *crew, operand *input, const intattn_matrix *matrix, int64_t width,
                token_function *function);
void multiply_input(const team *crew, projection *buffers, const intattn_matrix *matrix);
/* Attention on the queries that start the last product's rows, into `output`. It fills in the rest of the request. */
intattn_status attend_from_product(const team *crew, const projection *buffers, intattn_request request,
                                   attention_call call, int32_t *output);

INLINE row table_row(intattn_vector table, int64_t index, int64_t width) {
    return int32_row(table.codes + index * width, table.scale);
}

/* A row of a matrix of `width` columns, in the first of two padded rows of scratch. */
row matrix_row(int32_t *scratch, const intattn_tier *tier, const intattn_matrix *table, int64_t r, int64_t width);

/* Of a token's row of an encoder's taps. */
INLINE int64_t encoder_tap_width(const intattn_encoder *encoder) { return 3 * encoder->hidden + encoder->mlp; }

/* One pass of an encoder. */
intattn_status encode_texts(const intattn_tier *tier, const intattn_encoder *encoder, intattn_encoding job,
                            int threads);
