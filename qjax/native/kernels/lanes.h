// Vector operations for the kernels that take 8- and 16-bit tensors alike, and compute in 32-bit lanes.
//
// The last branch of each function is its definition, and serves every processor that has no branch of its own.
#pragma once
#include "step.h"

#if defined(QJAX_AVX512_VNNI) && defined(__AVX512BW__)
#define QJAX_LANES_AVX512
#elif (defined(QJAX_AVX2) || defined(QJAX_AVX_VNNI)) && defined(__AVX2__)
#define QJAX_LANES_AVX2
#endif

namespace qjax::lanes {

typedef int16_t ShortLanes __attribute__((vector_size(2 * kLanes)));
typedef int8_t ByteLanes __attribute__((vector_size(kLanes)));
typedef uint64_t UnsignedLongs __attribute__((vector_size(4 * kLanes)));

QJAX_INLINE Ints lower(Ints a, Ints b) { return a < b ? a : b; }
QJAX_INLINE Ints higher(Ints a, Ints b) { return a > b ? a : b; }
QJAX_INLINE Ints shifted_left(Ints x, int bits) { return (Ints)((Unsigned)x << bits); }
QJAX_INLINE Ints low_shorts(Ints x) { return shifted_left(x, 16) >> 16; }

// All ones in the first `count` lanes.
QJAX_INLINE Ints first_lanes(int64_t count) {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (load<Ints>(kNumbers) - int32_t(min<int64_t>(count, kLanes))) >> 31;
}

QJAX_INLINE int32_t sum_of(Ints x) {
  int32_t sum = 0;
  for (int i = 0; i < kLanes; i++) sum += x[i];
  return sum;
}

QJAX_INLINE int32_t largest_of(Ints x) {
  int32_t largest = INT32_MIN;
  for (int i = 0; i < kLanes; i++) largest = max<int32_t>(largest, x[i]);
  return largest;
}

QJAX_INLINE Ints look_up(const int32_t* table, Ints index) {
#ifdef QJAX_LANES_AVX512
  return (Ints)_mm512_i32gather_epi32((__m512i)index, table, 4);
#else
  Ints found = {};
  QJAX_UNROLL
  for (int i = 0; i < kLanes; i++) found[i] = table[index[i]];
  return found;
#endif
}

// The same for a table of 256 entries, which fits few enough registers to be faster than a gather.
QJAX_INLINE Ints look_up_in_256(const int32_t* table, Ints index) {
#ifdef QJAX_LANES_AVX512
  __m512i found[8];
  QJAX_UNROLL
  for (int i = 0; i < 8; i++)
    found[i] = _mm512_permutex2var_epi32(load<__m512i>(table + 32 * i), (__m512i)index, load<__m512i>(table + 32 * i + 16));
  QJAX_UNROLL
  for (int level = 0; level < 3; level++) {
    const __mmask16 upper = _mm512_test_epi32_mask((__m512i)index, _mm512_set1_epi32(32 << level));
    QJAX_UNROLL
    for (int i = 0; i < 4 >> level; i++) found[i] = _mm512_mask_blend_epi32(upper, found[2 * i], found[2 * i + 1]);
  }
  return (Ints)found[0];
#else
  return look_up(table, index);
#endif
}

// Looks up as many bytes as fill whole vectors, in a table of 256, and returns how many that is.
QJAX_INLINE int64_t look_up_bytes(const int8_t* table, const int8_t* input, int64_t count, int8_t* output) {
  int64_t done = 0;
#if defined(QJAX_LANES_AVX512)
  __m512i part[4];  // Permutations move 16 bits, so each entry comes with a neighbour.
  memcpy(part, table, sizeof part);
  for (; done + 32 <= count; done += 32) {
    const __m512i index = _mm512_cvtepu8_epi16(load<__m256i>(input + done)), pair = _mm512_srli_epi16(index, 1);
    const __m512i found = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(index, _mm512_set1_epi16(128)),
                                                  _mm512_permutex2var_epi16(part[0], pair, part[1]),
                                                  _mm512_permutex2var_epi16(part[2], pair, part[3]));
    const __mmask32 odd = _mm512_test_epi16_mask(index, _mm512_set1_epi16(1));
    store(output + done, _mm512_cvtepi16_epi8(_mm512_mask_srli_epi16(found, odd, found, 8)));
  }
#elif defined(QJAX_NEON)
  int8x16x4_t part[4];
  memcpy(part, table, sizeof part);
  for (; done + 16 <= count; done += 16) {
    const uint8x16_t index = load<uint8x16_t>(input + done);
    int8x16_t found = vqtbl4q_s8(part[0], index);
    QJAX_UNROLL
    for (int i = 1; i < 4; i++) found = vqtbx4q_s8(found, part[i], vsubq_u8(index, vdupq_n_u8(64 * i)));
    store(output + done, found);
  }
#endif
  return done;
}

// The lanes of a and b in turn: those of their first halves in `low`, and the others in `high`.
QJAX_INLINE void zip(Ints a, Ints b, Ints& low, Ints& high) {
#if defined(QJAX_LANES_AVX512)
  const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = (Ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
  high = (Ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + 8), (__m512i)b);
#elif defined(QJAX_LANES_AVX2)
  const __m256i first = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
  const __m256i second = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
  low = (Ints)_mm256_permute2x128_si256(first, second, 0x20);
  high = (Ints)_mm256_permute2x128_si256(first, second, 0x31);
#elif defined(QJAX_NEON)
  low = (Ints)vzip1q_s32((int32x4_t)a, (int32x4_t)b), high = (Ints)vzip2q_s32((int32x4_t)a, (int32x4_t)b);
#else
  for (int i = 0; i < kLanes / 2; i++) {
    low[2 * i] = a[i], low[2 * i + 1] = b[i];
    high[2 * i] = a[kLanes / 2 + i], high[2 * i + 1] = b[kLanes / 2 + i];
  }
#endif
}

inline void transpose(Ints (&square)[kLanes]) {
  for (int round = 1; round < kLanes; round *= 2) {
    Ints zipped[kLanes];
    QJAX_UNROLL
    for (int i = 0; i < kLanes / 2; i++) zip(square[i], square[i + kLanes / 2], zipped[2 * i], zipped[2 * i + 1]);
    QJAX_UNROLL
    for (int i = 0; i < kLanes; i++) square[i] = zipped[i];
  }
}

// sum + the dot product of each pair of int16 in x with the same pair in w.
QJAX_INLINE Ints dot_pairs(Ints sum, Ints x, Ints w) {
#if defined(QJAX_LANES_AVX512)
  sum = (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
#elif defined(QJAX_LANES_AVX2)
  sum += (Ints)_mm256_madd_epi16((__m256i)x, (__m256i)w);
#elif defined(QJAX_NEON)
  const int16x8_t a = (int16x8_t)x, b = (int16x8_t)w;
  sum += (Ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  sum += (x >> 16) * (w >> 16) + low_shorts(x) * low_shorts(w);
#endif
#if defined(QJAX_LANES_AVX512) || defined(QJAX_LANES_AVX2)
  asm("" : "+v"(sum));  // Keeps the compiler from reordering the sums, which spills them.
#endif
  return sum;
}

// A vector of 64-bit numbers: those of the even lanes, and those of the odd ones.
struct Wide {
  Longs even, odd;
  // GCC 12's undefined-behaviour sanitizer miscompiles a subscript of a conditional vector.
  int64_t operator[](int lane) const { return lane % 2 ? odd[lane / 2] : even[lane / 2]; }
};

QJAX_INLINE Wide operator+(Wide a, Wide b) { return {a.even + b.even, a.odd + b.odd}; }

QJAX_INLINE Longs even_products(Ints a, Ints b) {
#if defined(QJAX_LANES_AVX512)
  return (Longs)_mm512_mul_epi32((__m512i)a, (__m512i)b);
#elif defined(QJAX_LANES_AVX2)
  return (Longs)_mm256_mul_epi32((__m256i)a, (__m256i)b);
#elif defined(QJAX_NEON)
  return (Longs)vmull_s32(vmovn_s64((int64x2_t)a), vmovn_s64((int64x2_t)b));
#else
  Longs products = {};
  for (int i = 0; i < kLanes / 2; i++) products[i] = int64_t{a[2 * i]} * b[2 * i];
  return products;
#endif
}

QJAX_INLINE Wide products(Ints a, Ints b) {
  return {even_products(a, b), even_products((Ints)((UnsignedLongs)a >> 32), (Ints)((UnsignedLongs)b >> 32))};
}

// Bits `from` to `from + 31` of each number.
template <int from>
QJAX_INLINE Ints words_of(Wide x) {
  const UnsignedLongs even = (UnsignedLongs)x.even >> from, odd = (UnsignedLongs)x.odd << (32 - from);
  return (Ints)((even & 0xFFFFFFFF) | (odd & ~uint64_t{0xFFFFFFFF}));
}

// a * b / 2^31 with ties going up.
QJAX_INLINE Ints doubling_high(Ints a, Ints b) {
  const Longs half = Longs{} + (1 << 30);
  return words_of<31>(products(a, b) + Wide{half, half});
}

// `rescale` of qjax/fixedpoint/rounding.py, for any multiplier and shift.
struct Rescaler {
  Ints multiplier, left, right, mask;

  Rescaler(Ints multiplier, Ints shift)
      : multiplier(multiplier & ((shift - 32) >> 31)),
        left(lower(higher(shift, Ints{}), splat(31))),
        right(lower(higher(-shift, Ints{}), splat(31))),
        mask((Ints)((Unsigned)splat(1) << (Unsigned)right) - 1) {}
  Rescaler(int32_t multiplier, int32_t shift) : Rescaler(splat(multiplier), splat(shift)) {}

  __attribute__((always_inline)) Ints operator()(Ints x) const {
    const Ints high = doubling_high((Ints)((Unsigned)x << (Unsigned)left), multiplier);
    return (high >> right) - (((mask >> 1) - (high >> 31) - (high & mask)) >> 31);
  }
};

// Reads and writes the elements of a tensor, a vector at a time. Where `count` is less than a vector, no more
// than that many elements are touched, and the other lanes hold some value of the type.
class Format {
 public:
  Format(int width, bool is_unsigned) : width_(width), flip_(splat(is_unsigned ? -128 : 0)) {}
  int width() const { return width_; }

  __attribute__((always_inline)) Ints one(const int8_t* tensor, int64_t at) const {
    return splat(width_ == 1 ? tensor[at] : load<int16_t>(tensor + 2 * at)) ^ flip_;
  }

  __attribute__((always_inline)) Ints read(const int8_t* tensor, int64_t at, int64_t count) const {
    if (__builtin_expect(count < kLanes, 0)) return read_few(width_, tensor + at * width_, count) ^ flip_;
    return width_ == 1 ? widened(load<ByteLanes>(tensor + at)) ^ flip_ : widened(load<ShortLanes>(tensor + 2 * at));
  }

  // The values must fit the type.
  __attribute__((always_inline)) void write(int8_t* tensor, int64_t at, int64_t count, Ints x) const {
    if (__builtin_expect(count < kLanes, 0)) return write_few(width_, tensor + at * width_, count, x ^ flip_);
    width_ == 1 ? store(tensor + at, as_bytes(x ^ flip_)) : store(tensor + 2 * at, as_shorts(x));
  }

 private:
#if defined(QJAX_LANES_AVX512)
  QJAX_INLINE Ints widened(ByteLanes x) { return (Ints)_mm512_cvtepi8_epi32((__m128i)x); }
  QJAX_INLINE Ints widened(ShortLanes x) { return (Ints)_mm512_cvtepi16_epi32((__m256i)x); }
  QJAX_INLINE ByteLanes as_bytes(Ints x) { return (ByteLanes)_mm512_cvtepi32_epi8((__m512i)x); }
  QJAX_INLINE ShortLanes as_shorts(Ints x) { return (ShortLanes)_mm512_cvtepi32_epi16((__m512i)x); }
#elif defined(QJAX_LANES_AVX2)
  QJAX_INLINE Ints widened(ByteLanes x) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
  QJAX_INLINE Ints widened(ShortLanes x) { return (Ints)_mm256_cvtepi16_epi32((__m128i)x); }
  QJAX_INLINE ByteLanes as_bytes(Ints x) {
    const __m128i shorts = (__m128i)as_shorts(x);
    return (ByteLanes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
  }
  QJAX_INLINE ShortLanes as_shorts(Ints x) {
    return (ShortLanes)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  }
#else
  QJAX_INLINE Ints widened(ByteLanes x) { return widened(__builtin_convertvector(x, ShortLanes)); }
  QJAX_INLINE Ints widened(ShortLanes x) { return __builtin_convertvector(x, Ints); }
  QJAX_INLINE ByteLanes as_bytes(Ints x) { return __builtin_convertvector(as_shorts(x), ByteLanes); }
  QJAX_INLINE ShortLanes as_shorts(Ints x) { return __builtin_convertvector(x, ShortLanes); }
#endif

#ifdef QJAX_LANES_AVX512
  QJAX_INLINE Ints read_few(int width, const int8_t* from, int count) {
    const __mmask16 mask = (1u << count) - 1;
    return width == 1 ? widened((ByteLanes)_mm_maskz_loadu_epi8(mask, from))
                      : widened((ShortLanes)_mm256_maskz_loadu_epi16(mask, from));
  }
  QJAX_INLINE void write_few(int width, int8_t* to, int count, Ints x) {
    const __mmask16 mask = (1u << count) - 1;
    width == 1 ? _mm_mask_storeu_epi8(to, mask, (__m128i)as_bytes(x))
               : _mm256_mask_storeu_epi16(to, mask, (__m256i)as_shorts(x));
  }
#else
  static __attribute__((noinline, cold)) Ints read_few(int width, const int8_t* from, int count) {
    Ints x = {};
    for (int i = 0; i < count; i++) x[i] = width == 1 ? from[i] : load<int16_t>(from + 2 * i);
    return x;
  }
  static __attribute__((noinline, cold)) void write_few(int width, int8_t* to, int count, Ints x) {
    for (int i = 0; i < count; i++) width == 1 ? store(to + i, int8_t(x[i])) : store(to + 2 * i, int16_t(x[i]));
  }
#endif

  int width_;
  Ints flip_;
};

inline Format input_format(const Step& s) { return {s.input_width, bool(s.unsigned_input)}; }
inline Format second_format(const Step& s) { return {s.second_width, bool(s.unsigned_input)}; }

// Writes the results of a step, after moving them by its zero point and clamping them to its bounds.
class Results {
 public:
  Results(const Step& s, int8_t* output)
      : format_(s.output_width, s.unsigned_output),
        zero_(splat(s.output_zero)),
        low_(splat(s.low)),
        high_(splat(s.high)),
        output_(output) {}

  __attribute__((always_inline)) void write_steps(int64_t at, int64_t count, Ints x) const {
    write(at, count, x + zero_);
  }
  // For values that have their zero point already.
  __attribute__((always_inline)) void write(int64_t at, int64_t count, Ints x) const {
    format_.write(output_, at, count, lower(higher(x, low_), high_));
  }

 private:
  Format format_;
  Ints zero_, low_, high_;
  int8_t* output_;
};

}  // namespace qjax::lanes
