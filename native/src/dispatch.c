/* The list of tiers, their counters, and the messages. */
#include <stdatomic.h>

#include "tier.h"

/* TIER_LIST comes from the build, best first. */
#define TIER(symbol) extern const intattn_tier symbol;
TIER_LIST
#undef TIER
#define TIER(symbol) &symbol,
static const intattn_tier *const TIERS[] = {TIER_LIST};

intattn_status intattn_tier_open(const char *name, const intattn_tier **tier) {
    if (!tier) return INTATTN_BAD_ARGUMENT;
    intattn_status status = INTATTN_UNKNOWN_TIER;
    uint32_t features = intattn_cpu_features();
    for (size_t i = 0; i < sizeof TIERS / sizeof *TIERS; i++) {
        if (name && strcmp(name, TIERS[i]->name)) continue;
        uint32_t lacking = TIERS[i]->features & ~features;
        if (!lacking) {
            *tier = TIERS[i];
            return INTATTN_OK;
        }
        status = INTATTN_TIER_UNSUPPORTED;
    }
    return status;
}

const char *intattn_tier_name(const intattn_tier *tier) { return tier->name; }
uint32_t intattn_tier_flip(const intattn_tier *tier) { return tier->flip; }
int intattn_arithmetic_version(void) { return ARITHMETIC_VERSION; }

intattn_status intattn_counters(const intattn_tier *tier, intattn_site site, int64_t *taken, int64_t *skipped) {
    if (!tier || (unsigned)site >= INTATTN_SITES || !taken || !skipped) return INTATTN_BAD_ARGUMENT;
    *taken = *skipped = 0;
    for (int stripe = 0; stripe < COUNTER_STRIPES; stripe++) {
        *taken += atomic_load(&tier->counters[stripe].rows[site][true]);
        *skipped += atomic_load(&tier->counters[stripe].rows[site][false]);
    }
    return INTATTN_OK;
}

const char *intattn_status_message(intattn_status status) {
    switch (status) {
    case INTATTN_OK: return "no error";
    case INTATTN_BAD_ARGUMENT: return "a pointer is null, or a size, type or setting is outside its limits";
    case INTATTN_BAD_SCALE: return "a scale needs a mantissa in [2^30, 2^31) and an exponent within 4096 of zero";
    case INTATTN_NEGATIVE_WEIGHT: return "p holds a negative weight";
    case INTATTN_BAD_SLOT: return "a slot or page lies outside the store";
    case INTATTN_BAD_MASK: return "attn_mask holds NaN or +inf";
    case INTATTN_QUERY_NOT_FINITE: return "q holds NaN, infinity or a magnitude past 2^256";
    case INTATTN_KEY_NOT_FINITE: return "k holds NaN, infinity or a magnitude past 2^256 in a key that a query sees";
    case INTATTN_VALUE_NOT_FINITE:
        return "v holds NaN, infinity or a magnitude past 2^256 in a value that a query sees";
    case INTATTN_SCORE_OUT_OF_RANGE:
        return "q, k and scale give a row whose best score is past the limit of 2e10 in magnitude";
    case INTATTN_WEIGHT_NOT_FINITE: return "weights hold NaN or infinity";
    case INTATTN_NO_MEMORY: return "out of memory";
    case INTATTN_UNKNOWN_TIER: return "this build has no tier of that name";
    case INTATTN_TIER_UNSUPPORTED: return "this CPU cannot run that tier";
    case INTATTN_CANNOT_READ: return "it is missing, is not a regular file, or cannot be read";
    case INTATTN_WRONG_FORMAT: return "it does not start as an intattn model file, or saved state, should";
    case INTATTN_NOT_EXPORTED: return "this model file lacks the constants that C needs: `intattn export` adds them";
    case INTATTN_NEWER_VERSION: return "it is newer than this release of intattn, so upgrade";
    case INTATTN_TRUNCATED: return "it is truncated";
    case INTATTN_CORRUPTED: return "it is corrupted: a hash, a size or a value is not what its format allows";
    case INTATTN_OTHER_MODEL: return "another model saved this state";
    case INTATTN_BAD_TOKEN: return "a token id is outside the model's vocabulary";
    case INTATTN_BAD_TOKEN_MASK: return "the mask allows no token, or one outside the vocabulary";
    case INTATTN_PAST_CONTEXT: return "the tokens do not fit the model's context, or leave no room for a reply";
    case INTATTN_ALREADY_OVER: return "that feed or reply is over";
    }
    return "unknown status";
}
