// A program is a run of steps, packed with their weights into one block that holds no address.
#pragma once
#include "broadcast.h"
#include "convolution.h"
#include "depthwise.h"
#include "elementwise.h"
#include "functions16.h"
#include "layers16.h"
#include "matmul.h"
#include "pooling.h"
#include "resize.h"
#include "simple.h"
#include "softmax.h"

namespace qjax {

// Python's description of a program: this, then a Description for each step.
struct Outline {
  int32_t steps, arena;  // The arena's bytes for one sample.
};

struct Program : Outline {
  int64_t scratch, work, divisible_work;  // The last is that of the steps with several rows.
  const Step& step(int index) const { return ((const Step*)(this + 1))[index]; }
};

struct Kernel {
  Sizes (*plan)(Step&);
  void (*pack)(Step&, const int8_t* weights, const int32_t* bias);
  void (*run)(const Step&, const Job&);
};

// By Kind.
constexpr Kernel kKernels[] = {
    {convolution::plan, convolution::pack, convolution::run},
    {depthwise::plan, depthwise::pack, depthwise::run},
    {elementwise::plan, elementwise::pack, elementwise::add},
    {pooling::plan, pooling::pack, pooling::pool<kMaxPool>},
    {pooling::plan, pooling::pack, pooling::pool<kAveragePool>},
    {pooling::plan, pooling::pack, pooling::sum},
    {simple::plan, pack_constant, simple::pad},
    {simple::plan, simple::pack_table, simple::look_up},
    {elementwise::plan, elementwise::pack, elementwise::multiply},
    {softmax::plan, softmax::pack, softmax::run},
    {simple::plan, pack_constant, simple::join},
    {resize::plan, resize::pack, resize::run},
    {pooling::plan, pooling::pack, pooling::sum},
    {simple::plan, pack_constant, simple::move},
    {matmul::plan, pack_constant, matmul::run},
    {broadcast::plan, pack_constant, broadcast::run<kAnyAdd>},
    {broadcast::plan, pack_constant, broadcast::run<kAnyMultiply>},
    {broadcast::plan, pack_constant, broadcast::run<kSquaredDifference>},
    {broadcast::plan, pack_constant, broadcast::run<kMaximum>},
    {broadcast::plan, pack_constant, broadcast::run<kMinimum>},
    {convolution16::plan, convolution16::pack, convolution16::run},
    {depthwise16::plan, depthwise16::pack, depthwise16::run},
    {functions16::plan, functions16::pack, functions16::requantize},
    {functions16::plan, functions16::pack, functions16::interpolate},
    {functions16::plan, functions16::pack, functions16::sigmoid<kLogistic>},
    {functions16::plan, functions16::pack, functions16::sigmoid<kTanh>},
    {functions16::plan, functions16::pack, functions16::inverse_root},
    {functions16::plan, functions16::pack, functions16::look_up_each},
};

// Returns the program's size in bytes. Given zeroed memory of that size, it also packs the program there
// from `arrays`: the numbers and the weights of each step.
inline int64_t pack(const Outline* outline, const void* const* arrays, char* to) {
  Program program{*outline, 0, 0, 0};
  int64_t size = aligned(sizeof(Program) + outline->steps * sizeof(Step));
  for (int i = 0; i < outline->steps; i++) {
    const int64_t position = sizeof(Program) + i * sizeof(Step);
    Step unused;
    Step& s = to ? *(Step*)(to + position) : unused;
    (Description&)s = ((const Description*)(outline + 1))[i];
    const Sizes sizes = kKernels[s.kind].plan(s);
    s.period = ceil_div(kBlock, s.out_channels) * s.out_channels;
    auto reserve = [&](int64_t bytes) { return (size += aligned(bytes)) - aligned(bytes) - position; };
    s.rescaling = reserve(8 * table_length(s));
    s.offsets = reserve(sizes.offsets);
    s.weights = reserve(sizes.weights);
    program.scratch = max(program.scratch, aligned(sizes.scratch));
    program.work += s.work;
    if (s.out_height > 1) program.divisible_work += s.work;
    if (!to) continue;

    const Numbers* numbers = (const Numbers*)arrays[2 * i];
    const int32_t* bias = (const int32_t*)(numbers + 1);
    (Numbers&)s = *numbers;
    if (s.unsigned_input) s.input_zero -= 128;
    if (s.unsigned_output) s.output_zero -= 128, s.low -= 128, s.high -= 128;
    s.multiplier = bias[s.out_channels], s.shift = bias[2 * s.out_channels];
    pack_rescaling(s, bias + s.out_channels, bias + 2 * s.out_channels);
    kKernels[s.kind].pack(s, (const int8_t*)arrays[2 * i + 1], bias);
  }
  if (to) *(Program*)to = program;
  return size;
}

}  // namespace qjax
