// The state of the exact search: an arena filled from the bottom, by moves that can be taken back.
//
// Each section has a floor, below which nothing more is placed, and slack, the bytes that it can still afford to waste.
// Floor, slack and unplaced bytes always add up to the capacity, so a skyline with every buffer placed is a solution.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include "plan/pack_problem.h"

namespace holdall::packing {

// Sections or buffers [begin, end). Not a view, since Clang 14 cannot compile those of GCC's library.
struct Range {
  int32_t begin, end;

  int32_t width() const { return end - begin; }
  bool meets(Range other) const { return begin < other.end && other.begin < end; }
  Range hull(Range other) const { return {std::min(begin, other.begin), std::max(end, other.end)}; }
};

inline Range lifetime(const Buffer& buffer) { return {buffer.begin, buffer.end}; }

// The height of a neighbour that no unplaced buffer reaches into.
inline constexpr int64_t kEndlessWall = std::numeric_limits<int64_t>::max();

class Skyline {
 public:
  Skyline(const Problem& problem, int64_t capacity, StepClock& clock);

  int64_t floor(int32_t section) const { return floors_[section]; }
  int64_t slack(int32_t section) const { return slack_[section]; }
  int64_t left_wall(Range range) const { return crossing_[range.begin] ? floors_[range.begin - 1] : kEndlessWall; }
  int64_t right_wall(Range range) const { return crossing_[range.end] ? floors_[range.end] : kEndlessWall; }

  // Whether a section and the one before it have the same floor and share an unplaced buffer.
  bool continues_level(int32_t section) const { return crossing_[section] && floors_[section - 1] == floors_[section]; }

  Range with_walls(Range range) const {
    return {std::max(range.begin - 1, 0), std::min(range.end + 1, int32_t(floors_.size()))};
  }

  Range starting_in(Range range) const { return {first_buffer_[range.begin], first_buffer_[range.end]}; }
  bool is_placed(int32_t index) const { return offsets_[index] != kNowhere; }
  bool is_banned(int32_t index, int64_t offset) const { return banned_offsets_[index] == offset; }
  bool is_complete() const { return unplaced_ == 0; }
  size_t moves() const { return trail_.size(); }
  Layout layout() const;

  // The sections that moves have touched since the last `forget_changes`.
  Range changed() const { return changed_; }
  void forget_changes() { changed_ = {int32_t(floors_.size()), 0}; }

  // Puts a buffer on the floor, which must be level beneath it.
  void place(int32_t index);

  // Wastes a valley up to its lower wall. Every unplaced buffer within it must be banned from its floor.
  void fill(Range valley);

  // Given sections that cannot be completed, takes back the latest placement that bears on them and bans it.
  // Returns false if there is none, which proves that the problem has no solution.
  bool backtrack(Range conflict);

  void clear();

 private:
  static constexpr int64_t kNowhere = -1;

  struct Move {
    enum class Kind { place, ban, fill } kind;
    int32_t buffer;
    Range touched;
    Range reason;    // The sections whose state made this move necessary.
    int64_t before;  // The ban or the floor that it replaced.
  };

  void ban(int32_t index, int64_t offset, Range reason);
  void stack(const Buffer& buffer, int32_t count);
  void set_floor(Range range, int64_t floor);
  void record(const Move& move);
  void touch(Range range);
  Move undo();

  const std::vector<Buffer>& buffers_;
  StepClock& clock_;
  std::vector<int64_t> floors_, slack_;
  std::vector<int32_t> crossing_;      // Unplaced buffers live both in a section and in the one before.
  std::vector<int32_t> first_buffer_;  // The first that begins in a section or later.
  std::vector<int64_t> offsets_;
  std::vector<int64_t> banned_offsets_;  // No solution that extends this skyline has the buffer there.
  std::vector<Move> trail_;
  int32_t unplaced_;
  Range changed_;
};

}  // namespace holdall::packing
