/* For test builds: the AVX-512 and VNNI intrinsics through SIMDe, on a CPU that lacks them. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* Those that SIMDe 0.7 does not have, from their two halves. */
#define EMULATE_BY_HALVES(name, half)                                                                                  \
    static inline simde__m512i name(simde__m512i a, simde__m512i b) {                                                  \
        simde__m256i x[2], y[2];                                                                                       \
        memcpy(x, &a, 64);                                                                                             \
        memcpy(y, &b, 64);                                                                                             \
        for (int i = 0; i < 2; i++) x[i] = half(x[i], y[i]);                                                           \
        return simde_mm512_loadu_si512(x);                                                                             \
    }
EMULATE_BY_HALVES(emulated_srav_epi32, simde_mm256_srav_epi32)
EMULATE_BY_HALVES(emulated_mulhi_epu16, simde_mm256_mulhi_epu16)
EMULATE_BY_HALVES(emulated_mulhrs_epi16, simde_mm256_mulhrs_epi16)

static inline simde__m512i emulated_cvtepi8_epi32(simde__m128i a) {
    simde__m256i halves[2] = {simde_mm256_cvtepi8_epi32(a), simde_mm256_cvtepi8_epi32(simde_mm_srli_si128(a, 8))};
    return simde_mm512_loadu_si512(halves);
}

static inline simde__m512i emulated_lzcnt_epi32(simde__m512i a) {
    uint32_t lanes[16];
    memcpy(lanes, &a, 64);
    for (int i = 0; i < 16; i++) lanes[i] = 32 - bit_length(lanes[i]);
    return simde_mm512_loadu_si512(lanes);
}

static inline simde__m512i emulated_mask_shuffle_epi32(simde__m512i rest, int mask, simde__m512i a, int order) {
    uint32_t from[16], lanes[16];
    memcpy(from, &a, 64);
    memcpy(lanes, &rest, 64);
    for (int i = 0; i < 16; i++) lanes[i] = mask >> i & 1 ? from[(i & 12) | (order >> 2 * (i & 3) & 3)] : lanes[i];
    return simde_mm512_loadu_si512(lanes);
}

#undef _mm512_lzcnt_epi32
#undef _mm512_mulhrs_epi16
#undef _mm512_mask_sub_epi16
#undef _mm512_cmpgt_epi16_mask
#undef _mm512_mask_shuffle_epi32
#undef _mm512_madd_epi16 /* its alias in SIMDe 0.7 takes the wrong arguments */
#undef _mm512_srav_epi32
#undef _mm512_mulhi_epu16
#undef _mm512_cvtepi8_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm256_dpbusd_avx_epi32
#define _mm512_lzcnt_epi32 emulated_lzcnt_epi32
#define _mm512_mask_shuffle_epi32 emulated_mask_shuffle_epi32
#define __mmask16 simde__mmask16
#define __mmask32 simde__mmask32
#define _mm512_cmpgt_epi16_mask(a, b) simde_mm512_movepi16_mask(simde_mm512_subs_epi16(b, a))
#define _mm512_mulhrs_epi16 emulated_mulhrs_epi16
#define _mm512_mask_sub_epi16(rest, mask, a, b) simde_mm512_mask_mov_epi16(rest, mask, simde_mm512_sub_epi16(a, b))
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_srav_epi32 emulated_srav_epi32
#define _mm512_mulhi_epu16 emulated_mulhi_epu16
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
