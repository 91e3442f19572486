#include "kernels/product_division.h"

namespace holdall::HOLDALL_ISA {
namespace {

// The columns of a task share the cost of copying the left factor.
constexpr int64_t kMaxTaskColumns = 1536;

// Work is counted in fused multiply-adds of whole vectors.
constexpr int64_t kLeastTaskWork = 1 << 15;
constexpr int64_t kMostTaskWork = 1 << 28;

// Packing a panel takes about as long as multiplying this many rows by it; and likewise for the left factor.
constexpr int64_t kPackingRows = 12;
constexpr int64_t kCopyingColumns = 16;
constexpr int64_t kFetchingColumns = 4;

// One of `parts` nearly equal parts, cut at multiples of `unit`.
Range share_of(int64_t whole, int64_t unit, int64_t index, int64_t parts) {
  const int64_t units = ceil_div(whole, unit), begin = units * index / parts * unit;
  return {begin, std::min(whole, units * (index + 1) / parts * unit) - begin};
}

}  // namespace

// Every cut repeats some packing, so this starts from the fewest blocks that fit the cache.
Division::Division(const ProductSizes& sizes, int64_t most_rows, int64_t panel_columns, int64_t lanes, int64_t workers)
    : sizes_(sizes),
      panel_columns_(panel_columns),
      lanes_(lanes),
      workers_(workers),
      bands_(ceil_div(sizes.rows, kTileRows)),
      panels_(ceil_div(sizes.columns, panel_columns)),
      row_blocks_(ceil_div(sizes.rows, most_rows)),
      column_blocks_(ceil_div(sizes.columns, kMaxTaskColumns)) {
  if (const int64_t each = work(row_blocks_, column_blocks_); each < 2 * kLeastTaskWork) {
    items_per_task_ = 2 * kLeastTaskWork / each;
  } else if (workers > 1) {
    level_workers();
  }
  round_terms_ = ceil_div(sizes.depth, ceil_div(work(row_blocks_, column_blocks_), kMostTaskWork));
}

// Of the largest block.
int64_t Division::work(int64_t row_blocks, int64_t column_blocks) const {
  const int64_t rows = ceil_div(bands_, row_blocks) * kTileRows + kPackingRows;
  const int64_t columns =
      ceil_div(panels_, column_blocks) * panel_columns_ + (sizes_.copies_left ? kCopyingColumns : kFetchingColumns);
  return rows * columns / lanes_ * (sizes_.depth + 8);
}

void Division::level_workers() {
  const int64_t fewest_rows = row_blocks_, fewest_columns = column_blocks_;
  int64_t best_time = INT64_MAX;
  for (int64_t row_blocks = fewest_rows; row_blocks < fewest_rows + workers_ && row_blocks <= bands_; ++row_blocks) {
    const int64_t strips = sizes_.batch * row_blocks;
    const int64_t level = ceil_div(round_up(strips * fewest_columns, workers_), strips);
    for (const int64_t column_blocks : {fewest_columns, std::min(level, panels_)}) {
      const int64_t turns = ceil_div(strips * column_blocks, workers_);
      const int64_t time = turns * (work(row_blocks, column_blocks) + kLeastTaskWork / 4);
      if (time < best_time) {
        best_time = time;
        row_blocks_ = row_blocks;
        column_blocks_ = column_blocks;
      }
    }
  }
}

int64_t Division::tasks() const { return ceil_div(sizes_.batch, items_per_task_) * row_blocks_ * column_blocks_; }

Division::Part Division::part(int64_t index) const {
  const int64_t first_item = index / (row_blocks_ * column_blocks_) * items_per_task_;
  index %= row_blocks_ * column_blocks_;
  // Neighbouring tasks share their part of the larger factor, so that it comes from memory once.
  const bool rows_first = sizes_.columns > sizes_.rows;
  const int64_t row = rows_first ? index % row_blocks_ : index / column_blocks_;
  const int64_t column = rows_first ? index / row_blocks_ : index % column_blocks_;
  return {{first_item, std::min(items_per_task_, sizes_.batch - first_item)},
          share_of(sizes_.rows, kTileRows, row, row_blocks_),
          share_of(sizes_.columns, panel_columns_, column, column_blocks_)};
}

}  // namespace holdall::HOLDALL_ISA
