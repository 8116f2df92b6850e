/* AVX-512 F, CD, BW, DQ and VL, and with TIER_VNNI its dot products. */
#ifdef INTATTN_EMULATE
#include "emulate.h"
#else
#include <immintrin.h>
#define VECTOR_REGISTER "+v"
#define v_load_some(p, count) ((vi32)_mm512_maskz_loadu_epi32((__mmask16)((1 << (count)) - 1), p))
#define v_store_some(p, v, count) _mm512_mask_storeu_epi32(p, (__mmask16)((1 << (count)) - 1), X(v))
#endif

#define LANES 16
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define CODE_FLIP 0x80808080u

#define X(a) ((__m512i)(a))
#define v_min(a, b) ((vi32)_mm512_min_epi32(X(a), X(b)))
#define v_max(a, b) ((vi32)_mm512_max_epi32(X(a), X(b)))
#define v_abs(a) ((vu32)_mm512_abs_epi32(X(a)))
#define v_mul_even(a, b) ((vu64)_mm512_mul_epu32(X(a), X(b)))
#define v_mul_even_signed(a, b) ((vu64)_mm512_mul_epi32(X(a), X(b)))
#define v_high_halves(even, odd) ((vu32)_mm512_mask_shuffle_epi32(X(odd), 0x5555, X(even), 0xF5))
#define v_join_quads(q) ((vi32)joined_quads((__m128i)(q)[0], (__m128i)(q)[1], (__m128i)(q)[2], (__m128i)(q)[3]))
#define v_quad_of(v, i) ((four_words)quad_of(X(v), i))
#define v_shift_left(a, count) ((vu32)_mm512_sllv_epi32(X(a), X(count)))
#define v_shift_right(a, count) ((vu32)_mm512_srlv_epi32(X(a), X(count)))
#define v_shift_right_signed(a, count) ((vi32)_mm512_srav_epi32(X(a), X(count)))
#define v_madd(a, b) ((vi32)_mm512_madd_epi16(X(a), X(b)))
#define v_mul_high16(a, b) ((vu16)_mm512_mulhi_epu16(X(a), X(b)))
#define v_with_sign(size, sign) ((vi32)masked_negation(_mm512_movepi32_mask(X(sign)), X(size)))
#define v_butterfly(v, distance) ((vi32)masked_butterfly(X(v), X(v_swap(v, distance)), distance))
#define v_leading_zeros(a) ((vi32)_mm512_lzcnt_epi32(X(a)))
#define v_look_up(table, index)                                                                                        \
    ((vu16)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(table))), X(index)))
#define v_look_up_or_zero v_look_up
#define v_look_up_words(table, index)                                                                                  \
    ((vu16)_mm512_permutexvar_epi16(X(index), _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)(table)))))
#define v_interleave(even, odd) ((vu32)_mm512_mask_shuffle_epi32(X(even), 0xAAAA, X(odd), 0xA0))
#define v_pack16(a, b)                                                                                                 \
    ((vu16)_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), _mm512_packs_epi32(X(a), X(b))))
#define v_fields_below(top, floats) ((vi32)_mm512_subs_epu8(X(top), X((floats) >> 23)))
#define v_sign_bits(a) ((uint32_t)_mm512_movepi32_mask(X(a)))
#define v_load_bytes(p) ((vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(p))))

#define v_narrow(a, b) ((vi16)_mm512_packs_epi32(X(a), X(b)))
#define v_zip(low, high, which)                                                                                        \
    ((vi32)((which) ? _mm512_unpackhi_epi16(X(low), X(high)) : _mm512_unpacklo_epi16(X(low), X(high))))
#define v_max16(a, b) ((vi16)_mm512_max_epi16(X(a), X(b)))
#define v_min16(a, b) ((vi16)_mm512_min_epi16(X(a), X(b)))
#define v_adds16(a, b) ((vi16)_mm512_adds_epi16(X(a), X(b)))
#define v_mul_round16(a, b) ((vi16)_mm512_mulhrs_epi16(X(a), X(b)))
#define v_abs16(a) ((vi16)_mm512_abs_epi16(X(a)))
#define v_with_sign16(size, sign) ((vi16)masked_negation16(_mm512_movepi16_mask(X(sign)), X(size)))
#define v_select_above16(x, limit, yes, no)                                                                            \
    ((vi16)_mm512_mask_mov_epi16(X(no), _mm512_cmpgt_epi16_mask(X(x), X(limit)), X(yes)))
#define v_keep_where_bit16(x, bits, bit, other)                                                                        \
    ((vi16)_mm512_mask_mov_epi16(X(v_splat16(other)), _mm512_movepi16_mask(X((vu16)(bits) << (15 - (bit)))), X(x)))
#define v_join_halves(low, high) ((vi16)_mm512_mask_mov_epi16(X(low), 0xAAAAAAAA, X(high)))
#define v_shift_right16(a, count) ((vu16)_mm512_srlv_epi16(X(a), X(count)))
#define v_look_up_64(table, index)                                                                                     \
    ((vu16)_mm512_permutex2var_epi16(_mm512_loadu_si512(table), X(index), _mm512_loadu_si512((table) + 32)))

INLINE __m512i masked_negation16(__mmask32 mask, __m512i a) { return _mm512_mask_sub_epi16(a, mask, (__m512i){0}, a); }
INLINE __m512i masked_negation(__mmask16 mask, __m512i a) { return _mm512_mask_sub_epi32(a, mask, (__m512i){0}, a); }

INLINE __m512i joined_quads(__m128i a, __m128i b, __m128i c, __m128i d) {
    return _mm512_inserti32x4(_mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi128_si512(a), b, 1), c, 2), d, 3);
}

INLINE __m128i quad_of(__m512i v, int i) {
    if (i == 0) return _mm512_castsi512_si128(v);
    if (i == 1) return _mm512_extracti32x4_epi32(v, 1);
    return i == 2 ? _mm512_extracti32x4_epi32(v, 2) : _mm512_extracti32x4_epi32(v, 3);
}

INLINE __m512i masked_butterfly(__m512i v, __m512i partner, int distance) {
    const __mmask16 upper_lanes[] = {[1] = 0xAAAA, [2] = 0xCCCC, [4] = 0xF0F0, [8] = 0xFF00};
    return _mm512_mask_sub_epi32(_mm512_add_epi32(partner, v), upper_lanes[distance], partner, v);
}

#if defined TIER_VNNI && !defined HAS_MATRICES
#define FAR_LOCALITY 3 /* a Zen 5 gains nothing from a prefetch for the second cache */
#endif

#ifdef TIER_VNNI
#define v_madd_add(sum, a, b) ((vi32)_mm512_dpwssd_epi32(X(sum), X(a), X(b)))
#define v_dot4_add(sum, stored, operand) ((vi32)_mm512_dpbusd_epi32(X(sum), X(stored), X(operand)))
#else
#define v_madd_bytes(stored, operand) ((vu16)_mm512_maddubs_epi16(X(stored), X(operand)))
#endif
