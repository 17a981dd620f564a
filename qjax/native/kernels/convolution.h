// Convolution and dense layers.
//
// A band of input rows is *staged*: padded, and converted to Elements. An output pixel then reads a few
// contiguous runs of words (*taps*), one for each kernel row, so no patches are copied. One table holds the offset
// of each word in a window, and then that of each window in a band.
// Weights are packed as [block of output channels][bias, then each tap's words][vector].
#pragma once
#include "rescale.h"

namespace qjax::convolution {

// Staged rows, sums and a panel's weights share the first-level cache.
constexpr int kStagedBytes = 12 << 10, kSums = 1536, kBandPixels = 512;

// Tiles that are one or two vectors wide have registers to spare for more rows.
constexpr int tile_rows(int vectors) { return 2 * vectors <= kTileVectors ? 8 : kTileRows; }
constexpr int kWholeTiles = 24;  // A count of pixels that tiles of any height divide.

// Each output row reads just its own input row, so a band may run on into the next sample.
inline bool rowwise(const Step& s) {
  return s.kernel_height == 1 && s.stride_y == 1 && s.top == 0 && s.height == s.out_height;
}
inline int taps_in_row(const Step& s) { return s.dilation_x == 1 ? 1 : s.kernel_width; }
inline int64_t window_words(const Step& s) { return int64_t{s.taps} * s.tap_words; }
inline int64_t staged_rows(const Step& s, int64_t rows) {
  return (rows - 1) * s.stride_y + (s.kernel_height - 1) * s.dilation_y + 1;
}
// From one pixel's sums to the next's. They hold one panel of channels at a time.
inline int pitch(const Step& s) { return min(s.out_channels, kBlock); }

inline Sizes plan(Step& s) {
  s.taps = s.kernel_height * taps_in_row(s) * s.parts();
  s.tap_words = ceil_div(s.kernel_width / taps_in_row(s) * s.channels, kGroup);
  s.padded_width = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
  s.strip = min(kSums / pitch(s) / kWholeTiles, 8) * kWholeTiles;
  const int64_t row_bytes = int64_t{s.padded_width} * s.channels * sizeof(Element);
  const int64_t rows = min<int64_t>(kStagedBytes / (row_bytes * s.stride_y), kBandPixels / s.out_width);
  s.band = max(rows, ceil_div(kWholeTiles, s.out_width));
  if (s.out_width == 1) s.band -= s.band % kWholeTiles;
  if (!rowwise(s)) s.band = ceil_div(s.out_height, ceil_div(s.out_height, s.band));
  const int64_t vectors = ceil_div(s.out_channels, kLanes), words = window_words(s);
  s.work = int64_t{s.out_height} * s.out_width * vectors * (words + 4);
  return {4 * (words + int64_t{s.band} * s.out_width), vectors * (words + 1) * int64_t{sizeof(Ints)},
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
    for (int x = 0; x < s.out_width; x++) *offset++ = y * s.stride_y * row_bytes + x * s.stride_x * pixel_bytes;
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

inline void pack(Step& s, const int8_t* weights, const int32_t* bias) {
  pack_offsets(s);
  const int run = s.kernel_width / taps_in_row(s) * s.channels, runs = s.kernel_height * taps_in_row(s);
  const int64_t words = window_words(s);
  const Ints ones = splat(kGroup == 4 ? 0x01010101 : 0x00010001);
  for (int start = 0; start < s.out_channels; start += kTileVectors * kLanes) {
    const int count = min(kTileVectors * kLanes, s.out_channels - start), lanes = ceil_div(count, kLanes) * kLanes;
    int32_t* block = s.table<int32_t>(s.weights) + start * (words + 1);
    for (int c = 0; c < count; c++)
      for (int part = 0; part < s.parts(); part++)
        for (int64_t tap = 0; tap < runs; tap++)
          pack_tap(s, weights + (int64_t{start + c} * runs + tap) * run, run, part,
                   block + (1 + (part * runs + tap) * s.tap_words) * lanes + c, lanes);
    for (int c = 0; c < count; c += kLanes) {
      Ints sums = {};
      for (int64_t word = 1; word <= words; word++) sums = dot(sums, ones, load<Ints>(block + word * lanes + c));
      store(block + c, sums);
    }
    for (int c = 0; c < count; c++) block[c] = folded_bias(s, bias[start + c], block[c]);
  }
}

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

// What the tiles of one block of output channels share.
struct Block {
  const char* staged;
  const int32_t *word_offsets, *weights;
  int64_t words, pitch;
};

template <int rows, int vectors>
QJAX_INLINE void sum_tile(const Block& block, const int32_t* windows, Ints (&sum)[rows][vectors]) {
  const int32_t* weights = block.weights;
  const char* pixels[rows];
  QJAX_UNROLL
  for (int r = 0; r < rows; r++) {
    pixels[r] = block.staged + windows[r];
    asm("" : "+r"(pixels[r]));  // Keeps that addition out of the loop.
    QJAX_UNROLL
    for (int v = 0; v < vectors; v++) sum[r][v] = load<Ints>(weights + v * kLanes);
  }
  const int32_t *offset = block.word_offsets, *last = offset + block.words;
  do {
    const int64_t at = *offset;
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
  } while (++offset != last);
}

template <int rows, int vectors>
QJAX_INLINE void tile(const Block& block, const int32_t* windows, int32_t* sums) {
  Ints sum[rows][vectors];
  sum_tile(block, windows, sum);
  QJAX_UNROLL
  for (int r = 0; r < rows; r++, sums += block.pitch) {
    QJAX_UNROLL
    for (int v = 0; v < vectors; v++) store(sums + v * kLanes, sum[r][v]);
  }
}

// The sums of a block that is `wanted` vectors wide, for `count` windows.
template <int vectors>
__attribute__((noinline)) void sum_block(const Block& shared, int wanted, const int32_t* windows, int count,
                                         int32_t* sums) {
  if constexpr (vectors > 1)
    if (wanted < vectors) return sum_block<vectors - 1>(shared, wanted, windows, count, sums);
  const Block block = shared;
  constexpr int rows = tile_rows(vectors);
  int p = 0;
  for (; p + rows <= count; p += rows) tile<rows, vectors>(block, windows + p, sums + p * block.pitch);
  for (; p + 2 <= count; p += 2) tile<2, vectors>(block, windows + p, sums + p * block.pitch);
  if (p < count) tile<1, vectors>(block, windows + p, sums + p * block.pitch);
}

#ifdef QJAX_AVX512_VNNI
// A panel's whole tiles, rescaled straight from the registers. Returns how many windows that covers.
template <Rounding mode, int vectors>
__attribute__((noinline)) int64_t fused_tiles(const Step& s, const Block& shared, const int32_t* windows, int64_t count,
                                              const Panel& target) {
  const Block block = shared;  // Copies, which the stores cannot alias.
  const Panel panel = target;
  // A block of bytes holds `together` pixels.
  constexpr int rows = tile_rows(vectors), together = 4 / vectors, lanes = vectors * kLanes;
  const BlockRescaler<mode, vectors> rescaler(s, panel.channel);
  const uint64_t mask = ~uint64_t{0} >> (kBlock - panel.width);
  int8_t* to = panel.output;
  int64_t p = 0;
  for (; p + rows <= count; p += rows) {
    Ints sum[rows][vectors];
    sum_tile(block, windows + p, sum);
    QJAX_UNROLL
    for (int r = 0; r < rows; r += together, to += together * panel.stride) {
      Ints v[together * vectors];
      QJAX_UNROLL
      for (int i = 0; i < together * vectors; i++) v[i] = sum[r + i / vectors][i % vectors];
      const Bytes bytes = rescaler.template bytes<together * vectors>(v);
      if (together > 1 && panel.stride == lanes) {
        store(to, bytes);
      } else {
        QJAX_UNROLL
        for (int i = 0; i < together; i++) store_masked(to + i * (panel.stride - lanes), bytes, mask << i * lanes);
      }
    }
  }
  return p;
}

inline int64_t fuse(const Step& s, const Block& block, const int32_t* windows, int64_t count, const Panel& panel) {
  int64_t done = 0;
  if (panel.width <= kLanes / 2) return 0;
  with_rounding(s, [&](auto mode) {
    if constexpr (mode == kRectifiedByFma || mode == kTwiceByFma || mode == kRectified) {
      constexpr decltype(&fused_tiles<mode, 1>) by_width[] = {fused_tiles<mode, 1>, fused_tiles<mode, 2>,
                                                              fused_tiles<mode, 3>, fused_tiles<mode, 4>};
      done = by_width[(panel.width - 1) / kLanes](s, block, windows, count, panel);
    }
  });
  return done;
}
#endif

// The output of a staged band's first `pixels` windows.
inline void convolve(const Step& s, const char* staged, int64_t pixels, int32_t* sums, int8_t* output) {
  const int64_t words = window_words(s);
  const int32_t *word_offsets = s.table<int32_t>(s.offsets), *windows = word_offsets + words;
  const int channels = s.out_channels;
  // Last channels first: the spare lanes of their sums and of their bytes land on the next pixel's first.
  for (int channel = (channels - 1) / kBlock * kBlock; channel >= 0; channel -= kBlock) {
    const int width = min(kBlock, channels - channel), vectors = ceil_div(width, kLanes);
    int64_t first = 0;
#ifdef QJAX_AVX512_VNNI
    if (pixels >= kTileRows)
      first = fuse(s, {staged, word_offsets, s.table<int32_t>(s.weights) + channel * (words + 1), words, 0}, windows,
                   pixels, {channel, width, channels, output + channel, nullptr});
#endif
    for (; first < pixels; first += s.strip) {
      const int count = min<int64_t>(s.strip, pixels - first);
      for (int v = (vectors - 1) / kTileVectors * kTileVectors; v >= 0; v -= kTileVectors) {
        const int32_t* weights = s.table<int32_t>(s.weights) + (channel + v * kLanes) * (words + 1);
        sum_block<kTileVectors>({staged, word_offsets, weights, words, pitch(s)}, vectors - v, windows + first, count,
                                sums + v * kLanes);
      }
      int8_t* const to = output + first * channels;
      if (channels <= kBlock) {
        rescale(s, sums, count * channels, to);
      } else {
        rescale_panel(s, sums, kBlock, {channel, width, channels, to + channel, to + int64_t{count} * channels});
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
    convolve(s, staged, rows * s.out_width, (int32_t*)job.scratch, job.output + row * s.out_width * s.out_channels);
  }
}

}  // namespace qjax::convolution
