// From 32-bit sums to output bytes.
//
// TFLM rounds x * m / 2^31 half up, and that over 2^s half away from zero. For s >= 2 both fold into
//   (((x * m + 2^30 - (x < 0 ? 2^31 : 0)) >> (30 + s)) + 1) >> 1,
// whose inner shift is the high word of the product shifted by s - 2, and whose last step fits 16 bits.
// Without the two nudges it is LiteRT's single rounding. Multipliers of 1/4 and more take kGeneral.
#pragma once
#include "step.h"

namespace qjax {

// The tables repeat the channels, so that a block of sums may start at any of them.
inline int table_length(const Step& s) { return s.period + kBlock; }

inline void pack_rescaling(Step& s, const int32_t* multipliers, const int32_t* shifts) {
  s.rounding = s.single_rounding ? kOnce : s.low >= s.output_zero ? kRectified : kTwice;
  for (int c = 0; c < s.out_channels; c++)
    if (multipliers[c] != 0 && (shifts[c] > -2 || shifts[c] < -31)) s.rounding = kGeneral;
  int32_t* table = s.table<int32_t>(s.rescaling);
  for (int i = 0, length = table_length(s); i < length; i++) {
    int c = i % s.out_channels, shift = multipliers[c] ? shifts[c] : -2;
    table[i] = multipliers[c];
    table[length + i] = s.rounding == kGeneral ? shift : -shift - 2;
  }
}

QJAX_INLINE Ints rescale_twice(Ints x, Ints multiplier, Ints shift) {
  Ints left = shift & (shift > 0), right = left - shift;
  right = right > 31 ? splat(31) : right;
  x = (Ints)((Unsigned)x << (Unsigned)left);
  Unsigned low = (Unsigned)x * (Unsigned)multiplier + (1u << 30);
  // halves<kRectified> without a shift is the high word of the nudged product.
  Ints high = (Ints)((Unsigned)halves<kRectified>(x, multiplier, Ints{}) << 1 | low >> 31);
  Ints mask = (Ints)(((Unsigned)splat(1) << (Unsigned)right) - 1);
  return (high >> right) - ((high & mask) > (mask >> 1) - (high >> 31));
}

inline int32_t rescale_once(int32_t x, int32_t multiplier, int32_t shift) {
  int total = max(1, min(31 - shift, 62));
  return int32_t((int64_t{x} * multiplier + (int64_t{1} << (total - 1))) >> total);
}

template <Rounding mode>
void rescale_as(const Step& s, const int32_t* sums, int64_t count, int8_t* output) {
  const int32_t *multipliers = s.table<int32_t>(s.rescaling), *shifts = multipliers + table_length(s);
  const Shorts offset = Shorts{} + int16_t(mode == kGeneral ? 0 : 2 * s.output_zero + 1);
  const Bytes low = Bytes{} + int8_t(s.low), high = Bytes{} + int8_t(s.high), flip = Bytes{} + s.output_flip();
  const int period = s.period;
  for (int64_t c = 0; count > 0; count -= kBlock, sums += kBlock, output += kBlock) {
    Ints v[4];
    QJAX_UNROLL
    for (int i = 0; i < 4; i++) {
      Ints x = load<Ints>(sums + i * kLanes);
      Ints multiplier = load<Ints>(multipliers + c + i * kLanes), shift = load<Ints>(shifts + c + i * kLanes);
      if (mode != kGeneral) {
        v[i] = halves<mode>(x, multiplier, shift);
      } else if (!s.single_rounding) {
        v[i] = rescale_twice(x, multiplier, shift) + s.output_zero;
      } else {
        int32_t lanes[kLanes];
        for (int k = 0, at = i * kLanes; k < kLanes; k++, at++)
          lanes[k] = rescale_once(sums[at], multipliers[c + at], shifts[c + at]);
        v[i] = load<Ints>(lanes) + s.output_zero;
      }
    }
    Bytes bytes = narrow<mode != kGeneral>(v, offset);
    bytes = bytes < low ? low : bytes;
    bytes = (bytes > high ? high : bytes) ^ flip;
    if (count < kBlock) {
      int8_t last[kBlock];
      store(last, bytes);
      memcpy(output, last, count);
      return;
    }
    store(output, bytes);
    c += kBlock;
    if (c >= period) c -= period;
  }
}

// The sums start at channel 0, and may be read up to a block past their end.
inline void rescale(const Step& s, const int32_t* sums, int64_t count, int8_t* output) {
  switch (s.rounding) {
    case kRectified: return rescale_as<kRectified>(s, sums, count, output);
    case kTwice: return rescale_as<kTwice>(s, sums, count, output);
    case kOnce: return rescale_as<kOnce>(s, sums, count, output);
    case kGeneral: return rescale_as<kGeneral>(s, sums, count, output);
  }
}

}  // namespace qjax
