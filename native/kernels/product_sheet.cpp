#include "kernels/product_sheet.h"

#include "kernels/product_sums.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kWidth = kTileColumns<float>;

// Spread more thinly, the first spans would have left the cache before their use.
constexpr int64_t kLeastTileSpans = 4;

// If a tile's rows straddle two lines, the tile before it has fetched the first.
HOLDALL_INLINE void fetch_tile(const float* const* rows, int64_t column, Use use) {
  HOLDALL_UNROLL
  for (int row = 0; row < kTileRows; ++row) {
    prefetch<kLineBytes>(reinterpret_cast<Span>(rows[row] + column + kWidth - 1), use);
  }
}

// On the way it fetches as much of the left factor as one row holds, from `reach` bytes beyond its first.
HOLDALL_INLINE void multiply_tile(const Band<float>& top, const Sheet& sheet, int64_t row, int64_t column,
                                  const float* right, int64_t reach) {
  LeftWalk<float> left(top.left.from(row, 0), 1);
  for (int64_t done = 0; done < top.depth;) {
    Sums<float, kTileRows, kTileVectors<float>, kWidth> sums;
    sums.clear();
    const uint64_t terms = std::min(top.block, top.depth - done);
    for (const float* const turns_end = right + terms / kTurnTerms * kTurnTerms * kWidth; right != turns_end;) {
      left.fetch(reach);
      sums.add_terms<kTurnTerms>(left, right, 0);
    }
    for (int rest = terms % kTurnTerms; rest > 0; --rest) sums.add_terms<1>(left, right, 0);

    asm volatile("" : "+r"(row), "+r"(column));  // Or every address below is worked out early, and spilled.
    const auto addends = [&](int addend) { return sheet.starts[1 + addend] + row; };
    sums.finish_block(top, done, terms, sheet.starts[0] + row, addends, column);
    done += terms;
  }
}

}  // namespace

void multiply_sheet(const Band<float>& top, Sheet sheet) {
  const int64_t panels = (sheet.end_column - sheet.first_column) / kWidth;
  const int64_t pitch = top.stored ? top.stored.pitch : top.right.pitch();
  const int64_t row_bytes = top.left.row_stride * sizeof(float);
  int64_t tiles_left = sheet.rows / kTileRows * panels;
  const int64_t spans = std::max(ceil_div(sheet.ahead.left(), tiles_left), kLeastTileSpans);
  const int64_t fetching_tiles = ceil_div(sheet.ahead.left(), spans);
  for (int64_t row = 0; row < sheet.rows; row += kTileRows) {
    const float* right = top.stored ? top.stored.data : top.right.data;
    for (int64_t to_go = panels; to_go > 0; --to_go, right += pitch) {
      const int64_t column = sheet.end_column - to_go * kWidth;
      fetch_tile(sheet.starts[0] + row, column, Use::write);
      for (int addend = 1; addend <= top.addend_count; ++addend) {
        fetch_tile(sheet.starts[addend] + row, column, Use::read);
      }
      if (--tiles_left < fetching_tiles) sheet.ahead.fetch(spans);
      // Each of a band's last tiles fetches one row of the next band.
      multiply_tile(top, sheet, row, column, right, to_go <= kTileRows ? (2 * kTileRows - to_go) * row_bytes : 0);
    }
  }
}

}  // namespace holdall::HOLDALL_ISA
