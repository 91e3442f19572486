#include "runtime/team.h"

#include <unistd.h>

#include <system_error>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace holdall {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kWatchInterval = std::chrono::milliseconds(50);
constexpr auto kSpinTime = std::chrono::microseconds(200);

// Denormals are flushed to zero: they are slow on many cores, and every thread must round alike.
#if defined(__x86_64__)
constexpr uint64_t kFlushingMode = 0x9fc0;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushingMode = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushingMode = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

// Spins briefly, since the next kernel usually follows at once, and then sleeps.
void await_change(const std::atomic<uint32_t>& word, uint32_t seen) {
  const auto give_up = Clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (word.load() != seen) return;
      relax();
    }
    std::this_thread::yield();
  } while (Clock::now() < give_up);
  word.wait(seen);
}

// Each worker starts on its own stretch of the tasks. Neighbouring tasks mostly work on neighbouring memory, so from
// kernel to kernel the data stays in one core's cache, and fetching it from another's can cost as much as from memory.
struct alignas(64) Share {
  std::atomic<int64_t> next{0};
  int64_t end = 0;
};

}  // namespace

// A round is open while `round` is odd. A helper counts itself in `busy` before it looks, so the caller, which
// closes the round and then waits for `busy` to be zero, never waits for a helper that is still asleep.
struct Team::Crew {
  explicit Crew(int workers) : shares(workers) {}

  std::vector<Share> shares;
  pid_t process = getpid();
  std::vector<std::thread> threads;
  std::atomic<bool> retired{false};
  alignas(64) std::atomic<uint32_t> round{0};
  alignas(64) std::atomic<uint32_t> busy{0};
};

Team::Team(int workers) : workers_(workers) {}

Team::~Team() {
  if (crew_ == nullptr || crew_->process != getpid()) return;
  crew_->retired = true;
  crew_->round += 2;
  crew_->round.notify_all();
  for (std::thread& thread : crew_->threads) thread.join();
  delete crew_;
}

// Threads start at first need, and again in a forked child, which abandons its parent's.
Team::Crew& Team::crew() {
  if (crew_ != nullptr) return *crew_;
  crew_ = new Crew(workers_);
  try {
    for (int index = 1; index < workers_; ++index) {
      crew_->threads.emplace_back([this, crew = crew_, index] { serve(*crew, index); });
    }
  } catch (const std::system_error&) {
    // The system allows no more threads. Fewer give the same results.
  }
  return *crew_;
}

void Team::serve(Crew& crew, int index) {
  set_float_mode(kFlushingMode);
  for (;;) {
    const uint32_t round = crew.round;
    if (crew.retired) return;
    if (round % 2 == 1) {
      ++crew.busy;
      if (crew.round == round) drain(index);
      if (--crew.busy == 0) crew.busy.notify_all();
    }
    await_change(crew.round, round);
  }
}

void Team::drain(int index) {
  const Worker worker{index, scratch_ + index * scratch_stride_};
  const auto take = [&](std::atomic<int64_t>& next, int64_t end) {
    while (!stopped() && next.load(std::memory_order_relaxed) < end) {
      const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
      if (task >= end) return;
      invoke_(body_, task, worker);
      if (index == 0) watch();
    }
  };
  if (count_ <= 1 || workers_ == 1) return take(next_task_, count_);
  for (int turn = 0; turn < workers_; ++turn) {
    Share& share = crew_->shares[(index + turn) % workers_];
    take(share.next, share.end);
  }
}

void Team::dispatch(int64_t count, const void* body, Invoke invoke) {
  body_ = body;
  invoke_ = invoke;
  count_ = count;
  next_task_.store(0, std::memory_order_relaxed);
  if (count <= 1 || workers_ == 1) return drain(0);

  Crew& helpers = crew();
  for (int index = 0; index < workers_; ++index) {
    helpers.shares[index].next.store(count * index / workers_, std::memory_order_relaxed);
    helpers.shares[index].end = count * (index + 1) / workers_;
  }
  ++helpers.round;
  helpers.round.notify_all();
  drain(0);
  ++helpers.round;
  for (uint32_t busy; (busy = helpers.busy) != 0;) await_change(helpers.busy, busy);
}

void Team::watch() {
  if (watcher_ == nullptr || Clock::now() < next_watch_) return;
  if (watcher_->should_stop()) stopped_ = true;
  next_watch_ = Clock::now() + kWatchInterval;
}

void Team::fail(Fault fault) {
  if (!stopped_.exchange(true)) fault_ = fault;
}

void Team::set_scratch(std::byte* base, size_t bytes_per_worker) {
  scratch_ = base;
  scratch_stride_ = bytes_per_worker;
}

Team::Session::Session(Team& team, Watcher* watcher) : team_(team), turn_(team.turn_), float_mode_(float_mode()) {
  if (team.crew_ != nullptr && team.crew_->process != getpid()) team.crew_ = nullptr;
  set_float_mode(kFlushingMode);
  team.stopped_ = false;
  team.fault_ = {};
  team.watcher_ = watcher;
  if (watcher != nullptr) team.next_watch_ = Clock::now() + kWatchInterval;
}

Team::Session::~Session() {
  team_.watcher_ = nullptr;
  set_float_mode(float_mode_);
}

}  // namespace holdall
