/* What the checks' programs share, on every system. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <fcntl.h>
#include <malloc.h>
#define free_aligned _aligned_free
#else
#define free_aligned free
#endif

static inline void require(int condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "%s\n", failure);
    exit(1);
}

static inline void use_binary_streams(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
}

static inline void *allocate_aligned(size_t size, size_t alignment) {
#ifdef _WIN32
    return _aligned_malloc(size, alignment);
#else
    void *data;
    return posix_memalign(&data, alignment, size) ? NULL : data;
#endif
}
