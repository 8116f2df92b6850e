/* Attention and the row kernels from C. embed.py does the same through Python, and prints the same digest. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <intattn.h>

enum { HEADS = 4, KV_HEADS = 2, TOKENS = 40, DIM = 64 };

static uint64_t digest = 0xCBF29CE484222325; /* FNV-1a */

static void absorb(const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001B3;
}

static int8_t next_code(void) {
    static uint32_t state;
    state = state * 1664525 + 1013904223;
    return (int8_t)((int)(state >> 24) - 128);
}

static void check(intattn_status status) {
    if (status == INTATTN_OK) return;
    fprintf(stderr, "intattn: %s\n", intattn_status_message(status));
    exit(1);
}

/* One batch entry of [heads, TOKENS, DIM]. */
static intattn_tensor tensor(float *data) {
    return (intattn_tensor){data, INTATTN_FLOAT32, 0, TOKENS * DIM * sizeof *data, DIM * sizeof *data};
}

static intattn_tensor filled(float *data, int heads) {
    for (int i = 0; i < heads * TOKENS * DIM; i++) data[i] = next_code() / 64.0f;
    return tensor(data);
}

static void causal_attention(const intattn_tier *tier) {
    static float q[HEADS * TOKENS * DIM], k[KV_HEADS * TOKENS * DIM], v[KV_HEADS * TOKENS * DIM];
    static float y[HEADS * TOKENS * DIM];
    intattn_span span = {.queries = TOKENS, .keys = TOKENS};
    intattn_request request = {.batch = 1, .heads = HEADS, .queries = TOKENS, .spans = &span, .span_count = 1};
    request.q = filled(q, HEADS);
    request.y = tensor(y);
    request.left = -1;
    request.right = 0;
    request.scale = 0.125;
    intattn_operands operands = {.kv_heads = KV_HEADS, .keys = TOKENS, .head_dim = DIM, .v_head_dim = DIM};
    operands.k = filled(k, KV_HEADS);
    operands.v = filled(v, KV_HEADS);
    check(intattn_attention(tier, &request, &operands));
    absorb(y, sizeof y);
}

/* One query through all five sites. */
static void row_kernels(const intattn_tier *tier) {
    int8_t q[DIM], keys[TOKENS * DIM], values[TOKENS * DIM], codes[DIM];
    int64_t ratios[DIM], scores[TOKENS], sum, mixed[DIM];
    int32_t weights[TOKENS], normed[DIM], gated[DIM], joined[DIM];
    for (int d = 0; d < DIM; d++) {
        q[d] = next_code();
        ratios[d] = (1ll << 31) - d * 1000003;
    }
    for (int i = 0; i < TOKENS * DIM; i++) keys[i] = next_code();
    for (int i = 0; i < TOKENS * DIM; i++) values[i] = next_code();

    intattn_scale unit = {1 << 30, -45}, gain_unit = {1 << 30, -36}, scales[4]; /* 2^-15 and 2^-6 */
    check(intattn_score_rows(tier, 1, TOKENS, DIM, q, keys, ratios, scores));
    check(intattn_softmax_rows(tier, 1, TOKENS, scores, &unit, weights, &sum));
    check(intattn_prob_v_rows(tier, 1, TOKENS, DIM, weights, values, mixed));
    check(intattn_requant_rows(tier, 1, DIM, &(intattn_rows){mixed, &unit, INTATTN_INT64}, codes, &scales[0]));

    intattn_rows x = {codes, &scales[0], INTATTN_INT8}, gain = {q, &gain_unit, INTATTN_INT8};
    intattn_rows gate = {normed, &scales[1], INTATTN_INT32}, branch = {gated, &scales[2], INTATTN_INT32};
    check(intattn_rmsnorm_rows(tier, 1, DIM, &x, &gain, (intattn_scale){0, 0}, normed, &scales[1]));
    check(intattn_swiglu_rows(tier, 1, DIM, &gate, &gain, gated, &scales[2]));
    check(intattn_residual_rows(tier, 1, DIM, &x, &branch, joined, &scales[3]));
    absorb(scores, sizeof scores);
    absorb(weights, sizeof weights);
    absorb(mixed, sizeof mixed);
    absorb(joined, sizeof joined);
    absorb(&scales[3], sizeof *scales);
}

int main(int argc, char **argv) {
    const intattn_tier *tier;
    check(intattn_tier_open(argc > 1 ? argv[1] : NULL, &tier));
    causal_attention(tier);
    row_kernels(tier);
    printf("digest %016" PRIx64 "\n", digest);
    return 0;
}
