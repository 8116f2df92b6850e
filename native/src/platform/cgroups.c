/* The cores that affinity and CPU quotas leave to this process, and their caches. Only Linux has these files. */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "platform.h"

#define QUOTA_LIFETIME 1000000000 /* nanoseconds: reading the quotas costs more than a small call */

typedef enum { CGROUP_V1, CGROUP_V2 } cgroup_version;

/* The part of a cgroup hierarchy from `top` down, which appears at `folder`. */
typedef struct {
    cgroup_version version;
    char *top, *folder;
} cgroup_mount;

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return NULL;
    return fopen(path, "re");
}

/* A file's first or second number. Where it is missing, or "max", this gives 0. */
static long long read_number(const char *folder, const char *name, int index) {
    FILE *file = open_in(folder, name);
    if (!file) return 0;
    long long numbers[2];
    int count = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
    fclose(file);
    return index < count ? numbers[index] : 0;
}

static int64_t cores_of_group(const char *folder, cgroup_version version) {
    bool v2 = version == CGROUP_V2;
    int64_t quota = v2 ? read_number(folder, "cpu.max", 0) : read_number(folder, "cpu.cfs_quota_us", 0);
    if (quota <= 0) return INTATTN_MAX_THREADS;
    int64_t period = v2 ? read_number(folder, "cpu.max", 1) : read_number(folder, "cpu.cfs_period_us", 0);
    return period > 0 ? ceil_div(quota, period) : INTATTN_MAX_THREADS;
}

/* Whether a list with commas names the CPU controller. It takes the list apart. */
static bool lists_cpu(char *list) {
    while (list) {
        if (!strcmp(strsep(&list, ","), "cpu")) return true;
    }
    return false;
}

/* This process's group in the hierarchy that holds CPU quotas, or null. The caller frees it. */
static char *own_group(const char *root, cgroup_version version) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file) return NULL;
    char *line = NULL, *group = NULL;
    size_t room = 0;
    while (!group && getline(&line, &room, file) > 0) {
        char *rest = line; /* number:controllers:group */
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (!rest) continue;
        bool wanted = version == CGROUP_V2 ? !*controllers : lists_cpu(controllers);
        if (wanted) group = strdup(strsep(&rest, "\n"));
    }
    free(line);
    fclose(file);
    return group;
}

/* mountinfo writes white space and backslashes in octal, as \040. */
static char *unescape(char *path) {
    char *out = path;
    for (const char *in = path; *in; in++, out++) {
        unsigned code;
        int digits = 0;
        bool escaped = *in == '\\' && sscanf(in + 1, "%3o%n", &code, &digits) == 1;
        *out = escaped ? (char)code : *in;
        in += digits;
    }
    *out = '\0';
    return path;
}

/* Takes apart "id parent device top folder ... - type source options". False unless it may hold CPU quotas. */
static bool parse_mount(char *line, cgroup_mount *mount) {
    char *tail = strstr(line, " - ");
    if (!tail) return false;
    tail += strlen(" - ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    char *options = strsep(&tail, "\n");
    if (!strcmp(type, "cgroup2"))
        mount->version = CGROUP_V2;
    else if (!strcmp(type, "cgroup") && lists_cpu(options))
        mount->version = CGROUP_V1;
    else
        return false;

    for (int field = 0; field < 3; field++) strsep(&line, " ");
    char *top = strsep(&line, " ");
    char *folder = strsep(&line, " ");
    if (!folder) return false;
    mount->top = unescape(top);
    mount->folder = unescape(folder);
    return true;
}

/* The rest of a group's path after `top`, or null if it lies elsewhere. */
static char *path_below(char *group, const char *top) {
    size_t length = strcmp(top, "/") ? strlen(top) : 0;
    if (strncmp(group, top, length)) return NULL;
    char *rest = group + length;
    bool whole_name = *rest == '/' || *rest == '\0';
    bool climbs_out = !strcmp(rest, "/..") || !strncmp(rest, "/../", 4);
    return whole_name && !climbs_out ? rest : NULL;
}

/* A quota binds every group below it, so this climbs from the process's own as far as the mount shows. */
static int64_t cores_in_mount(const char *root, const cgroup_mount *mount) {
    int64_t cores = INTATTN_MAX_THREADS;
    char *group = own_group(root, mount->version);
    char *path = group ? path_below(group, mount->top) : NULL;
    while (path) {
        char folder[PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s%s%s", root, mount->folder, path) < (int)sizeof folder)
            cores = min64(cores, cores_of_group(folder, mount->version));
        char *last_slash = strrchr(path, '/');
        if (!last_slash) break;
        *last_slash = '\0';
    }
    free(group);
    return cores;
}

int intattn_quota_cores(const char *root) {
    FILE *file = open_in(root, "proc/self/mountinfo");
    if (!file) return INTATTN_MAX_THREADS;
    int64_t cores = INTATTN_MAX_THREADS;
    char *line = NULL;
    size_t room = 0;
    while (getline(&line, &room, file) > 0) {
        cgroup_mount mount;
        if (parse_mount(line, &mount)) cores = min64(cores, cores_in_mount(root, &mount));
    }
    free(line);
    fclose(file);
    return (int)cores;
}

/* Threads that find it stale together all read it again, which does no harm. */
static struct {
    _Atomic int cores;
    _Atomic int64_t expiry;
} last_quota;

static void forget_quota(void) { last_quota.expiry = 0; }
static void register_for_forks(void) { pthread_atfork(NULL, NULL, forget_quota); }

static int recent_quota_cores(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int64_t now = now_nanoseconds();
    if (now >= last_quota.expiry) {
        pthread_once(&once, register_for_forks);
        last_quota.cores = intattn_quota_cores("");
        last_quota.expiry = now + QUOTA_LIFETIME;
    }
    return last_quota.cores;
}

/* One system call, so it is asked every time. */
static int64_t affinity_cores(void) {
#ifdef __linux__
    cpu_set_t affinity[8]; /* room for 8,192 CPUs, the most that Linux is built for */
    if (!sched_getaffinity(0, sizeof affinity, affinity)) return CPU_COUNT_S(sizeof affinity, affinity);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

int intattn_default_threads(void) { return (int)clamp64(affinity_cores(), 1, recent_quota_cores()); }

int64_t intattn_second_cache_bytes(const char *root) {
    for (int index = 0; index < 4; index++) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu0/cache/index%d", root, index);
        int64_t kibibytes = read_number(folder, "level", 0) == 2 ? read_number(folder, "size", 0) : 0;
        if (kibibytes > 0) return min64(kibibytes, 1 << 20) << 10;
    }
    return USUAL_SECOND_CACHE;
}
