// Softmax over the channels, by the steps of `_softmax_of_bytes` in qjax/ops/normalisation.py.
#pragma once
#include "step.h"

namespace qjax::softmax {

constexpr int kTableBytes = 256 * sizeof(int32_t), kSumBits = 12;

inline Sizes plan(Step& s) {
  s.work = 8 * s.output_size() + 100 * s.out_height;
  return {0, kTableBytes, 0};
}

// The table holds the exponential of each distance from a row's maximum.
inline void pack(Step& s, const int8_t* table, const int32_t*) { memcpy(s.table<char>(s.weights), table, kTableBytes); }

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

inline void run(const Step& s, const Job& job) {
  const int32_t* powers = s.table<int32_t>(s.weights);
  const int depth = s.channels;
  const int8_t flip = s.input_flip();
  for (int64_t row = job.first; row < job.last; row++) {
    const int8_t* __restrict x = job.input + row * depth;
    int8_t* __restrict output = job.output + row * depth;
    int8_t largest = -128;
    for (int c = 0; c < depth; c++) largest = max(largest, int8_t(x[c] ^ flip));
    auto power = [=](int c) { return powers[largest - int8_t(x[c] ^ flip)]; };
    uint32_t total = 0;
    for (int c = 0; c < depth; c++) total += (uint32_t(power(c)) + (1 << (kSumBits - 1))) >> kSumBits;
    const int headroom = __builtin_clz(total), shift = kSumBits - headroom + 31 - 8;
    const int32_t fraction = reciprocal(total << headroom);
    for (int c = 0; c < depth; c++) {
      const int64_t share = (times(fraction, power(c)) + (int64_t{1} << (shift - 1))) >> shift;
      output[c] = int8_t((min<int64_t>(share, 255) - 128) ^ flip);
    }
  }
}

}  // namespace qjax::softmax
