/* AVX-512 VNNI, and AMX's eight matrix registers of 16 rows by 64 bytes. */
#define HAS_MATRICES
#include "avx512.h"

#define OWNED_TOKENS 160
#define FAR_AHEAD 4096

#ifdef INTATTN_EMULATE
static _Thread_local uint8_t matrices[8][16][64];

static void emulated_copy(void *to, int64_t to_stride, const void *from, int64_t from_stride) {
    for (int r = 0; r < 16; r++) memcpy((char *)to + r * to_stride, (const char *)from + r * from_stride, 64);
}

static void emulated_dot(int sums, int operands, int stored, bool swapped) {
    for (int r = 0; r < 16; r++) {
        __m512i sum = _mm512_loadu_si512(matrices[sums][r]);
        for (int quad = 0; quad < 16; quad++) {
            int32_t word;
            memcpy(&word, matrices[operands][r] + 4 * quad, 4);
            const __m512i left = _mm512_set1_epi32(word), right = _mm512_loadu_si512(matrices[stored][quad]);
            sum = swapped ? _mm512_dpbusd_epi32(sum, left, right) : _mm512_dpbusd_epi32(sum, right, left);
        }
        _mm512_storeu_si512(matrices[sums][r], sum);
    }
}

#define m_begin() (void)0
#define m_end() (void)0
#define m_zero(m) memset(matrices[m], 0, sizeof matrices[m])
#define m_load(m, from) emulated_copy(matrices[m], 64, from, 64)
#define m_store_apart(m, to, stride) emulated_copy(to, stride, matrices[m], 64)
#define m_dot_add(sums, operands, stored) emulated_dot(sums, operands, stored, false)
#define m_dot_add_swapped(sums, left, right) emulated_dot(sums, left, right, true)
#else
/* Not the intrinsics: GCC 12's do not say what memory they read, so it drops the stores before them. */
INLINE void m_begin(void) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

#define M_MEMORY(instruction, at, stride) __asm__ volatile(instruction : : "r"(at), "r"((int64_t)(stride)) : "memory")
#define m_end() __asm__ volatile("tilerelease")
#define m_zero(m) __asm__ volatile("tilezero %tmm" #m)
#define m_load(m, from) M_MEMORY("tileloadd (%0,%1), %%tmm" #m, from, 64)
#define m_store_apart(m, to, stride) M_MEMORY("tilestored %%tmm" #m ", (%0,%1)", to, stride)
/* Each row of signed operands against 16 quads of unsigned codes. The sums wrap. */
#define m_dot_add(sums, operands, stored) __asm__ volatile("tdpbsud %tmm" #stored ", %tmm" #operands ", %tmm" #sums)
/* The same with unsigned rows and signed quads. */
#define m_dot_add_swapped(sums, left, right) __asm__ volatile("tdpbusd %tmm" #right ", %tmm" #left ", %tmm" #sums)
#endif
#define m_store(m, to) m_store_apart(m, to, 64)
