// Depthwise convolution with one filter for each channel.
//
// kGroup input rows are interleaved into a *plane* of words, so that one `dot` covers kGroup kernel rows
// for a vector of channels. Planes are kept in a ring, since later output rows read them again.
// Weights are packed as [bias, then each tap][channel].
#pragma once
#include "depthwise_3x3.h"
#include "rescale.h"

namespace qjax::depthwise {

constexpr int kTilePixels = 8;

inline int64_t packed_channels(const Step& s) { return ceil_div(s.channels, kLanes) * kLanes; }
inline int planes(const Step& s) { return ceil_div(s.kernel_height, kGroup); }
inline int ring(const Step& s) { return (planes(s) - 1) * kGroup * s.dilation_y + 1; }
inline int64_t plane_bytes(const Step& s) { return sums_bytes(int64_t{s.padded_width} * s.channels); }

inline Sizes plan(Step& s) {
  s.fold = s.stride_x == 1 && kLanes % s.channels == 0 ? kLanes / s.channels : 1;
  s.taps = planes(s) * s.kernel_width * s.parts();
  s.padded_width = max(s.left + s.width, (s.out_width - 1) * s.stride_x + (s.kernel_width - 1) * s.dilation_x + 1);
  s.strip = max(kStripSums / s.channels, kTilePixels * s.fold);
  s.work = ceil_div(s.output_size(), kLanes) * (s.taps + (sliding::suits(s) ? 4 : 10));
  return {0, ceil_div(s.channels, kLanes) * (s.taps + 1) * int64_t{sizeof(Ints)},
          sums_bytes(int64_t{s.strip} * s.channels) + ring(s) * plane_bytes(s) + 8 * (s.taps + ring(s)) +
              int64_t{s.width} * s.channels};
}

inline void pack(Step& s, const int8_t* weights, const int32_t* bias) {
  const int64_t pitch = packed_channels(s);
  for (int lane = 0; lane < s.channels * s.fold; lane++) {
    int32_t* column = s.table<int32_t>(s.weights) + lane;
    int32_t c = lane % s.channels, sum = 0;
    for (int part = 0; part < s.parts(); part++)
      for (int y = 0; y < s.kernel_height; y++)
        for (int x = 0; x < s.kernel_width; x++) {
          int term = weight_term(s, weights[(y * s.kernel_width + x) * s.channels + c], part);
          int tap = (y / kGroup * s.parts() + part) * s.kernel_width + x;
          ((Element*)(column + (1 + tap) * pitch))[y % kGroup] = Element(term);
          sum += term;
        }
    *column = folded_bias(s, bias[c], sum);
  }
}

inline void stage(const Step& s, const int8_t* input, int first, const int8_t* blank, int32_t* to) {
  const int length = s.width * s.channels;
  const int8_t flip = s.staging_flip();
  const int8_t* rows[kGroup];
  for (int i = 0, y = first; i < kGroup; i++, y += s.dilation_y)
    rows[i] = y >= 0 && y < s.height ? input + int64_t{y} * length : blank;
  if (length < kInterleaved) {
    int8_t copies[kGroup][kInterleaved] = {};
    int32_t words[kInterleaved];
    for (int i = 0; i < kGroup; i++) rows[i] = (const int8_t*)memcpy(copies[i], rows[i], length);
    interleave(rows, 0, flip, words);
    memcpy(to, words, 4 * length);
    return;
  }
  const int last = length - kInterleaved;
  for (int at = 0; at < last; at += kInterleaved) interleave(rows, at, flip, to + at);
  interleave(rows, last, flip, to + last);
}

// `count` pixels from word `start` of each tap. With `known` taps, the weights stay in registers.
template <int known>
void accumulate(const Step& s, const int32_t* const* taps, int64_t start, int count, int32_t* sums) {
  const int n = known ? known : s.taps, folded = s.fold;
  const int64_t out_step = s.channels * folded, step = out_step * s.stride_x, pitch = packed_channels(s);
  const int pixels = folded == 1 ? count : ceil_div(count, folded), vectors = ceil_div(s.channels, kLanes);
  const int32_t* packed = s.table<int32_t>(s.weights);
  const int32_t* source[known + 1];
  QJAX_UNROLL
  for (int t = 0; t < known; t++) source[t] = taps[t];
  const int together = vectors > 2 ? kTilePixels : pixels;
  for (int first = 0; first < pixels; first += together) {
    const int last = min(first + together, pixels);
    // Last vector first: its spare lanes land on the next pixel's first channels.
    for (int v = vectors - 1; v >= 0; v--) {
      const int32_t* weights = packed + v * kLanes;
      Ints w[known + 1];
      QJAX_UNROLL
      for (int t = 0; t <= known; t++) w[t] = load<Ints>(weights + t * pitch);
      int64_t at = start + first * step + v * kLanes;
      int32_t* to = sums + first * out_step + v * kLanes;
      for (int p = first; p < last; p++, at += step, to += out_step) {
        Ints sum = w[0];
        if (known) {
          QJAX_UNROLL
          for (int t = 0; t < known; t++) sum = dot(sum, load<Ints>(source[t] + at), w[t + 1]);
        } else {
          for (int t = 0; t < n; t++) sum = dot(sum, load<Ints>(taps[t] + at), load<Ints>(weights + (t + 1) * pitch));
        }
        store(to, sum);
      }
    }
  }
}

inline void run(const Step& s, const Job& job) {
#ifdef QJAX_AVX512_VNNI
  if (sliding::suits(s)) return sliding::run(s, job, packed_channels(s));
#endif
  const int slots = ring(s), channels = s.channels;
  const int64_t plane_words = plane_bytes(s) / 4;
  int32_t* sums = (int32_t*)job.scratch;
  int32_t* staged = sums + sums_bytes(int64_t{s.strip} * channels) / 4;
  const int32_t** taps = (const int32_t**)(staged + slots * plane_words);
  int64_t* held = (int64_t*)taps + s.taps;
  int8_t* blank = (int8_t*)(held + slots);
  memset(blank, s.padding(), int64_t{s.width} * channels);
  Element zeros[kGroup];
  for (Element& zero : zeros) zero = int8_t(s.padding() ^ s.staging_flip());
  const int32_t zero = load<int32_t>(zeros), begin = s.left * channels, end = begin + s.width * channels;
  for (int slot = 0; slot < slots; slot++) {
    int32_t* plane = staged + slot * plane_words;
    for (int i = 0; i < begin; i++) plane[i] = zero;
    for (int i = end, last = s.padded_width * channels; i < last; i++) plane[i] = zero;
    held[slot] = -1;
  }

  constexpr int k3x3 = 3 * ceil_div(3, kGroup), k5x5 = 5 * ceil_div(5, kGroup);
  auto sum_pixels = s.taps == k3x3 ? accumulate<k3x3> : s.taps == k5x5 ? accumulate<k5x5> : accumulate<0>;
  int8_t* output = job.output + job.first * s.out_width * channels;
  int64_t sample = job.first / s.out_height;
  int y = job.first % s.out_height, pending = 0;
  for (int64_t row = job.first; row < job.last; row++) {
    for (int plane = 0, tap = 0; plane < planes(s); plane++) {
      const int first = y * s.stride_y + plane * kGroup * s.dilation_y, slot = first % slots;
      int32_t* words = staged + slot * plane_words;
      if (held[slot] != (sample << 32 | first)) {
        held[slot] = sample << 32 | first;
        stage(s, job.input + sample * s.input_size(), first - s.top, blank, words + begin);
      }
      for (int part = 0; part < s.parts(); part++)
        for (int x = 0; x < s.kernel_width; x++) taps[tap++] = words + x * s.dilation_x * channels;
    }
    for (int x = 0, count; x < s.out_width; x += count) {
      count = min(s.out_width - x, s.strip - pending);
      sum_pixels(s, taps, int64_t{x} * s.stride_x * channels, count, sums + pending * channels);
      pending += count;
      if (pending + s.out_width > s.strip || row + 1 == job.last) {
        rescale(s, sums, pending * channels, output);
        output += pending * channels;
        pending = 0;
      }
    }
    if (++y == s.out_height) y = 0, sample++;
  }
}

}  // namespace qjax::depthwise
