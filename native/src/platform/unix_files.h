/* Memory and files, which WASI offers just as POSIX does. */
#include <stdlib.h>
#include <sys/stat.h>

#include "platform.h"

void *allocate(int64_t bytes) {
    void *memory;
    return fits_address_space(bytes) && !posix_memalign(&memory, 64, (size_t)max64(bytes, 1)) ? memory : NULL;
}

void release(void *memory) { free(memory); }

FILE *open_binary(const char *path, int64_t *size) {
    struct stat facts;
    if (stat(path, &facts) || !S_ISREG(facts.st_mode)) return NULL; /* opening a pipe would wait for its writer */
    *size = facts.st_size;
    return fopen(path, "rbe");
}

bool read_at(FILE *file, int64_t offset, void *buffer, size_t count) {
    return !fseeko(file, offset, SEEK_SET) && fread(buffer, 1, count, file) == count;
}
