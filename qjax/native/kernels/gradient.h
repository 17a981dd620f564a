// The backward pass of convolution, depthwise convolution and addition, from their 8-bit inputs and results.
//
// The cotangent is kept where the result lies in an interval, and summed at the two ends of the type,
// which is what the gradient of the range needs. The batch is cut into a fixed number of parts whose
// sums are added in order, so the result does not depend on which thread took which part.
#pragma once
#include "tasks.h"

namespace qjax::gradient {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
constexpr int kStrip = 20 * kTileRows;  // pixels

// Null results are not wanted.
struct Operands {
  int32_t input_zero, low, high;
  const float* weights;
  const int8_t *input, *output;
  const float* cotangent;
  float *input_result, *weight_result;  // The latter is for an input scale of 1.
  float* sums_result;                   // At the lowest result, at the highest, then of each channel.
};

// to[r] += the sum over t of scalars[r][offsets[t]] * vectors[t]. The rows of `to` may overlap.
struct Product {
  const float* const* scalars;
  const int32_t* offsets;
  int depth;
  const float* vectors;
  int64_t stride;
  float* const* to;

  template <int rows, int width>
  inline __attribute__((always_inline)) void tile(int row, int column) const {
    Floats sum[rows][width] = {};
    const float* from = vectors + column;
    for (int t = 0; t < depth; t++, from += stride) {
      const int64_t at = offsets[t];
      Floats b[width];
      QJAX_UNROLL
      for (int v = 0; v < width; v++) b[v] = load<Floats>(from + v * kLanes);
      QJAX_UNROLL
      for (int r = 0; r < rows; r++) {
        const float a = scalars[row + r][at];
        QJAX_UNROLL
        for (int v = 0; v < width; v++) sum[r][v] += a * b[v];
      }
    }
    QJAX_UNROLL
    for (int r = 0; r < rows; r++) {
      float* out = to[row + r] + column;
      QJAX_UNROLL
      for (int v = 0; v < width; v++) store(out + v * kLanes, load<Floats>(out + v * kLanes) + sum[r][v]);
    }
  }

  template <int width = kTileVectors>
  __attribute__((noinline)) void add(int rows, int columns, int column = 0) const {
    const Product local = *this;
    for (; column + width * kLanes <= columns; column += width * kLanes) {
      int row = 0;
      for (; row + kTileRows <= rows; row += kTileRows) local.tile<kTileRows, width>(row, column);
      for (; row + 2 <= rows; row += 2) local.tile<2, width>(row, column);
      if (row < rows) local.tile<1, width>(row, column);
    }
    if constexpr (width > 1) add<width / 2>(rows, columns, column);
  }
};

class Call : public Tasks {
 public:
  Call(const Description& step, const Operands& operands, int64_t samples, int threads)
      : s(step), io(operands), samples_(samples) {
    const bool dense = s.kind == kConvolution;
    pixels_ = s.out_height * s.out_width;
    pitch_ = whole(s.out_channels);
    padded_width_ = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
    const int height = max(s.top + s.height, (s.out_height - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1);
    in_row_ = dense && s.dilation_x == 1 ? 1 : s.kernel_width;
    taps_ = s.kind == kAdd ? 0 : s.kernel_height * in_row_;
    run_ = s.kernel_width / in_row_ * s.channels;
    filter_ = dense ? taps_ * run_ : taps_;
    image_ = s.kind == kAdd ? 0 : whole(int64_t{height} * padded_width_ * s.channels) + kLanes;
    part_size_ = 2 * kLanes + int64_t{1 + filter_} * pitch_;
    weights_size_ = int64_t{taps_} * (dense ? s.out_channels : 1) * whole(run_);
    const int64_t work = samples * pixels_ * (pitch_ / kLanes) * (4 + 2 * filter_) / (s.kind == kAdd ? kLanes : 1);
    threads_ = max<int64_t>(1, min(min<int64_t>(threads, samples), work / kThreadWork));
    tasks_ = threads_ == 1 ? 1 : min<int64_t>(samples, max(4, 2 * threads_));
    thread_bytes_ = 4 * (2 * image_ + int64_t{kStrip} * pitch_ + max(kStrip, pitch_)) + 16 * max(kStrip, filter_);
  }

  bool prepare() override {
    static thread_local Reserve reserve;
    const int64_t count = tasks_ * part_size_ + weights_size_;
    parts_ = (float*)reserve.get(4 * count);
    if (!parts_ || !(own_ = memory())) return false;
    memset(parts_, 0, 4 * count);
    weights_ = parts_ + tasks_ * part_size_;
    const int filters = s.kind == kConvolution ? s.out_channels : 1;
    for (int64_t tap = 0; tap < taps_; tap++)
      for (int64_t o = 0; o < filters; o++)
        memcpy(weights_ + (tap * filters + o) * whole(run_), io.weights + (o * taps_ + tap) * run_, 4 * run_);
    return true;
  }

  void finish() const override {
    for (int64_t part = 1; part < tasks_; part++)
      for (int64_t i = 0; i < part_size_; i++) parts_[i] += parts_[part * part_size_ + i];
    io.sums_result[0] = io.sums_result[1] = 0;
    for (int i = 0; i < 2 * kLanes; i++) io.sums_result[i / kLanes] += parts_[i];
    memcpy(io.sums_result + 2, parts_ + 2 * kLanes, 4 * s.out_channels);
    if (!io.weight_result) return;
    const float* sums = parts_ + 2 * kLanes + pitch_;
    for (int64_t o = 0; o < s.out_channels; o++)
      for (int64_t k = 0; k < filter_; k++)
        io.weight_result[s.kind == kConvolution ? o * filter_ + k : k * s.out_channels + o] = sums[k * pitch_ + o];
  }

  void work(char* own) override {
    for (int64_t part; (part = claim()) < tasks_; complete())
      for (int64_t sample = samples_ * part / tasks_; sample < samples_ * (part + 1) / tasks_; sample++) {
        float* sums = parts_ + part * part_size_;
        if (s.kind == kAdd) {
          keep(sample * pixels_, pixels_, io.input_result + sample * pixels_, sums, nullptr);
        } else {
          through_window(sample, sums, (float*)own);
        }
      }
  }

 private:
  static int64_t whole(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

  // Copies `count` cotangents from `start`, less the clipped ones. With `totals`, `to` has whole vectors.
  inline __attribute__((always_inline)) void keep(int64_t start, int count, float* to, float* ends, float* totals) const {
    const int8_t flip = s.unsigned_output ? -128 : 0;
    const Ints low = splat(io.low + flip), high = splat(io.high + flip);
    Floats lowest = load<Floats>(ends), highest = load<Floats>(ends + kLanes);
    auto kept = [&](const int8_t* results, const float* cotangents) {
      const Ints y = widen(results, flip), g = load<Ints>(cotangents);
      lowest += (Floats)(g & (y == -128));
      highest += (Floats)(g & (y == 127));
      return (Floats)(g & ~((y < low) | (y > high)));
    };
    const int8_t* results = io.output + start;
    const float* cotangents = io.cotangent + start;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Floats g = kept(results + i, cotangents + i);
      store(to + i, g);
      if (totals) store(totals + i, load<Floats>(totals + i) + g);
    }
    if (i < count) {
      int8_t last_results[kLanes] = {};
      float last[kLanes] = {};
      for (int k = 0; i + k < count; k++) last_results[k] = results[i + k], last[k] = cotangents[i + k];
      const Floats g = kept(last_results, last);
      store(last, g);
      memcpy(to + i, last, totals ? sizeof last : 4 * (count - i));
      if (totals) store(totals + i, load<Floats>(totals + i) + g);
    }
    store(ends, lowest);
    store(ends + kLanes, highest);
  }

  int32_t tap_offset(int tap) const {
    return (tap / in_row_ * s.dilation_y * padded_width_ + tap % in_row_ * s.dilation_x) * s.channels;
  }

  void through_window(int64_t sample, float* sums, float* scratch) const {
    float *image = scratch, *image_result = image + image_, *kept = image_result + image_;
    const float** scalars = (const float**)(kept + int64_t{kStrip} * pitch_);
    float** to = (float**)scalars + max(kStrip, filter_);
    int32_t* in_order = (int32_t*)(to + max(kStrip, filter_));
    for (int i = 0; i < s.out_channels; i++) in_order[i] = i;
    memset(image, 0, 8 * image_);
    const int64_t length = int64_t{s.width} * s.channels, first_row = sample * s.height;
    auto inside = [&](int64_t y) { return ((y + s.top) * padded_width_ + s.left) * s.channels; };
    const int8_t flip = s.unsigned_input ? -128 : 0;
    const int32_t zero = io.input_zero + flip;
    for (int y = 0; y < s.height && io.weight_result; y++) {
      const int8_t* __restrict from = io.input + (first_row + y) * length;
      float* __restrict row = image + inside(y);
      for (int64_t i = 0; i < length; i++) row[i] = float(int8_t(from[i] ^ flip) - zero);
    }

    float* weight_sums = sums + 2 * kLanes + pitch_;
    for (int first = 0, y = 0, x = 0; first < pixels_; first += kStrip) {
      const int count = min(kStrip, pixels_ - first);
      int32_t corners[kStrip];
      for (int p = 0; p < count; p++) {
        corners[p] = (y * s.stride_y * padded_width_ + x * s.stride_x) * s.channels;
        if (++x == s.out_width) x = 0, y++;
        keep((sample * pixels_ + first + p) * s.out_channels, s.out_channels, kept + p * pitch_, sums, sums + 2 * kLanes);
      }
      if (s.kind == kDepthwise) {
        depthwise(corners, count, kept, image, image_result, weight_sums);
        continue;
      }
      if (io.weight_result) {
        for (int tap = 0, k = 0; tap < taps_; tap++)
          for (int i = 0, offset = tap_offset(tap); i < run_; i++, k++)
            scalars[k] = image + offset + i, to[k] = weight_sums + int64_t{k} * pitch_;
        Product{scalars, corners, count, kept, pitch_, to}.add(filter_, pitch_);
      }
      // Each pixel adds to the inputs under its window, which wastes nothing at any stride.
      for (int tap = 0; tap < taps_ && io.input_result; tap++) {
        float* shifted = image_result + tap_offset(tap);
        for (int p = 0; p < count; p++) scalars[p] = kept + p * pitch_, to[p] = shifted + corners[p];
        const int64_t run = whole(run_);
        Product{scalars, in_order, s.out_channels, weights_ + tap * run * s.out_channels, run, to}.add(count, run);
      }
    }
    for (int y = 0; y < s.height && io.input_result; y++)
      memcpy(io.input_result + (first_row + y) * length, image_result + inside(y), 4 * length);
  }

  void depthwise(const int32_t* corners, int count, const float* kept, const float* image, float* image_result,
                 float* weight_sums) const {
    constexpr int kPixels = 8;
    const int pitch = pitch_;
    for (int first = 0; first < count; first += kPixels)
      for (int tap = 0; tap < taps_; tap++) {
        const int last = min(first + kPixels, count), offset = tap_offset(tap);
        for (int c = 0; c < pitch; c += kLanes) {
          const Floats w = load<Floats>(weights_ + tap * pitch + c);
          Floats sum = load<Floats>(weight_sums + tap * pitch + c);
          for (int p = first; p < last; p++) {
            const int64_t at = corners[p] + offset + c;
            const Floats g = load<Floats>(kept + p * pitch + c);
            sum += g * load<Floats>(image + at);
            store(image_result + at, load<Floats>(image_result + at) + g * w);
          }
          store(weight_sums + tap * pitch + c, sum);
        }
      }
  }

  const Description s;
  const Operands io;
  int pixels_, pitch_, padded_width_, in_row_, taps_, run_, filter_;
  int64_t samples_, image_, part_size_, weights_size_;
  float *parts_ = nullptr, *weights_ = nullptr;
};

}  // namespace qjax::gradient
