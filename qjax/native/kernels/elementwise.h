// Sums and products of two tensors. The second may be a row that repeats, and may be a constant.
#pragma once
#include "rescale.h"

namespace qjax::elementwise {

inline Sizes plan(Step& s) {
  s.work = ceil_div(s.output_size(), kLanes) * (s.kind == kAdd ? 5 : 6);
  return {0, s.constant_second ? s.second_size : 0, sums_bytes(kStripSums) + kStripSums};
}

inline void pack(Step& s, const int8_t* second, const int32_t*) {
  if (s.unsigned_input) s.second_zero -= 128;
  if (s.constant_second) memcpy(s.table<char>(s.weights), second, s.second_size);
}

// TFLM rescales (x - zero) << 20. Splitting the multiplier at bit 11 keeps that within 32 bits.
struct Addend {
  int32_t zero, upper, lower, shift, half, tie, sign;
  Addend(int32_t zero, int32_t multiplier, int32_t exponent) : zero(zero), shift(min(-exponent, 31)) {
    sign = multiplier < 0 ? -1 : 0;
    multiplier = (multiplier ^ sign) - sign;
    upper = multiplier >> 11, lower = multiplier & 2047;
    half = int32_t((1u << shift) >> 1), tie = shift ? -1 : 0;
  }
  Ints operator()(Ints x) const {
    x -= zero;
    Ints high = x * upper + ((x * lower + 1024) >> 11);
    return (((high + half + ((x >> 31) & tie)) >> shift) ^ sign) - sign;
  }
};

// `count` results from as many bytes at `a` and at `b`.
template <class Combine>
__attribute__((noinline)) void apply(const Step& s, const Combine& by_reference, const int8_t* a, const int8_t* b,
                                     int64_t count, int8_t* output, int32_t* sums) {
  const Combine combine = by_reference;  // A copy stays in registers.
  const int8_t flip = s.input_flip();
  for (; count > 0; count -= kStripSums, a += kStripSums, b += kStripSums, output += kStripSums) {
    const int strip = min<int64_t>(kStripSums, count);
    int i = 0;
    for (; i + kLanes <= strip; i += kLanes) store(sums + i, combine(widen(a + i, flip), widen(b + i, flip)));
    if (i < strip) {
      int8_t rest[2][kLanes] = {};
      memcpy(rest[0], a + i, strip - i);
      memcpy(rest[1], b + i, strip - i);
      store(sums + i, combine(widen(rest[0], flip), widen(rest[1], flip)));
    }
    rescale(s, sums, strip, output);
  }
}

// Calls `compute(a, b, count, output)` for each stretch in which neither operand starts over.
template <class Compute>
void for_stretches(const Step& s, const Job& job, const Compute& compute) {
  const int64_t size = s.input_size(), row = s.second_size;
  if (row == size && !s.constant_second)
    return compute(job.input + job.first, job.second + job.first, job.last - job.first, job.output + job.first);

  // A short row is repeated to about a strip, so that the vectors stay full.
  int8_t* repeated = (int8_t*)job.scratch + sums_bytes(kStripSums);
  const int64_t period = min(size, max<int64_t>(1, kStripSums / row) * row);
  const int8_t* held = nullptr;
  for (int64_t at = job.first, count; at < job.last; at += count) {
    const int8_t* second = s.constant_second ? s.table<int8_t>(s.weights) : job.second + at / size * row;
    if (period > row && held != second) {
      memcpy(repeated, held = second, row);
      for (int64_t done = row; done < period; done *= 2) memcpy(repeated + done, repeated, min(done, period - done));
    }
    const int64_t offset = at % size % period;
    count = min(min(period - offset, size - at % size), job.last - at);
    compute(job.input + at, (period > row ? repeated : second) + offset, count, job.output + at);
  }
}

// A sum in output steps is nearly linear in its addends. This computes it with one product for each, in fixed
// point, and knows how far off it can be. Unless it is that close to a tie, it rounds to TFLM's integer.
class Estimate {
 public:
  explicit Estimate(const Step& s) : s_(s) {
    const int32_t* table = s.table<int32_t>(s.rescaling);
    const int shift = -table[table_length(s)];
    if (shift < 2 || shift > 31) return;
    auto slope = [&](int32_t multiplier, int32_t exponent) {
      return multiplier * 0x1p-11 / (int64_t{1} << min(-exponent, 31)) * table[0] / (int64_t{1} << (31 + shift));
    };
    const double first = slope(s.input_multiplier, s.input_shift), second = slope(s.second_multiplier, s.second_shift);
    const double largest = 255 * (__builtin_fabs(first) + __builtin_fabs(second));
    while (bits_ > kFewestBits && largest * (1 << bits_) >= 1 << 30) bits_--;
    // Rounding the slopes moves the estimate by at most 255 units. TFLM's own roundings before the last move its
    // result by at most 1 + 1 + 1/2 times 2^-shift steps.
    error_ = 257 + (int64_t{3} << bits_ >> shift);
    usable_ = bits_ > kFewestBits && error_ < 1 << (bits_ - 9);
    if (!usable_) return;
    auto fixed = [&](double x) { return int32_t(x * (1 << bits_) + __builtin_copysign(0.5, x)); };
    first_ = fixed(first), second_ = fixed(second);
    start_ = (1 << (bits_ - 1)) + error_ - first_ * s.input_zero - second_ * s.second_zero;
  }

  // Writes whole blocks of results up to the first that is in doubt, and returns how many results that is.
  template <int8_t flip>
  __attribute__((noinline)) int64_t write(const int8_t* a, const int8_t* b, int64_t count, int8_t* output) const {
    if (!usable_) return 0;
    const int32_t first = first_, second = second_, start = start_, bits = bits_, doubtful = 2 * error_;
    const Shorts zero = Shorts{} + int16_t(s_.output_zero);
    const Activation activation(s_);
    int64_t at = 0;
    for (; at + kBlock <= count; at += kBlock) {
      Ints steps[4], least_fraction = {};
      QJAX_UNROLL
      for (int i = 0; i < 4; i++) {
        const Ints sum = widen(a + at + i * kLanes, flip) * first + widen(b + at + i * kLanes, flip) * second + start;
        const Ints fraction = sum & ((1 << bits) - 1);
        least_fraction = i == 0 ? fraction : fraction < least_fraction ? fraction : least_fraction;
        steps[i] = sum >> splat(bits);
      }
      if (any_below(least_fraction, doubtful)) break;
      store(output + at, activation(narrow<false>(steps, zero)));
    }
    return at;
  }

 private:
  static constexpr int kFewestBits = 16;
  const Step& s_;
  bool usable_ = false;
  int32_t bits_ = 24;  // after the point
  int32_t first_ = 0, second_ = 0, start_ = 0, error_ = 0;
};

inline void add(const Step& s, const Job& job) {
  const Addend first(s.input_zero, s.input_multiplier, s.input_shift);
  const Addend second(s.second_zero, s.second_multiplier, s.second_shift);
  const auto exactly = [=](Ints a, Ints b) { return first(a) + second(b); };
  const Estimate estimate(s);
  for_stretches(s, job, [&](const int8_t* a, const int8_t* b, int64_t count, int8_t* output) {
    // Scales in a simple ratio give a tie in every block. So while estimates keep failing, the exact stretches grow.
    for (int64_t at = 0, stretch = kBlock / 2; at < count; at += stretch) {
      const int64_t estimated = s.unsigned_input ? estimate.write<-128>(a + at, b + at, count - at, output + at)
                                                 : estimate.write<0>(a + at, b + at, count - at, output + at);
      at += estimated;
      stretch = min(count - at, estimated ? kBlock : 2 * stretch);
      apply(s, exactly, a + at, b + at, stretch, output + at, (int32_t*)job.scratch);
    }
  });
}

inline void multiply(const Step& s, const Job& job) {
  const int32_t first_zero = s.input_zero, second_zero = s.second_zero;
  const auto product = [=](Ints a, Ints b) { return (a - first_zero) * (b - second_zero); };
  for_stretches(s, job, [&](const int8_t* a, const int8_t* b, int64_t count, int8_t* output) {
    apply(s, product, a, b, count, output, (int32_t*)job.scratch);
  });
}

}  // namespace qjax::elementwise
