/* The table of kernels that tier.c exports, once for each instruction set. */
#pragma once
#include "pool.h"
#include "attention/tile.h"

#define COUNTER_STRIPES 16 /* so that workers do not share a cache line */

typedef struct {
    _Alignas(64) _Atomic int64_t rows[INTATTN_SITES][2];
} counter_stripe;

typedef struct {
    const int32_t *codes;
    scale scale;
    bool narrow; /* the codes fit int8, so they can be tabulated */
} row;

INLINE row int32_row(const int32_t *codes, scale unit) { return (row){codes, unit, false}; }
INLINE row vector_row(intattn_vector vector) { return int32_row(vector.codes, vector.scale); }

/* A quad of operands that byte_dot.h adds on its own, and where its weights are in a panel. */
typedef struct {
    uint32_t at, quad;
} patch;

/* One token's operands for one block, as byte_dot.h reads them. */
typedef struct {
    uint32_t quads[4];
    uint32_t unflip; /* per octet, -128 times its sum */
} byte_block;

/* Room for two a quad, and an odd number of cache lines so that tokens do not collide. */
INLINE int64_t patch_stride(int64_t width) { return width / 2 + 8; }

/* The rotated, quantised inputs of a linear layer. */
typedef struct {
    int16_t *codes; /* [tokens, stride], in the form that the tier's tile reads */
    int32_t *offsets; /* [tokens] */
    scale *scales; /* [tokens] */
    int64_t width, stride; /* the width is a multiple of 64 */
    byte_block *byte_blocks; /* [width / 16, tokens], where byte_dot.h takes the place of `codes` */
    int64_t tokens;
    patch *patches; /* [tokens, patch_stride] */
    int32_t *patch_counts; /* [tokens] */
    int16_t *energy_limits; /* [width / 16], unless `few`: see byte_dot.h */
    int64_t *block_table; /* [width / 16] where each block of a panel lies in the matrix that they will meet */
    int bits; /* of that matrix. Below 8, packed_dot.h lays `codes` and `byte_blocks` out in its own way */
    bool few; /* so few tokens that reading the weights takes all the time */
    bool *fine; /* [tokens]: whether its codes go up to `fine_limit` */
    int limit; /* of the others' codes: 127 at most */
    bool bare_sums; /* the product leaves its sums as they are, for the next step to scale */
} operand;

/* Twelve bits, or as many as keep a sum within int32. */
INLINE int fine_limit(int64_t width) { return (int)min64(2047, INT32_MAX / (127 * width)); }
INLINE int limit_of(const operand *x, int64_t token) { return x->fine[token] ? fine_limit(x->width) : x->limit; }

/* The right shift that keeps the largest possible output within 2^30. */
INLINE int shift_for(int64_t width, int limit) { return bit_length((uint64_t)(127 * limit * width)); }
INLINE int linear_shift(const operand *x, int64_t token) { return shift_for(x->width, limit_of(x, token)); }
/* What `store_scaled` takes. */
INLINE int output_shift(const operand *x, int64_t token) { return x->bare_sums ? 0 : linear_shift(x, token); }

/* A token's row of a product. Its scale is that of sums that were multiplied by the row scales, and shifted. */
typedef struct {
    const int32_t *codes;
    scale scale;
    int shift;
    const intattn_matrix *matrix;
} product_row;

/* One precision's steps between a model's products. An input's scratch has two padded rows, and its int16 codes
 * stay at the start of the second. Where a product's row goes, which may be where it is, there must be room for its
 * padded rows. */
typedef struct {
    bool takes_bare_sums;
    scale (*join_heads)(int32_t *x, const scale *scales, int64_t heads, int64_t width);

    void (*set_decoder_input)(const operand *to, int64_t token, row x, int64_t width, int32_t *scratch);
    row (*take_product)(int32_t *room, const product_row *y); /* which uses the room only if it must */
    scale (*residual)(int32_t *out, row a, row b, int64_t width);
    scale (*rmsnorm)(int32_t *out, row x, row gain, scale eps, int64_t width);
    scale (*swiglu)(int32_t *out, row gate, row up, bool gelu, int64_t width);
    scale (*rope)(int32_t *x, scale unit, const int32_t *turn, int64_t width);

    void (*set_encoder_input)(const operand *to, int64_t token, row x, int64_t width, int32_t *scratch);
    scale (*add_bias)(int32_t *out, const product_row *y, row stream); /* and the stream, if that has codes */
    scale (*layer_norm)(int32_t *out, row x, row gain, row bias, scale eps, int64_t width);
    scale (*gelu)(int32_t *out, const product_row *y); /* after the bias */
} row_steps;

/* What one token brings to one head of a delta net, besides its codes. */
typedef struct {
    scale unit; /* of its value, and afterwards of its result */
    scale decay, strength;
} delta_gates;

/* Some tokens of one head. Each one's result takes the place of its value. */
typedef struct {
    const int32_t *from;
    int32_t *to; /* the state's codes, [key_dim, dim] */
    const int32_t *queries, *keys;
    int32_t *values;
    delta_gates *gates;
    int64_t tokens, key_dim, dim;
    int64_t stride; /* of codes, from one token to the next */
} delta_run;

/* One tap of a convolution: a token's codes, how far they are shifted right, and their weights. */
typedef struct {
    const int32_t *codes, *weights;
    int drop;
} filter_tap;

typedef struct {
    uint32_t words[8];
} hash_words;

/* Nodes of BLAKE3's tree that lie side by side. Unless there is just one, each is a whole number of 64-byte blocks. */
typedef struct {
    const char *data;
    int64_t count, bytes;
    uint32_t counter; /* of the first; that of chunks then counts up */
    uint32_t first_flags, last_flags; /* of each node's first and last block */
    bool are_chunks;
} hash_nodes;

struct intattn_tier {
    const char *name;
    uint32_t features, flip;
    int strip; /* panels: see layout.h */
    int lanes;
    int owned_tokens; /* the fewest with which a thread does not wait for the weights, if it reads them all */
    counter_stripe *counters;

    /* The row sites. An output may be its first input. */
    void (*score)(const int8_t *q, const int8_t *keys, const int64_t *ratios, int64_t length, int64_t dim,
                  int64_t *out);
    int64_t (*softmax)(const int64_t *scores, int64_t length, scale unit, int32_t *weights, int32_t *scratch);
    void (*prob_v)(const int32_t *p, const int8_t *values, int64_t length, int64_t dim, int64_t *out);
    scale (*requant)(int32_t *out, row x, int64_t width, int limit);
    scale (*requant64)(int8_t *out, const int64_t *x, scale unit, int64_t width);
    scale (*rmsnorm)(int32_t *out, row x, row gain, scale eps, int64_t width);
    scale (*swiglu)(int32_t *out, row gate, row up, bool gelu, int64_t width);
    scale (*residual)(int32_t *out, row a, row b, int64_t width);
    void (*widen)(int32_t *out, const int8_t *codes, int64_t width);
    void (*narrow)(int8_t *out, const int32_t *codes, int64_t width);

    /* Returns a mantissa of 0 for a row that is not finite. */
    scale (*read_floats)(int32_t *out, const void *data, intattn_dtype dtype, int64_t width);
    void (*write_singles)(int32_t *bits, const int32_t *codes, int exponent, int64_t width); /* as float32 */

    const attention_stages *attention[INTATTN_ARITHMETIC_FAST + 1];

    const row_steps *int8_steps, *fast_steps;

    /* A model's other steps. Rotations work in two padded rows of scratch, and leave their result in the first. */
    scale (*rotate)(int32_t *scratch, row x, int64_t width);
    void (*unrotate)(int32_t *scratch, int64_t width);
    scale (*apply_gains)(int32_t *out, row x, row gain, int64_t width);
    scale (*sigmoid_gate)(int32_t *out, row x, row gate, int64_t width);
    void (*claim)(const int32_t *words, int64_t count); /* asks for their cache lines, to write them soon */
    void (*convolve)(int32_t *out, const filter_tap *taps, int64_t count, int64_t first, int64_t width);
    void (*unit_codes)(int32_t *out, int32_t *x, scale unit, int64_t width);
    scale (*delta_rule)(const delta_run *run, scale state_unit);
    void (*set_operand)(const operand *to, int64_t token, const int16_t *codes);
    void (*linear)(const operand *x, int64_t first_token, int64_t tokens, const intattn_matrix *matrix,
                   int64_t first_panel, int64_t panels, int32_t *out, int64_t out_stride);
    void (*to_logits)(int32_t *out, row x, int64_t width, int64_t cap);
    int64_t (*token_weights)(const int32_t *logits, int64_t length, scale unit, int32_t *weights);
    int64_t (*best_token)(const int32_t *logits, int64_t length);
    void (*compress_nodes)(hash_words *out, hash_nodes nodes);

    /* The fit: see feedback.h. */
    int (*land)(int32_t *out, row x, int64_t width, int64_t padded, int bits);
    scale (*normalise)(int16_t *out, int32_t *x, scale unit, const intattn_normalising *how, int32_t *scratch);
    void (*add_squares)(square_sums *sums, const square *a, const square *b, int64_t count);
    void (*factor_square)(square *own, const square *diagonal, const square_sums *rest, int32_t damping);
    void (*round_square)(int8_t codes[SIDE][SIDE], square *errors, const square *weights, const square *diagonal,
                         const square_sums *fed, const int8_t *nearest);

    int64_t (*probe_multiply)(int64_t rounds);
    int64_t (*probe_read)(const uint8_t *data, int64_t bytes);
};

INLINE const row_steps *steps_of(const intattn_tier *tier, int32_t precision) {
    return precision == INTATTN_ARITHMETIC_FAST ? tier->fast_steps : tier->int8_steps;
}

/* Leaves the arrays as they are: they are large. */
INLINE void start_batch(head_batch *batch, intattn_dtype key_dtype, intattn_dtype value_dtype) {
    batch->count = 0;
    batch->keys.dtype = key_dtype;
    batch->values.dtype = value_dtype;
    batch->scalar_sites = 0;
    batch->details = (key_details){0};
}

/* Stores whatever the batch holds, and empties it. */
INLINE void store_batch(const intattn_tier *tier, const intattn_store *store, head_batch *batch, int32_t *scratch) {
    if (batch->count) tier->attention[arithmetic_of(store)]->store_heads(store, batch, scratch);
    batch->count = 0;
}
