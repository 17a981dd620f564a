// The float matrix product of the backward passes, in tiles that stay in registers.
#pragma once
#include "floats.h"

namespace qjax::gradient {

// The places of a product's scalars and results, in plain matrices.
struct Strided {
  const float* scalars;
  int64_t row_stride, step;
  float* to;
  int64_t to_stride;
  bool adds;  // to what the results hold

  QJAX_METHOD float scalar(int64_t row, int64_t t) const { return scalars[row * row_stride + t * step]; }
  QJAX_METHOD float* result(int64_t row) const { return to + row * to_stride; }
};

// The same for rows that lie anywhere. Those of the results may overlap.
struct Scattered {
  const float* const* scalars;
  const int32_t* offsets;
  float* const* to;
  static constexpr bool adds = true;

  QJAX_METHOD float scalar(int64_t row, int64_t t) const { return scalars[row][offsets[t]]; }
  QJAX_METHOD float* result(int64_t row) const { return to[row]; }
};

// result(row) is the sum over t of scalar(row, t) * vectors[t * stride].
template <class Places>
struct Product {
#if defined(QJAX_AVX512_VNNI) || defined(QJAX_NEON)
  static constexpr int kRows = 6, kNarrowRows = 8, kVectors = 4;  // for 32 registers
#elif defined(QJAX_AVX2) || defined(QJAX_AVX_VNNI)
  static constexpr int kRows = 6, kNarrowRows = 8, kVectors = 2;
#else
  static constexpr int kRows = 4, kNarrowRows = 8, kVectors = 2;
#endif

  Places places;
  const float* vectors;
  int64_t stride, depth;

  template <int rows, int width>
  QJAX_METHOD void tile(int64_t row, int64_t column) const {
    Floats sum[rows][width] = {};
    const float* from = vectors + column;
    for (int64_t t = 0; t < depth; t++, from += stride) {
      Floats b[width];
      QJAX_UNROLL
      for (int v = 0; v < width; v++) b[v] = load<Floats>(from + v * kLanes);
      QJAX_UNROLL
      for (int r = 0; r < rows; r++) {
        const float a = places.scalar(row + r, t);
        QJAX_UNROLL
        for (int v = 0; v < width; v++) sum[r][v] += a * b[v];
      }
    }
    QJAX_UNROLL
    for (int r = 0; r < rows; r++) {
      float* to = places.result(row + r) + column;
      QJAX_UNROLL
      for (int v = 0; v < width; v++) store(to + v * kLanes, places.adds ? sum[r][v] + load<Floats>(to + v * kLanes) : sum[r][v]);
    }
  }

  // `columns` is a whole number of vectors.
  template <int width = kVectors>
  __attribute__((noinline)) void run(int64_t rows, int64_t columns, int64_t column = 0) const {
    constexpr int tall = 2 * width <= kVectors ? kNarrowRows : kRows;
    const Product local = *this;
    for (; column + width * kLanes <= columns; column += width * kLanes) {
      int64_t row = 0;
      for (; row + tall <= rows; row += tall) local.tile<tall, width>(row, column);
      for (; row + 2 <= rows; row += 2) local.tile<2, width>(row, column);
      if (row < rows) local.tile<1, width>(row, column);
    }
    if constexpr (width > 1)
      if (column < columns) run<width - 1>(rows, columns, column);
  }
};

// A count of rows that fills whole tiles of any width.
constexpr int kWholeTiles = 24;

}  // namespace qjax::gradient
