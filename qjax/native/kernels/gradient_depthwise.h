// The backward pass of a depthwise convolution.
#pragma once
#include "gradient.h"

namespace qjax::gradient {

// Each input pixel gathers the cotangents of the outputs that read it, and one load serves both its own cotangent
// and the weight's. With a stride, only some taps read a pixel. Which ones depends on its phase: its position
// modulo the stride.
class Depthwise : public Call {
 public:
  Depthwise(const Buffers& buffers, int threads)
      : Call(buffers), s(buffers.sizes<Windows>()), pitch_(whole(s.channels)), taps_(int64_t{s.kernel_height} * s.kernel_width) {
    above_ = ceil_div((s.kernel_height - 1) * s.dilation_y, s.stride_y);
    before_ = ceil_div((s.kernel_width - 1) * s.dilation_x, s.stride_x);
    row_ = (before_ + max(s.out_width, (s.width - 1 + s.left) / s.stride_x + 1)) * pitch_;
    image_ = (above_ + max(s.out_height, (s.height - 1 + s.top) / s.stride_y + 1)) * row_;
    shared_size_ = taps_ * pitch_;
    thread_bytes_ = 4 * image_ + sizeof(Tap) * taps_;
    const int64_t pixels = int64_t{s.height} * s.width + int64_t{s.out_height} * s.out_width * (2 + taps_ / 2);
    divide(threads, s.samples, 6 * s.samples * pixels * (pitch_ / kLanes));
    keep_sums(s.channels, shared_size_);
  }

  bool prepare() override {
    if (!Call::prepare()) return false;
    memset(shared_, 0, 4 * shared_size_);
    for (int64_t c = 0; c < s.channels; c++)
      for (int64_t tap = 0; tap < taps_; tap++) shared_[tap * pitch_ + c] = weights_of(c).real(tap * s.channels + c);
    return true;
  }

 private:
  struct Tap {
    int64_t weights, cotangent;  // Offsets: the second is for the first pixel of a phase.
  };

  struct Phase {
    int64_t sample;
    int y, x;
    const float* kept;  // The sample's cotangent, with a border of zeros.
    float* sums;
  };

  void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* kept) const override {
    memset(kept, 0, 4 * image_);
    const int64_t length = int64_t{s.out_width} * s.channels;
    for (int64_t sample = first; sample < last; sample++) {
      for (int64_t y = 0; y < s.out_height; y++) {
        float* row = kept + (above_ + y) * row_ + before_ * pitch_;
        clip.keep((sample * s.out_height + y) * length, s.out_width, s.channels, row, pitch_, part.bias);
      }
      for (int y = 0; y < min(s.stride_y, s.height); y++)
        for (int x = 0; x < min(s.stride_x, s.width); x++) one_phase({sample, y, x, kept, part.own}, (Tap*)(kept + image_));
    }
  }

  void one_phase(const Phase& phase, Tap* taps) const {
    int64_t count = 0;
    for (int64_t i = 0; i < s.kernel_height; i++)
      for (int64_t j = 0; j < s.kernel_width; j++) {
        const int y = phase.y + s.top - i * s.dilation_y, x = phase.x + s.left - j * s.dilation_x;
        if (y % s.stride_y || x % s.stride_x) continue;
        taps[count++] = {(i * s.kernel_width + j) * pitch_, (above_ + y / s.stride_y) * row_ + (before_ + x / s.stride_x) * pitch_};
      }
    if (!count) return gather<0>(phase, taps, false);
    int64_t done = 0;
    for (; done + 9 <= count; done += 9) gather<9>(phase, taps + done, done);
    for (; done + 4 <= count; done += 4) gather<4>(phase, taps + done, done);
    for (; done + 2 <= count; done += 2) gather<2>(phase, taps + done, done);
    if (done < count) gather<1>(phase, taps + done, done);
  }

  // For `count` taps, whose weights and sums stay in registers. If it `adds`, other taps came before.
  template <int count>
  __attribute__((noinline)) void gather(const Phase& phase, const Tap* taps, bool adds) const {
    const Reader input = input_;
    const int64_t step = int64_t{s.stride_x} * s.channels, pitch = pitch_, columns = ceil_div(s.width - phase.x, s.stride_x);
    float* of_input = io.of_input;
    each_vector(s.channels, [&](int64_t c, int lanes) QJAX_LAMBDA {
      Floats weights[count + 1], sums[count + 1] = {};
      int64_t offsets[count + 1];
      QJAX_UNROLL
      for (int t = 0; t < count; t++) weights[t] = load<Floats>(shared_ + taps[t].weights + c), offsets[t] = taps[t].cotangent;
      for (int64_t y = phase.y, row = 0; y < s.height; y += s.stride_y, row += row_) {
        int64_t at = ((phase.sample * s.height + y) * s.width + phase.x) * s.channels + c;
        const float* kept = phase.kept + row + c;
        for (int64_t column = 0; column < columns; column++, at += step, kept += pitch) {
          const Floats x = input.steps(at, lanes);
          Floats sum = {};
          QJAX_UNROLL
          for (int t = 0; t < count; t++) {
            const Floats g = load<Floats>(kept + offsets[t]);
            sum += g * weights[t];
            sums[t] += g * x;
          }
          if (of_input) write(of_input + at, adds ? sum + read(of_input + at, lanes) : sum, lanes);
        }
      }
      QJAX_UNROLL
      for (int t = 0; t < count; t++) add_to(phase.sums + taps[t].weights + c, sums[t] * input.scale, kLanes);
    });
  }

  void finish() const override {
    Call::finish();
    for (int64_t tap = 0; tap < taps_ && io.of_second; tap++)
      memcpy(io.of_second + tap * s.channels, part(0).own + tap * pitch_, 4 * int64_t{s.channels});
  }

  const Windows s;
  const int64_t pitch_, taps_;
  int64_t above_, before_, row_, image_;
};

}  // namespace qjax::gradient
