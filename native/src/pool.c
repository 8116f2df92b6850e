#include "pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#define SPIN_NANOSECONDS 50000
#define TASK_BITS 48
#define HUGE_PAGE (2 << 20)

typedef struct {
    monitor bed;
    atomic_bool asleep;
} sleeper;

/* The next task of a worker's own range. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
} cursor;

static struct {
    /* threads << TASK_BITS | unclaimed tasks. One word, so a claim cannot belong to an earlier region, and while a
     * claim is held the region's other fields stand still. */
    _Alignas(64) _Atomic uint64_t unclaimed;
    _Atomic int64_t unfinished;
    task_function *function;
    void *context;
    int64_t tasks;
    int ranges; /* 0 if tasks go out in order */
    cursor cursors[INTATTN_MAX_THREADS];
    _Alignas(64) atomic_bool busy;
    int started; /* workers 1 to this one exist */
    sleeper sleepers[INTATTN_MAX_THREADS];
} pool;

static _Thread_local int worker_number;

int current_worker(void) { return worker_number; }

bool arena_allocate(arena *measured) {
    measured->base = allocate(measured->used + 64);
    measured->used = 0;
    return measured->base != NULL;
}

/* calloc leaves large blocks untouched, so they cost nothing until they are used. */
void *arena_allocate_zeroed(arena *measured) {
    const int64_t bytes = measured->used, alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : 64;
    char *block = fits_address_space(bytes + alignment) ? calloc((size_t)(bytes + alignment), 1) : NULL;
    if (!block) return NULL;
    *measured = (arena){.base = block + (-(uintptr_t)block & (uintptr_t)(alignment - 1))};
    if (alignment == HUGE_PAGE) prefer_huge_pages(measured->base, bytes);
    return block;
}

/* Yielding now and then hands the core to a thread with work, where there are more threads than cores. */
static void relax(unsigned spins) {
    if (spins % 128 == 127) yield_core();
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("yield");
#endif
}

static int64_t tasks_left(uint64_t state) { return (int64_t)(state & ((1ull << TASK_BITS) - 1)); }
static bool offers_work(uint64_t state, int worker) { return tasks_left(state) && worker < (int)(state >> TASK_BITS); }

/* From the worker's own range, else from the next that has one left. Its claim means that some range does. */
static int64_t take_from_ranges(int worker) {
    for (int range = worker;; range = (range + 1) % pool.ranges) {
        int64_t task = atomic_fetch_add(&pool.cursors[range].next, 1);
        if (task < pool.tasks * (range + 1) / pool.ranges) return task;
    }
}

static void drain(int worker) {
    uint64_t state = atomic_load(&pool.unclaimed);
    while (offers_work(state, worker)) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &state, state - 1)) continue;
        int64_t task = pool.ranges ? take_from_ranges(worker) : pool.tasks - tasks_left(state);
        pool.function(pool.context, task, worker);
        atomic_fetch_sub(&pool.unfinished, 1);
        state = atomic_load(&pool.unclaimed);
    }
}

static void await_work(int worker) {
    int64_t deadline = now_nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % 32 || now_nanoseconds() < deadline; spins++) {
        if (offers_work(atomic_load(&pool.unclaimed), worker)) return;
        relax(spins);
    }
    sleeper *self = &pool.sleepers[worker];
    monitor_enter(&self->bed);
    atomic_store(&self->asleep, true);
    /* Once woken it spins again, even if that region is over: the next one is near. */
    while (atomic_load(&self->asleep) && !offers_work(atomic_load(&pool.unclaimed), worker)) monitor_wait(&self->bed);
    atomic_store(&self->asleep, false);
    monitor_leave(&self->bed);
}

void run_worker(int number) {
    worker_number = number;
    for (;;) {
        drain(number);
        await_work(number);
    }
}

void forget_workers(void) {
    atomic_store(&pool.unclaimed, 0);
    atomic_store(&pool.busy, false);
    pool.started = 0;
}

/* If the system refuses a thread, the others do its share. */
static void start_workers(int count) {
    for (; pool.started < count; pool.started++) {
        sleeper *next = &pool.sleepers[pool.started + 1];
        monitor_init(&next->bed);
        atomic_store(&next->asleep, false);
        if (!start_worker(pool.started + 1)) break;
    }
}

static void wake(sleeper *worker) {
    if (!atomic_load(&worker->asleep)) return;
    monitor_enter(&worker->bed);
    atomic_store(&worker->asleep, false);
    monitor_leave(&worker->bed);
    monitor_signal(&worker->bed);
}

static void run_region(int threads, int64_t tasks, task_function *function, void *context, bool ranged) {
    watch_forks();
    threads = (int)min64(threads, tasks);
    /* A second caller works alone instead of waiting for the pool. */
    if (threads <= 1 || atomic_exchange(&pool.busy, true)) {
        for (int64_t task = 0; task < tasks; task++) function(context, task, 0);
        return;
    }
    if (pool.started < threads - 1) start_workers(threads - 1);
    pool.function = function;
    pool.context = context;
    pool.tasks = tasks;
    pool.ranges = ranged ? threads : 0;
    for (int range = 0; range < pool.ranges; range++)
        atomic_store_explicit(&pool.cursors[range].next, tasks * range / threads, memory_order_relaxed);
    atomic_store(&pool.unfinished, tasks);
    atomic_store(&pool.unclaimed, (uint64_t)threads << TASK_BITS | (uint64_t)tasks);
    for (int worker = 1; worker < threads && worker <= pool.started; worker++) wake(&pool.sleepers[worker]);
    drain(0);
    for (unsigned spins = 0; atomic_load(&pool.unfinished); spins++) relax(spins);
    atomic_store(&pool.busy, false);
}

void parallel_for(int threads, int64_t tasks, task_function *function, void *context) {
    run_region(threads, tasks, function, context, false);
}

void parallel_ranges(int threads, int64_t tasks, task_function *function, void *context) {
    run_region(threads, tasks, function, context, true);
}
