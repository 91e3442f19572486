// Runs the tile over many bands of a tall product in one call, with the same bits as band by band. There is so much
// arithmetic for each byte that fetching needs no lists, whose upkeep would cost more than it saved.
#pragma once

#include "kernels/product_tile.h"

namespace holdall::HOLDALL_ISA {

// A sheet's fetching is made for tiles that are one line wide, and was measured only with 32-byte vectors.
template <class T>
constexpr bool kHasSheets = std::is_same_v<T, float> && kVectorBytes == 32;

// A shallower tile would be done before its totals have come, and a narrower band could not fetch all of the next.
template <class T>
constexpr bool suits_sheets(int64_t depth, int64_t columns) {
  return kHasSheets<T> && depth >= 192 && columns >= kTileRows * kTileColumns<T>;
}

// Whole bands and whole panels, with dense rows on the left, in the totals and in the addends.
struct Sheet {
  int64_t rows;
  int64_t first_column, end_column;
  const float* const* starts[1 + kMaxAddends];  // Of each row of the totals, and then of each addend.
  Prefetcher ahead;                             // Fetched by the last tiles.
};

// `top` is the first band. Its totals, addends and spans are not read.
void multiply_sheet(const Band<float>& top, Sheet sheet);

}  // namespace holdall::HOLDALL_ISA
