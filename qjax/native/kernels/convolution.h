// Convolution and dense layers.
//
// A band of input rows is *staged*: padded, and converted to Elements. An output pixel then reads a few
// contiguous runs of words (*taps*) at fixed offsets, one for each kernel row, so no patches are copied.
// Weights are packed as [block of output channels][bias, then each tap's words][vector].
#pragma once
#include "rescale.h"

namespace qjax::convolution {

constexpr int kStagedBytes = 24 << 10;

// Each output row reads just its own input row, so a band may run on into the next sample.
inline bool rowwise(const Step& s) {
  return s.kernel_height == 1 && s.stride_y == 1 && s.top == 0 && s.height == s.out_height;
}
inline int taps_in_row(const Step& s) { return s.dilation_x == 1 ? 1 : s.kernel_width; }
inline int64_t staged_rows(const Step& s, int64_t rows) {
  return (rows - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1;
}

inline Sizes plan(Step& s) {
  s.taps = s.kernel_height * taps_in_row(s) * s.parts();
  s.tap_words = ceil_div(s.kernel_width / taps_in_row(s) * s.channels, kGroup);
  s.padded_width = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
  s.strip = max(4, min(kStripSums / s.out_channels / kTileRows, 32)) * kTileRows;
  int64_t row_bytes = int64_t{s.padded_width} * s.channels * sizeof(Element);
  s.band = max(kStagedBytes / (row_bytes * s.stride_y), ceil_div(4 * kTileRows, s.out_width));
  if (s.out_width == 1) s.band = min(s.band / kTileRows * kTileRows, s.strip);
  if (!rowwise(s)) s.band = min(s.band, s.out_height);
  int64_t vectors = ceil_div(s.out_channels, kLanes), words = int64_t{s.taps} * s.tap_words;
  s.work = int64_t{s.out_height} * s.out_width * vectors * (words + 6);
  return {4 * s.taps, vectors * (words + 1) * int64_t{sizeof(Ints)},
          sums_bytes(int64_t{s.strip} * s.out_channels) + aligned(8 * s.strip) +
              staged_rows(s, s.band) * row_bytes + 4};
}

inline void pack(Step& s, const int8_t* weights, const int32_t* bias) {
  const int in_row = taps_in_row(s), run = s.kernel_width / in_row * s.channels, runs = s.kernel_height * in_row;
  for (int tap = 0; tap < s.taps; tap++) {
    int y = tap % runs / in_row * s.dilation_y, x = tap % in_row * s.dilation_x;
    s.table<int32_t>(s.offsets)[tap] = (y * s.padded_width + x) * s.channels * sizeof(Element);
  }
  const int64_t words = int64_t{s.taps} * s.tap_words + 1;
  const int full = kTileVectors * kLanes;
  for (int c = 0; c < s.out_channels; c++) {
    const int start = c / full * full, lanes = min<int>(full, ceil_div(s.out_channels - start, kLanes) * kLanes);
    int32_t* column = s.table<int32_t>(s.weights) + start * words + c - start;
    int32_t sum = 0;
    for (int tap = 0; tap < s.taps; tap++) {
      const int8_t* from = weights + (int64_t{c} * runs + tap % runs) * run;
      Element* to = (Element*)(column + (1 + int64_t{tap} * s.tap_words) * lanes);
      for (int k = 0, part = tap / runs; k < run; k++) {
        int term = weight_term(s, from[k], part);
        to[k / kGroup * kGroup * lanes + k % kGroup] = Element(term);
        sum += term;
      }
    }
    *column = folded_bias(s, bias[c], sum);
  }
}

QJAX_INLINE void convert(const int8_t* __restrict from, int64_t count, int8_t flip, Element* __restrict to) {
  for (int64_t i = 0; i < count; i++) to[i] = int8_t(from[i] ^ flip);
}

QJAX_INLINE void fill(Element* to, int64_t count, Element value) {
  for (int64_t i = 0; i < count; i++) to[i] = value;
}

inline void stage(const Step& s, const int8_t* input, int64_t first, int64_t rows, int64_t height, Element* to) {
  const int64_t length = int64_t{s.width} * s.channels, padded = int64_t{s.padded_width} * s.channels;
  const int64_t begin = min(max<int64_t>(-first, 0), rows), end = max(begin, min(rows, height - first));
  const int8_t flip = s.staging_flip();
  const Element zero = int8_t(s.padding() ^ flip);
  // Rows without padding between them are converted as one.
  const int64_t together = padded == length ? end - begin : 1;
  Element* done = to;
  for (int64_t y = begin; y < end; y += together) {
    Element* row = to + y * padded + s.left * s.channels;
    fill(done, row - done, zero);
    convert(input + (first + y) * length, together * length, flip, row);
    done = row + together * length;
  }
  fill(done, to + rows * padded - done, zero);
}

template <int rows, int vectors>
QJAX_INLINE void tile(const Step& s, const char* const* pixels, const int32_t* weights, int32_t* sums) {
  Ints sum[rows][vectors];
  QJAX_UNROLL
  for (int r = 0; r < rows; r++) {
    QJAX_UNROLL
    for (int v = 0; v < vectors; v++) sum[r][v] = load<Ints>(weights + v * kLanes);
  }
  const int32_t *offset = s.table<int32_t>(s.offsets), *last = offset + s.taps;
  const int64_t tap_bytes = 4 * s.tap_words;
  do {
    int64_t at = *offset;
    const int64_t end = at + tap_bytes;
    do {
      weights += vectors * kLanes;
      Ints w[vectors];
      QJAX_UNROLL
      for (int v = 0; v < vectors; v++) w[v] = load<Ints>(weights + v * kLanes);
      QJAX_UNROLL
      for (int r = 0; r < rows; r++) {
        Ints x = splat(load<int32_t>(pixels[r] + at));
        QJAX_UNROLL
        for (int v = 0; v < vectors; v++) sum[r][v] = dot(sum[r][v], x, w[v]);
      }
    } while ((at += 4) != end);
  } while (++offset != last);
  const int64_t stride = s.out_channels;
  QJAX_UNROLL
  for (int r = 0; r < rows; r++) {
    QJAX_UNROLL
    for (int v = 0; v < vectors; v++) store(sums + r * stride + v * kLanes, sum[r][v]);
  }
}

// One block of output channels, `wanted` vectors wide, for `count` pixels.
template <int vectors>
__attribute__((noinline)) void block(const Step& s, int wanted, const char* const* pixels, int count,
                                     const int32_t* weights, int32_t* sums) {
  if constexpr (vectors > 1)
    if (wanted < vectors) return block<vectors - 1>(s, wanted, pixels, count, weights, sums);
  const int64_t stride = s.out_channels;
  int p = 0;
  for (; p + kTileRows <= count; p += kTileRows) tile<kTileRows, vectors>(s, pixels + p, weights, sums + p * stride);
  for (; p + 2 <= count; p += 2) tile<2, vectors>(s, pixels + p, weights, sums + p * stride);
  if (p < count) tile<1, vectors>(s, pixels + p, weights, sums + p * stride);
}

inline void run(const Step& s, const Job& job) {
  int32_t* sums = (int32_t*)job.scratch;
  const char** pixels = (const char**)(job.scratch + sums_bytes(int64_t{s.strip} * s.out_channels));
  char* staged = (char*)pixels + aligned(8 * s.strip);
  const int64_t pixel_bytes = s.channels * sizeof(Element), words = int64_t{s.taps} * s.tap_words + 1;
  const int64_t x_step = s.stride_x * pixel_bytes, y_step = pixel_bytes * s.stride_y * s.padded_width;
  const int vectors = ceil_div(s.out_channels, kLanes), out_width = s.out_width;
  int8_t* output = job.output + job.first * out_width * s.out_channels;

  for (int64_t row = job.first, rows; row < job.last; row += rows) {
    rows = min<int64_t>(s.band, job.last - row);
    if (rowwise(s)) {
      stage(s, job.input, row, rows, job.last, (Element*)staged);
    } else {
      const int64_t y = row % s.out_height;
      rows = min(rows, s.out_height - y);
      stage(s, job.input + row / s.out_height * s.input_size(), y * s.stride_y - s.top, staged_rows(s, rows),
            s.height, (Element*)staged);
    }
    const char* line = staged;
    int x = 0;
    for (int64_t left = rows * out_width, count; left > 0; left -= count) {
      count = min<int64_t>(left, s.strip);
      for (int p = 0; p < count; p++) {
        pixels[p] = line + x * x_step;
        if (++x == out_width) x = 0, line += y_step;
      }
      // Last block first: its spare lanes land on the next pixel's first channels.
      for (int v = (vectors - 1) / kTileVectors * kTileVectors; v >= 0; v -= kTileVectors)
        block<kTileVectors>(s, vectors - v, pixels, count, s.table<int32_t>(s.weights) + v * kLanes * words,
                            sums + v * kLanes);
      rescale(s, sums, count * s.out_channels, output);
      output += count * s.out_channels;
    }
  }
}

}  // namespace qjax::convolution
