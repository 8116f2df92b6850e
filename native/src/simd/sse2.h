#include <emmintrin.h>

#define LANES 4
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define CODE_FLIP 0x80808080u
#define VECTOR_REGISTER "+x"

#define v_mul_even(a, b) ((vu64)_mm_mul_epu32((__m128i)(a), (__m128i)(b)))
#define v_madd(a, b) ((vi32)_mm_madd_epi16((__m128i)(a), (__m128i)(b)))
#define v_mul_high16(a, b) ((vu16)_mm_mulhi_epu16((__m128i)(a), (__m128i)(b)))
#define v_pack16(a, b) ((vu16)_mm_packs_epi32((__m128i)(a), (__m128i)(b)))
#define v_sign_bits(a) ((uint32_t)_mm_movemask_ps((__m128)(a)))
