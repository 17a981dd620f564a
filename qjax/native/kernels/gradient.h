// What the backward passes share. They work from an operator's 8-bit inputs and results.
//
// The cotangent is kept where the result lies in an interval, and summed at the two ends of the type,
// which is what the gradient of the range needs. The batch is cut into a fixed number of parts whose
// sums are added in order, so the result does not depend on which thread took which part.
#pragma once
#include "tasks.h"

namespace qjax::gradient {

typedef float Floats __attribute__((vector_size(4 * kLanes)));

struct Numbers {
  int32_t input_zero, second_zero, low, high;
};

// Null results are not wanted.
struct Operands : Numbers {
  const float* weights;
  const int8_t *input, *second, *output;
  const float* cotangent;
  float *input_result, *weight_result;
  float* sums_result;  // At the lowest result, at the highest, then of each channel.
};

// A part's sums are a vector for each end of the type, `pitch_` for the channels, then those of the subclass.
class Call : public Tasks {
 public:
  bool prepare() override {
    static thread_local Reserve reserve;
    const int64_t count = tasks_ * part_size_ + shared_size_;
    parts_ = (float*)reserve.get(4 * count);
    if (!parts_ || !Tasks::prepare()) return false;
    memset(parts_, 0, 4 * count);
    shared_ = parts_ + tasks_ * part_size_;
    return true;
  }

 protected:
  Call(const Description& step, const Operands& operands, int64_t samples)
      : s(step), io(operands), pixels_(s.out_height * s.out_width), pitch_(whole(s.out_channels)), samples_(samples) {}

  // `work` is for one sample, in vector operations.
  void divide(int threads, int64_t work, int64_t own_sums = 0) {
    threads_ = max<int64_t>(1, min(min<int64_t>(threads, samples_), samples_ * work / kThreadWork));
    tasks_ = threads_ == 1 ? 1 : min<int64_t>(samples_, max(4, 2 * threads_));
    part_size_ = 2 * kLanes + pitch_ + own_sums;
  }

  virtual void through(int64_t sample, float* sums, float* scratch) const = 0;
  float* own_sums(float* part) const { return part + 2 * kLanes + pitch_; }
  static int64_t whole(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

  void work(char* own) override {
    for (int64_t part; (part = claim()) < tasks_; complete())
      for (int64_t sample = samples_ * part / tasks_; sample < samples_ * (part + 1) / tasks_; sample++)
        through(sample, parts_ + part * part_size_, (float*)own);
  }

  // Leaves the totals in the first part.
  void finish() const override {
    for (int64_t part = 1; part < tasks_; part++)
      for (int64_t i = 0; i < part_size_; i++) parts_[i] += parts_[part * part_size_ + i];
    io.sums_result[0] = io.sums_result[1] = 0;
    for (int i = 0; i < 2 * kLanes; i++) io.sums_result[i / kLanes] += parts_[i];
    memcpy(io.sums_result + 2, parts_ + 2 * kLanes, 4 * s.out_channels);
  }

  // Copies `count` cotangents from `start`, less the clipped ones. With `totals`, `to` has whole vectors.
  inline __attribute__((always_inline)) void keep(int64_t start, int count, float* to, float* ends, float* totals) const {
    const int8_t flip = s.unsigned_output ? -128 : 0;
    const Ints low = splat(io.low + flip), high = splat(io.high + flip);
    Floats lowest = load<Floats>(ends), highest = load<Floats>(ends + kLanes);
    auto kept = [&](const int8_t* results, const float* cotangents) {
      const Ints y = widen(results, flip), g = load<Ints>(cotangents);
      lowest += (Floats)(g & (y == -128));
      highest += (Floats)(g & (y == 127));
      return (Floats)(g & ~((y < low) | (y > high)));
    };
    const int8_t* results = io.output + start;
    const float* cotangents = io.cotangent + start;
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Floats g = kept(results + i, cotangents + i);
      store(to + i, g);
      if (totals) store(totals + i, load<Floats>(totals + i) + g);
    }
    if (i < count) {
      int8_t last_results[kLanes] = {};
      float last[kLanes] = {};
      for (int k = 0; i + k < count; k++) last_results[k] = results[i + k], last[k] = cotangents[i + k];
      const Floats g = kept(last_results, last);
      store(last, g);
      memcpy(to + i, last, totals ? sizeof last : 4 * (count - i));
      if (totals) store(totals + i, load<Floats>(totals + i) + g);
    }
    store(ends, lowest);
    store(ends + kLanes, highest);
  }

  const Description s;
  const Operands io;
  const int pixels_, pitch_;
  const int64_t samples_;
  int64_t part_size_ = 0, shared_size_ = 0;
  float *parts_ = nullptr, *shared_ = nullptr;  // The latter is for all threads to read.
};

}  // namespace qjax::gradient
