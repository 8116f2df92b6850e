/* Worker threads, and scratch memory. */
#pragma once
#include <stddef.h>

#include "platform/platform.h"

typedef void task_function(void *context, int64_t task, int worker);

/* Runs every task once, and returns when all are done. Workers are numbered below `threads`; the caller is 0. */
void parallel_for(int threads, int64_t tasks, task_function *function, void *context);
/* The same, but each worker starts on its own equal range of the tasks. Regions that number their tasks alike then find
 * their data in the cache of the core that wrote it. */
void parallel_ranges(int threads, int64_t tasks, task_function *function, void *context);
int current_worker(void);
int64_t second_cache_bytes(void);

/* For the platform layer to call. */
void run_worker(int number);
void forget_workers(void);

INLINE int thread_count(int32_t threads) { return threads > 0 ? threads : intattn_default_threads(); }

/* Carves cache-line-aligned pieces from one allocation: lay them out once with no base to measure, then again. */
typedef struct {
    char *base;
    int64_t used;
} arena;

INLINE void *carve(arena *from, int64_t count, size_t size) {
    int64_t at = from->used;
    from->used += round_up(count * (int64_t)size, 64);
    return from->base ? from->base + at : NULL;
}

/* Allocates what has been measured, and starts over. The caller releases `base`. */
bool arena_allocate(arena *measured);
/* The same, for zeroed memory that lasts. Returns what to `free`, or null. */
void *arena_allocate_zeroed(arena *measured);
