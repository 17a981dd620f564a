// Pooling over windows, and sums and means over adjacent axes, of 8 or 16 bits.
#pragma once
#include "lanes.h"

namespace qjax::pooling {

using namespace lanes;

inline Sizes plan(Step& s) {
  const int64_t window = int64_t{s.kernel_height} * s.kernel_width, pixels = int64_t{s.out_height} * s.out_width;
  const bool along_rows = (s.kind == kMean || s.kind == kSum) && s.channels == 1;
  s.work = pixels * (along_rows ? 10 + 2 * ceil_div(window, kLanes) : ceil_div(s.channels, kLanes) * (8 + 2 * window));
  return {0, 0, 0};
}

inline void pack(Step&, const int8_t*, const int32_t*) {}

// x / count with ties going away from zero.
QJAX_INLINE Ints divided(Ints x, int32_t count) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  const Ints sign = x >> 31;
  // The extra half keeps the quotient clear of whole numbers, so the reciprocal's error cannot matter.
  const Doubles nudged = __builtin_convertvector((x ^ sign) - sign, Doubles) + (count / 2 + 0.5);
  return (__builtin_convertvector(nudged * (1.0 / count), Ints) ^ sign) - sign;
}

template <Kind kind>
void pool(const Step& s, const Job& job) {
  const Format format = input_format(s);
  const Results results(s, job.output);
  const int64_t channels = s.channels, width = s.width;
  const int32_t shifted = s.unsigned_input ? 128 : 0;
  int64_t at = job.first * s.out_width * channels;
  for (int64_t row = job.first; row < job.last; row++) {
    const int8_t* input = job.input + row / s.out_height * s.input_size();
    const int top = row % s.out_height * s.stride_y - s.top;
    const int y0 = max(top, 0), y1 = min(top + s.kernel_height, s.height);
    for (int column = 0; column < s.out_width; column++, at += channels) {
      const int left = column * s.stride_x - s.left, x0 = max(left, 0), x1 = min(left + s.kernel_width, s.width);
      const int count = max(1, (y1 - y0) * (x1 - x0));
      for (int64_t c = 0; c < channels; c += kLanes) {
        Ints found = splat(kind == kMaxPool ? INT16_MIN : shifted * count);
        for (int y = y0; y < y1; y++)
          for (int x = x0; x < x1; x++) {
            const Ints pixel = format.read(input, (y * width + x) * channels + c, channels - c);
            found = kind == kMaxPool ? higher(found, pixel) : found + pixel;
          }
        results.write(at + c, channels - c, kind == kMaxPool ? found : divided(found, count) - shifted);
      }
    }
  }
}

// The input is [row][term][channel]. The multiplier of a mean has the division in it.
inline void sum(const Step& s, const Job& job) {
  const Format format = input_format(s);
  const Results results(s, job.output);
  const Rescaler rescaled(s.multiplier, s.shift);
  const int8_t* input = job.input;
  const int64_t terms = s.width, channels = s.channels, last = job.last;
  const Ints start = splat(-s.width * s.input_zero);
  if (channels == 1) {
    for (int64_t row = job.first; row < last; row += kLanes) {
      Ints totals = start;
      for (int lane = 0; lane < min<int64_t>(kLanes, last - row); lane++) {
        Ints sums = {};
        for (int64_t i = 0; i < terms; i += kLanes)
          sums += format.read(input, (row + lane) * terms + i, terms - i) & first_lanes(terms - i);
        totals += sum_of(sums) & first_lanes(lane + 1) & ~first_lanes(lane);
      }
      results.write_steps(row, last - row, rescaled(totals));
    }
    return;
  }
  for (int64_t row = job.first; row < last; row++)
    for (int64_t c = 0; c < channels; c += kLanes) {
      Ints totals = start;
      for (int64_t i = 0; i < terms; i++) totals += format.read(input, (row * terms + i) * channels + c, channels - c);
      results.write_steps(row * channels + c, channels - c, rescaled(totals));
    }
}

}  // namespace qjax::pooling
