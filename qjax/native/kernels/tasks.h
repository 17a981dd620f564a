// Work that the thread of a call shares with helpers.
#pragma once
#include <sched.h>
#include <stdlib.h>

#include <atomic>
#include <chrono>

#include "step.h"

namespace qjax {

// Memory that a thread keeps between calls.
class Reserve {
 public:
  ~Reserve() { free(memory_); }
  char* get(int64_t bytes) {
    if (bytes > size_ || !memory_) {
      free(memory_);
      size_ = aligned(bytes + 1);
      memory_ = (char*)aligned_alloc(64, size_);
    }
    return memory_;
  }

 private:
  char* memory_ = nullptr;
  int64_t size_ = 0;
};

// Threads claim tasks. Nobody waits for a task that is unclaimed, so helpers may come late or never.
class Tasks {
 public:
  // The least work that is worth waking a thread, in vector operations: a core does a few thousand a microsecond.
  static constexpr int64_t kThreadWork = 150000;

  virtual ~Tasks() = default;
  int helpers() const { return threads_ - 1; }

  // For the thread that made the call: takes the memory that it needs, or says that there is none.
  virtual bool prepare() { return (own_ = memory()) != nullptr; }

  // For that thread too: works, and returns once every task is done.
  void lead() {
    work(own_);
    wait_for(tasks_);
    finish();
  }

  // For the others. Until it has claimed a task, a helper must not read the operands, which may be gone.
  void help() {
    if (completed() >= tasks_) return;
    if (char* own = memory()) work(own);
  }

  // Helpers can start after the call has returned, so the last one out frees it.
  void retain() { users_++; }
  void release() {
    if (users_.fetch_sub(1) == 1) delete this;
  }

 protected:
  virtual void work(char* own) = 0;
  virtual void finish() const {}
  int64_t claim() { return next_.fetch_add(1); }
  void complete() { done_.fetch_add(1); }
  int64_t completed() const { return done_.load(std::memory_order_acquire); }

  // On a busy machine a yield can cost milliseconds, so it comes only after a wait longer than most tasks.
  void wait_for(int64_t count) const {
    using Clock = std::chrono::steady_clock;
    if (completed() >= count) return;
    const Clock::time_point patience = Clock::now() + std::chrono::microseconds(200);
    while (completed() < count)
      if (Clock::now() > patience) sched_yield();
  }

  char* memory() const {
    static thread_local Reserve reserve;
    return reserve.get(thread_bytes_);
  }

  int threads_ = 1;
  int64_t tasks_ = 0, thread_bytes_ = 0;
  char* own_ = nullptr;

 private:
  std::atomic<int64_t> next_{0}, done_{0};
  std::atomic<int> users_{1};
};

}  // namespace qjax
