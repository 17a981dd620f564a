// Sums and products of two tensors. The second may be a row that repeats, and may be a constant.
#pragma once
#include "rescale.h"

namespace qjax::elementwise {

inline Sizes plan(Step& s) {
  s.work = ceil_div(s.output_size(), kLanes) * (s.kind == kAdd ? 16 : 8);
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
inline void apply(const Step& s, const Combine combine, const int8_t* a, const int8_t* b, int64_t count,
                  int8_t* output, int32_t* sums) {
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

template <class Combine>
void broadcast(const Step& s, const Job& job, const Combine combine) {
  int32_t* sums = (int32_t*)job.scratch;
  const int64_t size = s.input_size(), row = s.second_size;
  if (row == size && !s.constant_second)
    return apply(s, combine, job.input + job.first, job.second + job.first, job.last - job.first,
                 job.output + job.first, sums);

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
    apply(s, combine, job.input + at, (period > row ? repeated : second) + offset, count, job.output + at, sums);
  }
}

inline void add(const Step& s, const Job& job) {
  const Addend first(s.input_zero, s.input_multiplier, s.input_shift);
  const Addend second(s.second_zero, s.second_multiplier, s.second_shift);
  broadcast(s, job, [=](Ints a, Ints b) { return first(a) + second(b); });
}

inline void multiply(const Step& s, const Job& job) {
  const int32_t first_zero = s.input_zero, second_zero = s.second_zero;
  broadcast(s, job, [=](Ints a, Ints b) { return (a - first_zero) * (b - second_zero); });
}

}  // namespace qjax::elementwise
