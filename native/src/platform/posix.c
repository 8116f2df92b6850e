/* Linux, macOS and the BSDs. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "../pool.h"
#include "unix_files.h"

void monitor_init(monitor *m) {
    pthread_mutex_init(&m->lock, NULL);
    pthread_cond_init(&m->condition, NULL);
}

void monitor_destroy(monitor *m) {
    pthread_mutex_destroy(&m->lock);
    pthread_cond_destroy(&m->condition);
}

void monitor_enter(monitor *m) { pthread_mutex_lock(&m->lock); }
void monitor_leave(monitor *m) { pthread_mutex_unlock(&m->lock); }
void monitor_wait(monitor *m) { pthread_cond_wait(&m->condition, &m->lock); }
void monitor_signal(monitor *m) { pthread_cond_signal(&m->condition); }

static void *worker_thread(void *number) {
    run_worker((int)(intptr_t)number);
    return NULL;
}

bool start_worker(int number) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    size_t usual_stack = 0;
    pthread_attr_getstacksize(&attributes, &usual_stack);
    if (usual_stack < WORKER_STACK_BYTES) pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);

    sigset_t all, before;
    sigfillset(&all); /* signals belong to the host's threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, worker_thread, (void *)(intptr_t)number);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

void yield_core(void) { sched_yield(); }

static void register_for_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

void watch_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_for_forks);
}

int64_t now_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

#if defined __x86_64__ && defined __linux__ && !defined INTATTN_EMULATE
static bool amx_is_granted;

static void ask_for_amx(void) {
    const int request_permission = 0x1023, tile_data = 18;
    amx_is_granted = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

/* Linux wants asking. From then on it refuses small signal stacks, so this waits until a model needs the registers. */
bool may_use_amx(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, ask_for_amx);
    return amx_is_granted;
}
#else
bool may_use_amx(void) { return true; }
#endif

void prefer_huge_pages(void *memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
#else
    (void)memory, (void)bytes;
#endif
}
