// A parallel loop on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

#include "product.h"
#include "xla/ffi/api/ffi.h"

namespace partition {

class Workers {
 public:
  // Uses at most `threads` threads, and fewer if `work` (multiply-adds) would not repay waking
  // them.
  Workers(xla::ffi::ThreadPool& pool, int64_t threads, double work)
      : pool_(pool), count_(std::max<int64_t>(1, std::min<double>(threads, work / kLeastWork))) {}

  int64_t count() const { return count_; }

  // Calls body(range, worker) on ranges that tile [0, size), about `pieces` for each worker.
  //
  // The caller takes ranges too, and then waits only for those that are already being computed.
  // So a pool that is busy, or blocked in another device's collective, cannot stall the loop.
  template <typename Body>
  void For(int64_t size, int64_t pieces, Body body) {
    const int64_t tasks = std::min(size, count_ * pieces);
    if (count_ == 1 || tasks <= 1) return body(Range{0, size}, 0);
    // Shared, because a helper may start after the loop is over. It then finds no task.
    auto progress = std::make_shared<Progress>();
    auto work = [progress, tasks, size, &body](int64_t worker) {
      for (int64_t task; (task = progress->next++) < tasks;) {
        body(Range{size * task / tasks, size * (task + 1) / tasks}, worker);
        std::lock_guard<std::mutex> lock(progress->mutex);
        if (++progress->done == tasks) progress->finished.notify_one();
      }
    };
    for (int64_t worker = 1; worker < count_; ++worker)
      pool_.Schedule([work, worker] { work(worker); });
    work(0);
    std::unique_lock<std::mutex> lock(progress->mutex);
    progress->finished.wait(lock, [&] { return progress->done == tasks; });
  }

 private:
  static constexpr double kLeastWork = 1e6;

  struct Progress {
    std::atomic<int64_t> next{0};
    int64_t done = 0;
    std::mutex mutex;
    std::condition_variable finished;
  };

  xla::ffi::ThreadPool& pool_;
  int64_t count_;
};

}  // namespace partition
