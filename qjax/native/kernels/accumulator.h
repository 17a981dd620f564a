// From sums of products to results, for a vector of output channels: `requantize` of qjax/ops/accumulate.py.
//
// A sum of int16 inputs outgrows 32 bits, so it is taken in parts. Its rescaling starts with a product by a
// 16-bit multiplier. So each part is multiplied by that as it is widened, and no 64-bit product is needed.
#pragma once
#include "lanes.h"

namespace qjax::lanes {

class Accumulator {
 public:
  // The step's `numbers` start with its biases. `correction` is added to the channel's bias.
  void set(const Step& s, const int32_t* numbers, int channel, int64_t correction) {
    const int64_t channels = s.out_channels;
    const int64_t high = s.wide_sums ? numbers[3 * channels + channel] : 0;
    const int64_t bias = high * (int64_t{1} << 32) + uint32_t(numbers[channel]);
    set_lane(s, channel % kLanes, bias + correction, numbers[channels + channel], numbers[2 * channels + channel]);
  }

  void set_lane(const Step& s, int lane, int64_t bias, int32_t multiplier, int32_t shift) {
    int64_t &start = start_[lane % 2][lane / 2], &right = right_[lane % 2][lane / 2];
    multiplier_[lane] = multiplier, shift_[lane] = shift;
    factor_[lane] = 1, start = bias, right = 0;
    if (!s.wide_sums || s.in_float64) return;
    factor_[lane] = int32_t(min<int64_t>((int64_t{multiplier} + (1 << 15)) >> 16, INT16_MAX));
    right = shift > 15 ? 63 : 15 - shift;
    start = bias * factor_[lane] + (shift < 15 ? int64_t{1} << (right - 1) : 0);
  }

  // A total is `start()`, plus `products(part, factor())` for each part of the sum.
  Wide start() const { return load<Wide>(start_); }
  Ints factor() const { return load<Ints>(factor_); }

  // Turns totals into steps of the result.
  class Rounder {
   public:
    Rounder(const Step& s, const Accumulator& of)
        : of_(of),
          right_(load<Wide>(of.right_)),
          rescaled_(load<Ints>(of.multiplier_), load<Ints>(of.shift_)),
          wide_(s.wide_sums),
          in_float64_(s.in_float64) {}

    __attribute__((always_inline)) Ints operator()(Wide total) const {
      if (in_float64_) return of_.in_float64(total.even, total.odd, wide_);
      if (wide_) return words_of<0>({total.even >> right_.even, total.odd >> right_.odd});
      return rescaled_(words_of<0>(total));
    }

   private:
    const Accumulator& of_;
    Wide right_;
    Rescaler rescaled_;
    bool wide_, in_float64_;
  };

 private:
  __attribute__((noinline)) Ints in_float64(Longs even, Longs odd, bool wide) const {
    constexpr double kLargest = 1 << 30;
    Ints steps = {};
    for (int lane = 0; lane < kLanes; lane++) {
      const int64_t total = Wide{even, odd}[lane];
      const uint64_t bits = uint64_t{uint32_t(shift_[lane])} << 32 | uint32_t(multiplier_[lane]);
      const double product = double(wide ? total : int32_t(total)) * load<double>(&bits);
      steps[lane] = int32_t(__builtin_round(max(-kLargest, min(product, kLargest))));
    }
    return steps;
  }

  int64_t start_[2][kLanes / 2], right_[2][kLanes / 2];
  int32_t factor_[kLanes], multiplier_[kLanes], shift_[kLanes];
};

}  // namespace qjax::lanes
