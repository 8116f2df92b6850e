/* Two sequences decode side by side from one store, whose pages they take as they grow. paged.py prints the same. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <intattn.h>

enum { HEADS = 4, KV_HEADS = 2, DIM = 64, SEQUENCES = 2, STEPS = 40, PAGE_SIZE = 16, PAGES_EACH = 3 };
enum { SLOTS = SEQUENCES * PAGES_EACH * PAGE_SIZE };

static void check(intattn_status status) {
    if (status == INTATTN_OK) return;
    fprintf(stderr, "intattn: %s\n", intattn_status_message(status));
    exit(1);
}

/* [SEQUENCES, heads, DIM]: each sequence's newest token. */
static intattn_tensor tensor(float *data, int heads) {
    return (intattn_tensor){data, INTATTN_FLOAT32, 0, DIM * sizeof *data, heads * DIM * sizeof *data};
}

static intattn_tensor filled(float *data, int heads) {
    static uint32_t state;
    for (int i = 0; i < SEQUENCES * heads * DIM; i++) {
        state = state * 1664525 + 1013904223;
        data[i] = ((int)(state >> 24) - 128) / 64.0f;
    }
    return tensor(data, heads);
}

int main(void) {
    const intattn_tier *tier;
    check(intattn_tier_open(NULL, &tier));

    static uint8_t keys[KV_HEADS * SLOTS * DIM], values[KV_HEADS * SLOTS * DIM], residual_codes[2 * sizeof keys];
    static int32_t key_steps[KV_HEADS * SLOTS], value_steps[KV_HEADS * SLOTS];
    static int32_t peaks[KV_HEADS * SLOTS], bounds[2 * KV_HEADS];
    const intattn_store store = {keys, values, key_steps, value_steps, NULL, SLOTS, KV_HEADS, DIM, DIM, 0};
    const intattn_residuals residuals = {residual_codes, peaks, bounds};
    int64_t pages[SEQUENCES * PAGES_EACH] = {0}, pages_taken = 0;
    const intattn_page_table table = {pages, SEQUENCES * PAGES_EACH, PAGE_SIZE};

    uint64_t digest = 0xCBF29CE484222325; /* FNV-1a */
    for (int step = 0; step < STEPS; step++) {
        int64_t slots[SEQUENCES];
        intattn_span spans[SEQUENCES];
        for (int s = 0; s < SEQUENCES; s++) {
            int64_t *page = &pages[s * PAGES_EACH + step / PAGE_SIZE];
            if (step % PAGE_SIZE == 0) *page = pages_taken++;
            slots[s] = *page * PAGE_SIZE + step % PAGE_SIZE;
            spans[s] = (intattn_span){
                .first_query = s, .queries = 1, .keys = step + 1, .offset = step, .first_page = s * PAGES_EACH};
        }
        float q[SEQUENCES * HEADS * DIM], k[SEQUENCES * KV_HEADS * DIM], v[SEQUENCES * KV_HEADS * DIM];
        float y[SEQUENCES * HEADS * DIM];
        const intattn_tensor new_keys = filled(k, KV_HEADS), new_values = filled(v, KV_HEADS);
        check(intattn_store_write_auto(tier, &store, &residuals, &new_keys, &new_values, slots, SEQUENCES, 0));

        intattn_request request = {.q = filled(q, HEADS), .y = tensor(y, HEADS), .left = -1, .scale = 0.125};
        request.batch = 1;
        request.heads = HEADS;
        request.queries = request.span_count = SEQUENCES;
        request.spans = spans;
        check(intattn_store_attend_auto(tier, &store, &residuals, &table, &request));
        for (size_t i = 0; i < sizeof y; i++) digest = (digest ^ ((const uint8_t *)y)[i]) * 0x100000001B3;
    }
    printf("digest %016" PRIx64 "\n", digest);
    return 0;
}
