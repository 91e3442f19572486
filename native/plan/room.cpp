#include "plan/room.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

namespace holdall {
namespace {

constexpr int64_t kLargest = int64_t{1} << 60;  // Two such can be added.

void require(bool condition) {
  if (!condition) throw std::invalid_argument("a position, a size or a length is out of range");
}

bool is_size(int64_t bytes) { return 0 <= bytes && bytes <= kLargest; }

bool is_range(int64_t lower, int64_t upper, size_t length) {
  return 0 <= lower && lower <= upper && upper <= int64_t(length);
}

}  // namespace

void grant(std::span<int64_t> live, int64_t room, std::span<const Claim> claims, std::span<const Request> requests,
           std::span<int64_t> held, std::span<int64_t> granted) {
  require(held.size() == claims.size() && granted.size() == requests.size() && is_size(room));
  for (const Claim& claim : claims) require(is_range(claim.lower, claim.upper, live.size()) && is_size(claim.bytes));
  int64_t everywhere_bytes = 0;
  for (size_t index = 0; index < requests.size(); ++index) {
    const auto [begin, end, more_bytes] = requests[index];
    require(is_range(begin, end, claims.size()) && is_size(more_bytes) && is_size(everywhere_bytes));
    bool fits = true;
    for (int64_t each = begin; each < end && fits; ++each) {
      const int64_t most = room - everywhere_bytes - more_bytes - claims[each].bytes;
      const auto is_full = [most](int64_t bytes) { return bytes > most; };
      fits = held[each] || std::none_of(live.begin() + claims[each].lower, live.begin() + claims[each].upper, is_full);
    }
    if (!(granted[index] = fits)) continue;
    everywhere_bytes += more_bytes;
    for (int64_t each = begin; each < end; ++each) {
      if (held[each]) continue;
      held[each] = true;
      const auto [lower, upper, bytes] = claims[each];
      for (int64_t position = lower; position < upper; ++position) live[position] += bytes;
    }
  }
  for (int64_t& bytes : live) bytes += everywhere_bytes;
}

void stretch(std::span<int64_t> live, int64_t room, std::span<Wish> wishes) {
  for (auto& [from, to, bytes] : wishes) {
    require(is_range(std::min(from, to), std::max(from, to), live.size()) && is_size(bytes) && is_size(room));
    for (; from < to && live[from] <= room - bytes; ++from) live[from] += bytes;
    for (; from > to && live[from - 1] <= room - bytes; --from) live[from - 1] += bytes;
  }
}

void next_tenants(std::span<const Tenancy> all, std::span<const Tenancy> asked, int64_t never, std::span<int64_t> times) {
  require(times.size() == asked.size());
  std::vector<Tenancy> sorted(all.begin(), all.end());
  std::ranges::sort(sorted, {}, &Tenancy::lower);
  std::ranges::transform(asked, times.begin(), [&](const Tenancy& own) {
    const auto shares = [&](const Tenancy& other) { return other.offset < own.end && other.end > own.offset; };
    const auto next = std::find_if(std::ranges::lower_bound(sorted, own.upper, {}, &Tenancy::lower), sorted.end(), shares);
    return next == sorted.end() ? never : next->lower;
  });
}

}  // namespace holdall
