// Reading the 64-bit words in which Python hands over a plan.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace holdall {

using Words = std::span<const int64_t>;

// No size, stride or count comes near this, so sums of a few of them cannot overflow.
constexpr int64_t kLargestWord = int64_t{1} << 56;

// The plan does not do what its graph says. That is a fault of the planner, never of the user's input.
struct PlanBug : std::logic_error {
  using std::logic_error::logic_error;
};

class Reader {
 public:
  explicit Reader(Words words, size_t start = 0) : words_(words), at_(start) {}

  bool done() const { return at_ == words_.size(); }
  size_t position() const { return at_; }

  Words take(int64_t count) {
    if (count < 0 || static_cast<size_t>(count) > words_.size() - at_) throw PlanBug("the plan ends too soon");
    at_ += count;
    return words_.subspan(at_ - count, count);
  }

  // The next word, which must lie in [low, end).
  int64_t next(int64_t low = 0, int64_t end = kLargestWord) {
    const int64_t word = take(1)[0];
    if (word < low || word >= end) refuse(word);
    return word;
  }

  bool flag() { return next(0, 2) != 0; }

 private:
  [[noreturn]] void refuse(int64_t word) const {
    throw PlanBug("word " + std::to_string(at_ - 1) + " is " + std::to_string(word) + ", which is out of range");
  }

  Words words_;
  size_t at_;
};

}  // namespace holdall
