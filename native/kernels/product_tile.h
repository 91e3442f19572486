// The register tile that does the arithmetic of every product.
//
// An element is one fma chain from zero for each block of terms, and blocks are added in order. Nothing in that
// depends on the tile's size or on the element's place in it, so neither do the bits.
#pragma once

#include <cstddef>

#include "kernels/matrix_copy.h"

namespace holdall::HOLDALL_ISA {

constexpr int kMaxAddends = 2;
constexpr int kTileRows = 6;
// float64 only has to work, and a narrow tile compiles faster.
template <class T>
constexpr int kTileVectors = sizeof(T) == 4 ? kVectorRegisters / 8 : 1;
template <class T>
constexpr int kTileColumns = kTileVectors<T>* kLanes<T>;

template <class T>
struct Tile {
  Matrix<T> left;
  const T* right;  // Dense rows, readable up to a whole number of vectors.
  int64_t right_pitch;
  int64_t depth;
  int64_t block;  // Terms in each block but the last.
  T* totals[kTileRows];
  bool resume = false;  // The totals already hold earlier blocks.

  int addend_count = 0;
  const T* addends[kMaxAddends][kTileRows];
  int64_t addend_strides[kMaxAddends];
  bool relu = false;

  SpanList ahead;  // At most one span is fetched for each term.
};

// Computes 1 to kTileRows rows of 1 to kTileColumns columns.
template <class T>
void multiply_tile(const Tile<T>& tile, int rows, int columns);

// The height of the next tile. A very low tile cannot keep the arithmetic units busy, so the last two share evenly.
constexpr int next_tile_rows(int64_t rows_left) {
  if (rows_left <= kTileRows) return static_cast<int>(rows_left);
  return rows_left < 2 * kTileRows ? static_cast<int>(rows_left + 1) / 2 : kTileRows;
}

template <class V>
HOLDALL_INLINE V rectify(V x) {
  return x < 0 ? V{} : x;
}

}  // namespace holdall::HOLDALL_ISA
