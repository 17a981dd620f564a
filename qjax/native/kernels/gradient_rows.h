// The backward passes of a mean and of softmax.
#pragma once
#include "gradient.h"

namespace qjax::gradient {

// An input of three axes. The operator acts along the middle one.
struct Rows {
  int32_t rows, length, channels;
};

// The sum times the header's factor.
class Mean : public Call {
 public:
  Mean(const Buffers& buffers, int threads) : Call(buffers), s(buffers.sizes<Rows>()) {
    thread_bytes_ = 4 * whole(s.channels);
    divide(threads, s.rows, 8 * int64_t{s.rows} * s.length * s.channels / kLanes);
  }

  void through(int64_t first, int64_t last, Clip& clip, const Part&, float* kept) const override {
    const int64_t length = s.length, channels = s.channels;
    const float factor = h.factor;
    for (int64_t row = first; row < last; row++) {
      clip.keep(row * channels, 1, channels, kept, 0, nullptr);
      if (!io.of_input) continue;
      float* to = io.of_input + row * length * channels;
      if (channels == 1) {
        const Floats share = filled(kept[0] * factor);
        each_vector(length, [&](int64_t i, int lanes) QJAX_LAMBDA { write(to + i, share, lanes); });
        continue;
      }
      for (int64_t copy = 0; copy < length; copy++, to += channels)
        each_vector(channels, [&](int64_t i, int lanes) QJAX_LAMBDA { write(to + i, load<Floats>(kept + i) * factor, lanes); });
    }
  }

 private:
  const Rows s;
};

// Of the input times the header's factor, with one channel. The result's range is fixed, and clips nothing.
class Softmax : public Call {
 public:
  Softmax(const Buffers& buffers, int threads) : Call(buffers), s(buffers.sizes<Rows>()) {
    thread_bytes_ = 4 * whole(s.length);
    divide(threads, s.rows, 32 * s.rows * whole(s.length) / kLanes);
  }

  void through(int64_t first, int64_t last, Clip&, const Part&, float* powers) const override {
    const Reader x = input_;
    const int64_t length = s.length;
    const float factor = h.factor;
    for (int64_t at = first * length; at < last * length; at += length) {
      const float* cotangent = io.cotangent + at;
      Floats maxima = filled(-INFINITY), sum = {}, weighted = {};
      each_vector(length, [&](int64_t i, int lanes) QJAX_LAMBDA {
        const Floats logits = padded(x.reals(at + i, lanes) * factor, lanes, -INFINITY);
        store(powers + i, logits);
        maxima = larger(maxima, logits);
      });
      const float maximum = largest(maxima);
      each_vector(length, [&](int64_t i, int lanes) QJAX_LAMBDA {
        const Floats power = exp_of_negative(load<Floats>(powers + i) - maximum);
        store(powers + i, power);
        sum += power;
        weighted += power * read(cotangent + i, lanes);
      });
      const float mean = total(weighted) / total(sum), share = factor / total(sum);
      float* to = io.of_input + at;
      each_vector(length, [&](int64_t i, int lanes) QJAX_LAMBDA {
        write(to + i, load<Floats>(powers + i) * share * (read(cotangent + i, lanes) - mean), lanes);
      });
    }
  }

 private:
  const Rows s;
};

}  // namespace qjax::gradient
