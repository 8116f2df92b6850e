/* The linker puts this before the library, to flip one bit of its logits. The digest must notice, or the legs prove
 * nothing. */
#include <intattn_internal.h>

__typeof__(intattn_logits) __real_intattn_logits;

intattn_status __wrap_intattn_logits(const intattn_tier *tier, const intattn_network *network,
                                     const intattn_hidden *hidden, int32_t *logits, int32_t threads,
                                     int64_t *nanoseconds) {
    intattn_status status = __real_intattn_logits(tier, network, hidden, logits, threads, nanoseconds);
    logits[0] ^= 1;
    return status;
}
