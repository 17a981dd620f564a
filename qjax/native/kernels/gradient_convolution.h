// The backward pass of any convolution, one sample at a time.
#pragma once
#include "gradient.h"
#include "gradient_product.h"

namespace qjax::gradient {

// A filter is cut into taps: runs of weights whose inputs lie side by side in the padded image.
class Convolution : public Call {
 public:
  Convolution(const Buffers& buffers, int threads)
      : Call(buffers), s(buffers.sizes<Windows>()), pixels_(s.out_height * s.out_width), pitch_(whole(s.out_channels)) {
    padded_width_ = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
    const int height = max(s.top + s.height, (s.out_height - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1);
    in_row_ = s.dilation_x == 1 ? 1 : s.kernel_width;
    taps_ = s.kernel_height * in_row_;
    run_ = s.kernel_width / in_row_ * s.channels;
    filter_ = taps_ * run_;
    image_ = whole(int64_t{height} * padded_width_ * s.channels) + kLanes;
    has_short_taps_ = run_ < kLanes;
    patches_ = has_short_taps_ ? kStrip * whole(filter_) + kLanes : 0;
    shared_size_ = s.out_channels * (has_short_taps_ ? whole(filter_) : taps_ * whole(run_));
    thread_bytes_ = 4 * (2 * image_ + patches_ + int64_t{kStrip + 1} * pitch_) + 16 * int64_t{max(kStrip, filter_)};
    divide(threads, s.samples, int64_t{s.samples} * pixels_ * (pitch_ / kLanes) * (12 + 2 * int64_t{filter_}));
    keep_sums(s.out_channels, int64_t{filter_} * pitch_);
  }

  // Lays the real weights out in rows of whole vectors: one for each filter, or for each tap and filter.
  bool prepare() override {
    if (!Call::prepare()) return false;
    memset(shared_, 0, 4 * shared_size_);
    const int64_t taps = has_short_taps_ ? 1 : taps_, run = filter_ / taps;
    for (int64_t o = 0; o < s.out_channels; o++)
      for (int64_t tap = 0; tap < taps; tap++)
        weights_of(o).dequantize((o * taps + tap) * run, run, shared_ + (tap * s.out_channels + o) * whole(run));
    return true;
  }

 private:
  static constexpr int kStrip = 5 * kWholeTiles;  // pixels

  // A thread's memory, and the strip of output pixels that it is at.
  struct Strip {
    float *image, *of_image, *patches, *kept;
    const float** scalars;
    float** to;
    int32_t* in_order;
    int count;
    int32_t corners[kStrip];
  };

  void finish() const override {
    Call::finish();
    if (!io.of_second) return;
    const float* sums = part(0).own;
    for (int64_t o = 0; o < s.out_channels; o++)
      for (int64_t k = 0; k < filter_; k++) io.of_second[o * filter_ + k] = sums[k * pitch_ + o];
  }

  int32_t tap_offset(int tap) const {
    return (tap / in_row_ * s.dilation_y * padded_width_ + tap % in_row_ * s.dilation_x) * s.channels;
  }

  void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* scratch) const override {
    Strip strip;
    strip.image = scratch;
    strip.of_image = strip.image + image_;
    strip.patches = strip.of_image + image_;
    strip.kept = strip.patches + patches_;
    strip.scalars = (const float**)(strip.kept + int64_t{kStrip} * pitch_);
    strip.to = (float**)strip.scalars + max(kStrip, filter_);
    strip.in_order = (int32_t*)(strip.to + max(kStrip, filter_));
    for (int i = 0; i < s.out_channels; i++) strip.in_order[i] = i;
    memset(strip.image, 0, 4 * image_);
    for (int64_t sample = first; sample < last; sample++) one_sample(sample, clip, part, strip);
  }

  void one_sample(int64_t sample, Clip& clip, const Part& part, Strip& strip) const {
    const int64_t length = int64_t{s.width} * s.channels, first_row = sample * s.height;
    auto inside = [&](int64_t y) { return ((y + s.top) * padded_width_ + s.left) * s.channels; };
    if (io.of_input) memset(strip.of_image, 0, 4 * image_);
    for (int y = 0; y < s.height && io.of_second; y++) input_.dequantize((first_row + y) * length, length, strip.image + inside(y));

    for (int first = 0, y = 0, x = 0; first < pixels_; first += kStrip) {
      strip.count = min(kStrip, pixels_ - first);
      for (int p = 0; p < strip.count; p++) {
        strip.corners[p] = (y * s.stride_y * padded_width_ + x * s.stride_x) * s.channels;
        if (++x == s.out_width) x = 0, y++;
      }
      clip.keep((sample * pixels_ + first) * s.out_channels, strip.count, s.out_channels, strip.kept, pitch_, part.bias);
      if (io.of_second) add_to_weights(strip, part.own);
      if (io.of_input) has_short_taps_ ? add_patches(strip) : add_taps(strip);
    }
    for (int y = 0; y < s.height && io.of_input; y++)
      memcpy(io.of_input + (first_row + y) * length, strip.of_image + inside(y), 4 * length);
  }

  void add_to_weights(const Strip& strip, float* sums) const {
    for (int tap = 0, k = 0; tap < taps_; tap++)
      for (int i = 0, offset = tap_offset(tap); i < run_; i++, k++)
        strip.scalars[k] = strip.image + offset + i, strip.to[k] = sums + int64_t{k} * pitch_;
    Product<Scattered>{{strip.scalars, strip.corners, strip.to}, strip.kept, pitch_, strip.count}.run(filter_, pitch_);
  }

  // Each pixel adds to the inputs under its window, which wastes nothing at any stride.
  void add_taps(const Strip& strip) const {
    const int64_t run = whole(run_);
    for (int p = 0; p < strip.count; p++) strip.scalars[p] = strip.kept + int64_t{p} * pitch_;
    for (int tap = 0; tap < taps_; tap++) {
      float* shifted = strip.of_image + tap_offset(tap);
      for (int p = 0; p < strip.count; p++) strip.to[p] = shifted + strip.corners[p];
      const float* weights = shared_ + tap * run * s.out_channels;
      Product<Scattered>{{strip.scalars, strip.in_order, strip.to}, weights, run, s.out_channels}.run(strip.count, run);
    }
  }

  // The same from one product for all taps, where each of them would leave lanes idle.
  void add_patches(const Strip& strip) const {
    const int64_t filter = whole(filter_);
    const int run = run_, count = strip.count;
    Product<Strided>{{strip.kept, pitch_, 1, strip.patches, filter, false}, shared_, filter, s.out_channels}.run(count, filter);
    for (int tap = 0; tap < taps_; tap++) {
      float* shifted = strip.of_image + tap_offset(tap);
      const float* from = strip.patches + tap * run;
      // Neighbours overlap, and a load waits long for a recent store that covers only part of it.
      for (int start = 0; start < 8; start++)
        for (int p = start; p < count; p += 8)
          add_to(shifted + strip.corners[p], padded(load<Floats>(from + p * filter), run, 0), kLanes);
    }
  }

  const Windows s;
  const int pixels_, pitch_;
  int padded_width_, in_row_, taps_, run_, filter_;
  bool has_short_taps_;
  int64_t image_, patches_;
};

}  // namespace qjax::gradient
