// The innermost loops of a convolution. A *tile* is the sums of a few windows for a block of output channels, which
// all stay in registers.
#pragma once
#include "rescale.h"

namespace qjax::convolution {

// Tiles that are one or two vectors wide have registers to spare for more rows.
constexpr int tile_rows(int vectors) { return 2 * vectors <= kTileVectors ? 8 : kTileRows; }
constexpr int kWholeTiles = 24;  // A count of windows that tiles of any height divide.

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
  auto add_word = [&](int64_t at) __attribute__((always_inline)) {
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
  };
  if constexpr (rows == 1) {
    // A single row has so few products that the loop's own instructions count.
    _Pragma("GCC unroll 4") for (; offset != last; offset++) add_word(*offset);
  } else {
    do add_word(*offset);
    while (++offset != last);
  }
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
  BlockRescaler<mode, vectors> rescaler(s, panel.channel);
  const uint64_t mask = ~uint64_t{0} >> (kBlock - panel.width);
  int8_t* to = panel.output;
  int64_t p = 0;
  for (; p + rows <= count; p += rows) {
    Ints sum[rows][vectors];
    sum_tile(block, windows + p, sum);
    // The constants wait in memory. Otherwise the compiler may keep them in registers and spill the sums.
    if (vectors > 2) asm("" : "+m"(rescaler));
    QJAX_UNROLL
    for (int r = 0; r < rows; r++) {
      QJAX_UNROLL
      for (int v = 0; v < vectors; v++) keep_in_register(sum[r][v]);
    }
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

// Returns how many of the `count` windows it has written: none for a rare rounding, or a panel that is mostly empty.
inline int64_t fuse(const Step& s, const Block& block, const int32_t* windows, int64_t count, const Panel& panel) {
  if (count < kTileRows || panel.width <= kLanes / 2) return 0;
  int64_t done = 0;
  with_rounding(s, [&](auto mode) {
    if constexpr (mode == kRectifiedByFma || mode == kTwiceByFma || mode == kRectified) {
      constexpr decltype(&fused_tiles<mode, 1>) by_width[] = {fused_tiles<mode, 1>, fused_tiles<mode, 2>,
                                                              fused_tiles<mode, 3>, fused_tiles<mode, 4>};
      done = by_width[(panel.width - 1) / kLanes](s, block, windows, count, panel);
    }
  });
  return done;
}
#else
inline int64_t fuse(const Step&, const Block&, const int32_t*, int64_t, const Panel&) { return 0; }
#endif

}  // namespace qjax::convolution
