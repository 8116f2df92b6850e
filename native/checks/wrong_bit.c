/* Stands before the library and flips one bit of its logits. The digest must notice, or the legs prove nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include <intattn_internal.h>

intattn_status intattn_logits(const intattn_tier *tier, const intattn_network *network, const intattn_hidden *hidden,
                              int32_t *logits, int32_t threads, int64_t *nanoseconds) {
    __typeof__(intattn_logits) *real = dlsym(RTLD_NEXT, "intattn_logits");
    intattn_status status = real(tier, network, hidden, logits, threads, nanoseconds);
    logits[0] ^= 1;
    return status;
}
