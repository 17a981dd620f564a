// Vectors of floats, for the backward pass.
//
// A function that takes `lanes` touches the memory of that many elements only. The other lanes read as 0.
#pragma once
#include "simd.h"

#define QJAX_LAMBDA __attribute__((always_inline))
#define QJAX_METHOD inline __attribute__((always_inline))

#if defined(QJAX_AVX512_VNNI) && !defined(QJAX_EMULATED_INTRINSICS)
#define QJAX_MASKED_MEMORY
#endif

namespace qjax::gradient {

// Calls `body(first, lanes)` for each vector of `count` elements. For whole vectors `lanes` is a constant.
template <class Body>
QJAX_INLINE void each_vector(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, kLanes);
  if (first < count) body(first, int(count - first));
}

#ifdef QJAX_MASKED_MEMORY
QJAX_INLINE __mmask16 first_lanes(int lanes) { return __mmask16((1u << lanes) - 1); }

QJAX_INLINE Floats read(const float* from, int lanes) {
  return lanes == kLanes ? load<Floats>(from) : (Floats)_mm512_maskz_loadu_ps(first_lanes(lanes), from);
}

QJAX_INLINE Ints read(const int8_t* from, int lanes) {
  return (Ints)_mm512_cvtepi8_epi32(lanes == kLanes ? load<__m128i>(from) : _mm_maskz_loadu_epi8(first_lanes(lanes), from));
}

QJAX_INLINE Ints read(const int16_t* from, int lanes) {
  return (Ints)_mm512_cvtepi16_epi32(lanes == kLanes ? load<__m256i>(from)
                                                     : _mm256_maskz_loadu_epi16(first_lanes(lanes), from));
}

QJAX_INLINE void write(float* to, Floats values, int lanes) {
  if (lanes == kLanes) return store(to, values);
  _mm512_mask_storeu_ps(to, first_lanes(lanes), (__m512)values);
}
#else
template <class Vector, class T>
static __attribute__((noinline)) Vector read_part(const T* from, int lanes) {
  Vector values = {};
  for (int i = 0; i < lanes; i++) values[i] = from[i];
  return values;
}

QJAX_INLINE Floats read(const float* from, int lanes) {
  return lanes == kLanes ? load<Floats>(from) : read_part<Floats>(from, lanes);
}

QJAX_INLINE Ints read(const int8_t* from, int lanes) { return lanes == kLanes ? widen(from, 0) : read_part<Ints>(from, lanes); }

QJAX_INLINE Ints read(const int16_t* from, int lanes) {
  if (lanes != kLanes) return read_part<Ints>(from, lanes);
#if (defined(QJAX_AVX2) || defined(QJAX_AVX_VNNI)) && !defined(QJAX_EMULATED_INTRINSICS)
  return (Ints)_mm256_cvtepi16_epi32(load<__m128i>(from));
#else
  typedef int16_t Halves __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Halves>(from), Ints);
#endif
}

QJAX_INLINE void write(float* to, Floats values, int lanes) {
  if (lanes == kLanes) return store(to, values);
  memcpy(to, &values, 4 * lanes);
}
#endif

QJAX_INLINE void add_to(float* to, Floats values, int lanes) { write(to, read(to, lanes) + values, lanes); }
QJAX_INLINE Floats filled(float value) { return value - Floats{}; }
QJAX_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
QJAX_INLINE Floats magnitude(Floats values) { return (Floats)((Ints)values & INT32_MAX); }
QJAX_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// `values`, with `other` beyond the first `lanes`.
QJAX_INLINE Floats padded(Floats values, int lanes, float other) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return lanes == kLanes ? values : load<Ints>(kIndices) < lanes ? values : filled(other);
}

// Combines all lanes, in a fixed order.
template <class Combine>
QJAX_INLINE float fold(Floats values, Combine combine) {
  typedef float Four __attribute__((vector_size(16)));
  Four four = load<Four>(&values);
  QJAX_UNROLL
  for (int i = 1; i < kLanes / 4; i++) four = combine(four, load<Four>((const char*)&values + 16 * i));
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

QJAX_INLINE float total(Floats values) {
  return fold(values, [](auto a, auto b) { return a + b; });
}

QJAX_INLINE float largest(Floats values) {
  return fold(values, [](auto a, auto b) { return a > b ? a : b; });
}

// exp(x) for x <= 0, within a few last bits. It is 0 below exp(-60), since subnormal products would be slow.
QJAX_INLINE Floats exp_of_negative(Floats x) {
  // x = n log(2) + r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits.
  const Floats shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = (((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
  series = series * r + 1.0f;
  return x < -60.0f ? Floats{} : (Floats)((Unsigned)series + ((Unsigned)shifted << 23));
}

}  // namespace qjax::gradient
