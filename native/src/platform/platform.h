/* All that the library asks of an operating system. A build takes posix.c with cgroups.c, or windows.c, or wasi.c. */
#pragma once
#include <stdio.h>

#include "../fixed.h"

/* A lock, with a condition to wait on. */
#if defined _WIN32 || defined __wasi__
typedef struct {
    void *lock, *condition;
} monitor;
#else
#include <pthread.h>
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} monitor;
#endif

void monitor_init(monitor *m);
void monitor_destroy(monitor *m);
void monitor_enter(monitor *m);
void monitor_leave(monitor *m);
void monitor_wait(monitor *m);
void monitor_signal(monitor *m);

#define WORKER_STACK_BYTES (1 << 20) /* at least; musl would give an eighth of it */

/* Runs `run_worker(number)` on a thread that lasts as long as the process. False if the system refuses. */
bool start_worker(int number);
void yield_core(void);
/* From now on, a forked child calls `forget_workers`. */
void watch_forks(void);

int64_t now_nanoseconds(void);
bool may_use_amx(void);

/* Starts on a cache line. Null without room, as where `bytes` is past the address space. */
void *allocate(int64_t bytes);
void release(void *memory);
void prefer_huge_pages(void *memory, int64_t bytes);

/* The path is UTF-8 on Windows too. Null unless it names a regular file that can be read. */
FILE *open_binary(const char *path, int64_t *size);
bool read_at(FILE *file, int64_t offset, void *buffer, size_t count);

#define USUAL_SECOND_CACHE (512 << 10)

INLINE bool fits_address_space(int64_t bytes) { return bytes >= 0 && (uint64_t)bytes <= SIZE_MAX; }
