// The backward pass of convolution and depthwise convolution. The weights' result is for an input scale of 1.
#pragma once
#include "gradient.h"

namespace qjax::gradient {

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

class Convolution : public Call {
 public:
  Convolution(const Description& step, const Operands& operands, int64_t samples, int threads)
      : Call(step, operands, samples) {
    const bool dense = s.kind == kConvolution;
    padded_width_ = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
    const int height = max(s.top + s.height, (s.out_height - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1);
    in_row_ = dense && s.dilation_x == 1 ? 1 : s.kernel_width;
    taps_ = s.kernel_height * in_row_;
    run_ = s.kernel_width / in_row_ * s.channels;
    filter_ = dense ? taps_ * run_ : taps_;
    image_ = whole(int64_t{height} * padded_width_ * s.channels) + kLanes;
    shared_size_ = int64_t{taps_} * (dense ? s.out_channels : 1) * whole(run_);
    thread_bytes_ = 4 * (2 * image_ + int64_t{kStrip} * pitch_ + max(kStrip, pitch_)) + 16 * max(kStrip, filter_);
    divide(threads, int64_t{pixels_} * (pitch_ / kLanes) * (4 + 2 * filter_), int64_t{filter_} * pitch_);
  }

  bool prepare() override {
    if (!Call::prepare()) return false;
    const int filters = s.kind == kConvolution ? s.out_channels : 1;
    for (int64_t tap = 0; tap < taps_; tap++)
      for (int64_t o = 0; o < filters; o++)
        memcpy(shared_ + (tap * filters + o) * whole(run_), io.weights + (o * taps_ + tap) * run_, 4 * run_);
    return true;
  }

 private:
  static constexpr int kStrip = 20 * kTileRows;  // pixels

  void finish() const override {
    Call::finish();
    if (!io.weight_result) return;
    const float* sums = own_sums(parts_);
    for (int64_t o = 0; o < s.out_channels; o++)
      for (int64_t k = 0; k < filter_; k++)
        io.weight_result[s.kind == kConvolution ? o * filter_ + k : k * s.out_channels + o] = sums[k * pitch_ + o];
  }

  int32_t tap_offset(int tap) const {
    return (tap / in_row_ * s.dilation_y * padded_width_ + tap % in_row_ * s.dilation_x) * s.channels;
  }

  void through(int64_t sample, float* sums, float* scratch) const override {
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

    float* weight_sums = own_sums(sums);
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
        Product{scalars, in_order, s.out_channels, shared_ + tap * run * s.out_channels, run, to}.add(count, run);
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
          const Floats w = load<Floats>(shared_ + tap * pitch + c);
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

  int padded_width_, in_row_, taps_, run_, filter_;
  int64_t image_;
};

}  // namespace qjax::gradient
