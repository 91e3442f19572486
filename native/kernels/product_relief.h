// Lets a worker that has run out of tasks take columns from one that is still at work. Cores seldom run at one speed,
// and unlike smaller tasks this repeats no packing unless one of them has fallen behind. It changes no bit, since a
// column changes hands only between two chunks of its sum.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "kernels/product_division.h"

namespace holdall::HOLDALL_ISA {

// Taking columns must gain this many multiply-adds of vectors, since the taker starts with a cold cache.
constexpr int64_t kLeastRelief = 100'000;
constexpr int kMostRelievedWorkers = 64;

struct BlockWork {
  int64_t item;
  Range rows, columns, terms;
};

// How far one worker has come with its block.
class alignas(kLineBytes) Progress {
 public:
  enum class Offer { nothing, later, made };

  void begin(const BlockWork& work) {
    const std::lock_guard lock(mutex_);
    work_ = work;
    depth_ = 0;
    begun_ = work.columns.begin;
  }

  // Claims the start of `group` for a chunk. Returns where the worker's columns now end, which may be short of it.
  int64_t claim(Chunk chunk, Range group) {
    const std::lock_guard lock(mutex_);
    work_.terms = {chunk.begin, work_.terms.end() - chunk.begin};
    depth_ = chunk.depth;
    begun_ = std::min(group.end(), work_.columns.end());
    at_once_ = group.begin == work_.columns.begin && begun_ == work_.columns.end();
    return work_.columns.end();
  }

  // Gives up about half of what is left, cut at a multiple of `step`, if that is at least `least` multiply-adds.
  Offer give(BlockWork& taken, int64_t step, int64_t least) {
    const std::lock_guard lock(mutex_);
    const auto [item, rows, columns, terms] = work_;
    const int64_t half = (columns.count * terms.count - (begun_ - columns.begin) * depth_) / 2;
    if (half * rows.count < least) return Offer::nothing;
    const int64_t even = round_up(columns.end() - half / terms.count, step), cut = std::max(even, begun_);
    if (even >= columns.end()) return Offer::nothing;
    if (cut >= columns.end()) return at_once_ ? Offer::nothing : Offer::later;
    taken = {item, rows, {cut, columns.end() - cut}, terms};
    work_.columns.count = cut - columns.begin;
    return Offer::made;
  }

 private:
  std::mutex mutex_;
  BlockWork work_{};
  int64_t depth_ = 0;     // Of the chunk in hand, which is the first of the work's terms.
  int64_t begun_ = 0;     // The columns before this one have had that chunk, or are having it.
  bool at_once_ = false;  // All the columns are one group, so none will ever be free.
};

// Calls run(work, worker, progress) until these terms of every block are done. Without a progress, nobody takes any.
template <class Run>
void for_each_block(const Division& division, Range terms, int64_t step, int64_t lanes, Team& team, const Run& run) {
  const auto run_task = [&](int64_t task, Worker worker, Progress* own) {
    const auto [items, rows, columns] = division.part(task);
    for (int64_t item = items.begin; item < items.end(); ++item) {
      if (own != nullptr) own->begin({item, rows, columns, terms});
      run({item, rows, columns, terms}, worker, own);
    }
  };
  const int workers = team.workers();
  if (workers == 1 || workers > kMostRelievedWorkers || terms.count == 0 || division.block_work() < 4 * kLeastRelief) {
    return team.for_each(division.tasks(), [&](int64_t task, Worker worker) { run_task(task, worker, nullptr); });
  }
  Progress all[kMostRelievedWorkers];
  std::atomic<int64_t> unstarted = division.tasks();
  team.for_each(division.tasks(), [&](int64_t task, Worker worker) {
    Progress& own = all[worker.index];
    --unstarted;
    run_task(task, worker, &own);
    for (bool again = unstarted == 0; again && !team.should_stop(worker);) {
      again = false;
      for (int turn = 1; turn < workers; ++turn) {
        BlockWork work;
        const Progress::Offer offer = all[(worker.index + turn) % workers].give(work, step, kLeastRelief * lanes);
        again |= offer != Progress::Offer::nothing;
        if (offer == Progress::Offer::later) std::this_thread::yield();
        if (offer != Progress::Offer::made) continue;
        own.begin(work);
        run(work, worker, &own);
      }
    }
  });
}

}  // namespace holdall::HOLDALL_ISA
