// Runs the instructions that qjax/native/interpreter makes of a jaxpr. Each gives XLA's result for its type:
// one IEEE operation on floats, and wrapping on integers.
#pragma once
#include <math.h>

#include <limits>
#include <type_traits>

#include "simd.h"

namespace qjax::interpreter {

constexpr int64_t kTile = 1024, kMostAxes = 5;

enum Type : int64_t { kFloat32, kFloat64, kInt32, kInt64, kUint8, kInt8, kInt16 };
enum Op : int64_t {
  kJump, kJumpUnless, kRead, kWrite, kTake, kPut, kTranspose, kConvert, kSelect,
  kSet, kAdd, kMax, kMin, kSub, kMul, kDiv, kRem, kEq, kNe, kLt, kLe, kNeg, kAbs, kSign,
  kAnd, kOr, kXor, kShiftLeft, kShiftRightArithmetic, kShiftRightLogical,
  kFloor, kCeil, kRoundAway, kRoundEven, kSqrt, kExp, kExpm1, kLog, kLog1p, kTanh, kErf, kErfc, kSin, kCos, kPow,
};

struct Instruction {
  Op op;
  Type type;
  int64_t detail, count, group, rank;
  // The result, then the operands. `step` is in bytes for each element, or zero for a view that stays where it is.
  struct {
    int64_t slot, offset, step;
  } views[4];
  // Of the strided view, in elements.
  struct {
    int64_t size, stride;
  } axes[kMostAxes];
};

// One instruction's share of a tile: `count` elements from `begin`.
struct Span {
  const Instruction& instruction;
  int64_t begin, count;
  char *to, *a, *b, *c;
};

template <class R, class T, class F>
static void map(R* __restrict to, const T* __restrict a, const T* __restrict b, int64_t count, F function) {
  for (int64_t i = 0; i < count; i++) to[i] = function(a[i], b[i]);
}

template <class T, class F>
QJAX_INLINE void binary(const Span& s, F function) {
  map((decltype(function(T(), T()))*)s.to, (const T*)s.a, (const T*)s.b, s.count, function);
}

template <class T, class F>
QJAX_INLINE void unary(const Span& s, F function) {
  const auto of_first = [function](T x, T) { return function(x); };
  map((decltype(function(T()))*)s.to, (const T*)s.a, (const T*)s.a, s.count, of_first);
}

// These work on vectors too. NaN wins a maximum and a minimum, and adding zero flushes a subnormal as XLA does.
constexpr auto second = [](auto, auto y) { return y; };
constexpr auto sum = [](auto x, auto y) { return x + y; };
constexpr auto maximum = [](auto x, auto y) { return ((x > y) | (x != x) ? x : y) + 0; };
constexpr auto minimum = [](auto x, auto y) { return ((x < y) | (x != x) ? x : y) + 0; };

// Calls `visit(offset in the strided view, offset in the tile, length, stride)` for each stretch of its last axis.
template <class F>
QJAX_INLINE void walk(const Span& s, F visit) {
  const auto* axes = s.instruction.axes;
  const int last = s.instruction.rank - 1;
  int64_t index[kMostAxes] = {}, offset = 0, rest = s.begin;
  for (int axis = last; rest; rest /= axes[axis--].size) {
    index[axis] = rest % axes[axis].size;
    offset += index[axis] * axes[axis].stride;
  }
  for (int64_t done = 0;;) {
    const int64_t left = axes[last].size - index[last], length = left < s.count - done ? left : s.count - done;
    visit(offset, done, length, axes[last].stride);
    if ((done += length) == s.count) return;
    int axis = last;
    do {
      offset -= index[axis] * axes[axis].stride;
      index[axis--] = 0;
    } while (index[axis] + 1 == axes[axis].size);
    index[axis]++;
    offset += axes[axis].stride;
  }
}

// In lanes that do not depend on the instruction set, so a sum has the same bits everywhere.
template <class T, class F>
QJAX_INLINE T reduced(T total, const T* from, int64_t count, F combine) {
  typedef T Lanes __attribute__((vector_size(16)));
  constexpr int64_t lanes = 16 / sizeof(T);
  int64_t i = 0;
  if (count >= 2 * lanes) {
    Lanes even = load<Lanes>(from), odd = load<Lanes>(from + lanes);
    for (i = 2 * lanes; i + 2 * lanes <= count; i += 2 * lanes)
      even = combine(even, load<Lanes>(from + i)), odd = combine(odd, load<Lanes>(from + i + lanes));
    even = combine(even, odd);
    QJAX_UNROLL for (int lane = 0; lane < lanes; lane++) total = combine(total, T(even[lane]));
  }
  for (; i < count; i++) total = combine(total, from[i]);
  return total;
}

template <class T, class F>
static void put(const Span& s, F combine) {
  T* to = (T*)s.to;
  const int64_t* indices = (const int64_t*)s.b;
  for (int64_t i = 0; i < s.count; i++)
    if (indices[i] >= 0) to[indices[i]] = combine(to[indices[i]], ((const T*)s.a)[i]);
}

template <class T, class F>
static void accumulate(const Span& s, F combine) {
  if (s.instruction.op == kPut) return put<T>(s, combine);
  walk(s, [&](int64_t offset, int64_t done, int64_t length, int64_t stride) {
    T* __restrict to = (T*)s.to + offset;
    const T* __restrict from = (const T*)s.a + done;
    // A reduction's result is contiguous, so its last axis either is reduced or runs in order.
    if (!stride) return void(*to = reduced(*to, from, length, combine));
    for (int64_t i = 0; i < length; i++) to[i] = combine(to[i], from[i]);
  });
}

template <class T>
static void copy(T* __restrict to, int64_t to_stride, const T* __restrict from, int64_t from_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 1) return void(memcpy(to, from, count * sizeof(T)));
  if (to_stride == 1 && from_stride == 0) {
    for (int64_t i = 0; i < count; i++) to[i] = *from;
    return;
  }
  for (int64_t i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
}

template <class T>
static void select(T* __restrict to, const T* __restrict a, const T* __restrict b, const uint8_t* __restrict which, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const T x = a[i], y = b[i];
    to[i] = which[i] ? x : y;
  }
}

// The instructions for which only the size of an element matters.
template <class T>
static void move(const Span& s) {
  T *to = (T*)s.to, *from = (T*)s.a;
  switch (s.instruction.op) {
    case kRead:
      return walk(s, [=](int64_t at, int64_t done, int64_t length, int64_t stride) { copy(to + done, 1, from + at, stride, length); });
    case kWrite:
      return walk(s, [=](int64_t at, int64_t done, int64_t length, int64_t stride) { copy(to + at, stride, from + done, 1, length); });
    case kTake:
      for (int64_t i = 0; i < s.count; i++) to[i] = from[((const int64_t*)s.b)[i]];
      return;
    case kPut: return put<T>(s, second);
    default: return select(to, from, (const T*)s.b, (const uint8_t*)s.c, s.count);
  }
}

// Of four-byte elements, in blocks of four by four.
static void transpose(const Span& s) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  const int64_t rows = s.instruction.axes[0].size, columns = s.instruction.axes[1].size;
  const int64_t stride = s.instruction.axes[1].stride;
  uint32_t *to = (uint32_t*)s.to, *from = (uint32_t*)s.a;
  const int64_t whole_rows = rows & ~3, whole_columns = columns & ~3;
  for (int64_t band = 0; band < whole_columns; band += 16)
    for (int64_t row = 0; row < whole_rows; row += 4)
      for (int64_t column = band; column < band + 16 && column < whole_columns; column += 4) {
        // The processor does not foresee these strides, so fetch the next band meanwhile.
        __builtin_prefetch(from + (band + 16) * stride + 16 * row + 4 * (column - band));
        Four x[4];
        QJAX_UNROLL for (int i = 0; i < 4; i++) x[i] = load<Four>(from + (column + i) * stride + row);
        // Two rounds of interleaving.
        QJAX_UNROLL for (int round = 0; round < 2; round++) {
          const Four a = x[0], b = x[1], c = x[2], d = x[3];
          x[0] = Four{a[0], c[0], a[1], c[1]}, x[1] = Four{a[2], c[2], a[3], c[3]};
          x[2] = Four{b[0], d[0], b[1], d[1]}, x[3] = Four{b[2], d[2], b[3], d[3]};
        }
        QJAX_UNROLL for (int i = 0; i < 4; i++) store(to + (row + i) * columns + column, x[i]);
      }
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; column++)
      to[row * columns + column] = from[column * stride + row];
}

template <class R, class T>
static void convert_to(const Span& s) {
  if constexpr (std::is_floating_point_v<T> && std::is_integral_v<R>) {
    unary<T>(s, [](T x) {
      constexpr R lowest = std::numeric_limits<R>::min(), highest = std::numeric_limits<R>::max();
      const R inside = R((x > T(lowest)) & (x < -T(lowest)) ? x : 0);
      return x >= -T(lowest) ? highest : x <= T(lowest) ? lowest : inside;
    });
  } else if constexpr (!std::is_same_v<R, T>) {
    unary<T>(s, [](T x) { return R(x); });
  }
}

// Integers narrower than int32 are converted only from it and to it.
template <class T>
static void convert(const Span& s) {
  switch (s.instruction.detail) {
    case kFloat32: return convert_to<float, T>(s);
    case kFloat64: return convert_to<double, T>(s);
    case kInt32: return convert_to<int32_t, T>(s);
    case kInt64: return convert_to<int64_t, T>(s);
    case kInt16: return convert_to<int16_t, int32_t>(s);
    default: return convert_to<uint8_t, int32_t>(s);
  }
}

template <class T>
static void bitwise(const Span& s) {
  switch (s.instruction.op) {
    case kAnd: return binary<T>(s, [](T x, T y) { return T(x & y); });
    case kOr: return binary<T>(s, [](T x, T y) { return T(x | y); });
    default: return binary<T>(s, [](T x, T y) { return T(x ^ y); });
  }
}

template <class T>
static void on_integers(const Span& s) {
  using U = std::make_unsigned_t<T>;
  constexpr U bits = 8 * sizeof(T);
  switch (s.instruction.op) {
    case kDiv: return binary<T>(s, [](T x, T y) { return y == 0 ? T(-1) : y == -1 ? T(-x) : T(x / y); });
    case kRem: return binary<T>(s, [](T x, T y) { return y == 0 ? x : y == -1 ? T(0) : T(x % y); });
    case kAbs: return unary<T>(s, [](T x) { return x < 0 ? T(-x) : x; });
    case kShiftLeft: return binary<T>(s, [](T x, T y) { return U(y) < bits ? T(U(x) << y) : T(0); });
    case kShiftRightLogical: return binary<T>(s, [](T x, T y) { return U(y) < bits ? T(U(x) >> y) : T(0); });
    case kShiftRightArithmetic: return binary<T>(s, [](T x, T y) { return T(x >> (U(y) < bits ? y : bits - 1)); });
    default: return bitwise<T>(s);
  }
}

template <class T>
static void on_floats(const Span& s) {
  static constexpr double (*kFunctions[])(double) = {exp, expm1, log, log1p, tanh, erf, erfc, sin, cos};
  const Op op = s.instruction.op;
  switch (op) {
    case kDiv: return binary<T>(s, [](T x, T y) { return x / y; });
    case kRem: return binary<T>(s, [](T x, T y) -> T { return fmod(x, y); });
    case kAbs: return unary<T>(s, [](T x) -> T { return fabs(x); });
    case kFloor: return unary<T>(s, [](T x) -> T { return floor(x); });
    case kCeil: return unary<T>(s, [](T x) -> T { return ceil(x); });
    case kRoundEven: return unary<T>(s, [](T x) -> T { return nearbyint(x); });
    case kRoundAway:
      // Just under a half, or the number below 0.5 would round up.
      return unary<T>(s, [](T x) -> T { return trunc(x + copysign(T(0.5) - std::numeric_limits<T>::epsilon() / 4, x)); });
    case kSqrt: return unary<T>(s, [](T x) -> T { return sqrt(x); });
    // The rest come only in float64.
    case kPow: return binary<double>(s, [](double x, double y) { return pow(x, y); });
    default: return unary<double>(s, kFunctions[op - kExp]);
  }
}

template <class T>
static void compute(const Span& s) {
  switch (s.instruction.op) {
    case kWrite:
    case kPut:
      if (s.instruction.detail == kAdd) return accumulate<T>(s, sum);
      return s.instruction.detail == kMax ? accumulate<T>(s, maximum) : accumulate<T>(s, minimum);
    case kConvert: return convert<T>(s);
    case kAdd: return binary<T>(s, sum);
    case kMax: return binary<T>(s, maximum);
    case kMin: return binary<T>(s, minimum);
    case kSub: return binary<T>(s, [](T x, T y) { return x - y; });
    case kMul: return binary<T>(s, [](T x, T y) { return x * y; });
    case kEq: return binary<T>(s, [](T x, T y) { return uint8_t(x == y); });
    case kNe: return binary<T>(s, [](T x, T y) { return uint8_t(x != y); });
    case kLt: return binary<T>(s, [](T x, T y) { return uint8_t(x < y); });
    case kLe: return binary<T>(s, [](T x, T y) { return uint8_t(x <= y); });
    case kNeg: return unary<T>(s, [](T x) { return -x; });
    case kSign: return unary<T>(s, [](T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x + 0; });
    default:
      if constexpr (std::is_integral_v<T>) return on_integers<T>(s);
      else return on_floats<T>(s);
  }
}

static void execute(const Span& s) {
  const Op op = s.instruction.op;
  if (op == kTranspose) return transpose(s);
  const bool moves = op == kRead || op == kTake || op == kSelect || ((op == kWrite || op == kPut) && s.instruction.detail == kSet);
  switch (s.instruction.type) {
    case kFloat32: return moves ? move<uint32_t>(s) : compute<float>(s);
    case kFloat64: return moves ? move<uint64_t>(s) : compute<double>(s);
    case kInt32: return moves ? move<uint32_t>(s) : compute<int32_t>(s);
    case kInt64: return moves ? move<uint64_t>(s) : compute<int64_t>(s);
    case kUint8: return moves ? move<uint8_t>(s) : op == kConvert ? convert_to<int32_t, uint8_t>(s) : bitwise<uint8_t>(s);
    case kInt8: return moves ? move<uint8_t>(s) : convert_to<int32_t, int8_t>(s);
    case kInt16: return moves ? move<uint16_t>(s) : convert_to<int32_t, int16_t>(s);
  }
}

// The first of the `slots` is the code: a count, the instructions, and their constants.
inline void run(char* const* slots) {
  const Instruction* const first = (const Instruction*)(slots[0] + sizeof(int64_t));
  const Instruction* const end = first + load<int64_t>(slots[0]);
  for (const Instruction* group = first; group < end;) {
    if (group->op <= kJumpUnless) {
      const bool jumps = group->op == kJump || !slots[group->views[0].slot][group->views[0].offset];
      group = jumps ? first + group->detail : group + 1;
      continue;
    }
    const int64_t tile = group->group > 1 ? kTile : group->count;
    for (int64_t begin = 0; begin < group->count; begin += tile) {
      const int64_t count = group->count - begin < tile ? group->count - begin : tile;
      for (const Instruction* i = group; i < group + group->group; i++) {
        const auto at = [&](int view) { return slots[i->views[view].slot] + i->views[view].offset + begin * i->views[view].step; };
        execute({*i, begin, count, at(0), at(1), at(2), at(3)});
      }
    }
    group += group->group;
  }
}

}  // namespace qjax::interpreter
