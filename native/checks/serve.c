/* Runs calls into a build of the library for remote.py, which describes the messages. Each buffer gets an allocation
 * of its own exact size, so that a sanitizer sees an access past its end. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_BYTES = 64, ARGUMENTS = 10 };

/* Every argument of the API is an integer, a pointer or a pair of int32. Linux on x86-64 and on AArch64 passes each
 * as one 64-bit word and ignores spare ones, so this type serves for all of the functions. */
typedef int64_t any_function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

typedef struct {
    char *data;
    int64_t size;
} buffer;

static void require(int condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "serve: %s\n", failure);
    exit(1);
}

static void receive(void *data, size_t size) { require(fread(data, 1, size, stdin) == size, "a message ends early"); }
static void reply(const void *data, size_t size) { require(fwrite(data, 1, size, stdout) == size, "cannot reply"); }

static int64_t receive_word(void) {
    int64_t word;
    receive(&word, sizeof word);
    return word;
}

static buffer receive_buffer(void) {
    int64_t size = receive_word(), alignment = receive_word();
    void *data;
    require(!posix_memalign(&data, alignment, size), "out of memory");
    receive(data, size);
    return (buffer){data, size};
}

static void serve(any_function *function) {
    int64_t returns_text = receive_word(), count = receive_word();
    buffer *buffers = calloc(count, sizeof *buffers);
    require(buffers != NULL, "out of memory");
    for (int64_t i = 0; i < count; i++) buffers[i] = receive_buffer();
    for (int64_t links = receive_word(); links > 0; links--) {
        int64_t holder = receive_word(), at = receive_word(), target = receive_word(), offset = receive_word();
        char *address = buffers[target].data + offset;
        memcpy(buffers[holder].data + at, &address, sizeof address);
    }
    int64_t a[ARGUMENTS];
    memcpy(a, buffers[0].data, sizeof a);
    int64_t result = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    const char *text = returns_text ? (const char *)(intptr_t)result : NULL;
    if (text) result = (int64_t)strlen(text);
    reply(&result, sizeof result);
    if (text) reply(text, result);
    for (int64_t i = 0; i < count; i++) {
        reply(buffers[i].data, buffers[i].size);
        free(buffers[i].data);
    }
    free(buffers);
    fflush(stdout);
}

int main(int argc, char **argv) {
    require(argc == 2, "usage: serve LIBRARY");
    void *library = dlopen(argv[1], RTLD_NOW);
    require(library != NULL, dlerror());
    for (char name[NAME_BYTES + 1] = {0}; fread(name, NAME_BYTES, 1, stdin);) {
        any_function *function = (any_function *)dlsym(library, name);
        require(function != NULL, "the library lacks a function");
        serve(function);
    }
    return 0;
}
