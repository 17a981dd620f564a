// Functions of one element whose input or result is int16.
#pragma once
#include "lanes.h"

namespace qjax::functions16 {

using namespace lanes;

// An interpolated function has a line through each 128 inputs. Its table holds the results at the starts of the
// first kLines, and then at each of the last 128 inputs, since no input reaches the end of their line.
constexpr int kLines = 511, kKnots = kLines + 128;
constexpr int kCurvePoints = 256, kRoots = 1 << 15, kInputs = 1 << 16;

inline int64_t table_bytes(const Step& s) {
  switch (s.kind) {
    case kInterpolate: return 4 * kKnots;
    case kLogistic:
    case kTanh: return 4 * kCurvePoints;
    case kInverseRoot: return 4 * kRoots;
    case kTable16: return 2 * kInputs;
    default: return 0;
  }
}

inline Sizes plan(Step& s) {
  s.work = ceil_div(s.out_height, kLanes) * (s.kind == kRequantize ? 16 : 16 + 2 * kLanes);
  return {0, table_bytes(s), 0};
}

// A point of a table has its value in the low half of a word, and the rise to the next in the high half.
inline int32_t point(int32_t value, int32_t next) { return int32_t(uint16_t(value) | uint32_t(next - value) << 16); }

QJAX_INLINE Ints along_line(Ints point, Ints x) { return low_shorts(point + (((point >> 16) * (x & 127) + 64) >> 7)); }

inline void pack(Step& s, const int8_t* given, const int32_t*) {
  int32_t* table = s.table<int32_t>(s.weights);
  if (s.kind == kInterpolate) {
    const int16_t* knots = (const int16_t*)given;
    for (int i = 0; i < kKnots; i++) table[i] = point(knots[i], knots[i + (i < kLines)]);
  } else if (s.kind == kLogistic || s.kind == kTanh) {
    const int32_t* curve = (const int32_t*)given;
    for (int i = 0; i + 1 < kCurvePoints; i++) table[i] = point(curve[i], curve[i + 1]);
    const int32_t beyond = s.kind == kTanh ? 0xFFFF : 0xFFFE;
    table[kCurvePoints - 1] = point(beyond, beyond);
  } else {
    memcpy(table, given, table_bytes(s));
  }
}

template <class Function>
QJAX_INLINE void apply(const Step& s, const Job& job, const Function function) {
  const Format format = input_format(s);
  const Results results(s, job.output);
  const int8_t* input = job.input;
  for (int64_t at = job.first, last = job.last; at < last; at += kLanes)
    results.write(at, last - at, function(format.read(input, at, last - at)));
}

inline void requantize(const Step& s, const Job& job) {
  const Rescaler rescaled(s.multiplier, s.shift);
  apply(s, job, [=, from = s.input_zero, to = s.output_zero](Ints x) { return rescaled(x - from) + to; });
}

// `interpolate` of qjax/ops/tables.py.
inline void interpolate(const Step& s, const Job& job) {
  apply(s, job, [table = s.table<int32_t>(s.weights)](Ints x) {
    const Ints index = x > INT16_MAX - 128 ? kLines + (x & 127) : (x >> 7) + 256;
    return along_line(look_up(table, index), x);
  });
}

// `logistic_int16` and `tanh_int16` of qjax/ops/sigmoids.py. The shift is to the right.
template <Kind kind>
void sigmoid(const Step& s, const Job& job) {
  constexpr int kFraction = kind == kTanh ? 8 : 9;
  const int32_t* curve = s.table<int32_t>(s.weights);
  const int32_t zero = s.input_zero, shift = s.shift;
  // A multiplier above 2^15 has no shift. This many steps are then beyond the curve, and their product fits.
  const int32_t multiplier = min(s.multiplier, 1 << 18);
  const Ints most = splat(multiplier > INT16_MAX ? (1 << 30) / multiplier : 1 << 16);
  const Longs half = Longs{} + ((int64_t{1} << shift) >> 1);
  apply(s, job, [=](Ints x) {
    const Wide scaled = products(lower(higher(x - zero, -most), most), splat(multiplier)) + Wide{half, half};
    // The low 32 bits of the quotient are the same whichever bit fills in from the left.
    const Ints position =
        words_of<0>({(Longs)((UnsignedLongs)scaled.even >> shift), (Longs)((UnsignedLongs)scaled.odd >> shift)});
    const Ints negative = position >> 31, distance = (position ^ negative) - negative;
    const Ints found = look_up_in_256(curve, lower(distance >> kFraction, splat(kCurvePoints - 1)));
    const Ints upper = ((found & 0xFFFF) << kFraction) + (distance & ((1 << kFraction) - 1)) * (found >> 16);
    // Flipping the bits of a number gives -1 less that number.
    if (kind == kTanh) return (((upper - (1 << 23)) ^ negative) + (1 << 7)) >> 8;
    return ((upper ^ negative) + (negative & (1 << 25)) + (1 << 9)) >> 10;
  });
}

// `_rsqrt` of qjax/ops/unary.py, from the table of `inverse_roots`.
inline void inverse_root(const Step& s, const Job& job) {
  const int32_t* roots = s.table<int32_t>(s.weights);
  const int32_t from = s.input_zero, to = s.output_zero, left = min(max(s.shift, 0), 31);
  const Rescaler rescaled(s.shift < -31 ? 0 : s.multiplier, min(s.shift, 0));
  apply(s, job, [=](Ints x) {
    const Ints steps = lower(higher(x - from, Ints{}), splat(kRoots - 1)), root = look_up(roots, steps);
    const Ints raised = root > (INT32_MAX >> left) ? splat(INT32_MAX) : shifted_left(root, left);
    return steps > 0 ? lower(rescaled(raised), splat(1 << 30)) + to : splat(INT16_MAX);
  });
}

// Any function, from its result for each input in the order of their bits.
inline void look_up_each(const Step& s, const Job& job) {
  const int16_t* table = s.table<int16_t>(s.weights);
  const uint16_t* __restrict input = (const uint16_t*)job.input;
  int16_t* __restrict output = (int16_t*)job.output;
  for (int64_t i = job.first, last = job.last; i < last; i++) output[i] = table[input[i]];
}

}  // namespace qjax::functions16
