// 64-bit Arm, with the dot-product extension where the compiler's flags allow it.
#pragma once
#include <arm_neon.h>

namespace qjax {

QJAX_VECTORS(4)
typedef int8_t Element;
constexpr int kGroup = 4, kInputOffset = 0, kInterleaved = 16;
constexpr int kTileRows = 6, kTileVectors = 4;

QJAX_INLINE Ints dot(Ints sum, Ints x, Ints w) {
  int8x16_t a = (int8x16_t)x, b = (int8x16_t)w;
#ifdef __ARM_FEATURE_DOTPROD
  return (Ints)vdotq_s32((int32x4_t)sum, a, b);
#else
  int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
  return sum + (Ints)vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b)));
#endif
}

QJAX_INLINE bool any_below(Ints x, int32_t limit) { return vminvq_s32((int32x4_t)x) < limit; }

template <Rounding mode>
QJAX_INLINE Ints halves(Ints x, Ints multiplier, Ints shift) {
  Ints high = (Ints)vqrdmulhq_s32((int32x4_t)x, (int32x4_t)multiplier);
  if (mode == kTwice) high += x >> 31;
  return (Ints)vshlq_s32((int32x4_t)high, (int32x4_t)~shift);  // To the right, by shift + 1.
}

template <bool halve>
QJAX_INLINE Bytes narrow(const Ints* v, Shorts offset) {
  int16x8_t low = vqaddq_s16(vqmovn_high_s32(vqmovn_s32((int32x4_t)v[0]), (int32x4_t)v[1]), (int16x8_t)offset);
  int16x8_t high = vqaddq_s16(vqmovn_high_s32(vqmovn_s32((int32x4_t)v[2]), (int32x4_t)v[3]), (int16x8_t)offset);
  if (halve) return (Bytes)vqshrn_high_n_s16(vqshrn_n_s16(low, 1), high, 1);
  return (Bytes)vqmovn_high_s16(vqmovn_s16(low), high);
}

QJAX_INLINE Ints widen(const int8_t* from, int8_t flip) {
  int8x8_t bytes = veor_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from))), vdup_n_s8(flip));
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

QJAX_INLINE void interleave(const int8_t* const* rows, int at, int8_t flip, int32_t* to) {
  int8x16x4_t words;
  QJAX_UNROLL
  for (int i = 0; i < kGroup; i++) words.val[i] = veorq_s8(vld1q_s8(rows[i] + at), vdupq_n_s8(flip));
  vst4q_s8((int8_t*)to, words);
}

}  // namespace qjax
