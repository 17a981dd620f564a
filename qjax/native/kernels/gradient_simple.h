// The backward passes of sums, products, tables and pooling, and the choice among all of them.
#pragma once
#include "gradient_convolution.h"

namespace qjax::gradient {

class Sum : public Call {
 public:
  Sum(const Description& step, const Operands& operands, int64_t samples, int threads) : Call(step, operands, samples) {
    divide(threads, 6 * pixels_ / kLanes);
  }

  void through(int64_t sample, float* sums, float*) const override {
    keep(sample * pixels_, pixels_, io.input_result + sample * pixels_, sums, nullptr);
  }
};

// The weights are the scales of the two operands, and their result is the cotangent of the second one.
class Multiply : public Call {
 public:
  Multiply(const Description& step, const Operands& operands, int64_t samples, int threads)
      : Call(step, operands, samples) {
    divide(threads, 16 * int64_t{pixels_} / kLanes);
  }

  void through(int64_t sample, float* sums, float*) const override {
    const int64_t start = sample * pixels_, row = s.second_size;
    const int8_t flip = s.unsigned_input ? -128 : 0;
    const int32_t zero = io.input_zero + flip, second_zero = io.second_zero + flip;
    const float scale = io.weights[0], second_scale = io.weights[1];
    keep(start, pixels_, io.input_result + start, sums, nullptr);
    const int8_t* __restrict second = io.second + sample * row;
    float* __restrict of_second = io.weight_result + sample * row;
    memset(of_second, 0, 4 * row);
    for (int64_t at = start; at < start + pixels_; at += row) {
      const int8_t* __restrict first = io.input + at;
      float* __restrict of_first = io.input_result + at;
      for (int64_t i = 0; i < row; i++) {
        of_second[i] += of_first[i] * (float(int8_t(first[i] ^ flip) - zero) * scale);
        of_first[i] *= float(int8_t(second[i] ^ flip) - second_zero) * second_scale;
      }
    }
  }
};

// The weights are the slope at each input byte, and their result is the sum of the cotangents at each.
class Table : public Call {
 public:
  Table(const Description& step, const Operands& operands, int64_t samples, int threads) : Call(step, operands, samples) {
    divide(threads, 6 * int64_t{pixels_}, 256 * kCopies);
  }

  void through(int64_t sample, float* sums, float*) const override {
    const uint8_t* input = (const uint8_t*)io.input + sample * pixels_;
    const float *cotangents = io.cotangent + sample * pixels_, *slopes = io.weights;
    float *result = io.input_result + sample * pixels_, *by_byte = own_sums(sums);
    for (uint64_t i = 0, count = pixels_; i < count; i++) {
      const uint64_t byte = input[i];
      const float cotangent = cotangents[i];
      result[i] = slopes[byte] * cotangent;
      by_byte[byte * kCopies + i % kCopies] += cotangent;
    }
  }

  void finish() const override {
    Call::finish();
    memset(io.weight_result, 0, 4 * 256);
    for (int i = 0; i < 256 * kCopies; i++) io.weight_result[i / kCopies] += own_sums(parts_)[i];
  }

 private:
  static constexpr int kCopies = 4;  // so that equal neighbours need not wait for one sum
};

// As in XLA, the first of several equal maxima takes the whole cotangent.
class Pool : public Call {
 public:
  Pool(const Description& step, const Operands& operands, int64_t samples, int threads) : Call(step, operands, samples) {
    thread_bytes_ = 4 * pitch_;
    divide(threads, int64_t{pixels_} * (pitch_ / kLanes) * 6 * (1 + int64_t{s.kernel_height} * s.kernel_width));
  }

  void through(int64_t sample, float* sums, float* kept) const override {
    const int64_t channels = s.channels, size = int64_t{s.height} * s.width * channels;
    memset(io.input_result + sample * size, 0, 4 * size);
    int64_t at = sample * pixels_ * channels;
    for (int row = 0; row < s.out_height; row++)
      for (int column = 0; column < s.out_width; column++, at += channels) {
        const int top = row * s.stride_y - s.top, y0 = max(top, 0), y1 = min(top + s.kernel_height, s.height);
        const int left = column * s.stride_x - s.left, x0 = max(left, 0), x1 = min(left + s.kernel_width, s.width);
        const float share = 1.0f / float((y1 - y0) * (x1 - x0));
        keep(at, channels, kept, sums, nullptr);
        for (int64_t y = y0; y < y1; y++)
          for (int64_t x = x0; x < x1; x++) {
            const int64_t tap = sample * size + (y * s.width + x) * channels;
            if (s.kind == kMaxPool) {
              hand_over(io.input + tap, io.output + at, kept, io.input_result + tap);
            } else {
              spread(kept, share, io.input_result + tap);
            }
          }
      }
  }

 private:
  void spread(const float* __restrict kept, float share, float* __restrict to) const {
    for (int c = 0, channels = s.channels; c < channels; c++) to[c] += kept[c] * share;
  }

  void hand_over(const int8_t* input, const int8_t* maxima, float* kept, float* to) const {
    const int channels = s.channels;
    int c = 0;
    for (; c + kLanes <= channels; c += kLanes) {
      const Ints wins = widen(input + c, 0) == widen(maxima + c, 0), cotangent = load<Ints>(kept + c);
      store(to + c, load<Floats>(to + c) + (Floats)(cotangent & wins));
      store(kept + c, cotangent & ~wins);
    }
    for (; c < channels; c++)
      if (input[c] == maxima[c]) to[c] += kept[c], kept[c] = 0;
  }
};

// The caller releases the result.
inline Tasks* start_call(const Description& step, const Operands& operands, int64_t samples, int threads) {
  switch (step.kind) {
    case kAdd: return new Sum(step, operands, samples, threads);
    case kMultiply: return new Multiply(step, operands, samples, threads);
    case kTable: return new Table(step, operands, samples, threads);
    case kMaxPool:
    case kAveragePool: return new Pool(step, operands, samples, threads);
    default: return new Convolution(step, operands, samples, threads);
  }
}

}  // namespace qjax::gradient
