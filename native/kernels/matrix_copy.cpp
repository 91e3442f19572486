#include "kernels/matrix_copy.h"

#include "kernels/transpose.h"

namespace holdall::HOLDALL_ISA {
namespace {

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
