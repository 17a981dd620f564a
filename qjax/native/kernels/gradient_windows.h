// The backward passes of convolution, depthwise convolution and pooling.
#pragma once
#include "gradient.h"
#include "gradient_product.h"

namespace qjax::gradient {

struct Windows {
  int32_t samples, height, width, channels, out_height, out_width, out_channels;
  int32_t kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, top, left;
};

class Convolution : public Call {
 public:
  Convolution(const Buffers& buffers, int threads)
      : Call(buffers),
        s(buffers.sizes<Windows>()),
        depthwise_(h.kind == Kind::kDepthwise),
        pixels_(s.out_height * s.out_width),
        pitch_(whole(s.out_channels)) {
    padded_width_ = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
    const int height = max(s.top + s.height, (s.out_height - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1);
    in_row_ = !depthwise_ && s.dilation_x == 1 ? 1 : s.kernel_width;
    taps_ = s.kernel_height * in_row_;
    run_ = s.kernel_width / in_row_ * s.channels;
    filter_ = depthwise_ ? taps_ : taps_ * run_;
    image_ = whole(int64_t{height} * padded_width_ * s.channels) + kLanes;
    shared_size_ = int64_t{taps_} * (depthwise_ ? 1 : s.out_channels) * whole(run_);
    thread_bytes_ = 4 * (2 * image_ + int64_t{kStrip} * pitch_ + max(kStrip, pitch_)) + 16 * max(kStrip, filter_);
    divide(threads, s.samples, int64_t{s.samples} * pixels_ * (pitch_ / kLanes) * (12 + 2 * filter_));
    keep_sums(s.out_channels, int64_t{filter_} * pitch_);
  }

  // Lays the real weights out by tap, in rows of whole vectors.
  bool prepare() override {
    if (!Call::prepare()) return false;
    memset(shared_, 0, 4 * shared_size_);
    for (int64_t o = 0; o < s.out_channels; o++) {
      const Reader weights = weights_of(o);
      for (int64_t tap = 0; tap < taps_; tap++)
        if (depthwise_) {
          shared_[tap * pitch_ + o] = weights.real(tap * s.out_channels + o);
        } else {
          weights.dequantize((o * taps_ + tap) * run_, run_, shared_ + (tap * s.out_channels + o) * whole(run_));
        }
    }
    return true;
  }

 private:
  static constexpr int kStrip = 20 * Product::kRows;  // pixels

  void finish() const override {
    Call::finish();
    if (!io.of_second) return;
    const float* sums = part(0).own;
    for (int64_t o = 0; o < s.out_channels; o++)
      for (int64_t k = 0; k < filter_; k++)
        io.of_second[depthwise_ ? k * s.out_channels + o : o * filter_ + k] = sums[k * pitch_ + o];
  }

  int32_t tap_offset(int tap) const {
    return (tap / in_row_ * s.dilation_y * padded_width_ + tap % in_row_ * s.dilation_x) * s.channels;
  }

  void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* scratch) const override {
    memset(scratch, 0, 4 * image_);
    for (int64_t sample = first; sample < last; sample++) one_sample(sample, clip, part, scratch);
  }

  void one_sample(int64_t sample, Clip& clip, const Part& part, float* scratch) const {
    float *image = scratch, *of_image = image + image_, *kept = of_image + image_;
    const float** scalars = (const float**)(kept + int64_t{kStrip} * pitch_);
    float** to = (float**)scalars + max(kStrip, filter_);
    int32_t* in_order = (int32_t*)(to + max(kStrip, filter_));
    for (int i = 0; i < s.out_channels; i++) in_order[i] = i;
    memset(of_image, 0, 4 * image_);
    const int64_t length = int64_t{s.width} * s.channels, first_row = sample * s.height;
    auto inside = [&](int64_t y) { return ((y + s.top) * padded_width_ + s.left) * s.channels; };
    for (int y = 0; y < s.height && io.of_second; y++) input_.dequantize((first_row + y) * length, length, image + inside(y));

    for (int first = 0, y = 0, x = 0; first < pixels_; first += kStrip) {
      const int count = min(kStrip, pixels_ - first);
      int32_t corners[kStrip];
      for (int p = 0; p < count; p++) {
        corners[p] = (y * s.stride_y * padded_width_ + x * s.stride_x) * s.channels;
        if (++x == s.out_width) x = 0, y++;
      }
      clip.keep((sample * pixels_ + first) * s.out_channels, count, s.out_channels, kept, pitch_, part.bias);
      if (depthwise_) {
        depthwise(corners, count, kept, image, of_image, part.own);
        continue;
      }
      if (io.of_second) {
        for (int tap = 0, k = 0; tap < taps_; tap++)
          for (int i = 0, offset = tap_offset(tap); i < run_; i++, k++)
            scalars[k] = image + offset + i, to[k] = part.own + int64_t{k} * pitch_;
        Product{scalars, corners, count, kept, pitch_, to}.add(filter_, pitch_);
      }
      // Each pixel adds to the inputs under its window, which wastes nothing at any stride.
      for (int tap = 0; tap < taps_ && io.of_input; tap++) {
        float* shifted = of_image + tap_offset(tap);
        for (int p = 0; p < count; p++) scalars[p] = kept + p * pitch_, to[p] = shifted + corners[p];
        const int64_t run = whole(run_);
        Product{scalars, in_order, s.out_channels, shared_ + tap * run * s.out_channels, run, to}.add(count, run);
      }
    }
    for (int y = 0; y < s.height && io.of_input; y++)
      memcpy(io.of_input + (first_row + y) * length, of_image + inside(y), 4 * length);
  }

  void depthwise(const int32_t* corners, int count, const float* kept, const float* image, float* of_image,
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
            add_to(of_image + at, g * w, kLanes);
          }
          store(weight_sums + tap * pitch + c, sum);
        }
      }
  }

  const Windows s;
  const bool depthwise_;
  const int pixels_, pitch_;
  int padded_width_, in_row_, taps_, run_, filter_;
  int64_t image_;
};

// As in XLA, the first of several equal maxima takes the whole cotangent.
class Pool : public Call {
 public:
  Pool(const Buffers& buffers, int threads) : Call(buffers), s(buffers.sizes<Windows>()) {
    const int64_t vectors = int64_t{s.samples} * s.out_height * s.out_width * ceil_div(s.channels, kLanes);
    thread_bytes_ = 4 * whole(s.channels);
    divide(threads, s.samples, vectors * 6 * (1 + int64_t{s.kernel_height} * s.kernel_width));
  }

  void through(int64_t first, int64_t last, Clip& clip, const Part&, float* kept) const override {
    const int64_t channels = s.channels, size = int64_t{s.height} * s.width * channels;
    const Reader input = input_, output = output_;
    const bool averages = h.kind == Kind::kAveragePool;
    int64_t at = first * s.out_height * s.out_width * channels;
    for (int64_t sample = first; sample < last; sample++) {
      memset(io.of_input + sample * size, 0, 4 * size);
      for (int row = 0; row < s.out_height; row++)
        for (int column = 0; column < s.out_width; column++, at += channels) {
          const int top = row * s.stride_y - s.top, y0 = max(top, 0), y1 = min(top + s.kernel_height, s.height);
          const int left = column * s.stride_x - s.left, x0 = max(left, 0), x1 = min(left + s.kernel_width, s.width);
          const float share = 1.0f / float((y1 - y0) * (x1 - x0));
          clip.keep(at, 1, channels, kept, 0, nullptr);
          for (int64_t y = y0; y < y1; y++)
            for (int64_t x = x0; x < x1; x++) {
              const int64_t tap = sample * size + (y * s.width + x) * channels;
              float* to = io.of_input + tap;
              each_vector(channels, [&](int64_t c, int lanes) QJAX_LAMBDA {
                const Floats g = load<Floats>(kept + c);
                if (averages) return add_to(to + c, g * share, lanes);
                const Ints wins = input.integers(tap + c, lanes) == output.integers(at + c, lanes);
                add_to(to + c, wins ? g : Floats{}, lanes);
                store(kept + c, wins ? Floats{} : g);
              });
            }
        }
    }
  }

 private:
  const Windows s;
};

}  // namespace qjax::gradient
