// How a convolution is cut up, and its packed tables.
//
// A *window* is what one output pixel reads: a few contiguous runs of staged words (*taps*), one for each kernel
// row. Where the filters fill only part of a vector, `fold` neighbouring pixels share one wider window, as if they
// were more channels of one pixel.
//
// The offsets are those of each word in a window, and then of each window in a band.
// The weights are [block of output channels][bias, then each word][vector].
#pragma once
#include "convolution_tiles.h"

namespace qjax::convolution {

// Staged rows, sums and a panel's weights share the first-level cache.
constexpr int kStagedBytes = 12 << 10, kSums = 1536, kBandWindows = 512;

// Each output row reads just its own input row, so a band may run on into the next sample.
inline bool rowwise(const Step& s) {
  return s.kernel_height == 1 && s.stride_y == 1 && s.top == 0 && s.height == s.out_height;
}
inline int taps_in_row(const Step& s) { return s.dilation_x == 1 ? 1 : s.kernel_width; }
inline int64_t window_words(const Step& s) { return int64_t{s.taps} * s.tap_words; }
inline int64_t staged_rows(const Step& s, int64_t rows) {
  return (rows - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1;
}
inline int64_t tap_words(const Step& s, int fold) {
  return ceil_div((s.kernel_width / taps_in_row(s) + (fold - 1) * s.stride_x) * s.channels, kGroup);
}
inline int window_channels(const Step& s) { return s.fold * s.out_channels; }
inline int windows_in_row(const Step& s) { return s.out_width / s.fold; }
// From one window's sums to the next's. They hold one panel of channels at a time.
inline int pitch(const Step& s) { return min(window_channels(s), kBlock); }

inline int best_fold(const Step& s) {
  int fold = s.dilation_x == 1 ? max(1, kLanes / s.out_channels) : 1;
  while (s.out_width % fold) fold--;
  return tap_words(s, fold) <= fold * tap_words(s, 1) ? fold : 1;
}

inline Sizes plan(Step& s) {
  s.fold = best_fold(s);
  s.taps = s.kernel_height * taps_in_row(s) * s.parts();
  s.tap_words = tap_words(s, s.fold);
  s.padded_width = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
  s.strip = min(kSums / pitch(s) / kWholeTiles, 8) * kWholeTiles;
  const int64_t row_bytes = int64_t{s.padded_width} * s.channels * sizeof(Element);
  const int64_t rows = min<int64_t>(kStagedBytes / (row_bytes * s.stride_y), kBandWindows / windows_in_row(s));
  s.band = max(rows, ceil_div(kWholeTiles, windows_in_row(s)));
  if (windows_in_row(s) == 1) s.band -= s.band % kWholeTiles;
  if (!rowwise(s)) s.band = ceil_div(s.out_height, ceil_div(s.out_height, s.band));
  const int64_t vectors = ceil_div(s.out_channels, kLanes), words = window_words(s);
  s.work = int64_t{s.out_height} * windows_in_row(s) * vectors * (words + 4);
  return {4 * (words + int64_t{s.band} * windows_in_row(s)), vectors * (words + 1) * int64_t{sizeof(Ints)},
          sums_bytes(int64_t{s.strip} * pitch(s)) + staged_rows(s, s.band) * row_bytes + int64_t{sizeof(Bytes)}};
}

inline void pack_offsets(Step& s) {
  const int in_row = taps_in_row(s), runs = s.kernel_height * in_row;
  const int32_t pixel_bytes = s.channels * sizeof(Element), row_bytes = s.padded_width * pixel_bytes;
  int32_t* offset = s.table<int32_t>(s.offsets);
  for (int tap = 0; tap < s.taps; tap++) {
    const int32_t start = tap % runs / in_row * s.dilation_y * row_bytes + tap % in_row * s.dilation_x * pixel_bytes;
    for (int word = 0, words = s.tap_words; word < words; word++) *offset++ = start + 4 * word;
  }
  for (int y = 0; y < s.band; y++)
    for (int x = 0; x < s.out_width; x += s.fold) *offset++ = y * s.stride_y * row_bytes + x * s.stride_x * pixel_bytes;
}

// `count` Elements, to words that are `stride` apart.
QJAX_INLINE void scatter(const Element* __restrict from, int count, int32_t* __restrict to, int64_t stride) {
  int k = 0;
  _Pragma("GCC unroll 4") for (; k + kGroup <= count; k += kGroup, to += stride) *to = load<int32_t>(from + k);
  for (int i = 0; i < count % kGroup; i++) ((Element*)to)[i] = from[k + i];
}

// One tap of one filter.
inline void pack_tap(const Step& s, const int8_t* from, int count, int part, int32_t* to, int64_t stride) {
  if (sizeof(Element) == 1 && !s.unsigned_weights) return scatter((const Element*)from, count, to, stride);
  constexpr int kChunk = 256;
  for (; count > 0; count -= kChunk, from += kChunk, to += kChunk / kGroup * stride) {
    Element terms[kChunk];
    const int size = min(count, kChunk);
    if (s.unsigned_weights) {
      for (int k = 0; k < size; k++) terms[k] = Element(weight_term(s, from[k], part));
    } else {
      for (int k = 0; k < size; k++) terms[k] = from[k];
    }
    scatter(terms, size, to, stride);
  }
}

// The same for a later pixel of a folded window, whose tap starts at Element `first`.
inline void pack_shifted_tap(const Step& s, const int8_t* from, int count, int part, int first, int32_t* to) {
  for (int k = 0, at = first; k < count; k++, at++)
    ((Element*)(to + at / kGroup * kLanes))[at % kGroup] = Element(weight_term(s, from[k], part));
}

// Packs whole vectors of filters by transposing them, where they need no other change. Returns how many filters.
inline int pack_vectors(const Step& s, const int8_t* weights, int count, int32_t* to, int lanes) {
  int c = 0;
#ifdef QJAX_AVX512_VNNI
  const int64_t words = window_words(s), depth = int64_t{s.kernel_height} * s.kernel_width * s.channels;
  if (s.unsigned_weights || depth != 4 * words || words < 4) return 0;
  for (; c + kLanes <= count; c += kLanes)
    for (int64_t next = 0; next < words; next += 4) {
      const int64_t word = min(next, words - 4);
      Ints vectors[4];
      transpose_words(weights + c * depth + 4 * word, depth, vectors);
      QJAX_UNROLL
      for (int i = 0; i < 4; i++) store(to + (word + i) * lanes + c, vectors[i]);
    }
#endif
  return c;
}

inline void pack(Step& s, const int8_t* weights, const int32_t* bias) {
  pack_offsets(s);
  const int run = s.kernel_width / taps_in_row(s) * s.channels, runs = s.kernel_height * taps_in_row(s);
  const int64_t words = window_words(s);
  const Ints ones = splat(kGroup == 4 ? 0x01010101 : 0x00010001);
  for (int start = 0; start < s.out_channels; start += kTileVectors * kLanes) {
    const int count = min(kTileVectors * kLanes, s.out_channels - start), lanes = ceil_div(count, kLanes) * kLanes;
    int32_t* block = s.table<int32_t>(s.weights) + start * (words + 1);
    const int packed = pack_vectors(s, weights + int64_t{start} * runs * run, count, block + lanes, lanes);
    for (int c = packed; c < count; c++)
      for (int part = 0; part < s.parts(); part++)
        for (int64_t tap = 0; tap < runs; tap++) {
          const int8_t* from = weights + (int64_t{start + c} * runs + tap) * run;
          int32_t* to = block + (1 + (part * runs + tap) * s.tap_words) * lanes + c;
          pack_tap(s, from, run, part, to, lanes);
          for (int pixel = 1; pixel < s.fold; pixel++)
            pack_shifted_tap(s, from, run, part, pixel * s.stride_x * s.channels, to + pixel * count);
        }
    for (int c = 0; c < count; c += kLanes) {
      // Two sums, since a `dot` takes several cycles. Word 0 is the bias's place, and still zero.
      Ints even = {}, odd = {};
      for (int64_t word = words; word > 0; word -= 2) {
        even = dot(even, ones, load<Ints>(block + word * lanes + c));
        odd = dot(odd, ones, load<Ints>(block + (word - 1) * lanes + c));
      }
      store(block + c, even + odd);
    }
    for (int32_t* sums = block; sums < block + s.fold * count; sums += count)
      for (int c = 0; c < count; c++) sums[c] = folded_bias(s, bias[start + c], sums[c]);
  }
}

}  // namespace qjax::convolution
