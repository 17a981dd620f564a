// Convolution, dense layers and depthwise convolution, of int16 inputs and int8 weights.
#pragma once
#include "matrix.h"

// Each window is copied into a row of a matrix. Padding holds the zero point, which the bias makes up for.
namespace qjax::convolution16 {

using namespace matrix;

inline Shape shape_of(const Step& s) {
  return {int64_t{s.kernel_height} * s.kernel_width * s.channels, s.out_channels, 1};
}

inline Sizes plan(Step& s) {
  const Shape shape = shape_of(s);
  s.work = shape.work(int64_t{s.out_height} * s.out_width);
  return {0, shape.right_bytes(), shape.left_bytes() + shape.sums_bytes()};
}

inline void pack(Step& s, const int8_t* weights, const int32_t* numbers) {
  const Right right(shape_of(s), s.table<char>(s.weights));
  for (int first = 0; first < s.out_channels; first += kLanes) {
    const Wide sums = right.pack(first, Format(1, false), weights, true, 0);
    for (int c = first; c < min(first + kLanes, s.out_channels); c++)
      right.accumulators[c / kLanes].set(s, numbers, c, -sums[c - first] * s.input_zero);
  }
}

inline void copy_window(const Step& s, const int16_t* image, int top, int left, int16_t* to) {
  const bool whole_rows = s.dilation_x == 1 && left >= 0 && left + s.kernel_width <= s.width;
  const int together = whole_rows ? s.kernel_width : 1;
  const int64_t length = int64_t{together} * s.channels;
  const int16_t zero = s.input_zero;
  for (int row = 0, y = top; row < s.kernel_height; row++, y += s.dilation_y)
    for (int column = 0; column < s.kernel_width; column += together, to += length) {
      const int x = left + column * s.dilation_x;
      if (y >= 0 && y < s.height && x >= 0 && x < s.width) {
        memcpy(to, image + (int64_t{y} * s.width + x) * s.channels, 2 * length);
      } else {
        for (int64_t i = 0; i < length; i++) to[i] = zero;
      }
    }
}

inline void run(const Step& s, const Job& job) {
  const Right right(shape_of(s), s.table<char>(s.weights));
  int32_t *left = (int32_t*)job.scratch, *sums = (int32_t*)(job.scratch + right.shape.left_bytes());
  const int8_t* image = job.input + job.first / s.out_height * s.input_size();
  int y = job.first % s.out_height, x = 0;
  for (int64_t pixel = job.first * s.out_width, last = job.last * s.out_width, count; pixel < last; pixel += count) {
    count = min<int64_t>(kBand, last - pixel);
    for (int64_t i = 0; i < count; i++) {
      int16_t* window = (int16_t*)(left + i * right.shape.words());
      copy_window(s, (const int16_t*)image, y * s.stride_y - s.top, x * s.stride_x - s.left, window);
      if (++x == s.out_width) x = 0, y++;
      if (y == s.out_height) y = 0, image += s.input_size();
    }
    multiply(s, left, count, right, sums, job.output, pixel);
  }
}

}  // namespace qjax::convolution16

// One filter for each channel, of so few taps that its sum fits 32 bits.
// Weights are packed as an accumulator for each vector of channels, then [vector][tap], each in the low half of a lane.
namespace qjax::depthwise16 {

using namespace lanes;

inline int64_t accumulator_bytes(const Step& s) { return ceil_div(s.channels, kLanes) * sizeof(Accumulator); }

inline Sizes plan(Step& s) {
  const int64_t vectors = ceil_div(s.channels, kLanes);
  s.taps = s.kernel_height * s.kernel_width;
  s.work = int64_t{s.out_height} * s.out_width * vectors * (3 * s.taps + 16);
  return {0, accumulator_bytes(s) + vectors * s.taps * int64_t{sizeof(Ints)}, 0};
}

inline void pack(Step& s, const int8_t* weights, const int32_t* numbers) {
  int32_t* packed = s.table<int32_t>(s.weights + accumulator_bytes(s));
  for (int64_t c = 0; c < s.channels; c++) {
    s.table<Accumulator>(s.weights)[c / kLanes].set(s, numbers, c, 0);
    for (int64_t tap = 0; tap < s.taps; tap++)
      packed[(c / kLanes * s.taps + tap) * kLanes + c % kLanes] = uint16_t(weights[tap * s.channels + c]);
  }
}

// The taps from `first` to before `last` lie inside a side of the image.
struct Inside {
  int first, last;
  Inside(int start, int taps, int dilation, int side) : first(0), last(taps) {
    while (first < last && start + first * dilation < 0) first++;
    while (first < last && start + (last - 1) * dilation >= side) last--;
  }
};

inline void run(const Step& s, const Job& job) {
  const Format format(2, false);
  const Results results(s, job.output);
  const Ints zero = splat(s.input_zero);
  const int64_t channels = s.channels, kernel_width = s.kernel_width, out_width = s.out_width;
  const int64_t x_step = s.dilation_x * channels, y_step = s.dilation_y * channels * s.width;
  for (int64_t row = job.first; row < job.last; row++) {
    const int8_t* image = job.input + row / s.out_height * s.input_size();
    const int top = row % s.out_height * s.stride_y - s.top;
    const Inside rows(top, s.kernel_height, s.dilation_y, s.height);
    for (int64_t c = 0; c < channels; c += kLanes) {
      const Accumulator& accumulator = s.table<Accumulator>(s.weights)[c / kLanes];
      const Accumulator::Rounder rounded(s, accumulator);
      const int32_t* weights = s.table<int32_t>(s.weights + accumulator_bytes(s)) + c * s.taps;
      for (int64_t column = 0; column < out_width; column++) {
        const int left = column * s.stride_x - s.left;
        const Inside columns(left, kernel_width, s.dilation_x, s.width);
        const int64_t corner = (int64_t{top} * s.width + left) * channels + c;
        Ints sum = {};
        for (int64_t y = rows.first; y < rows.last; y++)
          for (int64_t x = columns.first; x < columns.last; x++) {
            const Ints steps = format.read(image, corner + y * y_step + x * x_step, channels - c) - zero;
            sum = dot_pairs(sum, steps, load<Ints>(weights + (y * kernel_width + x) * kLanes));
          }
        const Wide total = accumulator.start() + products(sum, accumulator.factor());
        results.write_steps((row * out_width + column) * channels + c, channels - c, rounded(total));
      }
    }
  }
}

}  // namespace qjax::depthwise16
