// A parallel loop on XLA's thread pool. Threads own disjoint results, so their number changes no bit.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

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

  // Calls body(range, worker) on ranges that tile [0, size). They shrink towards the end, so that
  // all finish together, but no further than to `pieces` of them in a worker's even share.
  //
  // The caller takes ranges too, and then waits only for those that are already being computed.
  // So a pool that is busy, or blocked in another device's collective, cannot stall the loop.
  template <typename Body>
  void For(int64_t size, int64_t pieces, Body body) {
    if (count_ == 1 || size <= 1) return body(Range{0, size}, 0);
    const int64_t least = (size + count_ * pieces - 1) / (count_ * pieces), parts = 2 * count_;
    // Shared, because a helper may start after the loop is over. It then finds no range.
    auto progress = std::make_shared<Progress>();
    auto work = [progress, size, least, parts, &body](int64_t worker) {
      std::unique_lock<std::mutex> lock(progress->mutex);
      while (progress->taken < size) {
        const int64_t begin = progress->taken;
        const int64_t end = std::min(size, begin + std::max(least, (size - begin) / parts));
        progress->taken = end;
        lock.unlock();
        body(Range{begin, end}, worker);
        lock.lock();
        if ((progress->done += end - begin) == size) progress->finished.notify_one();
      }
    };
    for (int64_t worker = 1; worker < count_; ++worker) {
      pool_.Schedule([work, worker] { work(worker); });
    }
    work(0);
    // The last range is short, and often ends sooner than a sleeping thread would wake.
    for (int spin = 0; spin < kSpins && progress->done < size; ++spin) std::this_thread::yield();
    std::unique_lock<std::mutex> lock(progress->mutex);
    progress->finished.wait(lock, [&] { return progress->done == size; });
  }

 private:
  static constexpr double kLeastWork = 1e6;
  static constexpr int kSpins = 500;

  struct Progress {
    int64_t taken = 0;
    std::atomic<int64_t> done{0};
    std::mutex mutex;
    std::condition_variable finished;
  };

  xla::ffi::ThreadPool& pool_;
  int64_t count_;
};

// The `size` sums that add(to, sites, worker, slice) makes. They are taken apart over ranges of at
// least `least` sites, which the shapes alone fix, so that the thread count changes no bit. Each of
// the `slices` adds to other sums.
template <typename Add>
std::vector<float> SumInParts(Workers& workers, int64_t sites, int64_t size, int64_t least, Add add,
                              int64_t slices = 1) {
  constexpr int64_t kMostParts = 64, kMostFloats = 16 << 20;
  const int64_t parts = std::clamp<int64_t>(
      std::min(sites / least, kMostFloats / std::max<int64_t>(size, 1)), 1, kMostParts);
  std::vector<float> sums(parts * size);
  workers.For(parts * slices, parts * slices, [&](Range some, int64_t worker) {
    for (int64_t task = some.begin; task < some.end; ++task) {
      const int64_t i = task / slices;
      const Range own{sites * i / parts, sites * (i + 1) / parts};
      add(sums.data() + i * size, own, worker, task % slices);
    }
  });
  for (int64_t i = 1; i < parts; ++i) {
    for (int64_t j = 0; j < size; ++j) sums[j] += sums[i * size + j];
  }
  return sums;
}

}  // namespace partition
