// From 32-bit sums to output bytes.
//
// TFLM rounds x * m / 2^31 half up, and that over 2^s half away from zero. For s >= 2 both fold into
//   (((x * m + 2^30 - (x < 0 ? 2^31 : 0)) >> (30 + s)) + 1) >> 1,
// whose inner shift is the high word of the product shifted by s - 2, and whose last step fits 16 bits.
// Multipliers of 1/4 and more take kGeneral.
#pragma once
#include "step.h"

namespace qjax {

// The tables repeat the channels, so that a block of sums may start at any of them.
inline int table_length(const Step& s) { return s.period + kBlock; }

inline void pack_rescaling(Step& s, const int32_t* multipliers, const int32_t* shifts) {
  int32_t* table = s.table<int32_t>(s.rescaling);
  if (s.in_float64) {
    s.rounding = kFloat64;
    for (int i = 0; i < table_length(s); i++) {
      const int c = i % s.out_channels;
      store(table + 2 * i, uint64_t{uint32_t(shifts[c])} << 32 | uint32_t(multipliers[c]));
    }
    return;
  }
  s.rounding = s.low >= s.output_zero ? kRectified : kTwice;
  for (int c = 0; c < s.out_channels; c++)
    if (multipliers[c] != 0 && (shifts[c] > -2 || shifts[c] < -31)) s.rounding = kGeneral;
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

// LiteRT's dense layers round a float64 product, with ties going away from zero. The result is in halves.
QJAX_INLINE Ints halves_in_float64(const int32_t* sums, const double* factors) {
  int32_t truncated[kLanes];
  for (int i = 0; i < kLanes; i++) truncated[i] = int32_t(max(-1024.0, min(2 * (sums[i] * factors[i]), 1024.0)));
  const Ints result = load<Ints>(truncated);
  return result + (result >> 31);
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
      if (mode == kFloat64) {
        v[i] = halves_in_float64(sums + i * kLanes, s.table<double>(s.rescaling) + c + i * kLanes);
      } else if (mode == kGeneral) {
        v[i] = rescale_twice(x, multiplier, shift) + s.output_zero;
      } else {
        v[i] = halves<mode>(x, multiplier, shift);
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
    case kFloat64: return rescale_as<kFloat64>(s, sums, count, output);
    case kGeneral: return rescale_as<kGeneral>(s, sums, count, output);
  }
}

}  // namespace qjax
