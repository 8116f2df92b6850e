/* Windows 8 and later. */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <windows.h>

#include "../pool.h"

void monitor_init(monitor *m) {
    InitializeSRWLock((SRWLOCK *)&m->lock);
    InitializeConditionVariable((CONDITION_VARIABLE *)&m->condition);
}

void monitor_destroy(monitor *m) { (void)m; }
void monitor_enter(monitor *m) { AcquireSRWLockExclusive((SRWLOCK *)&m->lock); }
void monitor_leave(monitor *m) { ReleaseSRWLockExclusive((SRWLOCK *)&m->lock); }
void monitor_signal(monitor *m) { WakeConditionVariable((CONDITION_VARIABLE *)&m->condition); }

void monitor_wait(monitor *m) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)&m->condition, (SRWLOCK *)&m->lock, INFINITE, 0);
}

static DWORD WINAPI worker_thread(void *number) {
    run_worker((int)(intptr_t)number);
    return 0;
}

bool start_worker(int number) {
    HANDLE thread = CreateThread(NULL, WORKER_STACK_BYTES, worker_thread, (void *)(intptr_t)number,
                                 STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread && CloseHandle(thread);
}

void yield_core(void) { SwitchToThread(); }
void watch_forks(void) {}

int64_t now_nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    int64_t seconds = ticks.QuadPart / rate.QuadPart, rest = ticks.QuadPart % rate.QuadPart;
    return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

/* Where XCR0 offers the registers, Windows makes room for them on first use. */
bool may_use_amx(void) { return true; }

void *allocate(int64_t bytes) {
    return fits_address_space(bytes) ? _aligned_malloc((size_t)max64(bytes, 1), 64) : NULL;
}

void release(void *memory) { _aligned_free(memory); }

/* Large pages take a privilege that accounts seldom have. */
void prefer_huge_pages(void *memory, int64_t bytes) { (void)memory, (void)bytes; }

FILE *open_binary(const char *path, int64_t *size) {
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    wchar_t *wide_path = length ? calloc(length, sizeof *wide_path) : NULL;
    if (!wide_path) return NULL;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide_path, length);
    FILE *file = _wfopen(wide_path, L"rbN");
    free(wide_path);
    struct _stat64 facts;
    if (file && !_fstat64(_fileno(file), &facts) && S_ISREG(facts.st_mode)) {
        *size = facts.st_size;
        return file;
    }
    if (file) fclose(file);
    return NULL;
}

bool read_at(FILE *file, int64_t offset, void *buffer, size_t count) {
    return !_fseeki64(file, offset, SEEK_SET) && fread(buffer, 1, count, file) == count;
}

/* A container's limit is its job's hard cap, in hundredths of a percent of the whole machine. */
int intattn_quota_cores(const char *root) {
    (void)root;
    const DWORD capped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION limit = {0};
    QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &limit, sizeof limit, NULL);
    if ((limit.ControlFlags & capped) != capped) return INTATTN_MAX_THREADS;
    int64_t cores = ceil_div((int64_t)limit.CpuRate * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), 10000);
    return (int)clamp64(cores, 1, INTATTN_MAX_THREADS);
}

int intattn_default_threads(void) {
    DWORD_PTR own = 0, all;
    GetProcessAffinityMask(GetCurrentProcess(), &own, &all); /* it stays 0 for a process in several groups of 64 */
    int64_t cores = own ? (DWORD)__builtin_popcountll(own) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    return (int)clamp64(cores, 1, intattn_quota_cores(""));
}

int64_t intattn_second_cache_bytes(const char *root) {
    (void)root;
    DWORD bytes = 0;
    GetLogicalProcessorInformation(NULL, &bytes);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = malloc(bytes);
    size_t count = parts && GetLogicalProcessorInformation(parts, &bytes) ? bytes / sizeof *parts : 0;
    int64_t size = 0;
    for (size_t i = 0; i < count && !size; i++) {
        if (parts[i].Relationship == RelationCache && parts[i].Cache.Level == 2) size = parts[i].Cache.Size;
    }
    free(parts);
    return size ? size : USUAL_SECOND_CACHE;
}
