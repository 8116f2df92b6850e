/* What the CPU and the operating system let us run. */
#include <stdatomic.h>

#include "pool.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined __aarch64__ && defined __linux__
#include <sys/auxv.h>
#endif

static bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

/* CPUID says what the silicon has; XCR0 says which registers the system saves. Both must agree. */
uint32_t intattn_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t leaf7_ecx, uint32_t leaf7_edx,
                              uint32_t leaf7_1_eax, uint64_t xcr0) {
    const uint32_t osxsave_and_avx = 3u << 27, f_dq_cd_bw_vl = 3u << 16 | 1u << 28 | 3u << 30;
    bool avx2 = has_all(leaf1_ecx, osxsave_and_avx) && has_all(xcr0, 0x6) && has_all(leaf7_ebx, 1u << 5);
    bool avx512 = avx2 && has_all(xcr0, 0xE6) && has_all(leaf7_ebx, f_dq_cd_bw_vl);
    uint32_t features = INTATTN_CPU_SSE2;
    if (avx2) features |= INTATTN_CPU_AVX2;
    if (avx2 && has_all(leaf7_1_eax, 1u << 4)) features |= INTATTN_CPU_AVXVNNI;
    if (avx512) features |= INTATTN_CPU_AVX512;
    if (avx512 && has_all(leaf7_ecx, 1u << 11)) features |= INTATTN_CPU_AVX512VNNI;
    const bool int8_matrices = has_all(leaf7_edx, 3u << 24) && has_all(xcr0, 3u << 17);
    if (features & INTATTN_CPU_AVX512VNNI && int8_matrices) features |= INTATTN_CPU_AMX;
    return features;
}

uint32_t intattn_cpu_features(void) {
#ifdef __x86_64__
    unsigned leaf1[4] = {0}, leaf7[4] = {0}, leaf7_1[4] = {0}, low = 0, high = 0;
    __get_cpuid(1, &leaf1[0], &leaf1[1], &leaf1[2], &leaf1[3]);
    __get_cpuid_count(7, 0, &leaf7[0], &leaf7[1], &leaf7[2], &leaf7[3]);
    if (leaf7[0] >= 1) __get_cpuid_count(7, 1, &leaf7_1[0], &leaf7_1[1], &leaf7_1[2], &leaf7_1[3]);
    if (leaf1[2] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    uint32_t features =
        intattn_x86_features(leaf1[2], leaf7[1], leaf7[2], leaf7[3], leaf7_1[0], (uint64_t)high << 32 | low);
#ifdef INTATTN_EMULATE
    if (features & INTATTN_CPU_AVX2)
        features |= INTATTN_CPU_AVXVNNI | INTATTN_CPU_AVX512 | INTATTN_CPU_AVX512VNNI | INTATTN_CPU_AMX;
#endif
    return features;
#elif defined __aarch64__ && defined __linux__
    return INTATTN_CPU_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? INTATTN_CPU_DOTPROD : 0);
#elif defined __aarch64__ && defined __APPLE__
    return INTATTN_CPU_NEON | INTATTN_CPU_DOTPROD;
#elif defined __aarch64__
    return INTATTN_CPU_NEON;
#elif defined __wasm__
    return INTATTN_CPU_SIMD128; /* an engine without it refuses the whole module */
#else
    return 0;
#endif
}

int64_t second_cache_bytes(void) {
    static _Atomic int64_t known;
    if (!known) known = intattn_second_cache_bytes("");
    return known;
}
