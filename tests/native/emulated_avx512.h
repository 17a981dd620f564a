// Intrinsics of the forward kernels that older versions of SIMDe lack, lane by lane. Include SIMDe first.
#pragma once
#include <fenv.h>
#include <math.h>
#include <stdint.h>

namespace emulated {

typedef int8_t Bytes __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef float Floats __attribute__((vector_size(64)));

inline __m512i mask_shuffle(__m512i kept, int mask, __m512i from, int order) {
  Ints result = (Ints)kept;
  for (int i = 0; i < 16; i++)
    if (mask >> i & 1) result[i] = ((Ints)from)[i / 4 * 4 + (order >> i % 4 * 2 & 3)];
  return (__m512i)result;
}

inline void mask_store(void* to, uint64_t mask, __m512i from) {
  for (int i = 0; i < 64; i++)
    if (mask >> i & 1) ((int8_t*)to)[i] = ((Bytes)from)[i];
}

__attribute__((noinline)) inline __m512 fma_down(__m512 a, __m512 b, __m512 c) {
  Floats result;
  fesetround(FE_DOWNWARD);
  for (int i = 0; i < 16; i++) {
    volatile float lane = ((Floats)a)[i];  // Keeps the arithmetic between the two changes of mode.
    lane = fmaf(lane, ((Floats)b)[i], ((Floats)c)[i]);
    result[i] = lane;
  }
  fesetround(FE_TONEAREST);
  return (__m512)result;
}

inline __m512i floor_to_ints(__m512 x) {
  Ints result;
  for (int i = 0; i < 16; i++) {
    const float whole = floorf(((Floats)x)[i]);
    result[i] = fabsf(whole) < 0x1p31f ? int32_t(whole) : INT32_MIN;
  }
  return (__m512i)result;
}

}  // namespace emulated

#ifndef _MM_FROUND_NO_EXC
#define _MM_FROUND_NO_EXC 8
#endif
#ifndef _MM_PERM_DDBB
#define _MM_PERM_DDBB 0xF5
#endif
#ifndef _mm512_mask_shuffle_epi32
#define _mm512_mask_shuffle_epi32 emulated::mask_shuffle
#endif
#ifndef _mm512_shuffle_epi32
#define _mm512_shuffle_epi32(from, order) emulated::mask_shuffle(from, 0xFFFF, from, order)
#endif
#ifndef _mm512_mask_storeu_epi8
#define _mm512_mask_storeu_epi8 emulated::mask_store
#endif
// The kernels only ever round down.
#undef _mm512_fmadd_round_ps
#define _mm512_fmadd_round_ps(a, b, c, rounding) emulated::fma_down(a, b, c)
#undef _mm512_cvt_roundps_epi32
#define _mm512_cvt_roundps_epi32(x, rounding) emulated::floor_to_ints(x)
