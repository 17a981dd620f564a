// The float matrix product of the backward passes, in tiles that stay in registers.
#pragma once
#include "floats.h"

namespace qjax::gradient {

// to[r] += the sum over t of scalars[r][offsets[t]] * vectors[t]. The rows of `to` may overlap.
struct Product {
#if defined(QJAX_AVX512_VNNI) || defined(QJAX_NEON)
  static constexpr int kRows = 6, kVectors = 4;  // for 32 registers
#elif defined(QJAX_AVX2) || defined(QJAX_AVX_VNNI)
  static constexpr int kRows = 6, kVectors = 2;
#else
  static constexpr int kRows = 4, kVectors = 2;
#endif

  const float* const* scalars;
  const int32_t* offsets;
  int depth;
  const float* vectors;
  int64_t stride;
  float* const* to;

  template <int rows, int width>
  QJAX_METHOD void tile(int row, int column) const {
    Floats sum[rows][width] = {};
    const float* from = vectors + column;
    for (int t = 0; t < depth; t++, from += stride) {
      const int64_t at = offsets[t];
      Floats b[width];
      QJAX_UNROLL
      for (int v = 0; v < width; v++) b[v] = load<Floats>(from + v * kLanes);
      QJAX_UNROLL
      for (int r = 0; r < rows; r++) {
        const float a = scalars[row + r][at];
        QJAX_UNROLL
        for (int v = 0; v < width; v++) sum[r][v] += a * b[v];
      }
    }
    QJAX_UNROLL
    for (int r = 0; r < rows; r++) {
      float* out = to[row + r] + column;
      QJAX_UNROLL
      for (int v = 0; v < width; v++) add_to(out + v * kLanes, sum[r][v], kLanes);
    }
  }

  // `columns` is a whole number of vectors.
  template <int width = kVectors>
  __attribute__((noinline)) void add(int rows, int columns, int column = 0) const {
    const Product local = *this;
    for (; column + width * kLanes <= columns; column += width * kLanes) {
      int row = 0;
      for (; row + kRows <= rows; row += kRows) local.tile<kRows, width>(row, column);
      for (; row + 2 <= rows; row += 2) local.tile<2, width>(row, column);
      if (row < rows) local.tile<1, width>(row, column);
    }
    if constexpr (width > 1)
      if (column < columns) add<width - 1>(rows, columns, column);
  }
};

}  // namespace qjax::gradient
