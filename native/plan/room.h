// The loops over a plan's positions that the planner runs for every candidate. It decides what is asked, and in what order.
#pragma once

#include <cstdint>
#include <span>

namespace holdall {

// Bytes that would be held at the positions [lower, upper).
struct Claim {
  int64_t lower, upper, bytes;
};

// The claims [begin, end), to be granted all or none, with some bytes more at every position.
struct Request {
  int64_t begin, end, everywhere_bytes;
};

// Bytes that are held up to the boundary `from`, and would like to be held up to `to`, which may lie on either side.
struct Wish {
  int64_t from, to, bytes;
};

struct Tenancy {
  int64_t lower, upper, offset, end;
};

// Grants in turn each request that keeps `live` within `room`, and adds it there. `held` marks the granted claims.
void grant(std::span<int64_t> live, int64_t room, std::span<const Claim> claims, std::span<const Request> requests,
           std::span<int64_t> held, std::span<int64_t> granted);

// Moves each wish's `from` in turn towards its `to`, as far as keeps `live` within `room`, and adds it there.
void stretch(std::span<int64_t> live, int64_t room, std::span<Wish> wishes);

// For each of the `asked` tenancies, the earliest time after it at which another takes any of its bytes, or `never`.
void next_tenants(std::span<const Tenancy> all, std::span<const Tenancy> asked, int64_t never, std::span<int64_t> times);

}  // namespace holdall
