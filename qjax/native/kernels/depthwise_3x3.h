// The 3x3 depthwise convolution for AVX-512, which has the registers to slide a window along a row in them.
//
// It stages nothing: each input column is read once for an output row, and its three rows are interleaved into
// words. A block of bytes is 64 channels of one output row, or 32 of two, or 16 of four.
#pragma once
#include "rescale.h"

namespace qjax::depthwise::sliding {

#ifndef QJAX_AVX512_VNNI
inline bool suits(const Step&) { return false; }
#else
inline bool suits(const Step& s) {
  return s.kernel_height == 3 && s.kernel_width == 3 && s.dilation_y == 1 && s.dilation_x == 1 && s.stride_x <= 2 &&
         s.channels >= kLanes && s.parts() == 1 && !s.in_float64;
}

// Where an output row's three input rows start, and where it does itself.
struct Row {
  const int8_t* inputs[3];
  int8_t* output;
};

// A block from as many equal pieces as there are `rows`.
template <int together>
QJAX_INLINE Bytes load_pieces(const Row* rows, int input, int64_t at) {
  auto piece = [&](int i) { return rows[i].inputs[input] + at; };
  if (together == 1) return load<Bytes>(piece(0));
  if (together == 2)
    return (Bytes)_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(piece(0))), load<__m256i>(piece(1)), 1);
  // A masked broadcast from memory leaves the shuffle units free, and an insertion does not.
  Register all = _mm512_castsi128_si512(load<__m128i>(piece(0)));
  QJAX_UNROLL
  for (int i = 1; i < 4; i++) all = _mm512_mask_broadcast_i32x4(all, 15 << 4 * i, load<__m128i>(piece(i)));
  return (Bytes)all;
}

template <int together>
QJAX_INLINE void store_pieces(const Row* rows, int64_t at, Bytes bytes) {
  const Register all = (Register)bytes;
  if (together == 1) {
    store(rows[0].output + at, all);
  } else if (together == 2) {
    store(rows[0].output + at, _mm512_castsi512_si256(all));
    store(rows[1].output + at, _mm512_extracti64x4_epi64(all, 1));
  } else {
    store(rows[0].output + at, _mm512_castsi512_si128(all));
    store(rows[1].output + at, _mm512_extracti32x4_epi32(all, 1));
    store(rows[2].output + at, _mm512_extracti32x4_epi32(all, 2));
    store(rows[3].output + at, _mm512_extracti32x4_epi32(all, 3));
  }
}

// `vectors` vectors of channels from `channel` on, for `count` rows. The packed taps are `pitch` apart.
template <Rounding mode, int vectors>
void slide(const Step& s, int channel, int64_t pitch, const Row* rows, int count) {
  constexpr int together = 4 / vectors;
  const BlockRescaler<mode, vectors> rescaler(s, channel);
  Ints packed[4][vectors];  // The bias, then each column's weights.
  QJAX_UNROLL
  for (int i = 0; i < 4 * vectors; i++)
    packed[i / vectors][i % vectors] =
        load<Ints>(s.table<int32_t>(s.weights) + i / vectors * pitch + channel + i % vectors * kLanes);
  const Bytes flip = Bytes{} + s.staging_flip();
  const Ints padding = (Ints)(flip ^ s.padding());
  const int64_t channels = s.channels, width = s.width, out_width = s.out_width, left = s.left;
  const bool strided = s.stride_x == 2;

  for (const Row* end = rows + count; rows < end; rows += together) {
    Row here[together];  // A copy, which the stores cannot alias.
    QJAX_UNROLL
    for (int i = 0; i < together; i++) here[i] = rows[i];
    int64_t column = -left;
    auto read_next = [&](Ints* words) __attribute__((always_inline)) {
      if (__builtin_expect(uint64_t(column) < uint64_t(width), 1)) {
        Bytes bytes[4];
        QJAX_UNROLL
        for (int y = 0; y < 3; y++) bytes[y] = load_pieces<together>(here, y, column * channels + channel) ^ flip;
        bytes[3] = bytes[2];  // Its weights are zero.
        interleave(bytes, words);
      } else {
        QJAX_UNROLL
        for (int i = 0; i < 4; i++) words[i] = padding;
      }
      column++;
    };
    Ints first[4], second[4], third[4];
    read_next(first);
    if (!strided) read_next(second);
    for (int64_t x = 0; x < out_width; x++) {
      if (strided) read_next(second);
      Ints sums[4];
      QJAX_UNROLL
      for (int i = 0; i < 4; i++)
        sums[i] = dot(dot(packed[0][i % vectors], first[i], packed[1][i % vectors]), second[i], packed[2][i % vectors]);
      read_next(third);
      QJAX_UNROLL
      for (int i = 0; i < 4; i++) sums[i] = dot(sums[i], third[i], packed[3][i % vectors]);
      if (strided) {
        QJAX_UNROLL
        for (int i = 0; i < 4; i++) first[i] = third[i];
      } else {
        QJAX_UNROLL
        for (int i = 0; i < 4; i++) first[i] = second[i], second[i] = third[i];
      }
      store_pieces<together>(here, x * channels + channel, rescaler.template bytes<4>(sums));
    }
  }
}

inline void run(const Step& s, const Job& job, int64_t pitch) {
  constexpr int kMostRows = 32, kBandBytes = 32 << 10;
  const int64_t length = int64_t{s.width} * s.channels, out_length = int64_t{s.out_width} * s.channels;
  // A band's input stays in the cache while one panel of channels after another reads it.
  const int band = 4 * max<int64_t>(1, min<int64_t>(kMostRows, kBandBytes / (length * s.stride_y)) / 4);
  const int8_t* blank = (const int8_t*)memset(job.scratch, s.padding(), length);
  const int8_t* sample = job.input + job.first / s.out_height * s.input_size();
  int y = job.first % s.out_height;
  for (int64_t first = job.first; first < job.last; first += band) {
    const int count = min<int64_t>(band, job.last - first);
    Row rows[kMostRows];
    for (int r = 0; r < count; r++) {
      for (int i = 0, source = y * s.stride_y - s.top; i < 3; i++, source++)
        rows[r].inputs[i] = source >= 0 && source < s.height ? sample + source * length : blank;
      rows[r].output = job.output + (first + r) * out_length;
      if (++y == s.out_height) y = 0, sample += s.input_size();
    }
    // What does not fill a block is computed twice: the last row, and the last channels of the panel before.
    for (int r = count; r % 4; r++) rows[r] = rows[count - 1];
    with_rounding(s, [&](auto mode) {
      if constexpr (mode != kFloat64) {
        int channel = 0;
        for (; channel + kBlock <= s.channels; channel += kBlock) slide<mode, 4>(s, channel, pitch, rows, count);
        if (channel + 2 * kLanes <= s.channels) slide<mode, 2>(s, channel, pitch, rows, count), channel += 2 * kLanes;
        for (; channel < s.channels; channel += kLanes)
          slide<mode, 1>(s, min(channel, s.channels - kLanes), pitch, rows, count);
      }
    });
  }
}
#endif

}  // namespace qjax::depthwise::sliding
