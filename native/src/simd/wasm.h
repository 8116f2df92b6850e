/* WebAssembly's SIMD128. The relaxed instructions are left alone, since engines may differ on what they give. */
#include <wasm_simd128.h>

#define LANES 4
#define TILE_ROWS 4
#define TILE_VECTORS 2
#define CODE_FLIP 0x80808080u

#define W(a) ((v128_t)(a))

INLINE v128_t wasm_mul_even(v128_t a, v128_t b) {
    return wasm_u64x2_extmul_low_u32x4(wasm_i32x4_shuffle(a, a, 0, 2, 0, 2), wasm_i32x4_shuffle(b, b, 0, 2, 0, 2));
}

INLINE v128_t wasm_mul_high16(v128_t a, v128_t b) {
    v128_t low = wasm_u32x4_extmul_low_u16x8(a, b), high = wasm_u32x4_extmul_high_u16x8(a, b);
    return wasm_i16x8_shuffle(low, high, 1, 3, 5, 7, 9, 11, 13, 15);
}

#define v_min(a, b) ((vi32)wasm_i32x4_min(W(a), W(b)))
#define v_max(a, b) ((vi32)wasm_i32x4_max(W(a), W(b)))
#define v_abs(a) ((vu32)wasm_i32x4_abs(W(a)))
#define v_mul_even(a, b) ((vu64)wasm_mul_even(W(a), W(b)))
#define v_madd(a, b) ((vi32)wasm_i32x4_dot_i16x8(W(a), W(b)))
#define v_mul_high16(a, b) ((vu16)wasm_mul_high16(W(a), W(b)))
#define v_look_up(table, index) ((vu16)wasm_i8x16_swizzle(wasm_v128_load(table), W(index)))
#define v_look_up_or_zero v_look_up
#define v_pack16(a, b) ((vu16)wasm_i16x8_narrow_i32x4(W(a), W(b)))
#define v_sign_bits(a) ((uint32_t)wasm_i32x4_bitmask(W(a)))

#define v_narrow(a, b) ((vi16)v_pack16(a, b))
#define v_zip(low, high, which)                                                                                        \
    ((vi32)((which) ? wasm_i16x8_shuffle(W(low), W(high), 4, 12, 5, 13, 6, 14, 7, 15)                                  \
                    : wasm_i16x8_shuffle(W(low), W(high), 0, 8, 1, 9, 2, 10, 3, 11)))
/* With the plain form, Clang 14 gives wrong results for rows that see an odd number of a block's keys. */
#define v_select16(mask, yes, no) ((vi16)wasm_v128_bitselect(W(yes), W(no), W(mask)))
#define v_max16(a, b) ((vi16)wasm_i16x8_max(W(a), W(b)))
#define v_min16(a, b) ((vi16)wasm_i16x8_min(W(a), W(b)))
#define v_adds16(a, b) ((vi16)wasm_i16x8_add_sat(W(a), W(b)))
#define v_mul_round16(a, b) ((vi16)wasm_i16x8_q15mulr_sat(W(a), W(b)))
#define v_abs16(a) ((vi16)wasm_i16x8_abs(W(a)))
