// AVX2 multiplies 16-bit pairs, since its 8-bit product saturates. VNNI multiplies unsigned by signed bytes.
#pragma once
#ifndef QJAX_EMULATED_INTRINSICS  // Tests bring their own, for processors that they do not have.
#include <immintrin.h>
#endif

namespace qjax {

#ifdef QJAX_AVX512_VNNI
QJAX_VECTORS(16)
typedef __m512i Register;
#define X86(name) _mm512_##name
constexpr int kTileRows = 6, kTileVectors = 4, kInterleaved = 64;
#else
QJAX_VECTORS(8)
typedef __m256i Register;
#define X86(name) _mm256_##name
constexpr int kTileRows = 6, kTileVectors = 2, kInterleaved = 16;
#endif

#ifdef QJAX_AVX2
typedef int16_t Element;
constexpr int kGroup = 2, kInputOffset = 0;
#else
typedef int8_t Element;
constexpr int kGroup = 4, kInputOffset = 128;
#endif

// Hides where a value came from. Otherwise the compiler reorders or copies a tile's sums, which spills them.
QJAX_INLINE void keep_in_register([[maybe_unused]] Ints& value) {
#ifndef QJAX_EMULATED_INTRINSICS
  asm("" : "+v"(value));
#endif
}

QJAX_INLINE Ints dot(Ints sum, Ints x, Ints w) {
#if defined(QJAX_AVX2)
  sum = (Ints)X86(add_epi32)((Register)sum, X86(madd_epi16)((Register)x, (Register)w));
#elif defined(QJAX_AVX_VNNI)
  sum = (Ints)_mm256_dpbusd_avx_epi32((Register)sum, (Register)x, (Register)w);
#else
  sum = (Ints)_mm512_dpbusd_epi32((Register)sum, (Register)x, (Register)w);
#endif
  keep_in_register(sum);
  return sum;
}

QJAX_INLINE bool any_below(Ints x, int32_t limit) {
#ifdef QJAX_AVX512_VNNI
  return _mm512_cmpgt_epi32_mask(_mm512_set1_epi32(limit), (Register)x);
#else
  return _mm256_movemask_epi8((Register)(x < limit));
#endif
}

QJAX_INLINE Longs odd_lanes(Longs pairs) {
#ifdef QJAX_AVX512_VNNI
  return (Longs)_mm512_shuffle_epi32((Register)pairs, _MM_PERM_DDBB);
#else
  return (Longs)_mm256_shuffle_epi32((Register)pairs, 0xF5);
#endif
}

template <Rounding mode>
QJAX_INLINE Longs nudged_product(Longs x, Longs multiplier) {
  Longs product = (Longs)X86(mul_epi32)((Register)x, (Register)multiplier);
  product += int64_t{1} << 30;
  if (mode == kTwice) product -= x & (int64_t{1} << 31);
  return product;
}

template <Rounding mode>
QJAX_INLINE Ints halves(Ints x, Ints multiplier, Ints shift) {
  Register even = (Register)nudged_product<mode>((Longs)x, (Longs)multiplier);
  Register odd = (Register)nudged_product<mode>(odd_lanes((Longs)x), odd_lanes((Longs)multiplier));
#ifdef QJAX_AVX512_VNNI
  return (Ints)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB) >> shift;
#else
  return (Ints)_mm256_blend_epi32((Register)odd_lanes((Longs)even), odd, 0xAA) >> shift;
#endif
}

#ifdef QJAX_AVX512_VNNI
#define QJAX_ROUNDS_DOWN  // An instruction can name its own rounding mode.
constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

// a * b + c, rounded down once.
QJAX_INLINE Floats fma_down(Floats a, Floats b, Floats c) {
  return (Floats)_mm512_fmadd_round_ps((__m512)a, (__m512)b, (__m512)c, kRoundDown);
}

QJAX_INLINE Ints floor_to_ints(Floats x) { return (Ints)_mm512_cvt_roundps_epi32((__m512)x, kRoundDown); }

// Stores the bytes whose bits are set.
QJAX_INLINE void store_masked(int8_t* to, Bytes bytes, uint64_t mask) {
  _mm512_mask_storeu_epi8(to, mask, (Register)bytes);
}
#endif

template <bool halve>
QJAX_INLINE Bytes narrow(const Ints* v, Shorts offset) {
  Shorts low = (Shorts)X86(adds_epi16)(X86(packs_epi32)((Register)v[0], (Register)v[1]), (Register)offset);
  Shorts high = (Shorts)X86(adds_epi16)(X86(packs_epi32)((Register)v[2], (Register)v[3]), (Register)offset);
  if (halve) low >>= 1, high >>= 1;
  Register bytes = X86(packs_epi16)((Register)low, (Register)high);
  // Packing works within 128-bit blocks.
#ifdef QJAX_AVX512_VNNI
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Bytes)_mm512_permutexvar_epi32((Register)order, bytes);
#else
  const Ints order = {0, 4, 1, 5, 2, 6, 3, 7};
  return (Bytes)_mm256_permutevar8x32_epi32(bytes, (Register)order);
#endif
}

QJAX_INLINE Ints widen(const int8_t* from, int8_t flip) {
#ifdef QJAX_AVX512_VNNI
  return (Ints)_mm512_cvtepi8_epi32(_mm_xor_si128(load<__m128i>(from), _mm_set1_epi8(flip)));
#else
  __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
  return (Ints)_mm256_cvtepi8_epi32(_mm_xor_si128(bytes, _mm_set1_epi8(flip)));
#endif
}

#ifdef QJAX_AVX512_VNNI
// A block of bytes from each of four rows to four vectors of words.
QJAX_INLINE void interleave(const Bytes* rows, Ints* words) {
  // Unpacking works within 128-bit blocks, so each row's 32-bit lanes are transposed first.
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  Register row[kGroup];
  QJAX_UNROLL
  for (int i = 0; i < kGroup; i++) row[i] = _mm512_permutexvar_epi32((Register)order, (Register)rows[i]);
  const Register low = _mm512_unpacklo_epi8(row[0], row[1]), next_low = _mm512_unpacklo_epi8(row[2], row[3]);
  const Register high = _mm512_unpackhi_epi8(row[0], row[1]), next_high = _mm512_unpackhi_epi8(row[2], row[3]);
  words[0] = (Ints)_mm512_unpacklo_epi16(low, next_low), words[1] = (Ints)_mm512_unpackhi_epi16(low, next_low);
  words[2] = (Ints)_mm512_unpacklo_epi16(high, next_high), words[3] = (Ints)_mm512_unpackhi_epi16(high, next_high);
}

QJAX_INLINE void interleave(const int8_t* const* rows, int at, int8_t flip, int32_t* to) {
  Bytes bytes[kGroup];
  Ints words[4];
  QJAX_UNROLL
  for (int i = 0; i < kGroup; i++) bytes[i] = load<Bytes>(rows[i] + at) ^ flip;
  interleave(bytes, words);
  QJAX_UNROLL
  for (int i = 0; i < 4; i++) store(to + i * kLanes, words[i]);
}

// Four words from each of kLanes rows, which are `pitch` bytes apart, to four vectors: one for each word.
QJAX_INLINE void transpose_words(const int8_t* from, int64_t pitch, Ints* words) {
  Register rows[4];  // Register i has rows i, 4 + i, 8 + i and 12 + i.
  QJAX_UNROLL
  for (int i = 0; i < 4; i++) {
    rows[i] = _mm512_castsi128_si512(load<__m128i>(from + i * pitch));
    QJAX_UNROLL
    for (int j = 1; j < 4; j++)
      rows[i] = _mm512_mask_broadcast_i32x4(rows[i], 15 << 4 * j, load<__m128i>(from + (4 * j + i) * pitch));
  }
  const Register low = _mm512_unpacklo_epi32(rows[0], rows[1]), next_low = _mm512_unpacklo_epi32(rows[2], rows[3]);
  const Register high = _mm512_unpackhi_epi32(rows[0], rows[1]), next_high = _mm512_unpackhi_epi32(rows[2], rows[3]);
  words[0] = (Ints)_mm512_unpacklo_epi64(low, next_low), words[1] = (Ints)_mm512_unpackhi_epi64(low, next_low);
  words[2] = (Ints)_mm512_unpacklo_epi64(high, next_high), words[3] = (Ints)_mm512_unpackhi_epi64(high, next_high);
}
#else
QJAX_INLINE void interleave(const int8_t* const* rows, int at, int8_t flip, int32_t* to) {
  __m128i row[kGroup];
  QJAX_UNROLL
  for (int i = 0; i < kGroup; i++) row[i] = _mm_xor_si128(load<__m128i>(rows[i] + at), _mm_set1_epi8(flip));
  __m128i low = _mm_unpacklo_epi8(row[0], row[1]), high = _mm_unpackhi_epi8(row[0], row[1]);
#ifdef QJAX_AVX2
  store(to, _mm256_cvtepi8_epi16(low));
  store(to + 8, _mm256_cvtepi8_epi16(high));
#else
  __m128i next_low = _mm_unpacklo_epi8(row[2], row[3]), next_high = _mm_unpackhi_epi8(row[2], row[3]);
  store(to, _mm_unpacklo_epi16(low, next_low));
  store(to + 4, _mm_unpackhi_epi16(low, next_low));
  store(to + 8, _mm_unpacklo_epi16(high, next_high));
  store(to + 12, _mm_unpackhi_epi16(high, next_high));
#endif
}
#endif

}  // namespace qjax
