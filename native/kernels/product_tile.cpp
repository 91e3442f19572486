#include "kernels/product_tile.h"

#include <algorithm>
#include <array>
#include <utility>

namespace holdall::HOLDALL_ISA {
namespace {

template <class T, int Rows, int Vectors>
struct Sums {
  Vec<T> parts[Rows][Vectors];

  template <class Visit>
  HOLDALL_INLINE void for_each(Visit visit) {
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      HOLDALL_UNROLL
      for (int part = 0; part < Vectors; ++part) visit(parts[row][part], row, part * kLanes<T>);
    }
  }

  HOLDALL_INLINE void add_term(const T* left, int64_t row_stride, const T* right) {
    Vec<T> factors[Vectors];
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) factors[part] = load(right + part * kLanes<T>);
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec<T> factor = splat(read(left + row * row_stride));
      HOLDALL_UNROLL
      for (int part = 0; part < Vectors; ++part) parts[row][part] = fma(factor, factors[part], parts[row][part]);
    }
  }

  HOLDALL_INLINE void add_rows(const T* const* rows) {
    for_each([&](Vec<T>& sum, int row, int column) { sum += load(rows[row] + column); });
  }
};

// Whole vectors only, and addends with dense rows.
template <class T, int Rows, int Vectors>
void multiply_in_registers(const Tile<T>& tile) {
  const T *left = tile.left.data, *right = tile.right;
  const int64_t row_stride = tile.left.row_stride, left_step = tile.left.column_stride, right_step = tile.right_pitch;
  const Span *span = tile.ahead.spans, *const spans_end = span + tile.ahead.count;
  const int64_t gap = std::max(static_cast<int>(tile.depth) / (tile.ahead.count + 1), 1);
  int64_t done = 0;
  do {
    Sums<T, Rows, Vectors> sums;
    sums.for_each([](Vec<T>& sum, int, int) { sum = Vec<T>{}; });
    const int64_t terms = std::min(tile.block, tile.depth - done);
    for (int64_t to_go = terms; to_go > 0;) {
      int64_t stretch = to_go;
      if (span != spans_end) {
        prefetch(*span++);
        stretch = std::min(gap, to_go);
      }
      to_go -= stretch;
      do {
        sums.add_term(left, row_stride, right);
        left += left_step;
        right += right_step;
      } while (--stretch > 0);
    }

    if (tile.resume || done > 0) sums.add_rows(tile.totals);
    done += terms;
    if (done == tile.depth) {
      if (tile.addend_count > 0) sums.add_rows(tile.addends[0]);
      if (tile.addend_count > 1) sums.add_rows(tile.addends[1]);
      if (tile.relu) sums.for_each([](Vec<T>& sum, int, int) { sum = rectify(sum); });
    }
    T* totals[Rows];
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) totals[row] = tile.totals[row];
    sums.for_each([&](Vec<T>& sum, int row, int column) { store(totals[row] + column, sum); });
  } while (done < tile.depth);
}

template <class T, int... Size>
constexpr auto list_tiles(std::integer_sequence<int, Size...>) {
  return std::array{&multiply_in_registers<T, Size / kTileVectors<T> + 1, Size % kTileVectors<T> + 1>...};
}

template <class T>
HOLDALL_INLINE void multiply_whole_vectors(const Tile<T>& tile, int rows, int vectors) {
  static constexpr auto tiles = list_tiles<T>(std::make_integer_sequence<int, kTileRows * kTileVectors<T>>{});
  tiles[(rows - 1) * kTileVectors<T> + vectors - 1](tile);
}

// A ragged edge or a strided addend: the sums go through a small buffer, and the epilogue follows.
template <class T>
__attribute__((noinline)) void multiply_through_buffer(const Tile<T>& tile, int rows, int columns) {
  alignas(kVectorBytes) T buffer[kTileRows][kTileColumns<T>];
  Tile<T> plain = tile;
  plain.addend_count = 0;
  plain.relu = false;
  for (int row = 0; row < rows; ++row) {
    plain.totals[row] = buffer[row];
    for (int column = 0; tile.resume && column < columns; column += kLanes<T>) {
      store(buffer[row] + column, load_strided<T>(tile.totals[row] + column, 1, columns - column));
    }
  }
  multiply_whole_vectors(plain, rows, ceil_div(columns, kLanes<T>));
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes<T>) {
      Vec<T> sum = load(buffer[row] + column);
      for (int addend = 0; addend < tile.addend_count; ++addend) {
        const int64_t stride = tile.addend_strides[addend];
        sum += load_strided(tile.addends[addend][row] + column * stride, stride, columns - column);
      }
      store_up_to(tile.totals[row] + column, tile.relu ? rectify(sum) : sum, columns - column);
    }
  }
}

}  // namespace

template <class T>
void multiply_tile(const Tile<T>& tile, int rows, int columns) {
  bool dense = columns % kLanes<T> == 0;
  for (int addend = 0; addend < tile.addend_count; ++addend) dense &= tile.addend_strides[addend] == 1;
  if (dense) return multiply_whole_vectors(tile, rows, columns / kLanes<T>);
  multiply_through_buffer(tile, rows, columns);
}

template void multiply_tile(const Tile<float>&, int, int);
template void multiply_tile(const Tile<double>&, int, int);

}  // namespace holdall::HOLDALL_ISA
