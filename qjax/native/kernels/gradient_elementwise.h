// The backward passes of functions of one element, and of two that broadcast.
#pragma once
#include "gradient.h"

namespace qjax::gradient {

// Sizes: the count of elements.
class Unary : public Call {
 protected:
  Unary(const Buffers& buffers, int threads) : Call(buffers), count_(buffers.sizes<int32_t>()) {
    divide(threads, ceil_div(count_, kLanes), 24 * count_ / kLanes);
  }

  template <class Body>
  QJAX_METHOD void each(int64_t first, int64_t last, Body body) const {
    const int64_t start = first * kLanes;
    each_vector(min(last * kLanes, count_) - start, [&](int64_t i, int lanes) QJAX_LAMBDA { body(start + i, lanes); });
  }

  // For a function whose slopes are `slopes(at, lanes)`.
  template <class Slopes>
  QJAX_METHOD void chain(int64_t first, int64_t last, Clip& shared, Slopes slopes) const {
    Clip clip = shared;
    float* to = io.of_input;
    each(first, last, [&](int64_t at, int lanes) QJAX_LAMBDA {
      const Floats g = clip.kept(at, lanes);
      if (to) write(to + at, g * slopes(at, lanes), lanes);
    });
    shared = clip;
  }

  const int64_t count_;
};

// The second operand has the slope at each input byte.
class Table : public Unary {
 public:
  Table(const Buffers& buffers, int threads) : Unary(buffers, threads) {}

  void through(int64_t first, int64_t last, Clip& clip, const Part&, float*) const override {
    const uint8_t* bytes = (const uint8_t*)input_.values;
    const float* table = (const float*)second_.values;
    chain(first, last, clip, [=](int64_t at, int lanes) QJAX_LAMBDA {
      Floats slopes = {};
      QJAX_UNROLL
      for (int i = 0; i < kLanes; i++) slopes[i] = table[bytes[at + min(i, lanes - 1)]];
      return slopes;
    });
  }
};

// factor * logistic(factor * x), which for a factor of 2 is tanh(x) + 1.
class Sigmoid : public Unary {
 public:
  Sigmoid(const Buffers& buffers, int threads) : Unary(buffers, threads) {}

  void through(int64_t first, int64_t last, Clip& clip, const Part&, float*) const override {
    chain(first, last, clip, [x = input_, factor = h.factor](int64_t at, int lanes) QJAX_LAMBDA {
      const Floats power = exp_of_negative(magnitude(x.reals(at, lanes)) * -factor);
      return power * (factor * factor) / ((1.0f + power) * (1.0f + power));
    });
  }
};

// The value before rounding is known, so it says what was clipped, and the scale learns from the rounding error too.
class Quantize : public Unary {
 public:
  Quantize(const Buffers& buffers, int threads) : Unary(buffers, threads) {}

  void through(int64_t first, int64_t last, Clip&, const Part& part, float*) const override {
    const Reader x = input_, y = output_;
    const float* cotangent = io.cotangent;
    const bool passes_clipped = h.passes_clipped;
    float* to = io.of_input;
    Floats of_scale = {}, clipped = {};
    each(first, last, [&](int64_t at, int lanes) QJAX_LAMBDA {
      const Floats value = x.type == Type::kFloat ? read((const float*)x.values + at, lanes) : x.reals(at, lanes);
      const Floats g = read(cotangent + at, lanes), steps = y.steps(at, lanes), error = steps - value / y.scale;
      const Ints inside = magnitude(error) <= kTie + magnitude(steps) * 0x1p-20f;
      of_scale += g * (inside ? error : steps);
      clipped += inside ? Floats{} : g;
      if (to) write(to + at, passes_clipped ? g : inside ? g : Floats{}, lanes);
    });
    part.range->of_scale = total(of_scale);
    part.range->of_zero_point = total(clipped) * -y.scale;
  }
};

// The result's axes, and for each operand the distance between neighbours along them: 0 where it repeats.
struct Broadcast {
  static constexpr int kMostAxes = 6;
  int32_t rank, shape[kMostAxes], strides[2][kMostAxes];
};

// Tasks divide the first axis. Where an operand repeats along that, each task has its own sums for it.
class Binary : public Call {
 public:
  Binary(const Buffers& buffers, int threads) : Call(buffers), s(buffers.sizes<Broadcast>()) {
    for (int axis = 1; axis < s.rank; axis++) unit_ *= s.shape[axis];
    for (int side = 0; side < 2; side++)
      for (int axis = 0; axis < s.rank; axis++)
        if (s.strides[side][axis]) sizes_[side] *= s.shape[axis];
    divide(threads, s.shape[0], 24 * s.shape[0] * unit_ / kLanes);
    keep_sums(0, own_sums(0) + own_sums(1));
  }

 private:
  // One operand, in a row along the last axis.
  struct Side {
    Reader reader;
    float* cotangent;
    bool varies, repeats;
    int64_t at = 0;
    Floats sum = {};

    QJAX_METHOD Floats reals(int64_t i, int lanes) const { return varies ? reader.reals(at + i, lanes) : filled(reader.real(at)); }

    QJAX_METHOD void take(int64_t i, int lanes, Floats g) {
      if (!cotangent) return;
      if (!varies) {
        sum += g;
      } else {
        write(cotangent + at + i, repeats ? g + read(cotangent + at + i, lanes) : g, lanes);
      }
    }

    QJAX_METHOD void end_row() {
      if (cotangent && !varies) cotangent[at] += total(sum);
      sum = Floats{};
    }
  };

  float* result(int side) const { return side ? io.of_second : io.of_input; }
  int64_t own_sums(int side) const { return result(side) && !s.strides[side][0] ? sizes_[side] : 0; }
  float* sums_in(const Part& part, int side) const { return part.own + side * own_sums(0); }

  Side start(int side, int64_t first, int64_t last, const Part& part) const {
    const int64_t stride = s.strides[side][0];
    const bool varies = s.strides[side][s.rank - 1], repeats = !varies || sizes_[side] < s.shape[0] * unit_;
    float* cotangent = own_sums(side) ? sums_in(part, side) : result(side);
    if (cotangent && repeats) memset(cotangent + first * stride, 0, 4 * (last - first) * stride);
    return {side ? second_ : input_, cotangent, varies, repeats};
  }

  void through(int64_t first, int64_t last, Clip& shared, const Part& part, float*) const override {
    Clip clip = shared;
    Side a = start(0, first, last, part), b = start(1, first, last, part);
    const Kind kind = h.kind;
    const int inner = s.rank - 1;
    const int64_t length = inner ? s.shape[inner] : last - first;
    int64_t index[Broadcast::kMostAxes] = {first};
    for (int64_t at = first * unit_; at < last * unit_; at += length) {
      a.at = b.at = 0;
      for (int axis = 0; axis <= inner; axis++) a.at += index[axis] * s.strides[0][axis], b.at += index[axis] * s.strides[1][axis];
      each_vector(length, [&](int64_t i, int lanes) QJAX_LAMBDA {
        const Floats g = clip.kept(at + i, lanes);
        Floats of_a = g, of_b = kind == Kind::kAdd ? g : -g;
        if (kind != Kind::kAdd && kind != Kind::kSubtract) {
          const Floats x = a.reals(i, lanes), y = b.reals(i, lanes);
          if (kind == Kind::kMultiply) {
            of_a = g * y, of_b = g * x;
          } else if (kind == Kind::kSquaredDifference) {
            of_a = 2.0f * g * (x - y), of_b = -of_a;
          } else {  // As in JAX, equal operands share the cotangent.
            const Floats of_larger = x == y ? 0.5f * g : x > y ? g : Floats{};
            of_a = kind == Kind::kMaximum ? of_larger : g - of_larger, of_b = g - of_a;
          }
        }
        a.take(i, lanes, of_a), b.take(i, lanes, of_b);
      });
      a.end_row(), b.end_row();
      for (int axis = inner - 1; axis >= 0 && ++index[axis] == s.shape[axis]; axis--) index[axis] = 0;
    }
    shared = clip;
  }

  void finish() const override {
    Call::finish();
    for (int side = 0; side < 2; side++)
      if (own_sums(side)) memcpy(result(side), sums_in(part(0), side), 4 * sizes_[side]);
  }

  const Broadcast s;
  int64_t unit_ = 1, sizes_[2] = {1, 1};
};

}  // namespace qjax::gradient
