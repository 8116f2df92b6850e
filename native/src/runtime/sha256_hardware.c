/* x86's SHA instructions, over nothing but SSE2. Hashing is most of the time that opening a model takes. */
#include "hash.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <stdatomic.h>

static bool has_instructions(void) {
    static _Atomic int answer; /* 0 until it is known, since CPUID is slow in a virtual machine */
    if (!answer) {
        unsigned leaf7[4] = {0};
        __get_cpuid_count(7, 0, &leaf7[0], &leaf7[1], &leaf7[2], &leaf7[3]);
        answer = leaf7[1] >> 29 & 1 ? 1 : -1;
    }
    return answer > 0;
}

INLINE __m128i load_big_endian(const uint8_t *at) {
    __m128i halves = _mm_shufflehi_epi16(_mm_shufflelo_epi16(_mm_loadu_si128((const __m128i *)at), 0xB1), 0xB1);
    return _mm_or_si128(_mm_slli_epi16(halves, 8), _mm_srli_epi16(halves, 8));
}

__attribute__((target("sha"))) static void compress(uint32_t state[8], const uint8_t *blocks, size_t count) {
    static const int places[8] = {5, 4, 1, 0, 7, 6, 3, 2}; /* of the state's words, in the instructions' lanes */
    uint32_t lanes[8];
    for (int i = 0; i < 8; i++) lanes[i] = state[places[i]];
    __m128i abef = _mm_loadu_si128((const __m128i *)lanes), cdgh = _mm_loadu_si128((const __m128i *)lanes + 1);
    for (; count; count--, blocks += 64) {
        const __m128i abef_before = abef, cdgh_before = cdgh;
        __m128i schedule[16];
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) {
            if (i < 4) {
                schedule[i] = load_big_endian(blocks + 16 * i);
            } else {
                __m128i seven_back = _mm_srli_si128(schedule[i - 2], 4) | _mm_slli_si128(schedule[i - 1], 12);
                __m128i partial = _mm_add_epi32(_mm_sha256msg1_epu32(schedule[i - 4], schedule[i - 3]), seven_back);
                schedule[i] = _mm_sha256msg2_epu32(partial, schedule[i - 1]);
            }
            __m128i words = _mm_add_epi32(schedule[i], _mm_loadu_si128((const __m128i *)SHA256_ROUNDS + i));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(words, 8));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
    }
    _mm_storeu_si128((__m128i *)lanes, abef);
    _mm_storeu_si128((__m128i *)lanes + 1, cdgh);
    for (int i = 0; i < 8; i++) state[places[i]] = lanes[i];
}

bool sha256_in_hardware(uint32_t state[8], const uint8_t *blocks, size_t count) {
    if (!has_instructions()) return false;
    compress(state, blocks, count);
    return true;
}
#else
bool sha256_in_hardware(uint32_t state[8], const uint8_t *blocks, size_t count) {
    (void)state, (void)blocks, (void)count;
    return false;
}
#endif
