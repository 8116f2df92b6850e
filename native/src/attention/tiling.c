/* Cuts an attention call into tiles, and shares them between threads. */
#include "../tier.h"

#define TILE_BYTES (16 << 20) /* a tile of very long rows has fewer of them */
#define MIN_SPLIT_KEYS 256 /* a shorter part costs more in hand-overs than it gains */
#define MIN_SPLIT_ROWS 4 /* fewer would only wait for the same keys */
#define MIN_PARALLEL_WORK 65536 /* multiply-adds */

typedef struct {
    const attention_stages *stages;
    attention_call call;
    int64_t group, tile_rows, stride, tiles, parts;
    bool backwards; /* late queries see the most keys, so they go first and the short tiles even out the threads */
    int64_t whole; /* the tiles that are not split between threads: they come first */
    int64_t *first_tile; /* [spans + 1] */
    tile *workspaces; /* one a worker; or one a tile, where the keys are split */
    row_scratch *scratch; /* one a worker */
} schedule;

/* A fast tile may have more lanes than rows, though never twice as many. */
static void carve_fast_tile(const schedule *s, tile *t, arena *memory, int64_t key_width, int64_t value_width) {
    const intattn_tensor *mask = &s->call.request->mask;
    const int64_t rows = min64(2 * s->tile_rows, MAX_TILE_ROWS), blocks = s->stride / BLOCK;
    const int64_t penalties = mask->data && mask->dtype != INTATTN_BOOL ? s->tile_rows * s->stride : 0;
    t->bands.sight = carve(memory, blocks, sizeof *t->bands.sight);
    t->bands.seen_in_lanes = carve(memory, mask->data ? rows * (blocks + MAX_TILE_ROWS) : 0, sizeof(uint16_t));
    t->bands.summaries = carve(memory, s->stride / BAND * BAND_FIELDS * rows + BLOCK, sizeof *t->bands.summaries);
    t->operands = carve(memory, rows * (key_width + BAND), sizeof *t->operands);
    t->dots = carve(memory, penalties, sizeof(int16_t));
    t->weights = carve(memory, rows * s->stride, sizeof *t->weights);
    t->outputs = carve(memory, s->parts * (rows * value_width + 4 * BLOCK), sizeof *t->outputs);
}

static void carve_plain_tile(const schedule *s, tile *t, arena *memory, int64_t key_width, int64_t value_width) {
    const bool wide = store_is_wide(s->call.store);
    const int64_t rows = s->tile_rows, products = wide ? WIDE_PRODUCTS : s->call.store->ratios ? QUERY_PIECES : 1;
    t->query = carve(memory, rows * key_width, sizeof *t->query);
    t->operands = carve(memory, QUERY_PIECES * rows * key_width, sizeof *t->operands);
    t->dots = carve(memory, products * rows * s->stride, sizeof *t->dots);
    t->weights = carve(memory, (wide ? 2 : 1) * rows * s->stride, sizeof *t->weights);
    t->sums = carve(memory, s->parts * rows * value_width, sizeof *t->sums);
    t->outputs = carve(memory, rows * value_width, sizeof *t->outputs);
}

static const struct {
    void (*carve_tile)(const schedule *s, tile *t, arena *memory, int64_t key_width, int64_t value_width);
    int score_bytes; /* that a tile keeps for each row and key */
    int grain; /* in which it takes keys */
} WORKSPACES[] = {[INTATTN_ARITHMETIC_INT8] = {carve_plain_tile, 6, BLOCK},
                  [INTATTN_ARITHMETIC_WIDE] = {carve_plain_tile, 20, BLOCK},
                  [INTATTN_ARITHMETIC_FAST] = {carve_fast_tile, 2, BAND}};

static void lay_out(schedule *s, arena *memory, int threads) {
    const intattn_store *store = s->call.store;
    int64_t blocks = s->stride / BLOCK, count = s->parts > 1 ? s->tiles : threads;
    int64_t key_width = round_up(store->head_dim, BLOCK), value_width = round_up(store->v_head_dim, BLOCK);
    s->first_tile = carve(memory, s->call.request->span_count + 1, sizeof *s->first_tile);
    s->workspaces = carve(memory, count, sizeof *s->workspaces);
    s->scratch = carve(memory, threads, sizeof *s->scratch);
    for (int64_t i = 0; i < count; i++) {
        tile measuring, *t = memory->base ? &s->workspaces[i] : &measuring;
        t->call = &s->call;
        t->parts = i < s->whole ? 1 : s->parts;
        t->position = carve(memory, blocks, sizeof *t->position);
        t->group = carve(memory, blocks, sizeof *t->group);
        t->seen = carve(memory, s->tile_rows * blocks + MAX_TILE_ROWS, sizeof *t->seen);
        WORKSPACES[arithmetic_of(store)].carve_tile(s, t, memory, key_width, value_width);
    }
    for (int worker = 0; worker < threads; worker++) {
        row_scratch measuring, *own = memory->base ? &s->scratch[worker] : &measuring;
        row_fetcher *fetcher = &own->fetcher; /* a worker that only shares others' tiles plans nothing */
        fetcher->next = fetcher->count = 0;
        fetcher->mask = fetcher->mask_end = 0;
        own->amounts = carve(memory, max64(s->stride, WEIGHED_TOGETHER), sizeof *own->amounts);
        own->logits = carve(memory, s->stride, sizeof *own->logits);
        own->exact_logits = carve(memory, s->call.details.peaks ? s->stride : 0, sizeof *own->exact_logits);
        own->measured = carve(memory, 2 * s->stride, sizeof *own->measured);
        own->lanes = carve(memory, HEAD_SCRATCH_ROWS * max64(key_width, value_width), sizeof *own->lanes);
    }
}

static int64_t tiles_per_head(const schedule *s, const intattn_span *span) {
    return ceil_div(span->queries * s->group, s->tile_rows);
}

static void set_tile_rows(schedule *s, int64_t rows) {
    s->tile_rows = rows;
    s->tiles = 0;
    for (int64_t i = 0; i < s->call.request->span_count; i++)
        s->tiles += s->call.store->kv_heads * tiles_per_head(s, &s->call.request->spans[i]);
}

static int64_t span_of_tile(const schedule *s, int64_t number) {
    int64_t low = 0, high = s->call.request->span_count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (s->first_tile[middle] <= number)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static void begin(const schedule *s, tile *t, int64_t number, int worker) {
    int64_t span = span_of_tile(s, number);
    t->span = &s->call.request->spans[span];
    int64_t per_head = tiles_per_head(s, t->span), within = number - s->first_tile[span];
    t->number = number;
    t->tiles = s->tiles;
    t->kv_head = within / per_head;
    t->first_row = (s->backwards ? per_head - 1 - within % per_head : within % per_head) * s->tile_rows;
    t->tokens_ahead = (s->backwards ? -1 : 1) * ceil_div(s->tile_rows, s->group);
    t->rows = (int)min64(s->tile_rows, t->span->queries * s->group - t->first_row);
    s->stages->begin(t, &s->scratch[worker]);
}

/* All of a whole tile, or the first stage of a split one. */
static void tile_task(void *context, int64_t number, int worker) {
    const schedule *s = context;
    tile *t = &s->workspaces[s->parts > 1 ? number : worker];
    begin(s, t, number, worker);
    if (number >= s->whole) return;
    s->stages->scores(t, 0, &s->scratch[worker]);
    s->stages->weigh(t, 0, t->rows, &s->scratch[worker]);
    s->stages->values(t, 0, &s->scratch[worker]);
    s->stages->finish(t, &s->scratch[worker]);
}

static void scores_task(void *context, int64_t task, int worker) {
    const schedule *s = context;
    s->stages->scores(&s->workspaces[s->whole + task / s->parts], task % s->parts, &s->scratch[worker]);
}

static int64_t weighings_of(const schedule *s) { return s->stages->weighs_rows_apart ? s->tile_rows : 1; }

static void weigh_task(void *context, int64_t task, int worker) {
    const schedule *s = context;
    tile *t = &s->workspaces[s->whole + task / weighings_of(s)];
    int r = (int)(task % weighings_of(s));
    if (r < t->rows) s->stages->weigh(t, r, s->stages->weighs_rows_apart ? r + 1 : t->rows, &s->scratch[worker]);
}

static void values_task(void *context, int64_t task, int worker) {
    const schedule *s = context;
    s->stages->values(&s->workspaces[s->whole + task / s->parts], task % s->parts, &s->scratch[worker]);
}

/* The last tiles are too few to go round: each stage is shared instead, the two products by ranges of keys. */
static void finish_split_tiles(schedule *s, int threads) {
    int64_t split = s->tiles - s->whole;
    parallel_for(threads, split * s->parts, scores_task, s);
    parallel_for(threads, split * weighings_of(s), weigh_task, s);
    parallel_for(threads, split * s->parts, values_task, s);
    for (tile *t = s->workspaces + s->whole; t < s->workspaces + s->tiles; t++) s->stages->finish(t, s->scratch);
}

/* A signed setting, from nats to doublings. */
static scale in_doublings(const double *setting) {
    scale nats = signed_scale(setting);
    if (!nats.mantissa) return nats;
    scale size = scale_mul((scale){(int32_t)magnitude(nats.mantissa), nats.exponent}, LOG2E);
    return (scale){(int32_t)with_sign(size.mantissa, nats.mantissa), size.exponent};
}

/* Sizes the tiles for spans of up to `rows` rows and `keys` keys. Returns how many threads they keep busy. */
static int plan_tiles(schedule *s, int64_t rows, int64_t keys) {
    const intattn_store *store = s->call.store;
    s->stride = round_up(keys, WORKSPACES[arithmetic_of(store)].grain) + 3 * BLOCK;
    int64_t row_bytes = s->stride * WORKSPACES[arithmetic_of(store)].score_bytes;
    set_tile_rows(s, clamp64(TILE_BYTES / row_bytes, 1, min64(rows, MAX_TILE_ROWS)));

    int threads = thread_count(s->call.request->threads);
    int64_t row_work = s->stride * (store->head_dim + store->v_head_dim);
    if (s->tiles * s->tile_rows < MIN_PARALLEL_WORK / row_work) threads = 1;
    /* Threads that take rows hand nothing over, so that comes before splitting the keys. */
    int64_t sharers = ceil_div(threads, s->tiles);
    if (s->tile_rows >= sharers * MIN_SPLIT_ROWS) set_tile_rows(s, ceil_div(s->tile_rows, sharers));
    bool uneven = s->tiles < 2 * threads && s->tiles % threads;
    s->parts = uneven ? clamp64(keys / MIN_SPLIT_KEYS, 1, threads) : 1;
    s->whole = s->parts == 1 ? s->tiles : s->tiles / threads * threads;
    return s->parts == 1 ? (int)min64(threads, s->tiles) : threads;
}

intattn_status run_attention(const intattn_tier *tier, attention_call call) {
    const intattn_request *request = call.request;
    const intattn_span *spans = request->spans;
    _Atomic int status = INTATTN_OK;
    call.status = &status;
    call.score_scale = in_doublings(&request->scale);
    scale cap = in_doublings(&request->softcap);
    call.softcap = cap.mantissa ? cap_in_units(cap, logit_bits(store_is_wide(call.store))) : 0;

    schedule s = {.stages = tier->attention[arithmetic_of(call.store)],
                  .call = call,
                  .group = request->heads / call.store->kv_heads};
    int64_t keys = 0, rows = 0;
    for (int64_t i = 0; i < request->span_count; i++) {
        keys = max64(keys, spans[i].keys);
        rows = max64(rows, spans[i].queries * s.group);
    }
    if (!rows) return INTATTN_OK;
    int threads = plan_tiles(&s, rows, keys);
    s.backwards = threads > 1 && request->right >= 0;

    arena memory = {0};
    lay_out(&s, &memory, threads);
    if (!arena_allocate(&memory)) return INTATTN_NO_MEMORY;
    lay_out(&s, &memory, threads);
    s.first_tile[0] = 0;
    for (int64_t i = 0; i < request->span_count; i++)
        s.first_tile[i + 1] = s.first_tile[i] + call.store->kv_heads * tiles_per_head(&s, &spans[i]);
    if (s.parts == 1) {
        parallel_ranges(threads, s.tiles, tile_task, &s);
    } else {
        parallel_for(threads, s.tiles, tile_task, &s);
        finish_split_tiles(&s, threads);
    }
    release(memory.base);
    return (intattn_status)status;
}
