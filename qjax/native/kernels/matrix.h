// Products of matrices of int16, which batched products and the int16 convolution share.
//
// A *word* is two neighbours along the depth. The right matrix is packed in *panels* of kColumns columns, as
// [word][column], and its entries are at most 256 in size. A matrix with larger ones has two such *digits*.
#pragma once
#include "accumulator.h"

namespace qjax::matrix {

using namespace lanes;

constexpr int kRows = 6, kVectors = kLanes == 8 ? 2 : 4, kColumns = kVectors * kLanes;
constexpr int kBand = 4 * kRows;  // Rows of the left matrix that meet each panel in turn.
constexpr int kPartWords = 127;   // 2 * 127 * 2^15 * 256 is less than 2^31.

struct Shape {
  int64_t depth, columns, digits;

  int64_t words() const { return ceil_div(depth, 2); }
  int64_t parts() const { return ceil_div(words(), kPartWords); }
  int64_t panels() const { return ceil_div(columns, kColumns); }
  int64_t panel_words() const { return digits * words() * kColumns; }
  int64_t accumulator_bytes() const { return aligned(ceil_div(columns, kLanes) * sizeof(Accumulator)); }
  int64_t right_bytes() const { return accumulator_bytes() + aligned(4 * panels() * panel_words()); }
  // Rows are read a vector at a time, and may be written that far past their end.
  int64_t left_bytes() const { return aligned(4 * kBand * words() + 2 * kLanes); }
  int64_t sums_bytes() const { return aligned(4 * digits * parts() * kRows * kColumns); }
  int64_t work(int64_t rows) const { return rows * ceil_div(columns, kLanes) * (digits * words() + 16); }
};

// A packed right matrix: an accumulator for each vector of columns, then the panels.
struct Right {
  Shape shape;
  Accumulator* accumulators;
  int32_t* panels;

  Right(const Shape& shape, char* memory)
      : shape(shape), accumulators((Accumulator*)memory), panels((int32_t*)(memory + shape.accumulator_bytes())) {}

  // The first word of a column. The next is kColumns further.
  int32_t* column(int64_t index, int digit) const {
    return panels + index / kColumns * shape.panel_words() + digit * shape.words() * kColumns + index % kColumns;
  }

  // Packs a vector of columns from the `first` on, less `zero`, and returns their sums.
  // The matrix is [depth][columns], or [columns][depth] if it is `transposed`.
  __attribute__((noinline)) Wide pack(int64_t first, const Format format, const int8_t* matrix, bool transposed,
                                      int32_t zero) const {
    const int64_t depth = shape.depth, columns = shape.columns;
    const bool two_digits = shape.digits == 2;
    int32_t *low = column(first, 0), *high = column(first, two_digits);
    Wide total = {};
    for (int64_t k = 0; k < depth; k += kLanes) {
      const int64_t deep = min<int64_t>(kLanes, depth - k), wide = min<int64_t>(kLanes, columns - first);
      const int64_t corner = transposed ? first * depth + k : k * columns + first;
      const int64_t lines = transposed ? wide : deep, length = transposed ? deep : wide;
      const Ints inside = first_lanes(length);
      Ints square[kLanes], sums = {};
      for (int i = 0; i < kLanes; i++) {
        const int64_t at = corner + i * (transposed ? depth : columns);
        square[i] = i < lines ? (format.read(matrix, at, length) - zero) & inside : Ints{};
      }
      if (transposed) transpose(square);
      for (int i = 0; i < deep; i += 2, low += kColumns, high += kColumns) {
        const Ints a = square[i], b = square[i + 1];
        sums += a + b;
        store(low, two_digits ? word_of(a & 255, b & 255) : word_of(a, b));
        if (two_digits) store(high, word_of(a >> 8, b >> 8));
      }
      total = total + products(sums, splat(1));
    }
    return total;
  }

  QJAX_INLINE Ints word_of(Ints first, Ints second) { return (first & 0xFFFF) | shifted_left(second, 16); }
};

// Sums over `count` words, as [row][column].
template <int rows, int vectors>
void tile(const int32_t* left, int64_t stride, const int32_t* panel, int64_t count, int32_t* sums) {
  Ints sum[rows][vectors] = {};
  for (const int32_t* end = left + count; left != end; left++, panel += kColumns) {
    Ints w[vectors];
    QJAX_UNROLL
    for (int v = 0; v < vectors; v++) w[v] = load<Ints>(panel + v * kLanes);
    QJAX_UNROLL
    for (int r = 0; r < rows; r++) {
      const Ints x = splat(left[r * stride]);
      QJAX_UNROLL
      for (int v = 0; v < vectors; v++) sum[r][v] = dot_pairs(sum[r][v], x, w[v]);
    }
  }
  QJAX_UNROLL
  for (int r = 0; r < rows; r++) {
    QJAX_UNROLL
    for (int v = 0; v < vectors; v++) store(sums + r * kColumns + v * kLanes, sum[r][v]);
  }
}

// The smallest tile that covers so many rows and columns. What it computes beyond them is never used.
inline auto tile_for(int64_t rows, int64_t columns) {
  if (rows == 1) return columns <= kLanes ? tile<1, 1> : tile<1, kVectors>;
  return columns <= kLanes ? tile<kRows, 1> : columns <= 2 * kLanes ? tile<kRows, 2> : tile<kRows, kVectors>;
}

// Up to kBand `rows` of the result, from row `first` on. `left` holds as many rows of whole words.
inline void multiply(const Step& s, const int32_t* left, int64_t rows, const Right& right, int32_t* sums,
                     int8_t* output, int64_t first) {
  constexpr int kTile = kRows * kColumns;
  const Shape shape = right.shape;
  const int64_t words = shape.words(), parts = shape.parts(), part_words = ceil_div(words, parts);
  const Results results(s, output);
  for (int64_t column = 0; column < shape.columns; column += kColumns) {
    const int64_t columns = min<int64_t>(kColumns, shape.columns - column);
    for (int64_t row = 0; row < rows; row += kRows) {
      const int64_t height = min<int64_t>(kRows, rows - row);
      const auto sum_products = tile_for(height, columns);
      for (int digit = 0; digit < shape.digits; digit++)
        for (int64_t part = 0, word = 0; part < parts; part++, word += part_words)
          sum_products(left + row * words + word, words, right.column(column, digit) + word * kColumns,
                       min(part_words, words - word), sums + (digit * parts + part) * kTile);

      for (int64_t c = 0; c < columns; c += kLanes) {
        const Accumulator& accumulator = right.accumulators[(column + c) / kLanes];
        const Accumulator::Rounder rounded(s, accumulator);
        const Wide start = accumulator.start();
        const Ints factor = accumulator.factor(), high_factor = shifted_left(factor, 8);
        for (int64_t r = 0; r < height; r++) {
          const int32_t* sum = sums + r * kColumns + c;
          Wide total = start + products(load<Ints>(sum), factor);
          for (int64_t part = 1; part < shape.digits * parts; part++)
            total = total + products(load<Ints>(sum + part * kTile), part < parts ? factor : high_factor);
          results.write_steps((first + row + r) * shape.columns + column + c, columns - c, rounded(total));
        }
      }
    }
  }
}

}  // namespace qjax::matrix
