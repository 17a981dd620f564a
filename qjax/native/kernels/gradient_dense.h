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

// Both cotangents have vectors along the depth, and no sum runs along it. So a task takes a panel of the depth, and
// shares no result with the others. Only where that gives too few tasks are the rows cut into bands as well.
class Dense : public Call {
 public:
  Dense(const Buffers& buffers, int threads)
      : Call(buffers), s(buffers.sizes<Matrices>()), panels_(ceil_div(s.depth, kPanel)), pitch_(whole(s.units) | kLanes) {
    const int64_t panels = s.stacks * panels_, strips = ceil_div(s.rows, kStrip);
    const int64_t work = int64_t{s.stacks} * (s.rows + 4) * s.units * (2 * whole(s.depth) / kLanes + 1);
    divide(threads, panels * strips, work);
    bands_ = threads_ == 1 ? 1 : min(strips, ceil_div(4 * threads_, panels));
    units_ = panels * bands_;
    tasks_ = min<int64_t>(units_, threads_ == 1 ? 1 : 16 * threads_);
    keep_sums(io.of_bias ? s.units : 0, 0);
    shared_size_ = io.of_second ? (bands_ - 1) * second_size() : 0;
    const int64_t longest = max(kStrip, s.units);
    thread_bytes_ = 4 * (2 * kPanel * (int64_t{s.units} + kStrip) + kStrip * pitch_) + 20 * (longest + kStrip);
  }

 private:
  static constexpr int kPanel = 64, kStrip = 96;

  // A part of one matrix of an operand. In scratch memory it has `kPanel` floats in each row.
  struct Block {
    int64_t start, row_stride, column_stride;
    int columns;

    void stage(const Reader& reader, int64_t row, float* to) const {
      const int64_t at = start + row * row_stride;
      store(to + whole(columns) - kLanes, Floats{});
      if (column_stride == 1) return reader.dequantize(at, columns, to);
      for (int i = 0; i < columns; i++) to[i] = reader.real(at + i * column_stride);
    }

    void put(const float* from, int64_t first, int rows, float* result) const {
      for (int64_t row = first; row < first + rows; row++, from += kPanel) {
        float* to = result + start + row * row_stride;
        if (column_stride == 1) {
          each_vector(columns, [&](int64_t i, int lanes) QJAX_LAMBDA { write(to + i, load<Floats>(from + i), lanes); });
        } else {
          for (int i = 0; i < columns; i++) to[i * column_stride] = from[i];
        }
      }
    }
  };

  Block block(int64_t stack, int64_t rows, bool transposed, int64_t column) const {
    const int64_t start = stack * rows * s.depth;
    const int columns = min<int64_t>(kPanel, s.depth - column);
    return transposed ? Block{start + column * rows, 1, rows, columns} : Block{start + column, s.depth, 1, columns};
  }

  int64_t second_size() const { return int64_t{s.stacks} * s.units * s.depth; }

  void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* scratch) const override {
    for (int64_t unit = first; unit < last; unit++) {
      // Every panel reads the whole cotangent, and the first one sums it.
      const int64_t panel = unit % panels_;
      Clip uncounted = clip;
      float* bias = panel || !io.of_bias ? nullptr : part.bias;
      one_panel(unit / panels_ / bands_, unit / panels_ % bands_, panel * kPanel, panel ? uncounted : clip, bias, scratch);
    }
  }

  void one_panel(int64_t stack, int64_t band, int64_t column, Clip& clip, float* bias, float* scratch) const {
    const int64_t units = s.units, longest = max(kStrip, s.units);
    float *second = scratch, *of_second = second + units * kPanel, *input = of_second + units * kPanel;
    float *of_input = input + kStrip * kPanel, *kept = of_input + kStrip * kPanel;
    const float** kept_columns = (const float**)(kept + kStrip * pitch_);
    const float** kept_rows = kept_columns + longest;
    float **second_rows = (float**)kept_rows + kStrip, **input_rows = second_rows + longest;
    int32_t *in_order = (int32_t*)(input_rows + kStrip), *row_starts = in_order + longest;
    for (int64_t i = 0; i < units; i++) kept_columns[i] = kept + i, second_rows[i] = of_second + i * kPanel, in_order[i] = i;
    for (int i = 0; i < kStrip; i++) kept_rows[i] = kept + i * pitch_, input_rows[i] = of_input + i * kPanel, row_starts[i] = i * pitch_;

    const Block x = block(stack, s.rows, s.input_transposed, column), w = block(stack, units, s.second_transposed, column);
    const int columns = whole(x.columns);
    for (int64_t i = 0; i < units && io.of_input; i++) w.stage(weights_of(i), i, second + i * kPanel);
    if (io.of_second) memset(of_second, 0, 4 * units * kPanel);
    for (int64_t row = s.rows * band / bands_, end = s.rows * (band + 1) / bands_; row < end; row += kStrip) {
      const int rows = min<int64_t>(kStrip, end - row);
      clip.keep((stack * s.rows + row) * units, rows, units, kept, pitch_, bias);
      if (io.of_input) {
        memset(of_input, 0, 4 * rows * kPanel);
        Product{kept_rows, in_order, s.units, second, kPanel, input_rows}.add(rows, columns);
        x.put(of_input, row, rows, io.of_input);
      }
      if (io.of_second) {
        for (int i = 0; i < rows; i++) x.stage(input_, row + i, input + i * kPanel);
        Product{kept_columns, row_starts, rows, input, kPanel, second_rows}.add(units, columns);
      }
    }
    if (io.of_second) w.put(of_second, 0, units, band ? shared_ + (band - 1) * second_size() : io.of_second);
  }

  void finish() const override {
    Call::finish();
    for (int64_t at = 0; at < shared_size_; at += second_size()) add_all(shared_ + at, second_size(), io.of_second);
  }

  const Matrices s;
  const int64_t panels_;
  const int64_t pitch_;  // An odd number of vectors, so that a column spreads over the cache's sets.
  int64_t bands_;
};

}  // namespace qjax::gradient
