// What the packer's stages share: the problem with time cut into sections, and a clock that counts steps.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace holdall::packing {

// Live in sections [begin, end). Neither the range nor the size is empty.
struct Buffer {
  int32_t begin, end;
  int64_t bytes;

  bool operator==(const Buffer&) const = default;
};

// A section is a stretch of time with one set of live buffers. The sum of all sizes fits an int64_t.
struct Problem {
  std::vector<Buffer> buffers;      // In order of `begin`.
  std::vector<int64_t> live_bytes;  // By section.
  int64_t max_live_bytes = 0;

  int32_t sections() const { return static_cast<int32_t>(live_bytes.size()); }
};

struct Layout {
  std::vector<int64_t> offsets;
  int64_t height = 0;
};

// Work is counted rather than timed, so that a result does not depend on the machine or its load.
class StepClock {
 public:
  explicit StepClock(const std::function<void()>& poll) : poll_(poll) {}

  int64_t now() const { return steps_; }

  void advance(int64_t steps) {
    steps_ += steps;
    if (steps_ < next_poll_) return;
    next_poll_ = steps_ + kStepsPerPoll;
    poll_();
  }

 private:
  static constexpr int64_t kStepsPerPoll = 1 << 25;

  const std::function<void()>& poll_;
  int64_t steps_ = 0;
  int64_t next_poll_ = kStepsPerPoll;
};

}  // namespace holdall::packing
