// A program is a run of steps, packed with their weights into one block that holds no address.
#pragma once
#include "convolution.h"
#include "depthwise.h"
#include "elementwise.h"
#include "simple.h"
#include "softmax.h"
#include "tasks.h"

namespace qjax {

// Python's description of a program: this, then a Description for each step.
struct Outline {
  int32_t steps, arena;  // The arena's bytes for one sample.
};

struct Program : Outline {
  int64_t scratch, work;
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
    {simple::plan, simple::pack, simple::pool<kMaxPool>},
    {simple::plan, simple::pack, simple::pool<kAveragePool>},
    {simple::plan, simple::pack, simple::pool<kMean>},
    {simple::plan, simple::pack, simple::pad},
    {simple::plan, simple::pack, simple::look_up},
    {elementwise::plan, elementwise::pack, elementwise::multiply},
    {softmax::plan, softmax::pack, softmax::run},
    {simple::plan, simple::pack, simple::join},
};

// Returns the program's size in bytes. Given zeroed memory of that size, it also packs the program there
// from `arrays`: the numbers and the weights of each step.
inline int64_t pack(const Outline* outline, const void* const* arrays, char* to) {
  Program program{*outline, 0, 0};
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
    if (!to) continue;

    const Numbers* numbers = (const Numbers*)arrays[2 * i];
    const int32_t* bias = (const int32_t*)(numbers + 1);
    (Numbers&)s = *numbers;
    if (s.unsigned_input) s.input_zero -= 128;
    if (s.unsigned_output) s.output_zero -= 128, s.low -= 128, s.high -= 128;
    pack_rescaling(s, bias + s.out_channels, bias + 2 * s.out_channels);
    kKernels[s.kind].pack(s, (const int8_t*)arrays[2 * i + 1], bias);
  }
  if (to) *(Program*)to = program;
  return size;
}

// One run of a program over a batch, shared by the threads that help with it.
//
// With enough samples, a task takes a group of them through every step, so that its activations stay in
// that core's cache. Otherwise a task is a piece of one step, and waits for the step before.
class Call : public Tasks {
 public:
  Call(const Program& program, char* const* buffers, int64_t samples, int threads)
      : program_(program), buffers_(buffers), samples_(samples) {
    threads_ = max<int64_t>(1, min<int64_t>(threads, program.work * samples / kThreadWork));
    // Threads that share a sample stall when one of them loses its core, so that takes much more work.
    if (samples < threads_) threads_ = max(samples, min<int64_t>(threads_, program.work * samples / kSharedWork));
    by_step_ = samples < threads_;
    if (by_step_) {
      group_ = samples;
      for (int i = 0; i < program.steps; i++) tasks_ += pieces(program.step(i));
    } else {
      const int64_t share = threads_ > 1 ? ceil_div(samples, 2 * threads_) : samples;
      group_ = max<int64_t>(1, min(share, min<int64_t>(kGroupBytes / (program.arena + 1), kGroupWork / program.work)));
      if (group_ > kTileRows) group_ -= group_ % kTileRows;
      tasks_ = ceil_div(samples, group_);
    }
    arena_bytes_ = program.arena * group_;
    thread_bytes_ = arena_bytes_ + program.scratch;
  }

 private:
  static constexpr int64_t kSharedWork = 750000, kPieceWork = 25000, kGroupWork = 1000000, kGroupBytes = 96 << 10;

  int64_t pieces(const Step& s) const {
    const int64_t most = min<int64_t>(threads_, s.out_height * samples_);
    return max<int64_t>(1, min(most, s.work * samples_ / kPieceWork));
  }

  void work(char* own) override {
    int index = 0;
    for (int64_t task, start = 0; (task = claim()) < tasks_; complete()) {
      if (by_step_) {
        while (task >= start + pieces(program_.step(index))) start += pieces(program_.step(index++));
        wait_for(start);
        const Step& s = program_.step(index);
        const int64_t rows = s.out_height * samples_, piece = task - start, count = pieces(s);
        run(s, 0, rows * piece / count, rows * (piece + 1) / count, own_, own + arena_bytes_);
        continue;
      }
      const int64_t sample = task * group_, count = min(group_, samples_ - sample);
      for (int i = 0; i < program_.steps; i++)
        run(program_.step(i), sample, 0, program_.step(i).out_height * count, own, own + arena_bytes_);
    }
  }

  void run(const Step& s, int64_t sample, int64_t first, int64_t last, char* arena, char* scratch) const {
    auto address = [&](Place place, int64_t size) {
      return (int8_t*)(place.buffer < 0 ? arena + place.offset * group_ : buffers_[place.buffer] + sample * size);
    };
    const Job job{address(s.input, s.input_size()), address(s.second, s.second_size),
                  address(s.output, s.output_size()), first, last, scratch};
    kKernels[s.kind].run(s, job);
  }

  const Program& program_;
  char* const* buffers_;
  int64_t samples_, group_, arena_bytes_;
  bool by_step_;
};

}  // namespace qjax
