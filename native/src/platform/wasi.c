/* WebAssembly, on one thread: no worker starts, so the caller does every task and nothing waits. */
#include <time.h>

#include "unix_files.h"

void monitor_init(monitor *m) { (void)m; }
void monitor_destroy(monitor *m) { (void)m; }
void monitor_enter(monitor *m) { (void)m; }
void monitor_leave(monitor *m) { (void)m; }
void monitor_wait(monitor *m) { (void)m; }
void monitor_signal(monitor *m) { (void)m; }

bool start_worker(int number) {
    (void)number;
    return false;
}

void yield_core(void) {}
void watch_forks(void) {}

int64_t now_nanoseconds(void) {
    struct timespec now = {0}; /* a host may have no clock */
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

bool may_use_amx(void) { return false; }
void prefer_huge_pages(void *memory, int64_t bytes) { (void)memory, (void)bytes; }
int intattn_default_threads(void) { return 1; }

int intattn_quota_cores(const char *root) {
    (void)root;
    return 1;
}

int64_t intattn_second_cache_bytes(const char *root) {
    (void)root;
    return USUAL_SECOND_CACHE;
}
