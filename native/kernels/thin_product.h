// A product with so few rows that it only waits for its right factor. That is read once, where it lies and in the
// order of memory, so that the hardware fetches it ahead. The bits are those of the register tile.
#pragma once

#include "kernels/product.h"

namespace holdall::HOLDALL_ISA {

constexpr int64_t kMaxThinRows = 2 * kTileRows;
constexpr int64_t kMaxThinPanelRows = kTileRows;  // The tile has no packing to wait for, and takes over sooner.
constexpr int64_t kMaxThinWidenedRows = 4;        // Of halves with dense columns, which are packed in half the time.

// The left factor has dense rows, and the right has dense rows or dense columns. `product` gives the sizes, the blocks,
// the epilogue, and any stored panels. `Stored` is float, or one of halves.h.
template <class Stored>
void multiply_thin(const Product<float>& product, int64_t item, Matrix<float> left, Matrix<Stored> right,
                   Range columns);

}  // namespace holdall::HOLDALL_ISA
