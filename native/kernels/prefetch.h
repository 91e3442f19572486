// Asks for memory ahead of its use. The hardware cannot foresee a walk down the columns of a matrix, and a core has
// few misses in flight, so the requests are spread thinly over the arithmetic that comes before.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/simd.h"

namespace holdall::HOLDALL_ISA {

constexpr int kLineBytes = 64;
constexpr int kSpanBytes = 4 * kLineBytes;

// A span is named by a number, because it may reach past its array, which a prefetch may and a pointer may not.
using Span = uintptr_t;

// A buffer is often written where another core has just read. A line that is fetched for reading stays shared, and the
// store then waits for that core to give it up, which is slow if the two have no cache in common.
enum class Use { read, write };

template <int Bytes = kSpanBytes>
HOLDALL_INLINE void prefetch(Span span, Use use = Use::read) {
  HOLDALL_UNROLL
  for (int offset = 0; offset < Bytes; offset += kLineBytes) {
    const void* line = reinterpret_cast<const void*>(span + offset);
    use == Use::write ? __builtin_prefetch(line, 1, 2) : __builtin_prefetch(line, 0, 2);
  }
}

// `runs` runs of bytes.
struct Region {
  const void* start = nullptr;
  int64_t runs = 0;
  int64_t run_bytes = 0;
  int64_t stride_bytes = 0;
};

// Walks over the spans of a region.
class Prefetcher {
 public:
  Prefetcher() = default;

  // A run that starts inside a line usually shares it with a region fetched earlier, so spans start at the next line.
  explicit Prefetcher(Region region)
      : run_(reinterpret_cast<Span>(region.start) + kLineBytes - 1),
        run_bytes_(region.run_bytes),
        stride_bytes_(region.stride_bytes) {
    if (stride_bytes_ == run_bytes_) run_bytes_ *= std::exchange(region.runs, 1);
    left_ = std::max<int64_t>(region.runs * ceil_div(run_bytes_, kSpanBytes), 0);
  }

  int64_t left() const { return left_; }

  // Splits off the first `count` spans.
  Prefetcher take(int64_t count) {
    Prefetcher front = *this;
    front.left_ = std::clamp<int64_t>(count, 0, left_);
    if (front.left_ == 0) return front;
    const int64_t per_run = ceil_div(run_bytes_, kSpanBytes), passed = offset_ / kSpanBytes + front.left_;
    run_ += passed / per_run * stride_bytes_;
    offset_ = passed % per_run * kSpanBytes;
    left_ -= front.left_;
    return front;
  }

  template <class Visit>
  HOLDALL_INLINE void advance(int64_t count, Visit visit) {
    count = std::min(count, left_);
    left_ -= count;
    Span run = run_;
    int64_t offset = offset_;
    for (; count > 0; --count) {
      visit(run + offset);
      if ((offset += kSpanBytes) >= run_bytes_) {
        offset = 0;
        run += stride_bytes_;
      }
    }
    run_ = run;
    offset_ = offset;
  }

  HOLDALL_INLINE void fetch(int64_t count) {
    advance(count, [](Span span) __attribute__((always_inline)) { prefetch(span); });
  }

 private:
  Span run_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t offset_ = 0;
  int64_t left_ = 0;
};

// The spans that one band of a product fetches while it works.
struct SpanList {
  static constexpr int kCapacity = 256;

  int count = 0;
  int written = 0;  // So many at the front are for writing.
  Span spans[kCapacity];

  void clear() { count = written = 0; }

  void add(const void* start, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes && count < kCapacity; offset += kSpanBytes) {
      spans[count++] = reinterpret_cast<Span>(start) + offset;
    }
  }

  HOLDALL_INLINE void add(Prefetcher& from, int64_t wanted) {
    Span* end = spans + count;
    from.advance(std::min<int64_t>(wanted, kCapacity - count), [&](Span span) { *end++ = span; });
    count = static_cast<int>(end - spans);
  }
};

}  // namespace holdall::HOLDALL_ISA
