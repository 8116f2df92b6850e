/* What a sequence keeps of its tokens. Windows and states forget, so going back may mean going back to a snapshot. */
#include <stdlib.h>

#include "sequence.h"

#define LEAST_ROOM 256
#define STATE_SPACING                                                                                                  \
    16 /* the fewest tokens between snapshots of a state; those of windows are MAX_FREE_REWIND apart */

INLINE int64_t whole_ring(const intattn_model *model) {
    return round_up(model->window + BAND + MAX_FREE_REWIND + longest_pass(model), BAND);
}

/* ---- Room ---- */

static int64_t slot_bytes(const intattn_store *store) { return round_up(store->head_dim, BLOCK) * planes_of(store); }

static void copy_store(const intattn_store *to, const intattn_store *from, int64_t slots) {
    for (int64_t i = 0; slots && i < 2 * from->kv_heads; i++) {
        const head_codes old = codes_of(from, i / 2, i % 2), new = codes_of(to, i / 2, i % 2);
        memcpy(new.codes, old.codes, (size_t)(slots * slot_bytes(from)));
        memcpy(new.steps, old.steps, (size_t)slots * sizeof *old.steps);
    }
}

/* Those of the layers with a window, or of the others. Once the arena has memory, they move there. */
static void carve_stores(arena *memory, intattn_sequence *s, bool have_windows, int64_t slots) {
    for (int64_t i = 0; i < s->network.layer_count; i++) {
        intattn_store store = s->stores[i];
        if ((s->layers[i].window >= 0) != have_windows || !store.kv_heads) continue;
        store.slots = slots;
        store.keys = carve(memory, store.kv_heads * slots * slot_bytes(&store), 1);
        store.values = carve(memory, store.kv_heads * slots * slot_bytes(&store), 1);
        store.key_steps = carve(memory, store.kv_heads * slots, sizeof *store.key_steps);
        store.value_steps = carve(memory, store.kv_heads * slots, sizeof *store.value_steps);
        if (!memory->base) continue;
        copy_store(&store, &s->stores[i], min64(round_up(s->recent.done, BLOCK), s->stores[i].slots));
        s->stores[i] = store;
    }
}

static void carve_caches(arena *memory, intattn_sequence *s, int64_t room) {
    const int64_t ring = s->model->window < 0 ? 0 : min64(room, whole_ring(s->model));
    int32_t *state = carve(memory, s->model->state_words, sizeof *state);
    carve_stores(memory, s, true, ring);
    const int64_t recent_bytes = memory->used;
    carve_stores(memory, s, false, room);
    int32_t *tokens = carve(memory, room, sizeof *tokens);
    if (!memory->base) return;
    if (s->memory) {
        memcpy(state, s->recent.memory, (size_t)s->model->state_words * sizeof *state);
        memcpy(tokens, s->tokens, (size_t)s->length * sizeof *tokens);
    }
    s->recent.memory = state, s->recent_bytes = recent_bytes;
    s->tokens = tokens, s->room = room, s->ring = ring;
}

intattn_status grow_caches(intattn_sequence *s, int64_t tokens) {
    if (tokens <= s->room) return INTATTN_OK;
    const int64_t ample = min64(max64(s->room + s->room / 2, LEAST_ROOM), longest_sequence(s->model));
    const int64_t room = round_up(max64(tokens, ample), BLOCK);
    arena memory = {0};
    carve_caches(&memory, s, room);
    void *block = arena_allocate_zeroed(&memory);
    if (!block) return INTATTN_NO_MEMORY;
    carve_caches(&memory, s, room);
    free(s->memory);
    s->memory = block;
    return INTATTN_OK;
}

void free_caches(intattn_sequence *s) {
    for (int i = 0; i < SNAPSHOTS; i++) free(s->snapshots[i].memory);
    free(s->memory);
}

void place_pass(intattn_sequence *s, running_pass *pass, int64_t start, int64_t *pages) {
    static const int64_t only_page = 0;
    const int64_t count = pass->hidden.tokens, end = start + count, first = window_start(s->model, start);
    const int64_t page_count = s->ring ? ceil_div(end - first, BLOCK) : 0;
    for (int64_t i = 0; i < page_count; i++) pages[i] = (first / BLOCK + i) % (s->ring / BLOCK);
    if (s->ring) s->recent.oldest = max64(s->recent.oldest, end - s->ring);
    pass->spans[0] = (intattn_span){.queries = count, .keys = end, .offset = start};
    pass->spans[1] = (intattn_span){.queries = count, .keys = end - first, .offset = start - first};
    pass->segment = (intattn_segment){count, s->recent.memory, s->recent.memory};
    pass->placement.span_count = 1;
    pass->placement.groups[0] = (intattn_cache_group){&pass->spans[0], {&only_page, 1, s->room}};
    pass->placement.groups[1] = (intattn_cache_group){&pass->spans[1], {pages, page_count, BLOCK}};
    pass->placement.segments = &pass->segment;
}

/* ---- Going back ---- */

static bool can_resume(const intattn_model *model, recent_caches caches, int64_t tokens) {
    if (model->state_words) return tokens == caches.done;
    return tokens <= caches.done && caches.oldest <= window_start(model, tokens);
}

bool caches_serve(const intattn_sequence *s, int64_t tokens) {
    return !s->is_spoilt && can_resume(s->model, s->recent, tokens);
}

static void take_snapshot_back(intattn_sequence *s, int64_t tokens) {
    s->is_spoilt = false;
    for (int i = s->snapshot_count - 1; i >= 0; i--) {
        const recent_caches snapshot = s->snapshots[i];
        if (!can_resume(s->model, snapshot, min64(tokens, snapshot.done))) continue;
        memcpy(s->recent.memory, snapshot.memory, (size_t)s->recent_bytes);
        s->recent.done = snapshot.done, s->recent.oldest = snapshot.oldest;
        return;
    }
    memset(s->recent.memory, 0, (size_t)s->model->state_words * sizeof(int32_t));
    s->recent.done = s->recent.oldest = 0;
}

void fall_back(intattn_sequence *s, int64_t tokens) {
    if (!caches_serve(s, min64(tokens, s->recent.done))) take_snapshot_back(s, tokens);
    s->recent.done = min64(tokens, s->recent.done);
    while (s->snapshot_count && s->snapshots[s->snapshot_count - 1].done > s->recent.done) s->snapshot_count--;
}

/* The one that saves the fewest tokens for its age. So those that stay lie ever further apart. */
static int least_useful(const intattn_sequence *s) {
    int worst = 0;
    int64_t worst_saved = 0, worst_age = 0;
    for (int i = 0; i < s->snapshot_count; i++) {
        const int64_t saved = s->snapshots[i].done - (i ? s->snapshots[i - 1].done : 0);
        const int64_t age = s->recent.done - s->snapshots[i].done;
        if (!i || saved * worst_age < worst_saved * age) worst = i, worst_saved = saved, worst_age = age;
    }
    return worst;
}

/* A ring that can still grow has lost nothing yet, and its layout is not final. */
void keep_snapshot(intattn_sequence *s) {
    const bool has_state = s->model->state_words;
    const int64_t newest = s->snapshot_count ? s->snapshots[s->snapshot_count - 1].done : 0;
    if (!has_state && s->ring != whole_ring(s->model)) return;
    if (s->recent.done - newest < (has_state ? STATE_SPACING : MAX_FREE_REWIND)) return;
    if (s->snapshot_count == SNAPSHOTS) {
        const int worst = least_useful(s);
        void *memory = s->snapshots[worst].memory;
        memmove(s->snapshots + worst, s->snapshots + worst + 1, (SNAPSHOTS - 1 - worst) * sizeof *s->snapshots);
        s->snapshots[--s->snapshot_count].memory = memory;
    }
    recent_caches *snapshot = &s->snapshots[s->snapshot_count];
    if (!snapshot->memory && !(snapshot->memory = malloc((size_t)s->recent_bytes))) return;
    memcpy(snapshot->memory, s->recent.memory, (size_t)s->recent_bytes);
    snapshot->done = s->recent.done, snapshot->oldest = s->recent.oldest;
    s->snapshot_count++;
}
