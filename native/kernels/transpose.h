// Reads a matrix whose columns are dense, a vector of one row at a time.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/prefetch.h"

namespace holdall::HOLDALL_ISA {

// Shuffles are cheapest inside a cell of 16 bytes.
template <class T>
constexpr int kCellLanes = 16 / sizeof(T);

// Lane i of the result is lane pick(i) of a and b joined.
template <class T, class Pick>
HOLDALL_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, Pick) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick{}(Lane)...);
#else
    return __builtin_shuffle(a, b, Vec<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>{Pick{}(Lane)...});
#endif
  }
  (std::make_integer_sequence<int, kLanes<T>>{});
}

// Transposes the arrangement of cells, by swapping the off-diagonal runs in every 2 x 2 arrangement of runs.
template <class T, int Run = kLanes<T> / 2>
HOLDALL_INLINE void transpose_cells(Vec<T> (&square)[kLanes<T>]) {
  if constexpr (Run >= kCellLanes<T>) {
    HOLDALL_UNROLL
    for (int line = 0; line < kLanes<T>; ++line) {
      if (line & Run) continue;
      const Vec<T> a = square[line], b = square[line | Run];
      square[line] = shuffle<T>(a, b, [](int lane) { return lane & Run ? kLanes<T> + lane - Run : lane; });
      square[line | Run] = shuffle<T>(a, b, [](int lane) { return lane & Run ? kLanes<T> + lane : lane + Run; });
    }
    transpose_cells<T, Run / 2>(square);
  }
}

// Interleaves one half of each cell of a and b.
template <class T, int Half>
HOLDALL_INLINE Vec<T> zip(Vec<T> a, Vec<T> b) {
  return shuffle<T>(a, b, [](int lane) {
    const int inside = lane % kCellLanes<T>;
    return lane - inside + (Half * kCellLanes<T> + inside) / 2 + lane % 2 * kLanes<T>;
  });
}

template <class T>
HOLDALL_INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  transpose_cells<T>(square);
  HOLDALL_UNROLL
  for (int top = 0; top < kLanes<T>; top += kCellLanes<T>) {
    Vec<T>* const lines = square + top;
    if constexpr (kCellLanes<T> == 2) {
      lines[1] = zip<T, 1>(std::exchange(lines[0], zip<T, 0>(lines[0], lines[1])), lines[1]);
    } else {
      const Vec<T> even_low = zip<T, 0>(lines[0], lines[2]), even_high = zip<T, 1>(lines[0], lines[2]);
      const Vec<T> odd_low = zip<T, 0>(lines[1], lines[3]), odd_high = zip<T, 1>(lines[1], lines[3]);
      lines[0] = zip<T, 0>(even_low, odd_low);
      lines[1] = zip<T, 1>(even_low, odd_low);
      lines[2] = zip<T, 0>(even_high, odd_high);
      lines[3] = zip<T, 1>(even_high, odd_high);
    }
  }
}

// Follows a few source columns to their ends before starting on others, which suits the hardware prefetcher.
template <class T, class Put>
HOLDALL_INLINE void for_each_transposed(const T* from, int64_t column_stride, int64_t rows, int64_t columns,
                                        Prefetcher* ahead, Put put) {
  constexpr int lanes = kLanes<T>;
  for (int64_t column = 0; column < columns; column += lanes) {
    const int64_t width = std::min<int64_t>(lanes, columns - column);
    const T* corner = from + column * column_stride;
    int64_t row = 0;
    for (; width == lanes && row + lanes <= rows; row += lanes) {
      if (ahead != nullptr) ahead->fetch(ceil_div(lanes * kVectorBytes, kSpanBytes));
      Vec<T> square[lanes];
      HOLDALL_UNROLL
      for (int line = 0; line < lanes; ++line) square[line] = load(corner + line * column_stride + row);
      transpose<T>(square);
      HOLDALL_UNROLL
      for (int line = 0; line < lanes; ++line) put(row + line, column, square[line]);
    }
    for (; row < rows; row += lanes) {
      const int64_t height = std::min<int64_t>(lanes, rows - row);
      Vec<T> square[lanes];
      HOLDALL_UNROLL
      for (int line = 0; line < lanes; ++line) {
        square[line] = line < width ? load_some(corner + line * column_stride + row, height) : Vec<T>{};
      }
      transpose<T>(square);
      HOLDALL_UNROLL
      for (int line = 0; line < lanes; ++line) {
        if (line < height) put(row + line, column, square[line]);
      }
    }
  }
}

}  // namespace holdall::HOLDALL_ISA
