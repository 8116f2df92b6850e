/* The public API answers each bad argument with its error code. Every case changes one thing in a call that works. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <intattn_model.h>

enum { N = 16 };

static const intattn_tier *tier;
static int cases, failures;

static void expect(intattn_status wanted, intattn_status got, int line) {
    cases++;
    if (got == wanted) return;
    failures++;
    fprintf(stderr, "line %d: \"%s\", not \"%s\"\n", line, intattn_status_message(got), intattn_status_message(wanted));
}

#define EXPECT(status, call) expect(INTATTN_##status, call, __LINE__)

static void tiers(void) {
    const intattn_tier *other;
    int64_t taken, skipped;
    EXPECT(OK, intattn_tier_open(NULL, &tier));
    EXPECT(UNKNOWN_TIER, intattn_tier_open("numba", &other));
    EXPECT(BAD_ARGUMENT, intattn_tier_open("scalar", NULL));
    EXPECT(OK, intattn_counters(tier, INTATTN_SITE_SCORE, &taken, &skipped));
    EXPECT(BAD_ARGUMENT, intattn_counters(tier, INTATTN_SITES, &taken, &skipped));
    EXPECT(BAD_ARGUMENT, intattn_counters(NULL, INTATTN_SITE_SCORE, &taken, &skipped));
}

static void row_kernels(void) {
    int8_t codes[N * N] = {1}, narrow[N];
    int32_t p[N] = {0}, negative[N] = {[N - 1] = -1}, out[N];
    int64_t wide[N] = {0}, sums[N];
    intattn_scale unit = {1 << 30, 0}, low = {(1 << 30) - 1, 0}, far = {1 << 30, 4097}, edge = {1 << 30, 4096}, result;
    intattn_rows x = {codes, &unit, INTATTN_INT8}, widest = {wide, &unit, INTATTN_INT64};
    intattn_rows floats = {p, &unit, INTATTN_FLOAT32}, unscaled = {codes, &low, INTATTN_INT8};
    intattn_rows huge = {codes, &edge, INTATTN_INT8};

    EXPECT(OK, intattn_score_rows(tier, 1, N, N, codes, codes, wide, sums));
    EXPECT(BAD_ARGUMENT, intattn_score_rows(NULL, 1, N, N, codes, codes, wide, sums));
    EXPECT(BAD_ARGUMENT, intattn_score_rows(tier, -1, N, N, codes, codes, wide, sums));
    EXPECT(BAD_ARGUMENT, intattn_score_rows(tier, 1, N, 0, codes, codes, wide, sums));
    EXPECT(BAD_ARGUMENT, intattn_score_rows(tier, 1, N, INTATTN_MAX_ROW_WIDTH + 1, codes, codes, wide, sums));
    EXPECT(BAD_ARGUMENT, intattn_score_rows(tier, 1, N, N, codes, codes, NULL, sums));
    EXPECT(OK, intattn_softmax_rows(tier, 1, N, wide, &unit, out, sums));
    EXPECT(BAD_ARGUMENT, intattn_softmax_rows(tier, 1, 0, wide, &unit, out, sums));
    EXPECT(BAD_SCALE, intattn_softmax_rows(tier, 1, N, wide, &low, out, sums));
    EXPECT(BAD_SCALE, intattn_softmax_rows(tier, 1, N, wide, &far, out, sums));
    EXPECT(OK, intattn_prob_v_rows(tier, 1, N, N, p, codes, sums));
    EXPECT(NEGATIVE_WEIGHT, intattn_prob_v_rows(tier, 1, N, N, negative, codes, sums));
    EXPECT(BAD_ARGUMENT, intattn_prob_v_rows(tier, 1, INTATTN_MAX_ROW_KEYS + 1, N, p, codes, sums));
    EXPECT(OK, intattn_requant_rows(tier, 1, N, &widest, narrow, &result));
    EXPECT(BAD_ARGUMENT, intattn_requant_rows(tier, 1, N, &floats, narrow, &result));
    EXPECT(BAD_ARGUMENT, intattn_requant_rows(tier, 1, N, NULL, narrow, &result));
    EXPECT(BAD_SCALE, intattn_requant_rows(tier, 1, N, &unscaled, narrow, &result));
    EXPECT(OK, intattn_rmsnorm_rows(tier, 1, N, &x, &x, unit, out, &result));
    EXPECT(BAD_SCALE, intattn_rmsnorm_rows(tier, 1, N, &x, &x, low, out, &result));
    EXPECT(BAD_ARGUMENT, intattn_rmsnorm_rows(tier, 1, INTATTN_MAX_ROW_WIDTH + 1, &x, &x, unit, out, &result));
    EXPECT(OK, intattn_swiglu_rows(tier, 1, N, &x, &x, out, &result));
    EXPECT(BAD_ARGUMENT, intattn_swiglu_rows(tier, 1, N, &x, &widest, out, &result));
    EXPECT(BAD_SCALE, intattn_swiglu_rows(tier, 1, N, &huge, &huge, out, &result)); /* the result's scale */
    EXPECT(OK, intattn_residual_rows(tier, 1, N, &x, &x, out, &result));
    EXPECT(BAD_ARGUMENT, intattn_residual_rows(tier, 1, N, &x, &x, NULL, &result));
}

/* One head of N tokens, as plain tensors and as one page of a store. */
static struct {
    float q[N * N], k[N * N], v[N * N], y[N * N], mask[N];
    uint8_t codes[2][N * N], residual_codes[2 * N * N];
    int32_t steps[2][N], peaks[N], bounds[2];
    int64_t slots[N], page, ratios[N];
    double sink;
    intattn_span span;
    intattn_request request;
    intattn_operands operands;
    intattn_store store;
    intattn_residuals residuals;
    intattn_page_table table;
} s;

static intattn_tensor tensor(float *data) { return (intattn_tensor){data, INTATTN_FLOAT32, 0, 0, N * sizeof *data}; }

static void reset(void) {
    memset(&s, 0, sizeof s);
    for (int i = 0; i < N * N; i++) s.q[i] = s.k[i] = s.v[i] = 1;
    for (int i = 0; i < N; i++) s.slots[i] = i;
    s.span = (intattn_span){.queries = N, .keys = N};
    s.request = (intattn_request){.q = tensor(s.q), .y = tensor(s.y), .batch = 1, .heads = 1, .queries = N};
    s.request.spans = &s.span;
    s.request.span_count = 1;
    s.request.left = -1;
    s.request.scale = 1;
    s.request.mask = (intattn_tensor){.data = s.mask};
    s.request.mask_keys = N;
    s.request.sinks = &s.sink;
    s.operands = (intattn_operands){.k = tensor(s.k), .v = tensor(s.v), .kv_heads = 1, .keys = N};
    s.operands.head_dim = s.operands.v_head_dim = N;
    s.store = (intattn_store){s.codes[0], s.codes[1], s.steps[0], s.steps[1], NULL, N, 1, N, N, 0};
    s.residuals = (intattn_residuals){s.residual_codes, s.peaks, s.bounds};
    s.table = (intattn_page_table){&s.page, 1, N};
}

static intattn_status write_and_attend(void) {
    intattn_status status = intattn_store_write(tier, &s.store, &s.operands.k, &s.operands.v, s.slots, N, 1);
    return status ? status : intattn_store_attend(tier, &s.store, &s.table, &s.request);
}

static intattn_status write_and_attend_auto(void) {
    intattn_status status =
        intattn_store_write_auto(tier, &s.store, &s.residuals, &s.operands.k, &s.operands.v, s.slots, N, 1);
    return status ? status : intattn_store_attend_auto(tier, &s.store, &s.residuals, &s.table, &s.request);
}

#define AUTO(status, change) reset(), change, EXPECT(status, write_and_attend_auto())
#define PLAIN(status, change) reset(), change, EXPECT(status, intattn_attention(tier, &s.request, &s.operands))
#define PAGED(status, change) reset(), change, EXPECT(status, write_and_attend()), AUTO(status, change)
#define BOTH(status, change) PLAIN(status, change), PAGED(status, change)

static void attention(void) {
    BOTH(OK, s.request.threads = 0);
    BOTH(BAD_ARGUMENT, s.request.threads = INTATTN_MAX_THREADS + 1);
    BOTH(BAD_ARGUMENT, s.request.q.data = NULL);
    BOTH(BAD_ARGUMENT, s.request.y.dtype = INTATTN_INT32);
    BOTH(BAD_ARGUMENT, s.operands.k.dtype = INTATTN_INT8);
    BOTH(BAD_ARGUMENT, s.request.mask.dtype = INTATTN_FLOAT16);
    BOTH(BAD_ARGUMENT, s.request.spans = NULL);
    BOTH(BAD_ARGUMENT, s.request.left = -2);
    BOTH(BAD_ARGUMENT, s.request.scale = NAN);
    BOTH(BAD_ARGUMENT, s.request.softcap = -1);
    BOTH(BAD_ARGUMENT, s.sink = INFINITY);
    BOTH(BAD_ARGUMENT, s.span.batch = 1);
    BOTH(BAD_ARGUMENT, s.span.first_query = 1);
    BOTH(BAD_ARGUMENT, s.span.offset = INT64_MAX);
    BOTH(BAD_MASK, s.mask[0] = NAN);
    BOTH(QUERY_NOT_FINITE, s.q[3] = NAN);
    BOTH(KEY_NOT_FINITE, s.k[3] = INFINITY);
    BOTH(VALUE_NOT_FINITE, s.v[3] = NAN);
    BOTH(SCORE_OUT_OF_RANGE, s.request.scale = 1e15);
    PLAIN(BAD_ARGUMENT, s.span.keys = N + 1);
    PLAIN(BAD_ARGUMENT, s.operands.kv_heads = 0);
    PLAIN(BAD_ARGUMENT, s.operands.kv_heads = 2);
    PLAIN(BAD_ARGUMENT, s.operands.head_dim = INTATTN_MAX_HEAD_DIM + 1);
    PLAIN(BAD_ARGUMENT, s.operands.precision = (intattn_precision)6);
    PLAIN(OK, s.operands.precision = INTATTN_PRECISION_FAST);
    PLAIN(OK, s.operands.precision = INTATTN_PRECISION_CAREFUL);
    PLAIN(BAD_ARGUMENT, s.operands.score_kind = INTATTN_SCORES_RAW);
    PAGED(BAD_ARGUMENT, s.store.slots = N + 1);
    PAGED(BAD_ARGUMENT, s.store.ratios = s.ratios);
    PAGED(BAD_ARGUMENT, s.table.page_size = N + 8);
    PAGED(BAD_SLOT, s.slots[2] = N);
    PAGED(BAD_SLOT, s.page = 1);
    PAGED(BAD_SLOT, s.span.keys = N + 1);
    AUTO(BAD_ARGUMENT, s.residuals.codes = NULL);
    AUTO(BAD_ARGUMENT, s.residuals.peaks = NULL);
    AUTO(BAD_ARGUMENT, s.residuals.bounds = NULL);
    AUTO(BAD_ARGUMENT, s.store.wide = 1);
    AUTO(BAD_ARGUMENT, s.store.wide = 3);
    AUTO(OK, s.store.wide = INTATTN_ARITHMETIC_FAST);
    EXPECT(BAD_ARGUMENT, intattn_attention(tier, NULL, &s.operands));
    EXPECT(BAD_ARGUMENT, intattn_store_attend(tier, &s.store, NULL, &s.request));
}

/* tests/native has those that need a model. */
static void models(void) {
    intattn_model *model;
    intattn_sequence *sequence;
    intattn_sampler *sampler;
    const intattn_settings settings = intattn_default_settings(NULL);
    const char other[64] = "not a model", *bytes;
    const int32_t *logits;
    int32_t token = 0;
    size_t size;
    int done;
    EXPECT(CANNOT_READ, intattn_model_open("/no such file", NULL, &model));
    EXPECT(BAD_ARGUMENT, intattn_model_open(NULL, NULL, &model));
    EXPECT(BAD_ARGUMENT, intattn_model_open("/no such file", NULL, NULL));
    EXPECT(WRONG_FORMAT, intattn_model_open_memory(other, sizeof other, NULL, &model));
    EXPECT(TRUNCATED, intattn_model_open_memory(other, 0, NULL, &model));
    EXPECT(BAD_ARGUMENT, intattn_model_open_memory(NULL, sizeof other, NULL, &model));
    EXPECT(BAD_ARGUMENT, intattn_model_open_memory(other, 1, &(intattn_model_options){.threads = -1}, &model));
    EXPECT(UNKNOWN_TIER, intattn_model_open_memory(other, 1, &(intattn_model_options){.tier = "numba"}, &model));
    EXPECT(BAD_ARGUMENT, intattn_model_open_reader(NULL, NULL, 1, NULL, &model));
    EXPECT(BAD_ARGUMENT, intattn_token_bytes(model, 0, 0, &bytes, &size));
    EXPECT(BAD_ARGUMENT, intattn_sequence_new(model, 0, &sequence));
    EXPECT(BAD_ARGUMENT, intattn_sequence_restore(model, other, sizeof other, &sequence));
    EXPECT(BAD_ARGUMENT, intattn_sequence_feed(sequence, &token, 1));
    EXPECT(BAD_ARGUMENT, intattn_sequence_feed_all_logits(sequence, &token, 1, &token));
    EXPECT(BAD_ARGUMENT, intattn_sequence_step(sequence, 1, 1, &done));
    EXPECT(BAD_ARGUMENT, intattn_sequence_rewind(sequence, 0));
    EXPECT(BAD_ARGUMENT, intattn_sequence_logits(sequence, &logits));
    EXPECT(BAD_ARGUMENT, intattn_sequence_save(sequence, &size, sizeof size));
    EXPECT(BAD_ARGUMENT, intattn_sampler_new(model, &settings, &token, 1, &sampler));
    EXPECT(BAD_ARGUMENT, intattn_sampler_next(sampler, &token, NULL, &token));
    intattn_sampler_free(sampler);
    intattn_sequence_free(sequence);
    intattn_model_close(model);
}

int main(void) {
    tiers();
    row_kernels();
    attention();
    models();
    printf("%d calls\n", cases);
    return failures > 0;
}
