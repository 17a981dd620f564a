// Softmax over the channels, by the steps of qjax/ops/normalisation.py.
#pragma once
#include "functions16.h"

namespace qjax::softmax {

using namespace lanes;

constexpr int kSumBits = 12, kEnds = 513;

// For bytes, the table holds the exponential of each distance from a row's maximum. For int16 there are two,
// of exp and of 1 / (1 + x), each with the ends of its 512 lines.
inline Sizes plan(Step& s) {
  s.work = s.out_height * (100 + ceil_div(s.channels, kLanes) * (30 + 2 * kLanes));
  return {0, 4 * (s.input_width == 1 ? 256 : 2 * kEnds), sums_bytes(s.channels)};
}

inline void pack(Step& s, const int8_t* given, const int32_t*) {
  int32_t* table = s.table<int32_t>(s.weights);
  const int32_t* entries = (const int32_t*)given;
  if (s.input_width == 1) return (void)memcpy(table, entries, 4 * 256);
  for (int i = 0; i + 1 < 2 * kEnds; i++) table[i] = functions16::point(entries[i], entries[i + 1]);
}

inline int32_t times(int32_t a, int32_t b) { return int32_t((int64_t{a} * b + (1 << 30)) >> 31); }
inline int32_t saturated(int64_t x) { return int32_t(max<int64_t>(INT32_MIN, min<int64_t>(x, INT32_MAX))); }

// 2^62 / x for an x whose top bit is set, by three Newton steps from 48/17 - 32/17 * x / 2^32.
inline int32_t reciprocal(uint32_t x) {
  constexpr int32_t kOne = 1 << 29;
  constexpr int32_t kStart = int32_t(48.0 / 17 * kOne + 0.5), kSlope = -int32_t(32.0 / 17 * kOne + 0.5);
  const int32_t half = x >> 1;
  int32_t estimate = kStart + times(half, kSlope);
  for (int i = 0; i < 3; i++) estimate += saturated(4 * int64_t{times(estimate, kOne - times(half, estimate))});
  return saturated(2 * int64_t{estimate});
}

// `interpolate` of qjax/ops/tables.py, after clamping x to int16.
QJAX_INLINE Ints interpolated(const int32_t* table, Ints x) {
  x = lower(higher(x, splat(INT16_MIN)), splat(INT16_MAX));
  return functions16::along_line(look_up(table, (x >> 7) + 256), x);
}

// x / 2^shift with ties going up, for an x that is not negative and a shift of at least 1.
QJAX_INLINE Ints rounded_right(Ints x, int shift) { return (Ints)((((Unsigned)x >> min(shift - 1, 31)) + 1) >> 1); }

template <bool of_bytes>
void run_rows(const Step& s, const Job& job) {
  const Format format = input_format(s);
  const Results results(s, job.output);
  const Rescaler to_table(s.multiplier, s.shift);
  const int32_t* table = s.table<int32_t>(s.weights);
  const int64_t depth = s.channels;
  int32_t* kept = (int32_t*)job.scratch;
  for (int64_t row = job.first; row < job.last; row++) {
    // Lanes past the end of the row repeat its first element.
    const Ints first = format.one(job.input, row * depth);
    Ints highest = first, sums = {};
    for (int64_t c = 0; c < depth; c += kLanes) {
      const Ints x = first ^ ((format.read(job.input, row * depth + c, depth - c) ^ first) & first_lanes(depth - c));
      store(kept + c, x);
      highest = higher(highest, x);
    }
    const int32_t largest = largest_of(highest);
    for (int64_t c = 0; c < depth; c += kLanes) {
      const Ints distance = largest - load<Ints>(kept + c);
      const Ints power = of_bytes ? look_up_in_256(table, distance) : interpolated(table, to_table(-distance) + INT16_MAX);
      store(kept + c, power);
      sums += (of_bytes ? rounded_right(power, kSumBits) : power) & first_lanes(depth - c);
    }
    const uint32_t total = max(sum_of(sums), 1);
    const int headroom = __builtin_clz(total);
    if (of_bytes) {
      const Ints fraction = splat(reciprocal(total << headroom)), lowest = splat(s.low);
      const int shift = kSumBits - headroom + 31 - 8 * s.output_width;
      for (int64_t c = 0; c < depth; c += kLanes) {
        const Ints share = rounded_right(doubling_high(load<Ints>(kept + c), fraction), shift);
        results.write(row * depth + c, depth - c, share + lowest);
      }
    } else {
      const int32_t normalised = ((int64_t{total} << (headroom - 1)) + (1 << 13)) >> 14;
      const Ints inverse = interpolated(table + kEnds, splat(normalised - 3 * (1 << 15)));
      for (int64_t c = 0; c < depth; c += kLanes)
        results.write(row * depth + c, depth - c, rounded_right(2 * load<Ints>(kept + c) * inverse, 32 - headroom));
    }
  }
}

inline void run(const Step& s, const Job& job) { s.input_width == 1 ? run_rows<true>(s, job) : run_rows<false>(s, job); }

}  // namespace qjax::softmax
