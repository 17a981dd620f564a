// The entry point that benchmarks measure the processor with.
#pragma once
#include "convolution.h"
#include "ffi.h"

namespace qjax {

// Runs only the innermost loop of a convolution, on data that never leaves the first-level cache, and returns
// its count of multiply-adds: the peak that benchmarks cite.
QJAX_EXPORT int64_t qjax_peak(int64_t rounds) {
  constexpr int kWords = 64, kWidth = kTileVectors * kLanes;
  struct {
    Step step;
    int32_t offsets[1];
    alignas(64) int32_t inputs[kWords], weights[(1 + kWords) * kWidth], sums[kTileRows * kWidth];
  } data = {};
  data.step.taps = 1, data.step.tap_words = kWords, data.step.out_channels = kWidth;
  data.step.offsets = (char*)data.offsets - (char*)&data.step;
  const char* pixels[kTileRows];
  for (const char*& pixel : pixels) pixel = (const char*)data.inputs;
  for (int64_t round = 0; round < rounds; round++) {
    convolution::block<kTileVectors>(data.step, kTileVectors, pixels, kTileRows, data.weights, data.sums);
    asm volatile("" : : "r"(&data) : "memory");
  }
  return rounds * kTileRows * kWidth * kWords * kGroup;
}

}  // namespace qjax
