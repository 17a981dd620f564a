// The backward pass of pooling.
#pragma once
#include "gradient.h"

namespace qjax::gradient {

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
