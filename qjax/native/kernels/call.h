// One run of a program over a batch, shared by the threads that help with it.
#pragma once
#include "program.h"
#include "tasks.h"

namespace qjax {

class Call : public Tasks {
 protected:
  Call(const Program& program, char* const* buffers, int64_t samples, int64_t group, int threads)
      : program_(program), buffers_(buffers), samples_(samples), group_(group), arena_bytes_(program.arena * group) {
    threads_ = threads;
    thread_bytes_ = arena_bytes_ + program.scratch;
  }

  // Rows [first, last) of a step, for the group that starts at `sample`.
  void run(const Step& s, int64_t sample, int64_t first, int64_t last, char* arena, char* own) const {
    auto address = [&](Place place, int64_t size) {
      return (int8_t*)(place.buffer < 0 ? arena + place.offset * group_ : buffers_[place.buffer] + sample * size);
    };
    kKernels[s.kind].run(s, {address(s.input, s.input_size()), address(s.second, s.second_size),
                             address(s.output, s.output_size()), first, last, own + arena_bytes_});
  }

  const Program& program_;
  char* const* buffers_;
  const int64_t samples_, group_, arena_bytes_;
};

// A task takes a group of samples through every step, so that their activations stay in that core's cache.
class BySamples : public Call {
 public:
  BySamples(const Program& program, char* const* buffers, int64_t samples, int threads)
      : Call(program, buffers, samples, group_size(program, samples, threads), threads) {
    tasks_ = ceil_div(samples, group_);
  }

 private:
  static int64_t group_size(const Program& program, int64_t samples, int threads) {
    constexpr int64_t kGroupWork = 1000000, kGroupBytes = 96 << 10;
    const int64_t share = threads > 1 ? ceil_div(samples, 2 * threads) : samples;
    const int64_t size = min(share, min<int64_t>(kGroupBytes / (program.arena + 1), kGroupWork / program.work));
    return size > kTileRows ? size - size % kTileRows : max<int64_t>(1, size);
  }

  void work(char* own) override {
    for (int64_t task; (task = claim()) < tasks_; complete()) {
      const int64_t sample = task * group_, count = min(group_, samples_ - sample);
      for (int i = 0; i < program_.steps; i++)
        run(program_.step(i), sample, 0, program_.step(i).out_height * count, own, own);
    }
  }
};

// For fewer samples than threads: each step is cut into a band of rows for each thread.
//
// A thread prefers the same band in every step, whose input it has just written. It claims a band only once
// the step before is done, so one that loses its core while it waits holds nobody up.
class ByRows : public Call {
 public:
  static constexpr int kMostThreads = 16;

  ByRows(const Program& program, char* const* buffers, int64_t samples, int threads)
      : Call(program, buffers, samples, samples, threads) {
    tasks_ = int64_t{program.steps} * threads;
  }

 private:
  static constexpr int64_t kBandWork = 3000;

  void work(char* own) override {
    const int preferred = arrivals_++;
    for (int64_t done; (done = completed()) < tasks_;) {
      const int step = done / threads_;
      for (int i = 0; i < threads_; i++) {
        const int band = (preferred + i) % threads_;
        std::atomic<int>& next = bands_[band].next_step;
        int unclaimed = step;
        if (next.load() != step || !next.compare_exchange_strong(unclaimed, step + 1)) continue;
        run_band(program_.step(step), band, own);
        complete();
      }
      wait_for(int64_t{step + 1} * threads_);
    }
  }

  void run_band(const Step& s, int band, char* own) const {
    const int64_t rows = s.out_height * samples_;
    const int64_t bands = max<int64_t>(1, min(min<int64_t>(threads_, rows), s.work * samples_ / kBandWork));
    if (band < bands) run(s, 0, rows * band / bands, rows * (band + 1) / bands, own_, own);
  }

  std::atomic<int> arrivals_{0};
  struct alignas(64) {
    std::atomic<int> next_step{0};
  } bands_[kMostThreads];
};

// The caller releases the result.
inline Tasks* start_call(const Program& program, char* const* buffers, int64_t samples, int threads) {
  // Work w on n threads that share its rows takes about w / n + n * kWakeWork, which is least at this n.
  constexpr int64_t kWakeWork = 37500;
  const int64_t best = __builtin_sqrt(program.divisible_work * samples / kWakeWork);
  const int sharing = min<int64_t>(best, min(threads, ByRows::kMostThreads));
  if (sharing > samples) return new ByRows(program, buffers, samples, sharing);
  // Samples need no waiting between steps, so half the usual work pays for a thread.
  const int64_t useful = min(samples, 2 * program.work * samples / Tasks::kThreadWork);
  return new BySamples(program, buffers, samples, max<int64_t>(1, min<int64_t>(threads, useful)));
}

}  // namespace qjax
