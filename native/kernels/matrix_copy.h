// Copies from a matrix with any strides into dense rows of scratch, the form that a register tile reads.
#pragma once

#include "kernels/prefetch.h"

namespace holdall::HOLDALL_ISA {

template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

template <class T>
Region region_of(Matrix<T> matrix, int64_t rows, int64_t columns) {
  constexpr int64_t item = sizeof(T);
  if (matrix.column_stride == 1) return {matrix.data, rows, columns * item, matrix.row_stride * item};
  if (matrix.row_stride == 1) return {matrix.data, columns, rows * item, matrix.column_stride * item};
  return {};
}

// The first `count` of a vector's worth of elements that lie `stride` apart, and zeros in the other lanes.
template <class T>
HOLDALL_INLINE Vec<T> load_strided(const T* from, int64_t stride, int64_t count) {
  if (stride == 1) return load_up_to(from, count);
  if (stride == 0 && count >= kLanes<T>) return splat(read(from));
  Vec<T> vector{};
  for (int lane = 0; lane < kLanes<T> && lane < count; ++lane) vector[lane] = read(from + lane * stride);
  return vector;
}

// Rows of `to` are `pitch` apart. Each may be filled up with zeros to a whole number of vectors. On the way,
// `ahead` advances by about as many bytes as are copied.
template <class T>
void copy_matrix(T* to, int64_t pitch, Matrix<T> from, int64_t rows, int64_t columns, Prefetcher* ahead = nullptr);

// The same for a source whose row stride is 1, but row r goes to row places[r], or nowhere if that is negative.
template <class T>
void copy_rows_to_places(T* to, int64_t pitch, const int16_t* places, const T* from, int64_t column_stride,
                         int64_t rows, int64_t columns, Prefetcher* ahead);

}  // namespace holdall::HOLDALL_ISA
