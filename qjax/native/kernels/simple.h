// Pooling, mean, padding, concatenation and tables.
#pragma once
#include "rescale.h"

namespace qjax::simple {

inline Sizes plan(Step& s) {
  s.work = ceil_div(s.output_size(), kLanes) * (4 + s.kernel_height * s.kernel_width);
  const int64_t table = s.kind == kTable ? 256 : s.kind == kMean ? 4 * s.channels : 0;
  return {0, table, sums_bytes(s.channels)};
}

inline void pack(Step& s, const int8_t* table, const int32_t* bias) {
  if (s.kind == kTable) {
    memcpy(s.table<char>(s.weights), table, 256);
    s.adds_constant = true;
    for (int i = 0; i < 256; i++) s.adds_constant &= table[i] == int8_t(table[0] + i);
  }
  if (s.kind == kMean) memcpy(s.table<char>(s.weights), bias, 4 * s.channels);
}

template <bool largest>
QJAX_INLINE void gather(const int8_t* __restrict pixel, int channels, int8_t flip, int32_t* __restrict sums) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes) {
    Ints old = load<Ints>(sums + c), x = widen(pixel + c, flip);
    store(sums + c, largest ? (x > old ? x : old) : old + x);
  }
  for (; c < channels; c++) {
    int32_t x = int8_t(pixel[c] ^ flip);
    sums[c] = largest ? max(sums[c], x) : sums[c] + x;
  }
}

template <Kind kind>
void pool(const Step& s, const Job& job) {
  int32_t* __restrict sums = (int32_t*)job.scratch;
  const int channels = s.channels, low = s.low, high = s.high, shifted = s.unsigned_input ? 128 : 0;
  const int8_t flip = s.input_flip();
  int8_t* __restrict output = job.output + job.first * s.out_width * channels;
  for (int64_t row = job.first; row < job.last; row++) {
    const int8_t* input = job.input + row / s.out_height * s.input_size();
    const int top = row % s.out_height * s.stride_y - s.top;
    const int y0 = max(top, 0), y1 = min(top + s.kernel_height, s.height);
    for (int column = 0; column < s.out_width; column++, output += channels) {
      const int left = column * s.stride_x - s.left, x0 = max(left, 0), x1 = min(left + s.kernel_width, s.width);
      const int count = max(1, (y1 - y0) * (x1 - x0));
      if (kind == kMean) {
        memcpy(sums, s.table<char>(s.weights), 4 * channels);
      } else {
        for (int c = 0; c < channels; c += kLanes) store(sums + c, splat(kind == kMaxPool ? -128 : shifted * count));
      }
      for (int y = y0; y < y1; y++)
        for (int x = x0; x < x1; x++)
          gather<kind == kMaxPool>(input + (int64_t{y} * s.width + x) * channels, channels, flip, sums);
      if (kind == kMean) {
        rescale(s, sums, channels, output);
        continue;
      }
      // The extra half keeps the quotient clear of whole numbers, so the reciprocal's error cannot matter.
      const double reciprocal = 1.0 / count, nudge = count / 2 + 0.5;
      for (int c = 0; c < channels; c++) {
        int32_t value = sums[c];
        if (kind == kAveragePool) value = int32_t((value + __builtin_copysign(nudge, value)) * reciprocal) - shifted;
        output[c] = int8_t(min(max(value, low), high) ^ flip);
      }
    }
  }
}

inline void pad(const Step& s, const Job& job) {
  const int64_t length = int64_t{s.width} * s.channels, padded = int64_t{s.out_width} * s.channels;
  memset(job.output + job.first * padded, s.padding(), (job.last - job.first) * padded);
  for (int64_t row = job.first; row < job.last; row++) {
    const int64_t y = row % s.out_height - s.top;
    if (y < 0 || y >= s.height) continue;
    memcpy(job.output + row * padded + s.left * s.channels, job.input + (row / s.out_height * s.height + y) * length,
           length);
  }
}

// One input of a concatenation.
inline void join(const Step& s, const Job& job) {
  for (int64_t row = job.first; row < job.last; row++)
    memcpy(job.output + row * s.out_width + s.left, job.input + row * s.width, s.width);
}

inline void look_up(const Step& s, const Job& job) {
  const int8_t* table = s.table<int8_t>(s.weights);
  const uint8_t* __restrict input = (const uint8_t*)job.input;
  int8_t* __restrict output = job.output;
  const int8_t constant = table[0];
  if (s.adds_constant) {
    for (int64_t i = job.first, last = job.last; i < last; i++) output[i] = int8_t(input[i] + constant);
  } else {
    for (int64_t i = job.first, last = job.last; i < last; i++) output[i] = table[input[i]];
  }
}

}  // namespace qjax::simple
