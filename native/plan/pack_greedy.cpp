#include "plan/pack_greedy.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace holdall::packing {
namespace {

struct Extent {
  int64_t low, high;
};

// Sorted, and merged wherever they touch, so that a solid stack of buffers is passed in one step.
using Extents = std::vector<Extent>;

void add(Extents& extents, Extent added) {
  if (extents.empty() || extents.back().high < added.low) return extents.push_back(added);
  const auto first = std::ranges::lower_bound(extents, added.low, {}, &Extent::high);
  auto last = first;
  for (; last != extents.end() && last->low <= added.high; ++last) {
    added = {std::min(added.low, last->low), std::max(added.high, last->high)};
  }
  if (first == last) {
    extents.insert(first, added);
  } else {
    *first = added;
    extents.erase(first + 1, last);
  }
}

// The addresses in use, in a segment tree over sections. Node 1 is the root.
class Occupancy {
 public:
  explicit Occupancy(int32_t sections) : leaves_(std::bit_ceil(size_t(sections))), nodes_(2 * leaves_) {}

  void clear() {
    for (Node& node : nodes_) node.throughout.clear(), node.anywhere.clear();
  }

  // At `given`, or in the lowest gap if that is negative.
  int64_t place(const Buffer& buffer, StepClock& clock, int64_t given = -1) {
    inside_.clear();
    crossing_.clear();
    cursors_.clear();
    collect(1, 0, leaves_, buffer);
    for (const Node* node : inside_) watch(node->anywhere);
    for (const Node* node : crossing_) watch(node->throughout);
    const int64_t offset = given >= 0 ? given : lowest_gap(buffer.bytes, clock);
    const Extent extent{offset, offset + buffer.bytes};
    for (Node* node : inside_) {
      if (node < nodes_.data() + leaves_) add(node->throughout, extent);  // A leaf is never crossed.
      add(node->anywhere, extent);
    }
    for (Node* node : crossing_) add(node->anywhere, extent);
    clock.advance(kStepsPerAdd * int64_t(2 * inside_.size() + crossing_.size()));
    return offset;
  }

 private:
  static constexpr int64_t kStepsPerAdd = 16;

  struct Node {
    Extents throughout;  // Buffers that cover this node but not its parent.
    Extents anywhere;    // Those, and the buffers of every node below.
  };

  struct Cursor {
    const Extent *next, *end;
  };

  void collect(size_t node, size_t begin, size_t end, const Buffer& buffer) {
    if (size_t(buffer.begin) <= begin && end <= size_t(buffer.end)) return inside_.push_back(&nodes_[node]);
    crossing_.push_back(&nodes_[node]);
    const size_t middle = (begin + end) / 2;
    if (size_t(buffer.begin) < middle) collect(2 * node, begin, middle, buffer);
    if (size_t(buffer.end) > middle) collect(2 * node + 1, middle, end, buffer);
  }

  void watch(const Extents& extents) {
    if (!extents.empty()) cursors_.push_back({extents.data(), extents.data() + extents.size()});
  }

  int64_t lowest_gap(int64_t bytes, StepClock& clock) {
    int64_t offset = 0, steps = 0;
    for (int64_t before = -1; before != offset;) {
      before = offset;
      for (auto& [next, end] : cursors_) {
        for (; next != end && next->low < offset + bytes; ++next, ++steps) offset = std::max(offset, next->high);
      }
      steps += int64_t(cursors_.size());
    }
    clock.advance(2 * steps);
    return offset;
  }

  size_t leaves_;
  std::vector<Node> nodes_;
  std::vector<Node*> inside_, crossing_;
  std::vector<Cursor> cursors_;
};

using Priority = std::pair<double, double>;

Priority by_size(const Buffer& buffer) { return {buffer.bytes, buffer.end - buffer.begin}; }
Priority by_lifetime(const Buffer& buffer) { return {buffer.end - buffer.begin, buffer.bytes}; }
Priority by_area(const Buffer& buffer) { return {double(buffer.bytes) * (buffer.end - buffer.begin), buffer.bytes}; }

std::vector<int32_t> highest_first(const Problem& problem, Priority (*priority_of)(const Buffer&)) {
  std::vector<Priority> priorities(problem.buffers.size());
  std::ranges::transform(problem.buffers, priorities.begin(), priority_of);
  std::vector<int32_t> order(priorities.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return priorities[a] > priorities[b]; });
  return order;
}

}  // namespace

Layout pack_greedily(const Problem& problem, int64_t goal, StepClock& clock) {
  Occupancy occupancy(problem.sections());
  Layout best;
  for (const auto priority_of : {by_size, by_lifetime, by_area}) {
    const int64_t to_beat = best.offsets.empty() ? std::numeric_limits<int64_t>::max() : best.height - 1;
    Layout layout{std::vector<int64_t>(problem.buffers.size())};
    occupancy.clear();
    for (const int32_t index : highest_first(problem, priority_of)) {
      layout.offsets[index] = occupancy.place(problem.buffers[index], clock);
      layout.height = std::max(layout.height, layout.offsets[index] + problem.buffers[index].bytes);
      if (layout.height > to_beat) break;
    }
    if (layout.height <= to_beat) best = std::move(layout);
    if (best.height <= goal) break;
  }
  return best;
}

Layout fill_in(const Problem& problem, std::vector<int64_t> offsets, StepClock& clock) {
  Occupancy occupancy(problem.sections());
  std::vector<int32_t> order = highest_first(problem, by_size);
  std::stable_partition(order.begin(), order.end(), [&](int32_t index) { return offsets[index] >= 0; });
  int64_t height = 0;
  for (const int32_t index : order) {
    offsets[index] = occupancy.place(problem.buffers[index], clock, offsets[index]);
    height = std::max(height, offsets[index] + problem.buffers[index].bytes);
  }
  return {std::move(offsets), height};
}

}  // namespace holdall::packing
