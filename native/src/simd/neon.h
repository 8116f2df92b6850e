/* AArch64, and with TIER_DOTPROD its signed dot product. */
#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 4
#define TILE_VECTORS 4
#define CODE_FLIP 0u
#define VECTOR_REGISTER "+w"

#define S32(a) ((int32x4_t)(a))
#define S16(a) ((int16x8_t)(a))
#define U16(a) ((uint16x8_t)(a))
/* Arm shifts right by a negative count, of which it reads only the low byte. */
#define RIGHT_BY(count) vnegq_s32(S32(vminq_u32((uint32x4_t)(count), vdupq_n_u32(32))))

INLINE int32x4_t neon_madd(int16x8_t a, int16x8_t b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE uint16x8_t neon_mul_high16(uint16x8_t a, uint16x8_t b) {
    return vuzp2q_u16(U16(vmull_u16(vget_low_u16(a), vget_low_u16(b))), U16(vmull_high_u16(a, b)));
}

#define v_min(a, b) ((vi32)vminq_s32(S32(a), S32(b)))
#define v_max(a, b) ((vi32)vmaxq_s32(S32(a), S32(b)))
#define v_abs(a) ((vu32)vabsq_s32(S32(a)))
#define v_mul_even(a, b) ((vu64)vmull_u32(vmovn_u64((uint64x2_t)(a)), vmovn_u64((uint64x2_t)(b))))
#define v_leading_zeros(a) ((vi32)vclzq_s32(S32(a)))
#define v_shift_left(a, count) ((vu32)vshlq_u32((uint32x4_t)(a), vnegq_s32(RIGHT_BY(count))))
#define v_shift_right(a, count) ((vu32)vshlq_u32((uint32x4_t)(a), RIGHT_BY(count)))
#define v_shift_right_signed(a, count) ((vi32)vshlq_s32(S32(a), RIGHT_BY(count)))
#define v_madd(a, b) ((vi32)neon_madd(S16(a), S16(b)))
#define v_mul_high16(a, b) ((vu16)neon_mul_high16(U16(a), U16(b)))
#define v_look_up(table, index) ((vu16)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)(index)))
#define v_look_up_or_zero v_look_up
#define v_pack16(a, b) ((vu16)vuzp1q_s16(S16(a), S16(b)))
#define v_sign_bits(a) ((uint32_t)vaddvq_s32(S32(((vi32)(a) >> 31 & (vi32){1, 2, 4, 8}))))

#define v_narrow(a, b) ((vi16)vqmovn_high_s32(vqmovn_s32(S32(a)), S32(b)))
#define v_zip(low, high, which) ((vi32)((which) ? vzip2q_s16(S16(low), S16(high)) : vzip1q_s16(S16(low), S16(high))))
#define v_max16(a, b) ((vi16)vmaxq_s16(S16(a), S16(b)))
#define v_min16(a, b) ((vi16)vminq_s16(S16(a), S16(b)))
#define v_adds16(a, b) ((vi16)vqaddq_s16(S16(a), S16(b)))
#define v_mul_round16(a, b) ((vi16)vqrdmulhq_s16(S16(a), S16(b)))
#define v_abs16(a) ((vi16)vabsq_s16(S16(a)))
#define v_shift_right16(a, count) ((vu16)vshlq_u16(U16(a), vnegq_s16(S16(vminq_u16(U16(count), vdupq_n_u16(16))))))

#ifdef TIER_DOTPROD
#define v_dot4_add(sum, stored, operand) ((vi32)vdotq_s32(S32(sum), (int8x16_t)(stored), (int8x16_t)(operand)))
/* No instruction here multiplies unsigned bytes by signed ones, so values are made unsigned. */
#define VALUE_BIAS 128
#define v_weigh4_add(sum, weights, values)                                                                             \
    ((vi32)vdotq_u32((uint32x4_t)(sum), (uint8x16_t)(weights), (uint8x16_t)(values) ^ VALUE_BIAS))
#endif
