// Offsets in one arena for buffers whose lifetimes are known.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace holdall {

struct Packing {
  std::vector<int64_t> offsets;
  int64_t arena_bytes = 0;
  int64_t max_live_bytes = 0;  // No arena can be smaller.
};

// Buffer i lives over [lower[i], upper[i]). If greedy misses `capacity` (without one, the most bytes live at once), a
// search spends about `effort` steps on it. The result is the smallest arena found, which may exceed `capacity`.
// `poll` is called often and may throw to abandon the work. Bad input throws std::invalid_argument.
Packing pack(std::span<const int64_t> lower, std::span<const int64_t> upper, std::span<const int64_t> sizes,
             std::optional<int64_t> capacity, int64_t effort, const std::function<void()>& poll);

}  // namespace holdall
