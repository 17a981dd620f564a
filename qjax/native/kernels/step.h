// One operator of a program: what Python describes, and what packing adds to it.
#pragma once
#include "simd.h"

namespace qjax {

enum Kind : int32_t {
  kConvolution, kDepthwise, kAdd, kMaxPool, kAveragePool, kMean, kPad, kTable, kMultiply, kSoftmax, kJoin,
  kResize, kSum, kMove, kMatmul, kAnyAdd, kAnyMultiply, kSquaredDifference, kMaximum, kMinimum, kConvolution16,
  kDepthwise16, kRequantize, kInterpolate, kLogistic, kTanh, kInverseRoot, kTable16
};

// A tensor is in one of the call's buffers or, where `buffer` is negative, at an offset in the arena.
struct Place {
  int32_t buffer, offset;
};

// `View` in views.py: the sizes of the result's axes, and the operands' strides along them, in elements.
struct View {
  static constexpr int kAxes = 5;
  int32_t sizes[kAxes], input_strides[kAxes], second_strides[kAxes], start;
};

// The fields of `Step` in steps.py, in the same order.
struct Description {
  Place input, second, output;
  Kind kind;
  int32_t height, width, channels, out_height, out_width, out_channels;
  int32_t kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, top, left;
  int32_t unsigned_input, unsigned_output;
  int32_t unsigned_weights;  // 0 for int8; else how many int8 terms a weight less its zero point may need
  int32_t in_float64;        // each multiplier and shift are the low and the high word of a float64 factor
  int32_t second_size, constant_second, constant_input;
  int32_t input_width, second_width, output_width;  // bytes of an element
  int32_t wide_sums;                                // 48-bit accumulators: the biases' high words end the numbers
  int32_t transposed_input, transposed_second;
  View view;
};

// The start of a step's numbers. A bias, a multiplier and a shift for each output channel follow.
struct Numbers {
  int32_t input_zero, second_zero, output_zero, low, high;
  int32_t input_multiplier, input_shift, second_multiplier, second_shift;
};

// Kernels compute on signed bytes: unsigned ones have their top bit flipped as they are read and written.
struct Step : Description, Numbers {
  int32_t multiplier, shift;               // of the first channel
  Rounding rounding;
  int32_t period;                          // of the rescaling tables: a multiple of the output channels
  int32_t taps, tap_words;                 // runs of words that one output reads
  int32_t padded_width, band, strip;       // staged columns; output rows staged, and pixels summed, at once
  int32_t fold;                            // depthwise: neighbouring pixels in one vector
  int32_t adds_constant;                   // a table that only moves the zero point
  int64_t rescaling, offsets, weights;     // bytes from this step to its packed tables
  int64_t work;                            // for one sample, in vector operations

  int8_t input_flip() const { return unsigned_input ? -128 : 0; }
  int8_t output_flip() const { return unsigned_output ? -128 : 0; }
  int8_t staging_flip() const { return int8_t(input_flip() ^ kInputOffset); }
  int8_t padding() const { return int8_t(input_zero ^ input_flip()); }
  // Bytes of one sample.
  int64_t input_size() const { return int64_t{height} * width * channels * input_width; }
  int64_t output_size() const { return int64_t{out_height} * out_width * out_channels * output_width; }
  int parts() const { return unsigned_weights && kGroup == 4 ? unsigned_weights : 1; }
  template <class T>
  T* table(int64_t offset) const {
    return (T*)((char*)this + offset);
  }
};

// A kernel computes output rows [first, last), counted through all the samples at these addresses.
struct Job {
  const int8_t *input, *second;
  int8_t* output;
  int64_t first, last;
  char* scratch;
};

// Bytes that a step needs, which depend on its description alone.
struct Sizes {
  int64_t offsets, weights, scratch;
};

constexpr int kBlock = 4 * kLanes;  // Sums become bytes this many at a time.
constexpr int kStripSums = 3072;    // Sums kept before rescaling: they stay in the first-level cache.

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 64) * 64; }
constexpr int64_t sums_bytes(int64_t count) { return aligned(4 * (count + kBlock)); }

// A weight less its zero point, or one of the terms that add up to it where it does not fit an Element.
inline int weight_term(const Step& s, int8_t stored, int part) {
  if (!s.unsigned_weights) return stored;
  int rest = uint8_t(stored) - s.second_zero;
  if (s.parts() == 1) return rest;
  rest -= max(-128 * part, min(rest, 127 * part));  // What the terms before hold.
  return max(-128, min(rest, 127));
}

// The bias, less what the input's zero point adds to a sum of staged inputs times these weights.
inline int32_t folded_bias(const Step& s, int32_t bias, int32_t weight_sum) {
  return bias - (s.input_zero + kInputOffset) * weight_sum;
}

}  // namespace qjax
