// Bilinear resizing with weights in 1024ths, as `_integer` in qjax/ops/bilinear.py defines it.
#pragma once
#include "step.h"

namespace qjax::resize {

constexpr int kOne = 1024, kFractionBits = 20;

// The table has one for each output row, then one for each output column.
struct Neighbours {
  int32_t lower, upper, upper_weight;
};

inline int64_t table_bytes(const Step& s) { return (int64_t{s.out_height} + s.out_width) * sizeof(Neighbours); }
inline int64_t row_bytes(const Step& s, int width) { return sums_bytes(int64_t{width} * s.channels); }

inline Sizes plan(Step& s) {
  s.work = ceil_div(s.output_size(), kLanes) * 8;
  return {0, table_bytes(s), row_bytes(s, s.width) + 2 * row_bytes(s, s.out_width)};
}

inline void pack(Step& s, const int8_t* table, const int32_t*) { memcpy(s.table<char>(s.weights), table, table_bytes(s)); }

QJAX_INLINE Ints blend(const int32_t* lower, const int32_t* upper, int32_t upper_weight) {
  const Ints base = load<Ints>(lower);
  return base * kOne + (load<Ints>(upper) - base) * upper_weight;
}

// One input row at the output's width. A pixel's last vector spills into the next, which then overwrites it.
inline void stretch(const Step& s, const int8_t* __restrict row, int32_t* __restrict values, int32_t* __restrict to) {
  const int channels = s.channels, length = s.width * channels, shifted = s.unsigned_input ? 128 : 0;
  const int8_t flip = s.input_flip();
  for (int i = 0; i < length; i++) values[i] = int8_t(row[i] ^ flip) + shifted;
  const Neighbours* columns = s.table<Neighbours>(s.weights) + s.out_height;
  for (int x = 0; x < s.out_width; x++, to += channels) {
    const auto [lower, upper, weight] = columns[x];
    for (int c = 0; c < channels; c += kLanes)
      store(to + c, blend(values + lower * channels + c, values + upper * channels + c, weight));
  }
}

inline void blend_rows(const Step& s, const int32_t* above, const int32_t* below, int32_t weight, int8_t* output) {
  const int length = s.out_width * s.channels;
  const int8_t flip = s.output_flip();
  const int16_t to_signed = flip;
  const Shorts offset = Shorts{} + to_signed;
  for (int at = 0; at < length; at += kBlock) {
    Ints results[4];
    QJAX_UNROLL
    for (int i = 0; i < 4; i++) {
      const Ints total = blend(above + at + i * kLanes, below + at + i * kLanes, weight);
      results[i] = (total + (1 << (kFractionBits - 1)) + (total >> 31)) >> kFractionBits;
    }
    const Bytes bytes = narrow<false>(results, offset) ^ flip;
    if (at + kBlock <= length) {
      store(output + at, bytes);
    } else {
      int8_t last[kBlock];
      store(last, bytes);
      memcpy(output + at, last, length - at);
    }
  }
}

inline void run(const Step& s, const Job& job) {
  // An output row's neighbours are adjacent or the same, so the latest even and odd rows are all that it needs.
  const int8_t* held[2] = {};
  for (int64_t row = job.first; row < job.last; row++) {
    auto stretched = [&](int y) {
      const int8_t* source = job.input + row / s.out_height * s.input_size() + int64_t{y} * s.width * s.channels;
      int32_t* kept = (int32_t*)(job.scratch + row_bytes(s, s.width) + y % 2 * row_bytes(s, s.out_width));
      if (held[y % 2] != source) stretch(s, held[y % 2] = source, (int32_t*)job.scratch, kept);
      return kept;
    };
    const Neighbours rows = s.table<Neighbours>(s.weights)[row % s.out_height];
    const int32_t *above = stretched(rows.lower), *below = stretched(rows.upper);
    blend_rows(s, above, below, rows.upper_weight, job.output + row * s.out_width * s.channels);
  }
}

}  // namespace qjax::resize
