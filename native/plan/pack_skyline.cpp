#include "plan/pack_skyline.h"

#include <numeric>

namespace holdall::packing {

Skyline::Skyline(const Problem& problem, int64_t capacity, StepClock& clock)
    : buffers_(problem.buffers),
      clock_(clock),
      floors_(problem.sections()),
      slack_(problem.sections()),
      crossing_(problem.sections() + 1),
      first_buffer_(problem.sections() + 1),
      offsets_(buffers_.size(), kNowhere),
      banned_offsets_(buffers_.size(), kNowhere),
      unplaced_(int32_t(buffers_.size())),
      changed_{0, problem.sections()} {
  std::ranges::transform(problem.live_bytes, slack_.begin(), [&](int64_t live) { return capacity - live; });
  for (const Buffer& buffer : buffers_) {
    ++crossing_[buffer.begin + 1];
    --crossing_[buffer.end];
    ++first_buffer_[buffer.begin + 1];
  }
  std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
  std::partial_sum(first_buffer_.begin(), first_buffer_.end(), first_buffer_.begin());
}

Layout Skyline::layout() const {
  Layout layout{offsets_};
  for (size_t index = 0; index < buffers_.size(); ++index) {
    layout.height = std::max(layout.height, offsets_[index] + buffers_[index].bytes);
  }
  return layout;
}

void Skyline::place(int32_t index) {
  const Buffer& buffer = buffers_[index];
  const int64_t offset = offsets_[index] = floors_[buffer.begin];
  stack(buffer, 1);
  record({Move::Kind::place, index, lifetime(buffer), lifetime(buffer), offset});
  // Two stacked buffers with one lifetime can swap, so a ban passes from beneath this buffer to above it.
  const Range others = starting_in({buffer.begin, buffer.begin + 1});
  clock_.advance(others.width());
  for (int32_t other = others.begin; other < others.end; ++other) {
    if (!is_placed(other) && is_banned(other, offset) && buffers_[other].end == buffer.end) {
      ban(other, offset + buffer.bytes, lifetime(buffer));
    }
  }
}

void Skyline::fill(Range valley) {
  const int64_t wall = std::min(left_wall(valley), right_wall(valley));
  record({Move::Kind::fill, -1, valley, with_walls(valley), floors_[valley.begin]});
  set_floor(valley, wall);
  // A buffer resting on nothing but waste could sink to the offset that it is banned from.
  clock_.advance(starting_in(valley).width());
  for (auto [index, end] = starting_in(valley); index < end; ++index) {
    if (!is_placed(index) && buffers_[index].end <= valley.end) ban(index, wall, with_walls(valley));
  }
}

bool Skyline::backtrack(Range conflict) {
  while (!trail_.empty()) {
    const Move move = undo();
    // The conflict stands without this move, so its alternatives would fail too.
    if (!move.touched.meets(conflict)) continue;
    conflict = conflict.hull(move.reason);
    if (move.kind != Move::Kind::place) continue;
    const Buffer& refuted = buffers_[move.buffer];
    for (auto [twin, end] = starting_in({refuted.begin, refuted.begin + 1}); twin < end; ++twin) {
      if (!is_placed(twin) && buffers_[twin] == refuted) ban(twin, move.before, conflict);
    }
    return true;
  }
  return false;
}

void Skyline::clear() {
  while (!trail_.empty()) undo();
  touch({0, int32_t(floors_.size())});
}

void Skyline::ban(int32_t index, int64_t offset, Range reason) {
  record({Move::Kind::ban, index, lifetime(buffers_[index]), reason, std::exchange(banned_offsets_[index], offset)});
}

// The fields are copied so that the compiler knows the stores leave them alone, and vectorises them.
void Skyline::stack(const Buffer& buffer, int32_t count) {
  const auto [begin, end, bytes] = buffer;
  for (int32_t section = begin; section < end; ++section) floors_[section] += count * bytes;
  for (int32_t section = begin + 1; section < end; ++section) crossing_[section] -= count;
  unplaced_ -= count;
}

void Skyline::set_floor(Range range, int64_t floor) {
  const int64_t wasted = floor - floors_[range.begin];
  for (int32_t section = range.begin; section < range.end; ++section) {
    floors_[section] = floor;
    slack_[section] -= wasted;
  }
}

void Skyline::record(const Move& move) {
  trail_.push_back(move);
  touch(move.touched);
}

void Skyline::touch(Range range) {
  changed_ = changed_.hull(range);
  clock_.advance(24 + range.width() / 2);
}

Skyline::Move Skyline::undo() {
  const Move move = trail_.back();
  trail_.pop_back();
  touch(move.touched);
  switch (move.kind) {
    case Move::Kind::place:
      stack(buffers_[move.buffer], -1);
      offsets_[move.buffer] = kNowhere;
      break;
    case Move::Kind::ban: banned_offsets_[move.buffer] = move.before; break;
    case Move::Kind::fill: set_floor(move.touched, move.before); break;
  }
  return move;
}

}  // namespace holdall::packing
