#include "kernels/matrix_copy.h"

#include <algorithm>
#include <utility>

namespace holdall::HOLDALL_ISA {
namespace {

// Swaps the two off-diagonal runs in every 2 x 2 arrangement of runs that are `Run` lanes long.
template <class T, int Run, int... Lane>
HOLDALL_INLINE void swap_runs(Vec<T>& upper, Vec<T>& lower, std::integer_sequence<int, Lane...>) {
  const Vec<T> a = upper, b = lower;
#if defined(__clang__)
  upper = __builtin_shufflevector(a, b, (Lane & Run ? kLanes<T> + Lane - Run : Lane)...);
  lower = __builtin_shufflevector(a, b, (Lane & Run ? kLanes<T> + Lane : Lane + Run)...);
#else
  using Picks = Vec<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;
  upper = __builtin_shuffle(a, b, Picks{(Lane & Run ? kLanes<T> + Lane - Run : Lane)...});
  lower = __builtin_shuffle(a, b, Picks{(Lane & Run ? kLanes<T> + Lane : Lane + Run)...});
#endif
}

template <class T, int Run = kLanes<T> / 2>
HOLDALL_INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  HOLDALL_UNROLL
  for (int line = 0; line < kLanes<T>; ++line) {
    if (!(line & Run))
      swap_runs<T, Run>(square[line], square[line | Run], std::make_integer_sequence<int, kLanes<T>>{});
  }
  if constexpr (Run > 1) transpose<T, Run / 2>(square);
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

template <class T, int Vectors>
void copy_short_rows(T* to, int64_t pitch, const T* from, int64_t row_stride, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row, to += pitch, from += row_stride) {
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) store(to + part * kLanes<T>, load(from + part * kLanes<T>));
  }
}

template <class T>
void copy_dense_rows(T* to, int64_t pitch, const T* from, int64_t row_stride, int64_t rows, int64_t columns) {
  constexpr int lanes = kLanes<T>;
  if (columns == 2 * lanes) return copy_short_rows<T, 2>(to, pitch, from, row_stride, rows);
  if (columns == 4 * lanes) return copy_short_rows<T, 4>(to, pitch, from, row_stride, rows);
  const int64_t whole = columns / lanes * lanes;
  for (int64_t row = 0; whole > 0 && row < rows; ++row) {
    for (int64_t column = 0; column < whole; column += lanes) {
      store(to + row * pitch + column, load(from + row * row_stride + column));
    }
  }
  for (int64_t row = 0; whole < columns && row < rows; ++row) {
    store(to + row * pitch + whole, load_some(from + row * row_stride + whole, columns - whole));
  }
}

}  // namespace

template <class T>
void copy_matrix(T* to, int64_t pitch, Matrix<T> from, int64_t rows, int64_t columns, Prefetcher* ahead) {
  if (from.column_stride == 1) {
    constexpr int64_t slice = 8;
    for (; ahead != nullptr && ahead->left() > 0 && rows > slice; rows -= slice, to += slice * pitch) {
      ahead->fetch(ceil_div(slice * columns * sizeof(T), kSpanBytes));
      copy_dense_rows(to, pitch, from.data, from.row_stride, slice, columns);
      from = from.from(slice, 0);
    }
    return copy_dense_rows(to, pitch, from.data, from.row_stride, rows, columns);
  }
  if (from.row_stride == 1) {
    return for_each_transposed(
        from.data, from.column_stride, rows, columns, ahead,
        [=](int64_t row, int64_t column, Vec<T> part) { store(to + row * pitch + column, part); });
  }
  for (int64_t column = 0; column < columns; ++column) {
    const T* source = from.data + column * from.column_stride;
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row) to[row * pitch + column] = read(source + row * from.row_stride);
  }
}

template <class T>
void copy_rows_to_places(T* to, int64_t pitch, const int16_t* places, const T* from, int64_t column_stride,
                         int64_t rows, int64_t columns, Prefetcher* ahead) {
  for_each_transposed(from, column_stride, rows, columns, ahead, [=](int64_t row, int64_t column, Vec<T> part) {
    if (places[row] >= 0) store(to + places[row] * pitch + column, part);
  });
}

template void copy_matrix(float*, int64_t, Matrix<float>, int64_t, int64_t, Prefetcher*);
template void copy_matrix(double*, int64_t, Matrix<double>, int64_t, int64_t, Prefetcher*);
template void copy_rows_to_places(float*, int64_t, const int16_t*, const float*, int64_t, int64_t, int64_t,
                                  Prefetcher*);
template void copy_rows_to_places(double*, int64_t, const int16_t*, const double*, int64_t, int64_t, int64_t,
                                  Prefetcher*);

}  // namespace holdall::HOLDALL_ISA
