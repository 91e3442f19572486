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
constexpr int kTileColumns = kTileVectors<T> * kLanes<T>;

// A right factor, packed as one panel of kTileColumns columns after another.
template <class T>
struct Panels {
  T* data;
  int64_t depth;

  static constexpr int64_t elements(int64_t depth, int64_t columns) {
    return ceil_div(columns, kTileColumns<T>) * Panels{nullptr, depth}.pitch();
  }

  // One more row keeps the panels from starting in the same set of the cache.
  constexpr int64_t pitch() const { return (depth + 1) * kTileColumns<T>; }

  T* at(int64_t term, uint64_t column) const {
    return data + column / kTileColumns<T> * pitch() + term * kTileColumns<T> + column % kTileColumns<T>;
  }

  // On the way, `ahead` advances by about as many bytes as are copied.
  void pack(Matrix<T> from, int64_t columns, Prefetcher* ahead = nullptr) const;
};

// A weight that its file holds in panels, each a dense matrix of a few columns. Their width is the same for every
// instruction set, so a tile may cover half of one, or several.
constexpr int kStoredColumns = 16;

template <class T>
struct StoredPanels {
  const T* data = nullptr;
  int64_t pitch = 0;

  explicit operator bool() const { return data != nullptr; }

  // From a column inside a panel, the result holds only to the end of that panel.
  StoredPanels from(int64_t term, uint64_t column) const {
    return {data + column / kStoredColumns * pitch + term * kStoredColumns + column % kStoredColumns, pitch};
  }

  // Of the first terms of the panels that hold so many columns.
  Region region(int64_t terms, int64_t columns) const {
    return region_of(Matrix<T>{data, pitch, 1}, ceil_div(columns, kStoredColumns), terms * kStoredColumns);
  }
};

// A few rows of a product, which the tile crosses from left to right.
template <class T>
struct Band {
  Matrix<T> left;
  Panels<T> right;
  StoredPanels<T> stored;  // If given, it is read instead of `right`.
  int64_t depth;
  int64_t block;  // Terms in each block but the last.
  T* totals[kTileRows];
  bool resume = false;  // The totals already hold earlier blocks.

  int addend_count = 0;
  const T* addends[kMaxAddends][kTileRows];
  int64_t addend_strides[kMaxAddends];
  bool relu = false;
  T ceiling = INFINITY;  // Of a rectified result.

  SpanList ahead;  // Fetched along the way, as far as there are terms to hide them behind.
};

// Computes columns [begin, end) of 1 to kTileRows rows. `begin` is a multiple of the lanes.
template <class T>
void multiply_band(const Band<T>& band, int rows, int64_t begin, int64_t end);

// The height of the next band. A very low tile cannot keep the arithmetic units busy, so the last few share evenly.
constexpr int next_band_rows(int64_t rows_left) {
  if (rows_left > (kTileRows - 1) * (kTileRows - 1)) return kTileRows;
  const int rows = static_cast<int>(rows_left), bands = (rows + kTileRows - 1) / kTileRows;
  return (rows + bands - 1) / bands;
}

// The rows that come before those few.
constexpr int64_t rows_in_whole_bands(int64_t rows) {
  int64_t done = std::max<int64_t>(rows / kTileRows - kTileRows, 0) * kTileRows;
  while (done < rows && next_band_rows(rows - done) == kTileRows) done += kTileRows;
  return done;
}

template <class V, class T>
HOLDALL_INLINE V rectify(V x, T ceiling) {
  const V positive = x < 0 ? V{} : x;
  return ceiling < positive ? splat(ceiling) : positive;
}

}  // namespace holdall::HOLDALL_ISA
