// Convolution and dense layers.
//
// A band of input rows is *staged*: padded, and converted to Elements. Each output pixel then reads its window from
// there, through a table of offsets, so no patches are copied.
#pragma once
#include "convolution_packing.h"
#include "convolution_tiles.h"

namespace qjax::convolution {

QJAX_INLINE void convert(const int8_t* __restrict from, int64_t count, int8_t flip, Element* __restrict to) {
  constexpr int kStep = sizeof(Bytes);
  if (sizeof(Element) == 1 && count >= kStep) {
    for (int64_t i = 0; i < count - kStep; i += kStep) store(to + i, load<Bytes>(from + i) ^ flip);
    return store(to + count - kStep, load<Bytes>(from + count - kStep) ^ flip);
  }
  for (int64_t i = 0; i < count; i++) to[i] = int8_t(from[i] ^ flip);
}

// It may write up to a vector past the end.
QJAX_INLINE void fill(Element* to, int64_t count, Element value) {
  const Bytes values = sizeof(Element) == 1 ? Bytes{} + int8_t(value) : (Bytes)(Shorts{} + int16_t(value));
  for (int64_t i = 0; i < count; i += sizeof values / sizeof value) store(to + i, values);
}

inline void stage(const Step& s, const int8_t* input, int64_t first, int64_t rows, int64_t height, Element* to) {
  const int64_t length = int64_t{s.width} * s.channels, padded = int64_t{s.padded_width} * s.channels;
  const int64_t begin = min(max<int64_t>(-first, 0), rows), end = max(begin, min(rows, height - first));
  const int64_t left = s.left * s.channels;
  const int8_t flip = s.staging_flip();
  const Element zero = int8_t(s.padding() ^ flip);
  // Rows without padding between them are converted as one.
  const int64_t together = padded == length ? end - begin : 1;
  Element* done = to;
  for (int64_t y = begin; y < end; y += together) {
    Element* row = to + y * padded + left;
    fill(done, row - done, zero);
    convert(input + (first + y) * length, together * length, flip, row);
    done = row + together * length;
  }
  fill(done, to + rows * padded - done, zero);
}

// The output of a staged band's first `count` windows.
inline void convolve(const Step& s, const char* staged, int64_t count, int32_t* sums, int8_t* output) {
  const int64_t words = window_words(s);
  const int32_t *word_offsets = s.table<int32_t>(s.offsets), *windows = word_offsets + words;
  const int channels = window_channels(s);
  auto block_at = [&](int channel) {
    return Block{staged, word_offsets, s.table<int32_t>(s.weights) + channel * (words + 1), words, pitch(s)};
  };
  // Last channels first: the spare lanes of their sums and of their bytes land on the next window's first.
  for (int channel = (channels - 1) / kBlock * kBlock; channel >= 0; channel -= kBlock) {
    const int width = min(kBlock, channels - channel), vectors = ceil_div(width, kLanes);
    auto panel = [&](int64_t first, int64_t last) {
      return Panel{channel, width, channels, output + first * channels + channel, output + last * channels};
    };
    for (int64_t first = fuse(s, block_at(channel), windows, count, panel(0, count)); first < count; first += s.strip) {
      const int strip = min<int64_t>(s.strip, count - first);
      for (int v = (vectors - 1) / kTileVectors * kTileVectors; v >= 0; v -= kTileVectors)
        sum_block<kTileVectors>(block_at(channel + v * kLanes), vectors - v, windows + first, strip, sums + v * kLanes);
      if (channels <= kBlock) {
        rescale(s, sums, strip * channels, output + first * channels);
      } else {
        rescale_panel(s, sums, kBlock, panel(first, first + strip));
      }
    }
  }
}

inline void run(const Step& s, const Job& job) {
  char* staged = job.scratch + sums_bytes(int64_t{s.strip} * pitch(s));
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
    convolve(s, staged, rows * windows_in_row(s), (int32_t*)job.scratch,
             job.output + row * s.out_width * s.out_channels);
  }
}

}  // namespace qjax::convolution
