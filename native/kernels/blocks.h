// Arithmetic on one block of at most kSumBlock terms, and access to a strided line of numbers block by block.
#pragma once

#include <limits>

#include "kernels/copy.h"
#include "kernels/dtypes.h"
#include "kernels/vector_math.h"

namespace holdall::HOLDALL_ISA {

// Ways to combine two numbers or two vectors.
struct Sum {
  template <class T>
  static constexpr T identity = 0;
  template <class V>
  HOLDALL_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  static constexpr T identity = std::is_integral_v<T> ? std::numeric_limits<T>::min()
                                                      : T(-std::numeric_limits<T>::infinity());
  template <class V>
  HOLDALL_INLINE V operator()(V a, V b) const {
    return maximum(a, b);
  }
};

struct Min {
  template <class T>
  static constexpr T identity = std::is_integral_v<T> ? std::numeric_limits<T>::max()
                                                      : std::numeric_limits<T>::infinity();
  template <class V>
  HOLDALL_INLINE V operator()(V a, V b) const {
    return minimum(a, b);
  }
};

// Cheaper than Max, for callers that meet any NaN again later. It passes over a NaN in `b`.
struct MaxOfNumbers : Max {
  template <class V>
  HOLDALL_INLINE V operator()(V a, V b) const {
    return b > a ? b : a;
  }
};

// Combines `count` terms in an order that depends on nothing else. terms(at, lanes) gives those from `at` on, with
// the identity beyond the first `lanes`.
template <class T, class Combine, class Terms>
HOLDALL_INLINE T fold_terms(int64_t count, Combine combine, const Terms& terms) {
  constexpr int64_t kStep = kLanes<T>;
  Vec<T> even = splat(Combine::template identity<T>), odd = even;
  int64_t at = 0;
  for (; at + 2 * kStep <= count; at += 2 * kStep) {
    even = combine(even, terms(at, kStep));
    odd = combine(odd, terms(at + kStep, kStep));
  }
  for (; at < count; at += kStep) even = combine(even, terms(at, std::min(kStep, count - at)));
  return fold_lanes<T>(combine(even, odd), combine);
}

template <class T, class Combine>
HOLDALL_INLINE T fold_block(const T* terms, int64_t count, Combine combine) {
  return fold_terms<T>(count, combine, [terms](int64_t at, int64_t lanes) {
    return load_up_to(terms + at, lanes, Combine::template identity<T>);
  });
}

// The last axis of an operand at one position of the others. A line whose elements are not adjacent goes through a
// buffer, so the arithmetic sees dense blocks and cannot depend on the stride.
template <class T>
class Line {
 public:
  Line(const Operand& array, int64_t offset)
      : data_(array.data + offset), stride_(array.strides[array.rank - 1] * kItem) {}

  HOLDALL_INLINE const T* block(int64_t start, int64_t count) {
    if (stride_ != kItem) copy_tile(buffer_tile(), tile(start), 1, count, kItem);
    return place(start);
  }

  // Where to write the block from `start`, before calling commit.
  HOLDALL_INLINE T* place(int64_t start) { return stride_ == kItem ? typed<T>(data_) + start : buffer_; }

  HOLDALL_INLINE void commit(int64_t start, int64_t count) {
    if (stride_ != kItem) copy_tile(tile(start), buffer_tile(), 1, count, kItem);
  }

  T operator[](int64_t index) const { return read(typed<T>(data_ + index * stride_)); }

 private:
  static constexpr int64_t kItem = sizeof(T);
  TileAt tile(int64_t start) const { return {data_ + start * stride_, 0, stride_}; }
  TileAt buffer_tile() { return {reinterpret_cast<std::byte*>(buffer_), 0, kItem}; }

  std::byte* const data_;
  const int64_t stride_;
  T buffer_[kSumBlock];
};

// Calls body(start, count) for each block of a line, in order.
template <class Body>
HOLDALL_INLINE void for_blocks(int64_t length, const Body& body) {
  for (int64_t start = 0; start < length; start += kSumBlock) body(start, std::min(kSumBlock, length - start));
}

inline int64_t line_length(const Operand& array) { return array.shape[array.rank - 1]; }

// x, or y as a copy of it if x's lines are strided. Walking those one at a time would fetch all of x for each.
inline const Operand& with_dense_lines(Team& team, const Operand& x, const Operand& y) {
  if (x.strides[x.rank - 1] == 1 || line_length(x) < 2) return x;
  copy_operand(team, y, x);
  return y;
}

}  // namespace holdall::HOLDALL_ISA
