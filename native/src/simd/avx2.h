/* AVX2, and with TIER_VNNI its VEX-encoded dot products. */
#ifdef INTATTN_EMULATE
#include "emulate.h"
#else
#include <immintrin.h>
#define VECTOR_REGISTER "+x"
#define v_load_some(p, count) ((vi32)_mm256_maskload_epi32(p, X(v_iota() < (count))))
#define v_store_some(p, v, count) _mm256_maskstore_epi32(p, X(v_iota() < (count)), X(v))
#endif

#define LANES 8
#ifdef TIER_VNNI
#define TILE_ROWS 6
#else
#define TILE_ROWS 4 /* products need registers too, and six rows would spill */
#endif
#define TILE_VECTORS 2
#define CODE_FLIP 0x80808080u

#define X(a) ((__m256i)(a))
#define v_min(a, b) ((vi32)_mm256_min_epi32(X(a), X(b)))
#define v_max(a, b) ((vi32)_mm256_max_epi32(X(a), X(b)))
#define v_abs(a) ((vu32)_mm256_abs_epi32(X(a)))
#define v_with_sign(size, sign) ((vi32)_mm256_sign_epi32(X(size), X(sign)))
#define v_mul_even(a, b) ((vu64)_mm256_mul_epu32(X(a), X(b)))
#define v_mul_even_signed(a, b) ((vu64)_mm256_mul_epi32(X(a), X(b)))
#define v_high_halves(even, odd) ((vu32)_mm256_blend_epi32(_mm256_shuffle_epi32(X(even), 0xF5), X(odd), 0xAA))
#define v_butterfly(v, distance) (v_swap(v, distance) + v_with_sign(v, ((v_iota() & (distance)) != 0) | 1))
#define v_leading_zeros(a) ((vi32)leading_zeros(X(a)))
#define v_join_quads(q) ((vi32)_mm256_inserti128_si256(_mm256_castsi128_si256((__m128i)(q)[0]), (__m128i)(q)[1], 1))
#define v_quad_of(v, i) ((four_words)((i) ? _mm256_extracti128_si256(X(v), 1) : _mm256_castsi256_si128(X(v))))
#define v_shift_left(a, count) ((vu32)_mm256_sllv_epi32(X(a), X(count)))
#define v_interleave(even, odd) ((vu32)_mm256_blend_epi32(X(even), X((odd) << 32), 0xAA))
#define v_shift_right(a, count) ((vu32)_mm256_srlv_epi32(X(a), X(count)))
#define v_shift_right_signed(a, count) ((vi32)_mm256_srav_epi32(X(a), X(count)))
#define v_madd(a, b) ((vi32)_mm256_madd_epi16(X(a), X(b)))
#define v_mul_high16(a, b) ((vu16)_mm256_mulhi_epu16(X(a), X(b)))
#define v_look_up(table, index)                                                                                        \
    ((vu16)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(table))), X(index)))
#define v_look_up_or_zero v_look_up
#define v_pack16(a, b) ((vu16)_mm256_permute4x64_epi64(_mm256_packs_epi32(X(a), X(b)), 0xD8))
#define v_low_halves(low, high) ((vu32)_mm256_blend_epi16(X(low), X((high) << 16), 0xAA))
#define v_fields_below(top, floats) ((vi32)_mm256_subs_epu8(X(top), X((floats) >> 23)))
#define v_sign_bits(a) ((uint32_t)_mm256_movemask_ps(_mm256_castsi256_ps(X(a))))
#define v_load_bytes(p) ((vi32)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(p))))

#define v_narrow(a, b) ((vi16)_mm256_packs_epi32(X(a), X(b)))
#define v_zip(low, high, which)                                                                                        \
    ((vi32)((which) ? _mm256_unpackhi_epi16(X(low), X(high)) : _mm256_unpacklo_epi16(X(low), X(high))))
#define v_max16(a, b) ((vi16)_mm256_max_epi16(X(a), X(b)))
#define v_min16(a, b) ((vi16)_mm256_min_epi16(X(a), X(b)))
#define v_adds16(a, b) ((vi16)_mm256_adds_epi16(X(a), X(b)))
#define v_mul_round16(a, b) ((vi16)_mm256_mulhrs_epi16(X(a), X(b)))
#define v_abs16(a) ((vi16)_mm256_abs_epi16(X(a)))
#define v_with_sign16(size, sign) ((vi16)_mm256_sign_epi16(X(size), X(sign)))
#define v_join_halves(low, high) ((vi16)_mm256_blend_epi16(X(low), X(high), 0xAA))

/* The least that any nibble gives. A byte whose top bit is set looks up 0, which is right. */
INLINE __m256i leading_zeros(__m256i a) {
    const __m128i by_high_nibble = _mm_setr_epi8(32, 3, 2, 2, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0);
    const __m128i by_low_nibble = _mm_setr_epi8(32, 7, 6, 6, 5, 5, 5, 5, 4, 4, 4, 4, 4, 4, 4, 4);
    __m256i high_nibbles = _mm256_and_si256(_mm256_srli_epi32(a, 4), _mm256_set1_epi8(15));
    __m256i in_byte = _mm256_min_epu8(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(by_high_nibble), high_nibbles),
                                      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(by_low_nibble), a));
    __m256i in_lane = _mm256_add_epi8(in_byte, _mm256_set1_epi32(8 << 16 | 16 << 8 | 24));
    __m256i in_half = _mm256_min_epu8(in_lane, _mm256_srli_epi16(in_lane, 8));
    return _mm256_min_epu8(in_half, _mm256_srli_epi32(in_half, 16));
}

#ifdef TIER_VNNI
#define v_madd_add(sum, a, b) ((vi32)_mm256_dpwssd_avx_epi32(X(sum), X(a), X(b)))
#define v_dot4_add(sum, stored, operand) ((vi32)_mm256_dpbusd_avx_epi32(X(sum), X(stored), X(operand)))
#else
#define v_madd_bytes(stored, operand) ((vu16)_mm256_maddubs_epi16(X(stored), X(operand)))
#endif
