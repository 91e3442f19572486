// The threads that run one call, with their scratch, and the ways for a call to stop.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace holdall {

enum class FaultKind : int { none, index_out_of_range, label_out_of_range, not_finite };

struct Fault {
  FaultKind kind = FaultKind::none;
  int64_t value = 0;
  int64_t limit = 0;
};

struct Worker {
  int index;
  std::byte* scratch;  // Aligned to kAlignment.
};

// Asked now and then, on the calling thread, whether the run should stop.
class Watcher {
 public:
  virtual bool should_stop() = 0;

 protected:
  ~Watcher() = default;
};

class Team {
 public:
  explicit Team(int workers);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int workers() const { return workers_; }

  // Calls body(task, worker) for each task in [0, count), in any order and on any worker, and returns when all are
  // done. One task runs on the calling thread and wakes nobody. A run stops between tasks, so keep them short.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    dispatch(count, &body,
             [](const void* erased, int64_t task, Worker worker) { (*static_cast<const Body*>(erased))(task, worker); });
  }

  // Stops the run. The first fault is the one reported.
  void fail(Fault fault);

  // For a task that cannot be made short to ask now and then.
  bool should_stop(Worker worker) {
    if (worker.index == 0) watch();
    return stopped();
  }

  // The rest is for the step loop. A Session holds the team for one run and gives the calling thread the workers'
  // denormal mode.
  class Session {
   public:
    Session(Team& team, Watcher* watcher);
    ~Session();

   private:
    Team& team_;
    std::unique_lock<std::mutex> turn_;
    uint64_t float_mode_;
  };

  void set_scratch(std::byte* base, size_t bytes_per_worker);
  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }
  Fault fault() const { return fault_; }

 private:
  using Invoke = void (*)(const void*, int64_t, Worker);
  struct Crew;

  void dispatch(int64_t count, const void* body, Invoke invoke);
  void drain(int index);
  void serve(Crew& crew, int index);
  void watch();
  Crew& crew();

  const int workers_;
  std::mutex turn_;
  Crew* crew_ = nullptr;

  std::byte* scratch_ = nullptr;
  size_t scratch_stride_ = 0;
  const void* body_ = nullptr;
  Invoke invoke_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> next_task_{0};

  alignas(64) std::atomic<bool> stopped_{false};
  Fault fault_;
  Watcher* watcher_ = nullptr;
  std::chrono::steady_clock::time_point next_watch_;
};

}  // namespace holdall
