// Arithmetic on two tensors of 8 or 16 bits, with any broadcast. The formulas are those of qjax/ops/binary.py.
#pragma once
#include "lanes.h"
#include "walk.h"

namespace qjax::broadcast {

using namespace lanes;

inline Sizes plan(Step& s) {
  s.work = ceil_div(s.out_height, kLanes) * (s.kind == kAnyAdd || s.kind == kSquaredDifference ? 40 : 16);
  return {0, constant_bytes(s), 0};
}

// An operand less its zero point. That of a sum or a difference also moves to the common scale.
template <Kind kind>
class Term {
 public:
  Term(const Step& s, int32_t zero, int32_t multiplier, int32_t shift)
      : zero_(splat(zero)),
        sign_(splat(multiplier < 0 ? -1 : 0)),
        rescaled_(multiplier < 0 ? -multiplier : multiplier, shift),
        spare_bits_(kind == kAnyAdd ? (s.input_width == 2 ? 15 : 20) : (s.input_width == 2 ? 0 : 7)) {}

  __attribute__((always_inline)) Ints operator()(Ints x) const {
    if (kind == kMaximum || kind == kMinimum) return x;
    if (kind == kAnyMultiply) return x - zero_;
    return (rescaled_(shifted_left(x - zero_, spare_bits_)) ^ sign_) - sign_;
  }

 private:
  Ints zero_, sign_;
  Rescaler rescaled_;
  int spare_bits_;
};

template <Kind kind>
void run(const Step& s, const Job& job) {
  const Operands operands(s, job);
  const Format format = input_format(s);
  const Results results(s, job.output);
  const Term<kind> first(s, s.input_zero, s.input_multiplier, s.input_shift);
  const Term<kind> second(s, s.second_zero - (s.unsigned_input ? 128 : 0), s.second_multiplier, s.second_shift);
  const Rescaler rescaled(s.multiplier, s.shift);
  Walk walk(s.view, job.first, operands.input_sample, operands.second_sample);
  const bool first_moves = walk.input_stride(), second_moves = walk.second_stride();
  for (int64_t at = job.first, last = job.last, count; at < last; at += count, walk.next_line()) {
    count = min(walk.rest_of_line(), last - at);
    const int64_t first_at = walk.input, second_at = walk.second;
    Ints a = first_moves ? Ints{} : first(format.one(operands.input, first_at));
    Ints b = second_moves ? Ints{} : second(format.one(operands.second, second_at));
    for (int64_t i = 0; i < count; i += kLanes) {
      if (first_moves) a = first(format.read(operands.input, first_at + i, count - i));
      if (second_moves) b = second(format.read(operands.second, second_at + i, count - i));
      if (kind == kMaximum || kind == kMinimum) {
        results.write(at + i, count - i, kind == kMaximum ? higher(a, b) : lower(a, b));
      } else {
        const Ints combined = kind == kAnyAdd ? a + b : kind == kAnyMultiply ? a * b : (a - b) * (a - b);
        results.write_steps(at + i, count - i, rescaled(combined));
      }
    }
  }
}

}  // namespace qjax::broadcast
