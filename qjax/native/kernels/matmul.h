// The product of two stacks of matrices, of int8 or int16. Each right matrix is packed when its turn comes.
//
// The input is [stack][rows][depth], unless it is transposed, and the result's rows count through its stack.
#pragma once
#include "matrix.h"
#include "walk.h"

namespace qjax::matmul {

using namespace matrix;

inline Shape shape_of(const Step& s) { return {s.channels, s.out_channels, s.second_width}; }

inline Sizes plan(Step& s) {
  const Shape shape = shape_of(s);
  s.work = shape.work(s.out_height) + 8 * (s.out_height / s.width) * shape.depth * ceil_div(shape.columns, kLanes);
  return {0, constant_bytes(s), shape.right_bytes() + shape.left_bytes() + shape.sums_bytes()};
}

// The left matrix keeps its zero point, which the sums of the columns make up for.
inline void pack_right(const Step& s, const int8_t* from, const Right& right) {
  for (int64_t c = 0; c < s.out_channels; c += kLanes) {
    const Wide sums = right.pack(c, second_format(s), from, s.transposed_second, s.second_zero);
    for (int lane = 0; lane < kLanes; lane++)
      right.accumulators[c / kLanes].set_lane(s, lane, -sums[lane] * s.input_zero, s.multiplier, s.shift);
  }
}

inline void stage_left(const Step& s, const int8_t* from, int64_t first, int64_t rows, int8_t* to) {
  const Format format = input_format(s), shorts(2, false);
  const int64_t depth = s.channels, stride = 2 * shape_of(s).words(), height = s.width;
  for (int64_t r = 0; r < rows; r++) {
    if (s.transposed_input) {
      for (int64_t k = 0; k < depth; k++)
        store(to + 2 * (r * stride + k), int16_t(format.one(from, k * height + first + r)[0]));
    } else {
      for (int64_t k = 0; k < depth; k += kLanes)
        shorts.write(to, r * stride + k, kLanes, format.read(from, (first + r) * depth + k, depth - k));
    }
  }
}

inline void run(const Step& s, const Job& job) {
  const Shape shape = shape_of(s);
  const Operands operands(s, job);
  const Right right(shape, job.scratch);
  int8_t* left = (int8_t*)job.scratch + shape.right_bytes();
  int32_t* sums = (int32_t*)(left + shape.left_bytes());
  const int8_t* packed = nullptr;
  for (int64_t row = job.first, rows; row < job.last; row += rows) {
    const Walk stack(s.view, row / s.width, operands.input_sample, operands.second_sample);
    const int8_t* second = operands.second + stack.second * s.second_width;
    if (packed != second) pack_right(s, packed = second, right);
    rows = min<int64_t>(kBand, min(s.width - row % s.width, job.last - row));
    stage_left(s, operands.input + stack.input * s.input_width, row % s.width, rows, left);
    multiply(s, (const int32_t*)left, rows, right, sums, job.output, row);
  }
}

}  // namespace qjax::matmul
