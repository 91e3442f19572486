#include "plan/pack_goals.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "plan/pack_greedy.h"
#include "plan/pack_search.h"

namespace holdall::packing {
namespace {

// Buffers that are packed apart from the rest, above `base`, so that a restart in one group does not undo another.
struct Group {
  std::vector<int32_t> members;
  int64_t base = 0;
  Problem problem = {};
  Layout layout = {};
};

Problem problem_of(const std::vector<Buffer>& buffers, const std::vector<int32_t>& members) {
  Problem problem;
  const int32_t first_section = buffers[members.front()].begin;
  for (const int32_t index : members) {
    const Buffer buffer{buffers[index].begin - first_section, buffers[index].end - first_section, buffers[index].bytes};
    problem.buffers.push_back(buffer);
    if (buffer.end >= problem.sections()) problem.live_bytes.resize(buffer.end + 1);
    problem.live_bytes[buffer.begin] += buffer.bytes;
    problem.live_bytes[buffer.end] -= buffer.bytes;
  }
  problem.live_bytes.pop_back();
  std::partial_sum(problem.live_bytes.begin(), problem.live_bytes.end(), problem.live_bytes.begin());
  problem.max_live_bytes = std::ranges::max(problem.live_bytes);
  return problem;
}

class Groups {
 public:
  // A buffer that outlives all that it meets loses nothing by lying beneath them, and what remains may fall apart.
  // Deep nests make that quadratic, so it stops at `deadline`.
  Groups(const Problem& problem, int64_t deadline, StepClock& clock) : buffers_(problem.buffers), clock_(clock) {
    settled_.offsets.resize(buffers_.size());
    std::vector<Group> pending(1);
    pending[0].members.resize(buffers_.size());
    std::iota(pending[0].members.begin(), pending[0].members.end(), 0);
    while (!pending.empty()) {
      const Group whole = std::move(pending.back());
      pending.pop_back();
      clock_.advance(4 * std::ssize(whole.members));
      for (auto next = whole.members.begin(); next != whole.members.end();) {
        const auto first = next;
        int32_t end = buffers_[*first].end;
        for (; next != whole.members.end() && buffers_[*next].begin < end; ++next) {
          end = std::max(end, buffers_[*next].end);
        }
        Group part{{first, next}, whole.base};
        (clock_.now() < deadline && settle_longest(part, end) ? pending : groups_).push_back(std::move(part));
      }
    }
    for (Group& group : groups_) {
      group.problem = problem_of(buffers_, group.members);
      group.layout = pack_greedily(group.problem, problem.max_live_bytes - group.base, clock_);
    }
  }

  // Groups that get there keep their new layouts even if another does not.
  bool lower_to(int64_t goal, int64_t deadline) {
    for (Group& group : groups_) {
      if (group.base + group.layout.height <= goal) continue;
      std::optional<Layout> found = search(group.problem, goal - group.base, deadline, clock_);
      if (!found) return false;
      group.layout = std::move(*found);
    }
    return true;
  }

  int64_t height() const {
    int64_t height = settled_.height;
    for (const Group& group : groups_) height = std::max(height, group.base + group.layout.height);
    return height;
  }

  Layout layout() const {
    Layout layout{settled_.offsets, height()};
    for (const Group& group : groups_) {
      for (size_t index = 0; index < group.members.size(); ++index) {
        layout.offsets[group.members[index]] = group.base + group.layout.offsets[index];
      }
    }
    return layout;
  }

 private:
  // Moves the buffers that last as long as the whole group into its base. Returns whether there were any.
  bool settle_longest(Group& group, int32_t end) {
    const int32_t begin = buffers_[group.members.front()].begin;
    const auto is_longest = [&](int32_t index) { return buffers_[index].begin == begin && buffers_[index].end == end; };
    for (const int32_t index : group.members) {
      if (!is_longest(index)) continue;
      settled_.offsets[index] = group.base;
      group.base += buffers_[index].bytes;
    }
    settled_.height = std::max(settled_.height, group.base);
    return std::erase_if(group.members, is_longest) > 0;
  }

  const std::vector<Buffer>& buffers_;
  StepClock& clock_;
  Layout settled_;
  std::vector<Group> groups_;
};

}  // namespace

Layout improve(const Problem& problem, Layout known, int64_t goal, int64_t effort, StepClock& clock) {
  const int64_t deadline = clock.now() + std::min(effort, std::numeric_limits<int64_t>::max() / 2);
  const auto steps_left = [&] { return deadline - clock.now(); };
  // Every height is a sum of sizes, so goals are counted in their common divisor.
  int64_t unit = 0;
  for (const Buffer& buffer : problem.buffers) unit = std::gcd(unit, buffer.bytes);

  Groups groups(problem, clock.now() + steps_left() / 8, clock);
  // A tight goal prunes best, so the search starts there rather than stepping down from what is known.
  int64_t missed = goal / unit;
  if (!groups.lower_to(missed * unit, clock.now() + steps_left() / 5 * 2)) {
    for (int64_t stride = missed / 128 + 1; steps_left() > effort / 64;) {
      const int64_t gap = std::min(known.height, groups.height()) / unit - missed;
      if (gap <= 1) break;
      stride = std::min(stride, gap / 2);
      if (groups.lower_to((missed + stride) * unit, clock.now() + steps_left() / 3 * 2)) continue;
      missed += stride;
      stride *= 2;
    }
  }
  return groups.height() < known.height ? groups.layout() : std::move(known);
}

}  // namespace holdall::packing
