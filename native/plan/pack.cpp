#include "plan/pack.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "plan/pack_goals.h"
#include "plan/pack_greedy.h"

namespace holdall {
namespace {

using namespace packing;
using Column = std::span<const int64_t>;

constexpr int64_t kDustRatio = 400;  // A buffer is dust if this many of it would not fill the arena.

void check(Column lower, Column upper, Column sizes) {
  if (lower.size() != sizes.size() || upper.size() != sizes.size()) {
    throw std::invalid_argument("lower, upper and sizes must have the same length");
  }
  if (sizes.size() > size_t(std::numeric_limits<int32_t>::max())) throw std::invalid_argument("too many buffers");
  int64_t total_bytes = 0;
  for (size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index] < 0) throw std::invalid_argument("buffer " + std::to_string(index) + " has a negative size");
    if (upper[index] < lower[index]) {
      throw std::invalid_argument("buffer " + std::to_string(index) + " ends before it starts");
    }
    if (__builtin_add_overflow(total_bytes, sizes[index], &total_bytes)) {
      throw std::invalid_argument("the sizes add up to more than a signed 64-bit integer holds");
    }
  }
}

// `rows` are in order of `lower`. A section closes at the first end that follows a start: the live set at any other
// time is a subset of some section's, and so constrains nothing more.
Problem cut_into_sections(Column lower, Column upper, Column sizes, const std::vector<int32_t>& rows) {
  std::vector<int32_t> by_end(rows.size());
  std::iota(by_end.begin(), by_end.end(), 0);
  std::ranges::sort(by_end, {}, [&](int32_t index) { return upper[rows[index]]; });
  Problem problem;
  problem.buffers.reserve(rows.size());
  int64_t live_bytes = 0;
  for (const int32_t ending : by_end) {
    const size_t started_before = problem.buffers.size();
    for (size_t next = started_before; next < rows.size() && lower[rows[next]] < upper[rows[ending]]; ++next) {
      problem.buffers.push_back({problem.sections(), 0, sizes[rows[next]]});
      live_bytes += sizes[rows[next]];
    }
    if (problem.buffers.size() > started_before) problem.live_bytes.push_back(live_bytes);
    problem.max_live_bytes = std::max(problem.max_live_bytes, live_bytes);
    problem.buffers[ending].end = problem.sections();
    live_bytes -= problem.buffers[ending].bytes;
  }
  return problem;
}

// Dust multiplies the search's choices and hardly bears on its result, so this leaves it out and fits it in afterwards.
std::optional<Layout> pack_dust_last(const Problem& problem, int64_t goal, int64_t effort, StepClock& clock) {
  std::vector<int64_t> lower, upper, sizes;
  std::vector<int32_t> rows;
  for (const Buffer& buffer : problem.buffers) {
    if (buffer.bytes >= problem.max_live_bytes / kDustRatio) rows.push_back(int32_t(sizes.size()));
    lower.push_back(buffer.begin);
    upper.push_back(buffer.end);
    sizes.push_back(buffer.bytes);
  }
  if (rows.empty() || rows.size() * 8 > sizes.size() * 7) return std::nullopt;
  const Problem large = cut_into_sections(lower, upper, sizes, rows);
  Layout layout = pack_greedily(large, goal, clock);
  if (layout.height > goal) layout = improve(large, std::move(layout), goal, effort, clock);
  std::vector<int64_t> offsets(sizes.size(), -1);
  for (size_t index = 0; index < rows.size(); ++index) offsets[rows[index]] = layout.offsets[index];
  return fill_in(problem, std::move(offsets), clock);
}

}  // namespace

Packing pack(Column lower, Column upper, Column sizes, std::optional<int64_t> capacity, int64_t effort,
             const std::function<void()>& poll) {
  check(lower, upper, sizes);
  // A buffer with no bytes or no lifetime meets no other, and stays at offset 0.
  std::vector<int32_t> rows;
  for (size_t row = 0; row < sizes.size(); ++row) {
    if (sizes[row] > 0 && lower[row] < upper[row]) rows.push_back(int32_t(row));
  }
  std::ranges::stable_sort(rows, {}, [&](int32_t row) { return lower[row]; });
  const Problem problem = cut_into_sections(lower, upper, sizes, rows);

  StepClock clock(poll);
  Layout layout = pack_greedily(problem, problem.max_live_bytes, clock);
  const int64_t goal = std::max(capacity.value_or(0), problem.max_live_bytes);
  if (effort > 0 && layout.height > goal) {
    std::optional<Layout> rough = pack_dust_last(problem, goal, effort / 3, clock);
    if (rough && rough->height < layout.height) layout = std::move(*rough);
    if (layout.height > goal) {
      layout = improve(problem, std::move(layout), goal, effort - effort / 3 * bool(rough), clock);
    }
  }

  Packing packing{std::vector<int64_t>(sizes.size()), layout.height, problem.max_live_bytes};
  for (size_t index = 0; index < rows.size(); ++index) packing.offsets[rows[index]] = layout.offsets[index];
  for (const int64_t bytes : sizes) packing.arena_bytes = std::max(packing.arena_bytes, bytes);
  return packing;
}

}  // namespace holdall
