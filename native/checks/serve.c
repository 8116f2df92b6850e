/* Runs calls into a build of the library for remote.py, which describes the messages. Each buffer gets an allocation
 * of its own exact size, so that a sanitizer sees an access past its end. */
#include <string.h>

#include <intattn_internal.h>

#include "portable.h"

enum { NAME_BYTES = 64 };

/* Each argument starts a 64-bit word. All of these systems are little-endian. */
#define ARGUMENT(type, index) (*(const type *)(words + 8 * index))
typedef int64_t any_call(const char *words);

#include <calls.h> /* which remote.py writes: an any_call for each function, and CALLS, which names them */

typedef struct {
    char *data;
    int64_t size;
} buffer;

static void receive(void *data, size_t size) { require(fread(data, 1, size, stdin) == size, "a message ends early"); }
static void reply(const void *data, size_t size) { require(fwrite(data, 1, size, stdout) == size, "cannot reply"); }

static int64_t receive_word(void) {
    int64_t word;
    receive(&word, sizeof word);
    return word;
}

static buffer receive_buffer(void) {
    int64_t size = receive_word(), alignment = receive_word();
    void *data = allocate_aligned(size, alignment);
    require(data || !size, "out of memory");
    receive(data, size);
    return (buffer){data, size};
}

static void serve(any_call *call) {
    int64_t returns_text = receive_word(), count = receive_word();
    buffer *buffers = calloc(count, sizeof *buffers);
    require(buffers != NULL, "out of memory");
    for (int64_t i = 0; i < count; i++) buffers[i] = receive_buffer();
    for (int64_t links = receive_word(); links > 0; links--) {
        int64_t holder = receive_word(), at = receive_word(), target = receive_word(), offset = receive_word();
        char *address = buffers[target].data + offset;
        memcpy(buffers[holder].data + at, &address, sizeof address);
    }
    int64_t result = call(buffers[0].data);
    const char *text = returns_text ? (const char *)(intptr_t)result : NULL;
    if (text) result = (int64_t)strlen(text);
    reply(&result, sizeof result);
    if (text) reply(text, result);
    for (int64_t i = 0; i < count; i++) {
        reply(buffers[i].data, buffers[i].size);
        free_aligned(buffers[i].data);
    }
    free(buffers);
    fflush(stdout);
}

int main(void) {
    use_binary_streams();
    reply(&(int64_t){sizeof(void *)}, 8);
    fflush(stdout);
    for (char name[NAME_BYTES + 1] = {0}; fread(name, NAME_BYTES, 1, stdin);) {
        size_t i = 0;
        while (strcmp(CALLS[i].name, name)) require(++i < sizeof CALLS / sizeof *CALLS, "the library lacks a function");
        serve(CALLS[i].call);
    }
    return 0;
}
