// The backward pass of a matrix product: a dense layer, a pointwise convolution, or stacks of two activations.
#pragma once
#include "gradient.h"
#include "gradient_product.h"

namespace qjax::gradient {

// For each of the stacks: output[row][unit] is the sum over the depth of input[row][:] * second[unit][:].
struct Matrices {
  int32_t stacks, rows, units, depth;
  int32_t input_transposed, second_transposed;  // stored with the depth first
};

// Both cotangents have vectors along the depth, and no sum runs along it. So tasks that take different panels of
// the depth share no result. Those that take different bands of rows have their own sums for the second operand.
class Dense : public Call {
 public:
  Dense(const Buffers& buffers, int threads) : Call(buffers), s(buffers.sizes<Matrices>()), pitch_(spread(s.units)) {
    divide(threads, INT32_MAX, int64_t{s.stacks} * (s.rows + 4) * s.units * (2 * whole(s.depth) / kLanes + 1));
    const int64_t wanted = ceil_div(threads_ == 1 ? 1 : 4 * threads_, s.stacks);
    const int64_t widest = max<int64_t>(1, min<int64_t>(kCachedFloats / s.units, kWidest) / kPanel) * kPanel;
    const int64_t fewest_panels = ceil_div(s.depth, widest);
    bands_ = max<int64_t>(1, min<int64_t>(s.rows / (2 * kStrip), ceil_div(wanted, fewest_panels)));
    width_ = ceil_div(s.depth, max(fewest_panels, ceil_div(wanted, bands_)) * kPanel) * kPanel;
    panels_ = ceil_div(s.depth, width_);
    panel_pitch_ = width_ == kPanel ? min(width_, whole(s.depth)) : spread(min<int64_t>(width_, s.depth));
    units_ = s.stacks * bands_ * panels_;
    tasks_ = min<int64_t>(units_, threads_ == 1 ? 1 : 8 * threads_);
    threads_ = min<int64_t>(threads_, tasks_);
    keep_sums(io.of_bias ? s.units : 0, 0);
    shared_size_ = io.of_second ? (bands_ - 1) * second_size() : 0;
    thread_bytes_ = 4 * (2 * panel_pitch_ * (int64_t{s.units} + kStrip) + kStrip * pitch_);
  }

 private:
  static constexpr int kPanel = 64, kWidest = 256;  // The narrowest and the widest panel.
  static constexpr int kCachedFloats = 50000;       // of a panel: it and its cotangent stay in the second-level cache
  static constexpr int kStrip = 4 * kWholeTiles;    // rows

  // A panel of one matrix of an operand, and the way between it and rows of whole vectors.
  struct Panel {
    int64_t start, row_stride, column_stride, columns, pitch;

    bool has_whole_vectors() const { return column_stride == 1 && columns % kLanes == 0; }
    int64_t at(int64_t row) const { return start + row * row_stride; }

    __attribute__((noinline)) void stage(const Reader reader, int64_t first, int64_t rows, float* to) const {
      const Panel p = *this;
      for (int64_t row = first; row < first + rows; row++, to += p.pitch) {
        const int64_t at = p.at(row);
        if (p.column_stride == 1) {
          each_vector(p.columns, [&](int64_t i, int lanes) QJAX_LAMBDA { store(to + i, reader.reals(at + i, lanes)); });
        } else {
          for (int64_t i = 0; i < whole(p.columns); i++) to[i] = i < p.columns ? reader.real(at + i * p.column_stride) : 0;
        }
      }
    }

    __attribute__((noinline)) void put(const float* from, int64_t first, int64_t rows, float* result) const {
      const Panel p = *this;
      for (int64_t row = first; row < first + rows; row++, from += p.pitch) {
        float* to = result + p.at(row);
        if (p.column_stride == 1) {
          each_vector(p.columns, [&](int64_t i, int lanes) QJAX_LAMBDA { write(to + i, load<Floats>(from + i), lanes); });
        } else {
          for (int64_t i = 0; i < p.columns; i++) to[i * p.column_stride] = from[i];
        }
      }
    }
  };

  Panel panel(int64_t stack, int64_t rows, bool transposed, int64_t column) const {
    const int64_t start = stack * rows * s.depth, columns = min(width_, s.depth - column);
    if (transposed) return {start + column * rows, 1, rows, columns, panel_pitch_};
    return {start + column, s.depth, 1, columns, panel_pitch_};
  }

  int64_t second_size() const { return int64_t{s.stacks} * s.units * s.depth; }

  void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* scratch) const override {
    for (int64_t unit = first; unit < last; unit++) {
      // Every panel reads the whole cotangent, and the first one sums it.
      const int64_t column = unit % panels_ * width_;
      Clip uncounted = clip;
      float* bias = column || !io.of_bias ? nullptr : part.bias;
      one_panel(unit / panels_ / bands_, unit / panels_ % bands_, column, column ? uncounted : clip, bias, scratch);
    }
  }

  void one_panel(int64_t stack, int64_t band, int64_t column, Clip& clip, float* bias, float* scratch) const {
    const int64_t units = s.units, pitch = panel_pitch_;
    float *second = scratch, *of_second = second + units * pitch, *input = of_second + units * pitch;
    float *of_input = input + kStrip * pitch, *kept = of_input + kStrip * pitch;
    const Panel x = panel(stack, s.rows, s.input_transposed, column), w = panel(stack, units, s.second_transposed, column);
    const int64_t columns = whole(x.columns), first = s.rows * band / bands_, last = s.rows * (band + 1) / bands_;
    float* second_result = band && io.of_second ? shared_ + (band - 1) * second_size() : io.of_second;
    // A result that is written only once, in whole vectors, needs no stop in scratch memory.
    const bool second_at_once = last - first <= kStrip && w.has_whole_vectors();
    for (int64_t i = 0; i < units && io.of_input; i++) w.stage(weights_of(i), i, 1, second + i * pitch);

    for (int64_t row = first; row < last; row += kStrip) {
      const int64_t rows = min<int64_t>(kStrip, last - row);
      clip.keep((stack * s.rows + row) * units, rows, units, kept, pitch_, bias);
      if (io.of_input) {
        Strided places{kept, pitch_, 1, of_input, pitch, false};
        if (x.has_whole_vectors()) places.to = io.of_input + x.at(row), places.to_stride = x.row_stride;
        Product<Strided>{places, second, pitch, units}.run(rows, columns);
        if (!x.has_whole_vectors()) x.put(of_input, row, rows, io.of_input);
      }
      if (second_result) {
        Strided places{kept, 1, pitch_, of_second, pitch, row > first};
        if (second_at_once) places.to = second_result + w.start, places.to_stride = w.row_stride;
        x.stage(input_, row, rows, input);
        Product<Strided>{places, input, pitch, rows}.run(units, columns);
      }
    }
    if (second_result && !second_at_once) w.put(of_second, 0, units, second_result);
  }

  void finish() const override {
    Call::finish();
    for (int64_t at = 0; at < shared_size_; at += second_size()) add_all(shared_ + at, second_size(), io.of_second);
  }

  const Matrices s;
  const int64_t pitch_;  // of the cotangent
  int64_t bands_, panels_, width_, panel_pitch_;
};

}  // namespace qjax::gradient
