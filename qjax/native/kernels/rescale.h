// From 32-bit sums to output bytes.
//
// TFLM rounds x * m / 2^31 half up, and that over 2^s half away from zero. For s >= 1 both fold into
//   (((x * m + 2^30 - (x < 0 ? 2^31 : 0)) >> (30 + s)) + 1) >> 1,
// whose inner shift gives *halves* of an output step, and whose last step fits 16 bits. For s >= 2 the halves are
// the high word of the product, shifted by s - 2. Larger multipliers take kGeneral.
#pragma once
#include <type_traits>

#include "step.h"

namespace qjax {

// The tables hold multipliers, then shifts. They repeat the channels, so that a block may span several pixels.
inline int table_length(const Step& s) { return s.period + kBlock; }

// Computes the halves for a vector of channels.
template <Rounding mode>
struct Halves {
  Ints multiplier, shift;

  Halves() = default;
  Halves(const Step& s, int channel) {
    const int32_t* table = s.table<int32_t>(s.rescaling) + channel;
    multiplier = load<Ints>(table), shift = -2 - load<Ints>(table + table_length(s));
  }
  Ints operator()(Ints x) const { return halves<mode>(x, multiplier, shift); }
};

// Both roundings, one after the other. Unlike the others, this gives whole steps.
template <>
struct Halves<kGeneral> {
  Ints multiplier, left, right, mask;

  Halves() = default;
  Halves(const Step& s, int channel) {
    const int32_t* table = s.table<int32_t>(s.rescaling) + channel;
    const Ints shift = load<Ints>(table + table_length(s));
    multiplier = load<Ints>(table), left = shift & (shift > 0), right = left - shift;
    right = right > 31 ? splat(31) : right;
    mask = (Ints)(((Unsigned)splat(1) << (Unsigned)right) - 1);
  }
  Ints operator()(Ints x) const {
    x = (Ints)((Unsigned)x << (Unsigned)left);
    Unsigned low = (Unsigned)x * (Unsigned)multiplier + (1u << 30);
    // halves<kRectified> without a shift is the high word of the nudged product.
    Ints high = (Ints)((Unsigned)halves<kRectified>(x, multiplier, Ints{}) << 1 | low >> 31);
    return (high >> right) - ((high & mask) > (mask >> 1) - (high >> 31));
  }
};

// LiteRT's dense layers round a float64 product, with ties going away from zero.
template <>
struct Halves<kFloat64> {
  const double* factors;

  Halves() = default;
  Halves(const Step& s, int channel) : factors(s.table<double>(s.rescaling) + channel) {}
  Ints operator()(Ints x) const {
    int32_t sums[kLanes], truncated[kLanes];
    store(sums, x);
    for (int i = 0; i < kLanes; i++) truncated[i] = int32_t(max(-1024.0, min(2 * (sums[i] * factors[i]), 1024.0)));
    const Ints result = load<Ints>(truncated);
    return result + (result >> 31);
  }
};

#ifdef QJAX_ROUNDS_DOWN
// The halves are the floor of x * upper + (x * lower +- 2^-s), where `upper` holds the top 24 bits of
// m / 2^(30 + s) and `lower` the other 7. Two fused multiply-adds that round down give that exactly:
// - With u = 2^-(23 + s), the first product is a multiple of u. For |x| <= 2^23 the bracket is less than 2^24 u
//   in size, where every multiple of u is a float32. So rounding it down passes none, and keeps the floor.
// - Rounding the whole down passes no integer.
// - For s <= 14, any larger |x| saturates the output.
template <bool rectified>
struct HalvesByFma {
  Floats upper, lower, nudge;

  HalvesByFma() = default;
  HalvesByFma(const Step& s, int channel) {
    const int32_t* table = s.table<int32_t>(s.rescaling) + channel;
    const Ints multiplier = load<Ints>(table);
    nudge = (Floats)((127 + load<Ints>(table + table_length(s))) << 23);
    upper = __builtin_convertvector(multiplier & ~127, Floats) * (nudge * 0x1p-30f);
    lower = __builtin_convertvector(multiplier & 127, Floats) * (nudge * 0x1p-30f);
  }
  Ints operator()(Ints x) const {
    const Floats real = __builtin_convertvector(x, Floats);
    const Floats signed_nudge = rectified ? nudge : (Floats)((Ints)nudge | (x & INT32_MIN));
    return floor_to_ints(fma_down(real, upper, fma_down(real, lower, signed_nudge)));
  }
};

template <>
struct Halves<kRectifiedByFma> : HalvesByFma<true> {
  using HalvesByFma::HalvesByFma;
};
template <>
struct Halves<kTwiceByFma> : HalvesByFma<false> {
  using HalvesByFma::HalvesByFma;
};
#endif

// The cheapest rounding that is exact for every channel.
inline Rounding rounding_for(const Step& s, const int32_t* multipliers, const int32_t* shifts) {
  if (s.in_float64) return kFloat64;
  int least = -2, most = -2;
  [[maybe_unused]] int32_t least_multiplier = INT32_MAX;
  for (int c = 0; c < s.out_channels; c++) {
    if (multipliers[c] == 0) continue;
    least = min(least, shifts[c]), most = max(most, shifts[c]);
    least_multiplier = min(least_multiplier, multipliers[c]);
  }
  const bool rectified = s.low >= s.output_zero;
#ifdef QJAX_ROUNDS_DOWN
  if (least >= -14 && most <= -1 && least_multiplier >= 1 << 30) return rectified ? kRectifiedByFma : kTwiceByFma;
#endif
  return least < -31 || most > -2 ? kGeneral : rectified ? kRectified : kTwice;
}

inline void pack_rescaling(Step& s, const int32_t* multipliers, const int32_t* shifts) {
  s.rounding = rounding_for(s, multipliers, shifts);
  int32_t* table = s.table<int32_t>(s.rescaling);
  for (int i = 0, c = 0, length = table_length(s); i < length; i++, c = c + 1 < s.out_channels ? c + 1 : 0) {
    if (s.in_float64) {
      store(table + 2 * i, uint64_t{uint32_t(shifts[c])} << 32 | uint32_t(multipliers[c]));
    } else {
      table[i] = multipliers[c];
      table[length + i] = multipliers[c] ? shifts[c] : -2;
    }
  }
}

// Clamps signed bytes to the activation's range, and gives them the output's type.
struct Activation {
  Bytes low, high, flip;
  bool needed;  // A rectifier's int8 output usually fills the type, so saturation has done the work.

  explicit Activation(const Step& s)
      : low(Bytes{} + int8_t(s.low)),
        high(Bytes{} + int8_t(s.high)),
        flip(Bytes{} + s.output_flip()),
        needed(s.low > -128 || s.high < 127 || s.unsigned_output) {}
  Bytes operator()(Bytes x) const {
    if (!needed) return x;
    x = x < low ? low : x;
    return (x > high ? high : x) ^ flip;
  }
};

// Turns a block of sums, from `channel` on, into output bytes. Its constants are meant to stay in registers.
// With a `period` under 4, a block holds the same one or two vectors of channels for several pixels.
template <Rounding mode, int period = 4>
class BlockRescaler {
 public:
  __attribute__((always_inline)) BlockRescaler(const Step& s, int channel)
      : offset_(Shorts{} + int16_t(mode == kGeneral ? s.output_zero : 2 * s.output_zero + 1)), activation_(s) {
    QJAX_UNROLL
    for (int i = 0; i < period; i++) halves_[i] = Halves<mode>(s, channel + i * kLanes);
  }

  // The bytes of any vectors after the first `vectors` mean nothing.
  template <int vectors>
  __attribute__((always_inline)) Bytes bytes(const Ints* sums) const {
    Ints v[4];
    QJAX_UNROLL
    for (int i = 0; i < 4; i++) v[i] = i < vectors ? halves_[i % period](sums[i]) : v[i % 2 % vectors];
    return activation_(narrow<mode != kGeneral>(v, offset_));
  }

 private:
  Halves<mode> halves_[period];
  Shorts offset_;
  Activation activation_;
};

// Calls `body` with the step's rounding as a constant of its type.
template <class Body>
QJAX_INLINE void with_rounding(const Step& s, Body body) {
  switch (s.rounding) {
#ifdef QJAX_ROUNDS_DOWN
    case kRectifiedByFma: return body(std::integral_constant<Rounding, kRectifiedByFma>());
    case kTwiceByFma: return body(std::integral_constant<Rounding, kTwiceByFma>());
#endif
    case kRectified: return body(std::integral_constant<Rounding, kRectified>());
    case kTwice: return body(std::integral_constant<Rounding, kTwice>());
    case kFloat64: return body(std::integral_constant<Rounding, kFloat64>());
    default: return body(std::integral_constant<Rounding, kGeneral>());
  }
}

// A *panel* is up to kBlock neighbouring channels, in rows that are `stride` bytes apart in the output.
//
// A row is written as a whole block unless that would pass `end`. So a narrow panel spills into what follows
// it, which must be written later.
struct Panel {
  int channel, width;
  int64_t stride;
  int8_t *output, *end;
};

template <Rounding mode, int vectors>
void rescale_rows(const Step& s, const int32_t* sums, int64_t pitch, const Panel& panel) {
  const BlockRescaler<mode> rescaler(s, panel.channel);
  const int64_t stride = panel.stride, size = panel.end - panel.output;
  int8_t* const output = panel.output;
  for (int64_t at = 0; at < size; at += stride, sums += pitch) {
    Ints v[vectors];
    QJAX_UNROLL
    for (int i = 0; i < vectors; i++) v[i] = load<Ints>(sums + i * kLanes);
    store_up_to(output + at, rescaler.template bytes<vectors>(v), size - at);
  }
}

// The rows of sums are `pitch` apart, and may be read up to a block past their end.
__attribute__((noinline)) inline void rescale_panel(const Step& s, const int32_t* sums, int64_t pitch,
                                                    const Panel& panel) {
  with_rounding(s, [&](auto mode) {
    if (panel.width <= 2 * kLanes) return rescale_rows<mode, 2>(s, sums, pitch, panel);
    rescale_rows<mode, 4>(s, sums, pitch, panel);
  });
}

// For sums that lie as the output does, from channel 0 on.
inline void rescale(const Step& s, const int32_t* sums, int64_t count, int8_t* output) {
  // A row of a panel holds as many whole pixels as fit.
  const int row = max(1, kBlock / s.out_channels) * s.out_channels;
  for (int channel = (row - 1) / kBlock * kBlock; channel >= 0; channel -= kBlock)
    rescale_panel(s, sums + channel, row, {channel, min(kBlock, row - channel), row, output + channel, output + count});
}

}  // namespace qjax
