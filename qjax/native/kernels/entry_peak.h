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
    int32_t word_offsets[kWords], windows[kTileRows];
    alignas(64) int32_t inputs[kWords], weights[(1 + kWords) * kWidth], sums[kTileRows * kWidth];
  } data = {};
  for (int word = 0; word < kWords; word++) data.word_offsets[word] = 4 * word;
  const convolution::Block block{(const char*)data.inputs, data.word_offsets, data.weights, kWords, kWidth};
  for (int64_t round = 0; round < rounds; round++) {
    convolution::sum_block<kTileVectors>(block, kTileVectors, data.windows, kTileRows, data.sums);
    asm volatile("" : : "r"(&data) : "memory");
  }
  return rounds * kTileRows * kWidth * kWords * kGroup;
}

}  // namespace qjax
