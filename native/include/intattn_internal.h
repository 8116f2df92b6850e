/* For the Python package alone, and not installed. These check less, and may change in any release. */
#pragma once
#include "intattn_model.h"

#pragma GCC visibility push(default)

enum {
    INTATTN_CPU_SSE2 = 1,
    INTATTN_CPU_AVX2 = 2,
    INTATTN_CPU_AVXVNNI = 4,
    INTATTN_CPU_AVX512 = 8,
    INTATTN_CPU_AVX512VNNI = 16,
    INTATTN_CPU_NEON = 32,
    INTATTN_CPU_DOTPROD = 64,
    INTATTN_CPU_AMX = 128,
    INTATTN_CPU_SIMD128 = 256
};

uint32_t intattn_cpu_features(void);
uint32_t intattn_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t leaf7_ecx, uint32_t leaf7_edx,
                              uint32_t leaf7_1_eax, uint64_t xcr0);
/* The cores that the tightest CPU quota over this process allows, or INTATTN_MAX_THREADS without one. /proc and the
 * cgroups are looked for under `root`, which is "" outside tests. */
int intattn_quota_cores(const char *root);
/* The bytes of the first core's second-level cache, as /sys under `root` gives them; else 512 KiB. */
int64_t intattn_second_cache_bytes(const char *root);
/* What the tier XORs onto each four stored codes. */
uint32_t intattn_tier_flip(const intattn_tier *tier);

/* A call without its addresses, spans and mask. Nothing writes to one, so it serves many calls and threads. */
typedef struct {
    intattn_request request;
    intattn_operands operands;
} intattn_form;

/* The arrays that most calls lack. Those pass null for the whole struct. */
typedef struct {
    const double *sinks;
    int64_t *scores;
    uint8_t *wide_rows;
    intattn_tensor mask;
    int64_t mask_keys;
} intattn_extras;

/* intattn_attention, on a span for each batch entry; if those are null, on whole entries at `offset`. */
intattn_status intattn_form_attention(const intattn_tier *tier, const intattn_form *form, void *q, void *k, void *v,
                                      void *y, const intattn_span *spans, int64_t offset, const intattn_extras *extras);
/* The same on each sequence of one entry, with its last query at its last key. The starts end with the totals. */
intattn_status intattn_form_packed(const intattn_tier *tier, const intattn_form *form, void *q, void *k, void *v,
                                   void *y, const int64_t *query_starts, const int64_t *key_starts, int64_t sequences,
                                   const double *sinks);

typedef struct {
    intattn_store store;
    intattn_residuals residuals; /* zeroed if it keeps none */
} intattn_cache;

/* intattn_store_write_auto and intattn_store_attend_auto. */
intattn_status intattn_form_write(const intattn_tier *tier, const intattn_form *form, const intattn_cache *cache,
                                  void *k, void *v, const int64_t *slots, int64_t tokens, int32_t threads);
intattn_status intattn_form_attend(const intattn_tier *tier, const intattn_form *form, const intattn_cache *cache,
                                   void *q, void *y, const intattn_span *spans, int64_t span_count,
                                   const intattn_page_table *table, const intattn_extras *extras);
/* The same for the newest queries of one sequence, which lies in the store's first `keys` slots. */
intattn_status intattn_form_attend_newest(const intattn_tier *tier, const intattn_form *form,
                                          const intattn_cache *cache, void *q, void *y, int64_t keys,
                                          const intattn_extras *extras);

/* Where a store holds the keys of plain tensors, or is about to. */
typedef struct {
    const intattn_span *spans; /* one for each batch entry */
    intattn_page_table table;
    int64_t first_new, new_keys;
    const int64_t *slots; /* [batch, new_keys]; -1 leaves a key out */
} intattn_kept;

/* Stores the new keys, and attends as intattn_form_attention first does: rows that need wide are marked in the zeroed
 * `wide_rows` and left out. That is null at a precision which chooses no rows. Nothing is checked. */
intattn_status intattn_form_kept(const intattn_tier *tier, const intattn_form *form, const intattn_cache *cache,
                                 void *q, void *k, void *v, void *y, const intattn_kept *kept,
                                 const intattn_extras *extras);

typedef struct {
    const int32_t *codes; /* null if the model has none */
    intattn_scale scale;
} intattn_vector;

typedef struct {
    const uint8_t *panels;
    const int32_t *energies; /* see intattn_pack */
    int32_t bits; /* a weight: 8, 6 or 4 */
    const int32_t *row_scales;
    int64_t rows;
    int32_t exponent;
    intattn_vector bias;
    int64_t outputs; /* its rows; or half of them, where each output is the sum of a row's and of that this many on */
} intattn_matrix;

/* LayerNorm if it has a bias, else RMSNorm. */
typedef struct {
    intattn_vector gain, bias;
    int32_t only_gains; /* a decoder's layer has no norm here, but a balance needs the gains */
} intattn_norm;

typedef struct {
    intattn_matrix gate_up, down;
} intattn_expert;

typedef enum { INTATTN_MLP_GATED, INTATTN_MLP_PLAIN, INTATTN_MLP_EXPERTS } intattn_mlp_kind;

typedef enum { INTATTN_MIXER_ATTENTION, INTATTN_MIXER_CONVOLUTION, INTATTN_MIXER_DELTA_NET } intattn_mixer_kind;

/* What a convolution or a delta net keeps of a sequence: see native/src/model/state_layout.h. The first has no heads.
 */
typedef struct {
    int64_t taps, channels, key_heads, key_dim, heads, dim;
} intattn_state_shape;

/* What a layer lacks is zeroed. */
typedef struct {
    int32_t fine_inputs;
    intattn_norm attention_norm, mlp_norm;
    intattn_vector attention_output_norm, mlp_output_norm;

    intattn_mixer_kind mixer_kind;
    intattn_matrix qkv, out;
    intattn_vector mixed_gain; /* on the input of `out` */

    intattn_vector q_norm, k_norm, v_norm;
    int32_t whole_qk_norm; /* over all heads at once */
    int32_t is_gated; /* a gate's logits follow the queries */
    int32_t borrows_keys; /* an earlier layer fills its store */
    int32_t ends_suffice; /* no later layer keeps anything of a token */
    const intattn_store *store;
    double score_scale, softcap;
    int64_t window;
    int64_t rope; /* the channels of the ropes before its own */
    uint32_t scalar_sites;

    intattn_state_shape state;
    int64_t state_offset; /* in words */
    intattn_vector filter, filter_bias; /* [taps, channels], the oldest token's first; and [channels] */
    intattn_vector step_offsets, rate_logs;

    intattn_mlp_kind mlp_kind;
    int64_t mlp_width;
    intattn_matrix gate_up, down, router;
    intattn_vector up_gain; /* a plain MLP's, in place of an up half */
    const intattn_expert *experts; /* one for each of the router's outputs */
    int64_t active_experts;
    int32_t softmax_of_all;
    int32_t shared_expert; /* the last is always one of the active */

    intattn_matrix own_table, own_projection, own_gate, own_out; /* its own embedding */
    intattn_vector own_projection_gain, own_gate_gain, own_output_norm, layer_gain;
} intattn_layer;

typedef struct {
    int64_t hidden, heads, layer_count;
    intattn_matrix embedding, embedding_rest, head; /* the second has what rounding left of the first */
    intattn_scale embedding_scale, eps;
    intattn_vector embedding_gain, positions; /* the second has rows of `hidden`, end to end */
    intattn_vector own_norm;
    intattn_norm embedding_norm, final_norm;
    const intattn_layer *layers;
    int32_t gelu;
    int32_t two_sided; /* a query sees as far ahead as back, so a pass must hold whole texts */
    double logit_softcap;
    int32_t precision; /* 0, or INTATTN_ARITHMETIC_FAST */
} intattn_network;

typedef struct {
    int32_t *codes; /* [tokens, hidden] */
    intattn_scale *scales;
    int64_t tokens;
} intattn_hidden;

typedef enum {
    INTATTN_STAGE_EMBED,
    INTATTN_STAGE_NORM,
    INTATTN_STAGE_LINEAR,
    INTATTN_STAGE_ROPE,
    INTATTN_STAGE_ATTENTION,
    INTATTN_STAGE_FILTER,
    INTATTN_STAGE_RECURRENCE,
    INTATTN_STAGE_JOIN,
    INTATTN_STAGE_GATE,
    INTATTN_STAGE_HEAD,
    INTATTN_STAGES
} intattn_stage;

/* Where one kind of layer has its keys and values. A kind that the model lacks has no pages. */
typedef struct {
    const intattn_span *spans;
    intattn_page_table table;
} intattn_cache_group;

/* The tokens of a span up to `end` take the state of its convolutions and delta nets from `from` to `to`, which may be
 * the same. The span's next segment starts there. */
typedef struct {
    int64_t end;
    const int32_t *from;
    int32_t *to;
} intattn_segment;

/* Where the tokens of one pass belong. */
typedef struct {
    const int64_t *tokens;
    const int32_t *turns; /* [tokens, head_dim] for each rope in turn */
    int64_t span_count;
    /* For layers with no window, whose spans have the true positions. Then for the others, whose spans leave out some
     * whole bands of keys that no query sees. */
    intattn_cache_group groups[2];
    const intattn_segment *segments; /* in order; null for a model with no state */
    int32_t ends_only; /* after the last layer, only each span's last row of the hidden state need be right */
} intattn_placement;

/* Float rows [rows, width] to rotated int8 rows [rows, width rounded up to 64]. */
intattn_status intattn_quantise_weights(const intattn_tier *tier, const intattn_tensor *weights, int64_t rows,
                                        int64_t width, int8_t *codes, intattn_scale *scales, int32_t threads);
/* Codes [count, width] within ±127 to their place in a matrix of `rows`, from row `first`, a multiple of 32. `panels`
 * is zeroed room for the rows rounded up to 32. Raises each of energies[width / 16] to the largest sum of squares over
 * the even, or the odd, codes of a row in those 16 columns. */
void intattn_pack(const intattn_tier *tier, const int8_t *codes, int64_t first, int64_t count, int64_t rows,
                  int64_t width, uint8_t *panels, int32_t *energies);
/* The same for rows of packed indices, as a model file holds them. */
void intattn_pack_indices(const intattn_tier *tier, const uint8_t *indices, int64_t first, int64_t count, int64_t rows,
                          int64_t width, int32_t bits, uint8_t *panels);

typedef struct {
    int64_t width;
    const int32_t *factors; /* [width], in Q30. Null leaves the rows unrotated too */
    int32_t spread, reach;
} intattn_normalising;

/* The three steps of the fit, which docs/arithmetic.md specifies. The first takes float or int32 rows, and gives
 * [rows, width rounded up to 64]. The others take widths that are multiples of 64. `factor` starts as zeros. */
intattn_status intattn_normalise_rows(const intattn_tier *tier, const intattn_tensor *source, int64_t rows,
                                      const intattn_normalising *how, int16_t *codes, intattn_scale *scales,
                                      int32_t threads);
intattn_status intattn_factorise(const intattn_tier *tier, const int16_t *inputs, int64_t tokens, int64_t width,
                                 int32_t damping, int16_t *factor, int32_t threads);
intattn_status intattn_round_weights(const intattn_tier *tier, const int16_t *weights, int64_t rows, int64_t width,
                                     const int16_t *factor, const int8_t *nearest, int8_t *codes, int32_t threads);

/* These three add the wall time of each stage to nanoseconds[INTATTN_STAGES]. `taps` is null, or for a run of one layer
 * has a row for each token, which gets the inputs of the layer's products, side by side and before their rotation.
 * With experts, the last are those of each active one, by rising number, and those numbers follow. */
intattn_status intattn_embed(const intattn_tier *tier, const intattn_network *network, const int64_t *tokens,
                             const intattn_hidden *hidden, int64_t *nanoseconds);
intattn_status intattn_run_layers(const intattn_tier *tier, const intattn_network *network, int64_t first, int64_t last,
                                  const intattn_placement *placement, const intattn_hidden *hidden, int32_t *taps,
                                  int32_t threads, int64_t *nanoseconds);
intattn_status intattn_logits(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                              int32_t *logits, int32_t threads, int64_t *nanoseconds);
/* Those three in turn, through every layer. */
intattn_status intattn_decode(const intattn_tier *tier, const intattn_network *network, int64_t count,
                              const intattn_placement *placement, int32_t *logits, int32_t threads,
                              int64_t *nanoseconds);
/* The rows after the final norm, which intattn_logits gives the head. */
void intattn_head_inputs(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                         const intattn_hidden *inputs);

typedef struct {
    intattn_matrix qkv, out, up, down; /* a gated MLP's `up` has the gate's rows first */
    intattn_norm attention_norm, mlp_norm;
} intattn_encoder_layer;

typedef struct {
    int64_t vocab, hidden, mlp, heads, layer_count;
    const int8_t *words; /* rotated rows, not packed */
    const int32_t *word_scales;
    int32_t word_exponent;
    intattn_vector positions, types; /* rows of `hidden`, end to end */
    const int32_t *turns; /* null, or RoPE's [positions, head_dim] */
    const int32_t *offset_biases; /* null, or float32 bits [heads, 2 * reach + 1], by a key's place less its query's */
    int64_t reach;
    intattn_norm embedding_norm;
    const intattn_encoder_layer *layers;
    intattn_scale eps;
    double score_scale;
    uint32_t scalar_sites;
    int32_t precision; /* 0, INTATTN_ARITHMETIC_FAST; or _WIDE for fine layers, which have two planes of weights */
} intattn_encoder;

typedef struct {
    int32_t word, position, type;
} intattn_token;

/* Texts of one token or more, on their way through some layers. Layer 0 starts from the tokens, not from `hidden`. */
typedef struct {
    const intattn_token *tokens;
    const int64_t *lengths;
    int64_t texts, first_layer, end_layer;
    intattn_hidden hidden;
    int32_t *taps; /* as for intattn_run_layers */
    int32_t firsts_only; /* after the last layer, only each text's first row need be right */
} intattn_encoding;

intattn_status intattn_encode(const intattn_tier *tier, const intattn_encoder *encoder, const intattn_encoding *job,
                              int32_t threads);

typedef enum { INTATTN_NONE, INTATTN_TANH, INTATTN_RELU, INTATTN_GELU, INTATTN_SILU } intattn_activation;

typedef struct {
    intattn_matrix matrix;
    intattn_activation activation;
    intattn_norm norm; /* after the activation, if it has one */
} intattn_dense;

/* From a text's rows to its vector or its logits. */
typedef struct {
    int64_t width, dense_count;
    const intattn_dense *dense;
    intattn_scale eps;
    int32_t takes_max; /* else the mean */
    int32_t gives_vectors;
    intattn_vector unit_gain; /* with which RMSNorm gives a vector the length 1 */
} intattn_head;

/* Result i pools the rows from ranges[2 * i] up to ranges[2 * i + 1], which lie on grids. No rows give zeros. */
intattn_status intattn_apply_head(const intattn_tier *tier, const intattn_head *head, const intattn_hidden *rows,
                                  const int64_t *ranges, const intattn_hidden *results, int32_t threads);
/* The float32 bits of rows whose scales are powers of two. */
void intattn_grid_floats(const intattn_tier *tier, const intattn_hidden *rows, int64_t width, int32_t *bits);

/* exp((logits - max) * scale) in Q30; `weights` has room for `length` rounded up to 32. Returns their sum. */
int64_t intattn_token_weights(const intattn_tier *tier, const int32_t *logits, int64_t length, intattn_scale scale,
                              int32_t *weights);

typedef struct {
    intattn_scale scale;
    int64_t top_k;
    int32_t top_p, min_weight; /* in Q30 */
} intattn_draw_rule;

/* The index that 64 random bits draw. `scratch` has three rows of `length` rounded up to 32. */
int64_t intattn_choose(const intattn_tier *tier, const int32_t *logits, int64_t length, const intattn_draw_rule *rule,
                       uint64_t bits, int32_t *scratch);

/* For benchmarks: the multiply-adds that `rounds` of the tier's instruction do in registers on each thread, and a
 * sum over a buffer, read as decoding reads weights. */
int64_t intattn_probe_multiply(const intattn_tier *tier, int64_t rounds, int32_t threads);
int64_t intattn_probe_read(const intattn_tier *tier, const uint8_t *data, int64_t bytes, int32_t threads);

#pragma GCC visibility pop
