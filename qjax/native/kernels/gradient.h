// What the backward passes share. They work from an operator's integer inputs and results.
//
// They follow `clip_tangent` in core/gradient.py: the cotangent passes where the result lies in an interval, and
// at the two ends of the type it goes to the result's scale and zero point. The work is cut into a fixed number
// of parts whose sums are added in order, so the result does not depend on which thread took which part.
#pragma once
#include <math.h>

#include "floats.h"
#include "tasks.h"

namespace qjax::gradient {

// These two, and `Header`, are as in gradient_shapes.py.
enum class Kind : int32_t {
  kConvolution, kDepthwise, kDense, kMaxPool, kAveragePool, kMean, kSoftmax, kTable, kSigmoid, kQuantize,
  kAdd, kSubtract, kMultiply, kSquaredDifference, kMaximum, kMinimum
};
enum class Type : int32_t { kInt8, kUint8, kInt16, kFloat };

// The sizes that the kind's kernel needs follow it.
struct Header {
  Kind kind;
  Type input_type, second_type, output_type;
  int32_t scale_per_channel, zero_per_channel;  // of the second operand
  int32_t own_range, passes_clipped;
  float low, high;  // of the fused activation
  float factor;     // see the kind's kernel
};

struct Stored {
  const void* values;
  const float *scale, *zero_point;
};

// The arguments and then the results of a call. Null results are not wanted.
struct Buffers {
  const Header* header;
  const float* cotangent;
  Stored output, input, second;
  float *of_input, *of_second, *of_bias, *of_scale, *of_zero_point;

  template <class Sizes>
  const Sizes& sizes() const {
    return *(const Sizes*)(header + 1);
  }
};

// Reads an operand or the result. Loops work on a local copy, which the compiler can keep in registers.
struct Reader {
  const void* values;
  Type type;
  float scale, zero;

  QJAX_METHOD Ints integers(int64_t at, int lanes) const {
    if (type == Type::kInt16) return read((const int16_t*)values + at, lanes);
    return read((const int8_t*)values + at, lanes) & (type == Type::kUint8 ? 255 : -1);
  }
  QJAX_METHOD Floats steps(int64_t at, int lanes) const { return to_floats(integers(at, lanes)) - zero; }
  QJAX_METHOD Floats reals(int64_t at, int lanes) const { return steps(at, lanes) * scale; }

  QJAX_METHOD float real(int64_t at) const {
    if (type == Type::kInt16) return (((const int16_t*)values)[at] - zero) * scale;
    return ((((const int8_t*)values)[at] & (type == Type::kUint8 ? 255 : -1)) - zero) * scale;
  }

  __attribute__((noinline)) void dequantize(int64_t at, int64_t count, float* to) const {
    const Reader local = *this;
    each_vector(count, [&](int64_t i, int lanes) QJAX_LAMBDA { write(to + i, local.reals(at + i, lanes), lanes); });
  }
};

// Reads the cotangent, less the clipped elements, and sums it at the two ends of the result's type.
struct Clip {
  Reader output;
  const float* cotangent;
  int32_t lowest, highest;  // of the type
  int32_t first;            // The results from this one to `first + span` pass their cotangent.
  uint32_t span;
  Floats at_lowest = {}, at_highest = {};

  QJAX_METHOD Floats kept(int64_t at, int lanes) {
    const Ints y = output.integers(at, lanes);
    const Floats g = read(cotangent + at, lanes);
    at_lowest = y == lowest ? at_lowest + g : at_lowest;
    at_highest = y == highest ? at_highest + g : at_highest;
    return (Unsigned)(y - first) <= span ? g : Floats{};
  }

  // For `rows` of `count` elements. The rows of `to` have whole vectors, and so has `totals`, if there is one.
  __attribute__((noinline)) void keep(int64_t at, int rows, int count, float* to, int64_t pitch, float* totals) {
    Clip local = *this;
    for (int row = 0; row < rows; row++, at += count, to += pitch)
      each_vector(count, [&](int64_t i, int lanes) QJAX_LAMBDA {
        const Floats g = local.kept(at + i, lanes);
        store(to + i, g);
        if (totals) add_to(totals + i, g, kLanes);
      });
    *this = local;
  }
};

// Half a step, and a little for the last bit of a quotient.
constexpr float kTie = 0.501f;

constexpr int64_t whole(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// An odd number of vectors. With that distance between rows, a column spreads over all sets of a cache.
constexpr int64_t spread(int64_t count) { return whole(count) | kLanes; }

// The sizes of a convolution or a pooling.
struct Windows {
  int32_t samples, height, width, channels, out_height, out_width, out_channels;
  int32_t kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, top, left;
};

class Call : public Tasks {
 public:
  bool prepare() override {
    static thread_local Reserve reserve;
    parts_ = (float*)reserve.get(4 * (tasks_ * part_size_ + shared_size_));
    shared_ = parts_ + tasks_ * part_size_;
    return parts_ && Tasks::prepare();
  }

 protected:
  struct Range {
    float of_scale, of_zero_point, at_lowest, at_highest;
  };

  // The sums of one task.
  struct Part {
    Range* range;
    float *bias, *own;
  };

  explicit Call(const Buffers& buffers)
      : io(buffers),
        h(*buffers.header),
        input_(reader(io.input, h.input_type)),
        second_(reader(io.second, h.second_type)),
        output_(reader(io.output, h.output_type)) {
    lowest_ = h.output_type == Type::kInt16 ? -32768 : h.output_type == Type::kInt8 ? -128 : 0;
    highest_ = lowest_ + (h.output_type == Type::kInt16 ? 65535 : 255);
    // An infinite bound saturates here, and so clips nothing.
    low_ = int32_t(fminf(fmaxf(floorf(h.low / output_.scale + kTie) + 1 + output_.zero, -1e6f), 1e6f));
    high_ = int32_t(fmaxf(fminf(ceilf(h.high / output_.scale - kTie) - 1 + output_.zero, 1e6f), -1e6f));
  }

  // Cuts `units` into tasks. `work` is for all of them, in vector operations.
  void divide(int threads, int64_t units, int64_t work) {
    units_ = units;
    threads_ = max<int64_t>(1, min(min<int64_t>(threads, units), work / kThreadWork));
    tasks_ = threads_ == 1 ? 1 : min<int64_t>(units, max(4, 2 * threads_));
  }

  // Gives each task sums for a bias, and more of its own.
  void keep_sums(int channels, int64_t own) {
    channels_ = channels;
    part_size_ = kLanes + whole(channels) + whole(own);
  }

  // The units from `first` up to `last`.
  virtual void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* scratch) const = 0;

  // Leaves the totals in the first part.
  void finish() const override {
    for (int64_t task = 1; task < tasks_; task++) add_all(parts_ + task * part_size_, part_size_, parts_);
    const Part totals = part(0);
    // A result at an end of its type stands for (end - zero) * scale, unless the activation has clamped it.
    const Range& range = *totals.range;
    const double lowest = is_active(lowest_) ? range.at_lowest : 0, highest = is_active(highest_) ? range.at_highest : 0;
    if (io.of_scale) *io.of_scale = range.of_scale + lowest * (lowest_ - output_.zero) + highest * (highest_ - output_.zero);
    if (io.of_zero_point) *io.of_zero_point = range.of_zero_point - (lowest + highest) * output_.scale;
    if (io.of_bias) memcpy(io.of_bias, totals.bias, 4 * channels_);
  }

  Part part(int64_t task) const {
    float* start = parts_ + task * part_size_;
    return {(Range*)start, start + kLanes, start + kLanes + whole(channels_)};
  }

  // The weights, with the scale and zero point of one output channel.
  Reader weights_of(int64_t channel) const {
    return {second_.values, second_.type, io.second.scale[h.scale_per_channel ? channel : 0],
            io.second.zero_point[h.zero_per_channel ? channel : 0]};
  }

  static __attribute__((noinline)) void add_all(const float* from, int64_t count, float* to) {
    each_vector(count, [&](int64_t i, int lanes) QJAX_LAMBDA { add_to(to + i, read(from + i, lanes), lanes); });
  }

  const Buffers io;
  const Header h;
  const Reader input_, second_, output_;
  int64_t units_ = 0, shared_size_ = 0;
  float* shared_ = nullptr;  // for all threads

 private:
  static Reader reader(const Stored& stored, Type type) { return {stored.values, type, *stored.scale, *stored.zero_point}; }

  void work(char* own) override {
    for (int64_t task; (task = claim()) < tasks_; complete()) {
      const Part sums = part(task);
      memset(sums.range, 0, 4 * part_size_);
      Clip clip = start_clip();
      through(units_ * task / tasks_, units_ * (task + 1) / tasks_, clip, sums, (float*)own);
      sums.range->at_lowest = total(clip.at_lowest);
      sums.range->at_highest = total(clip.at_highest);
    }
  }

  Clip start_clip() const {
    const int ends = h.own_range && !h.passes_clipped;
    const int32_t first = max(low_, lowest_ + ends), last = min(high_, highest_ - ends);
    return {output_, io.cotangent, lowest_, highest_, first <= last ? first : highest_ + 1, uint32_t(max(last - first, 0))};
  }

  bool is_active(int32_t result) const { return low_ <= result && result <= high_; }

  int32_t lowest_, highest_, low_, high_;  // The results that the type holds, and those inside the activation.
  int channels_ = 0;
  int64_t part_size_ = kLanes;
  float* parts_ = nullptr;
};

}  // namespace qjax::gradient
