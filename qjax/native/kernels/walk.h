// Follows a step's `View`: where each element of the result lies in the operands.
#pragma once
#include "step.h"

namespace qjax {

// The result is cut into *lines* along the view's last axis. Positions count through all samples of a job.
class Walk {
 public:
  // From a position of the result. `input_sample` and `second_sample` are the strides between samples.
  Walk(const View& view, int64_t position, int64_t input_sample, int64_t second_sample)
      : input(view.start), second(0), view_(view), input_sample_(input_sample), second_sample_(second_sample) {
    for (int axis = kLast; axis >= 0; axis--) {
      index_[axis] = position % view.sizes[axis];
      position /= view.sizes[axis];
      move(axis, index_[axis]);
    }
    input += position * input_sample, second += position * second_sample;
  }

  int64_t rest_of_line() const { return view_.sizes[kLast] - index_[kLast]; }
  int64_t input_stride() const { return view_.input_strides[kLast]; }
  int64_t second_stride() const { return view_.second_strides[kLast]; }

  void next_line() {
    for (int axis = kLast; axis >= 0; axis--) {
      if (axis < kLast && index_[axis] + 1 < view_.sizes[axis]) return index_[axis]++, move(axis, 1);
      move(axis, -index_[axis]);
      index_[axis] = 0;
    }
    input += input_sample_, second += second_sample_;
  }

  int64_t input, second;

 private:
  static constexpr int kLast = View::kAxes - 1;

  void move(int axis, int64_t by) {
    input += by * view_.input_strides[axis];
    second += by * view_.second_strides[axis];
  }

  const View& view_;
  const int64_t input_sample_, second_sample_;
  int32_t index_[View::kAxes];
};

// The two operands of a step, of which one may be a constant that is packed with it.
struct Operands {
  const int8_t *input, *second;
  int64_t input_sample, second_sample;  // in elements

  Operands(const Step& s, const Job& job)
      : input(s.constant_input ? s.table<int8_t>(s.weights) : job.input),
        second(s.constant_second ? s.table<int8_t>(s.weights) : job.second),
        input_sample(s.constant_input ? 0 : s.input_size() / s.input_width),
        second_sample(s.constant_second ? 0 : s.second_size / s.second_width) {}
};

inline int64_t constant_bytes(const Step& s) {
  return s.constant_input ? s.input_size() : s.constant_second ? s.second_size : 0;
}

inline void pack_constant(Step& s, const int8_t* constant, const int32_t*) {
  memcpy(s.table<char>(s.weights), constant, constant_bytes(s));
}

}  // namespace qjax
