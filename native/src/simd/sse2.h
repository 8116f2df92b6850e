#include <emmintrin.h>

#define LANES 4
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define CODE_FLIP 0x80808080u
#define VECTOR_REGISTER "+x"

#define X(a) ((__m128i)(a))
#define v_mul_even(a, b) ((vu64)_mm_mul_epu32(X(a), X(b)))
#define v_madd(a, b) ((vi32)_mm_madd_epi16(X(a), X(b)))
#define v_mul_high16(a, b) ((vu16)_mm_mulhi_epu16(X(a), X(b)))
#define v_pack16(a, b) ((vu16)_mm_packs_epi32(X(a), X(b)))
#define v_sign_bits(a) ((uint32_t)_mm_movemask_ps((__m128)(a)))

#define v_narrow(a, b) ((vi16)_mm_packs_epi32(X(a), X(b)))
#define v_zip(low, high, which)                                                                                        \
    ((vi32)((which) ? _mm_unpackhi_epi16(X(low), X(high)) : _mm_unpacklo_epi16(X(low), X(high))))
#define v_max16(a, b) ((vi16)_mm_max_epi16(X(a), X(b)))
#define v_min16(a, b) ((vi16)_mm_min_epi16(X(a), X(b)))
#define v_adds16(a, b) ((vi16)_mm_adds_epi16(X(a), X(b)))
#define v_mul_round16(a, b) ((vi16)sse2_mul_round16(X(a), X(b)))

INLINE __m128i sse2_mul_round16(__m128i a, __m128i b) {
    __m128i high = _mm_mulhi_epi16(a, b), low = _mm_srli_epi16(_mm_mullo_epi16(a, b), 14);
    return _mm_add_epi16(_mm_add_epi16(high, high), _mm_avg_epu16(low, _mm_setzero_si128()));
}
