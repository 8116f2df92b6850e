/* Written by native/tools/make_formats.py, from the tables in intattn/runtime/tables/. */
/* clang-format off */
#pragma once
#include "fields.h"
#define NEWEST_MODEL_FILE_VERSION 3
#define NEWEST_SAVED_STATE_VERSION 2
#define MAX_VOCAB 1048576
#define MAX_HIDDEN 8192
#define MAX_MLP 65536
#define MAX_LAYERS 1024
#define MAX_HEADS 1024
#define MAX_MODEL_HEAD_DIM 512
#define MAX_QUERY_WIDTH 65536
#define MAX_CONTEXT 2147483647
#define MAX_ROPES 2
#define MAX_POSITIONS 32768
#define MAX_EXPERTS 1024
#define MAX_ALL_EXPERTS 16384
#define MAX_TAPS 8
#define MAX_DELTA_DIM 192
#define MAX_STATE_WORDS 134217728
#define MAX_MODEL_SOFTCAP 10000
#define MAX_FREE_REWIND 256
#define MAX_HEADER_BYTES 16777216
#define MAX_CODE 1073741824
#define MAX_RATIO 2147483648
#define MAX_LOGIT 1073741824
#define MAX_STOPS 64
#define MAX_STOP_CHARACTERS 256
#define MAX_TAG_CHARACTERS 64
#define MAX_STOP_TOKENS 16777216
#define MAX_CONSTRAINT_CHARACTERS 262144
#define MAX_TOP_LOGPROBS 20
#define PLAIN_WEIGHTS "int8"
static const weight_format WEIGHT_FORMATS[] = {
    {"int8", 8, 8, 0},
    {"even8", 8, 8, 0},
    {"fit8", 8, 8, 1},
    {"fit6", 6, 6, 1},
    {"fit4", 4, 6, 1},
    {0}};
static const stored_field MODEL_FILE_ADAPTER[] = {
    {"name", "\"", 1, 0, 0},
    {"revision", "\"n", 1, 0, 0},
    {0}};
static const stored_choice MODEL_FILE_CONFIG_ACTIVATION[] = {
    {"silu", 1},
    {"gelu_tanh", 1},
    {0}};
static const stored_choice MODEL_FILE_CONFIG_ROPES_KIND[] = {
    {"default", 1},
    {"linear", 1},
    {"llama3", 1},
    {"yarn", 1},
    {"longrope", 3},
    {"proportional", 3},
    {"none", 3},
    {0}};
static const stored_field MODEL_FILE_CONFIG_ROPES[] = {
    {"attention_factor", "-0123456789", 1, 0, 0},
    {"factor", "-0123456789", 1, 0, 0},
    {"factors", "[", 3, 0, 0},
    {"fast_turns", "-0123456789", 1, 0, 0},
    {"kind", "\"", 1, 0, MODEL_FILE_CONFIG_ROPES_KIND},
    {"long_context", "-0123456789", 3, 0, 0},
    {"mscale", "-0123456789", 1, 0, 0},
    {"mscale_all_dim", "-0123456789", 1, 0, 0},
    {"original_context", "-0123456789", 1, 0, 0},
    {"pairs", "-0123456789", 3, 0, 0},
    {"slow_turns", "-0123456789", 1, 0, 0},
    {"theta", "-0123456789", 1, 0, 0},
    {"truncate", "tf", 1, 0, 0},
    {0}};
static const stored_choice MODEL_FILE_CONFIG_WEIGHTS[] = {
    {"int8", 0},
    {"even8", 3},
    {"fit8", 2},
    {"fit6", 2},
    {"fit4", 2},
    {0}};
static const stored_field MODEL_FILE_CONFIG[] = {
    {"activation", "\"", 1, 0, MODEL_FILE_CONFIG_ACTIVATION},
    {"active_experts", "-0123456789", 3, 0, 0},
    {"context", "-0123456789", 1, 0, 0},
    {"conv_bias", "tf", 3, 0, 0},
    {"conv_taps", "-0123456789", 3, 0, 0},
    {"delta_dim", "-0123456789", 3, 0, 0},
    {"delta_heads", "-0123456789", 3, 0, 0},
    {"delta_key_dim", "-0123456789", 3, 0, 0},
    {"delta_key_heads", "-0123456789", 3, 0, 0},
    {"dense_layers", "[", 3, 0, 0},
    {"embedding_multiplier", "-0123456789", 3, 0, 0},
    {"even_embedding", "tf", 3, 0, 0},
    {"expert_mlp", "-0123456789", 3, 0, 0},
    {"experts", "-0123456789", 3, 0, 0},
    {"family", "\"", 1, 0, 0},
    {"fine_embedding", "tf", 3, 0, 0},
    {"full_head_dim", "-0123456789", 3, 0, 0},
    {"full_kv_heads", "-0123456789", 3, 0, 0},
    {"gain_offset", "tf", 1, 0, 0},
    {"gated_attention", "tf", 3, 0, 0},
    {"head_dim", "-0123456789", 1, 0, 0},
    {"heads", "-0123456789", 1, 0, 0},
    {"hidden", "-0123456789", 1, 0, 0},
    {"keys_as_values", "tf", 3, 0, 0},
    {"kv_heads", "-0123456789", 1, 0, 0},
    {"layer_gains", "tf", 3, 0, 0},
    {"layer_mixers", "[", 3, 0, 0},
    {"layer_needs", "[", 3, 0, 0},
    {"layer_norm", "tf", 3, 0, 0},
    {"layer_ropes", "[", 1, 0, 0},
    {"layer_windows", "[", 1, 0, 0},
    {"layers", "-0123456789", 1, 0, 0},
    {"learned_positions", "tf", 3, 0, 0},
    {"logit_divisor", "-0123456789", 3, 0, 0},
    {"logit_softcap", "-0123456789", 1, 0, 0},
    {"mlp", "-0123456789", 1, 0, 0},
    {"mlp_bias", "tf", 1, 0, 0},
    {"no_input_norms", "tf", 3, 0, 0},
    {"norm_eps", "-0123456789", 1, 0, 0},
    {"out_bias", "tf", 1, 0, 0},
    {"output_norms", "tf", 1, 0, 0},
    {"own_embedding", "-0123456789", 3, 0, 0},
    {"plain_mlp", "tf", 3, 0, 0},
    {"qk_norm", "tf", 1, 0, 0},
    {"qkv_bias", "tf", 1, 0, 0},
    {"residual_multiplier", "-0123456789", 3, 0, 0},
    {"ropes", "[", 1, MODEL_FILE_CONFIG_ROPES, 0},
    {"scale_embedding", "tf", 1, 0, 0},
    {"score_divisor", "-0123456789", 1, 0, 0},
    {"score_softcap", "-0123456789", 1, 0, 0},
    {"shared_expert", "tf", 3, 0, 0},
    {"shared_layers", "-0123456789", 3, 0, 0},
    {"shared_mlp", "-0123456789", 3, 0, 0},
    {"softmax_of_all", "tf", 3, 0, 0},
    {"stop_tokens", "[", 1, 0, 0},
    {"tied_head", "tf", 1, 0, 0},
    {"value_norm", "tf", 3, 0, 0},
    {"vocab", "-0123456789", 1, 0, 0},
    {"weights", "\"", 2, 0, MODEL_FILE_CONFIG_WEIGHTS},
    {"whole_qk_norm", "tf", 3, 0, 0},
    {0}};
static const stored_choice MODEL_FILE_PRECISION[] = {
    {"int8", 0},
    {"fast", 3},
    {0}};
static const stored_field MODEL_FILE_TEXT_AMENDMENTS[] = {
    {"added_tokens", "[", 2, 0, 0},
    {"chat_template", "\"", 3, 0, 0},
    {"pipeline", "{", 2, 0, 0},
    {"special_tokens", "{", 2, 0, 0},
    {"tool_template", "\"", 2, 0, 0},
    {0}};
static const stored_field MODEL_FILE_FIELDS[] = {
    {"adapter", "{", 2, MODEL_FILE_ADAPTER, 0},
    {"arithmetic", "-0123456789", 1, 0, 0},
    {"checksum", "\"", 1, 0, 0},
    {"config", "{", 1, MODEL_FILE_CONFIG, 0},
    {"digest", "\"", 1, 0, 0},
    {"export", "\"", 2, 0, 0},
    {"format", "-0123456789", 1, 0, 0},
    {"name", "\"", 1, 0, 0},
    {"precision", "\"", 3, 0, MODEL_FILE_PRECISION},
    {"revision", "\"n", 1, 0, 0},
    {"text_amendments", "{", 2, MODEL_FILE_TEXT_AMENDMENTS, 0},
    {0}};
#define CONFIG_FLAGS(X) \
    X(tied_head) \
    X(qkv_bias) \
    X(out_bias) \
    X(mlp_bias) \
    X(qk_norm) \
    X(output_norms) \
    X(gain_offset) \
    X(scale_embedding) \
    X(layer_norm) \
    X(no_input_norms) \
    X(whole_qk_norm) \
    X(plain_mlp) \
    X(learned_positions) \
    X(softmax_of_all) \
    X(even_embedding) \
    X(fine_embedding) \
    X(conv_bias) \
    X(gated_attention) \
    X(shared_expert) \
    X(value_norm) \
    X(keys_as_values) \
    X(layer_gains)
#define EXCLUSIVE_FIELDS(X) \
    X(experts, mlp_bias) \
    X(experts, plain_mlp) \
    X(whole_qk_norm, qk_norm) \
    X(layer_norm, no_input_norms) \
    X(layer_norm, output_norms) \
    X(experts, own_embedding) \
    X(whole_qk_norm, shared_layers) \
    X(conv_taps, shared_layers)
#define NEED_FINE_INPUTS 1
#define NEED_WIDE_ATTENTION 2
#define NEED_FINE_WEIGHTS 4
#define ALL_NEEDS 7
#define DEFAULT_SETTINGS \
    .max_tokens = 256, .top_p = 1.0, .repetition_penalty = 1.0
#define INTEGER_SETTINGS(X) \
    X(max_tokens, 0u, 2147483647u) \
    X(top_k, 0u, 2147483647u) \
    X(seed, 0u, 18446744073709551615u) \
    X(thinking_budget, 0u, 2147483647u)
/* The bounds of real numbers are their ordinals. */
#define REAL_SETTINGS(X) \
    X(temperature, 0x0, 0x412e848000000000) \
    X(top_p, 0x0, 0x3ff0000000000000) \
    X(min_p, 0x0, 0x3ff0000000000000) \
    X(repetition_penalty, 0x3f847ae147ae147b, 0x4059000000000000) \
    X(presence_penalty, -0x4059000000000000, 0x4059000000000000) \
    X(frequency_penalty, -0x4059000000000000, 0x4059000000000000)
#define BIAS_BOUNDS -0x4059000000000000, 0x4059000000000000
#define CONSTRAINTS(X) \
    X(schema) \
    X(regex) \
    X(grammar)
#define TAGS(X) \
    X(think_start) \
    X(think_end) \
    X(call_start)
/* In the order of the chain. */
#define LATER_SETTINGS(X) \
    X(call_start, text) \
    X(context, integer) \
    X(frequency_penalty, real) \
    X(grammar, text) \
    X(logit_bias, biases) \
    X(presence_penalty, real) \
    X(regex, text) \
    X(schema, text) \
    X(think_end, text) \
    X(think_start, text) \
    X(thinking_budget, integer)
