// The few vector operations that differ between instruction sets. The compiler's flags pick one.
//
// A vector has kLanes 32-bit lanes. For `dot`, a lane is a *word* of kGroup `Element`s.
//   dot(sum, x, w)      sum + the dot product of each word of x with the same word of w
//   any_below(x, n)     whether any lane is less than n
//   halves<mode>(...)   an accumulator rescaled to halves of an output step, rounded down
//   narrow<round>(...)  four vectors to bytes, saturating, after adding an offset (and halving)
//   interleave(...)     kInterleaved bytes from each of kGroup rows to as many words
#pragma once
#include <stdint.h>
#include <string.h>

#ifdef QJAX_EMULATED_INTRINSICS  // Each is then a loop, and unrolled tiles of them take minutes to compile.
#define QJAX_INLINE static inline
#define QJAX_UNROLL
#else
#define QJAX_INLINE static inline __attribute__((always_inline))
#define QJAX_UNROLL _Pragma("GCC unroll 16")
#endif

namespace qjax {

// kRectified is kTwice where every negative result is clamped away, so that its ties do not matter.
// kRectifiedByFma and kTwiceByFma give the same integers as those two, in fewer instructions: see rescale.h.
enum Rounding : int32_t { kRectified, kTwice, kFloat64, kGeneral, kRectifiedByFma, kTwiceByFma };

template <class T>
QJAX_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
QJAX_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

}  // namespace qjax

#define QJAX_VECTORS(lanes)                                           \
  constexpr int kLanes = lanes;                                       \
  typedef int32_t Ints __attribute__((vector_size(4 * lanes)));       \
  typedef uint32_t Unsigned __attribute__((vector_size(4 * lanes)));  \
  typedef int64_t Longs __attribute__((vector_size(4 * lanes)));      \
  typedef int16_t Shorts __attribute__((vector_size(4 * lanes)));     \
  typedef int8_t Bytes __attribute__((vector_size(4 * lanes)));       \
  typedef float Floats __attribute__((vector_size(4 * lanes)));

#if defined(QJAX_AVX512_VNNI) || defined(QJAX_AVX_VNNI) || defined(QJAX_AVX2)
#include "simd_x86.h"
#elif defined(QJAX_NEON)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

namespace qjax {

QJAX_INLINE Ints splat(int32_t value) { return Ints{} + value; }

// Stores the vector, or its first `room` bytes if that is less.
QJAX_INLINE void store_up_to(int8_t* to, Bytes bytes, int64_t room) {
  if (__builtin_expect(room >= int64_t{sizeof bytes}, 1)) return store(to, bytes);
#ifdef QJAX_AVX512_VNNI
  store_masked(to, bytes, (uint64_t{1} << room) - 1);
#else
  int8_t whole[sizeof bytes];
  store(whole, bytes);
  memcpy(to, whole, room);
#endif
}

}  // namespace qjax
