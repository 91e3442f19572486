// How a product's output is shared among tasks. No choice made here changes a bit.
#pragma once

#include "kernels/product.h"

namespace holdall::HOLDALL_ISA {

class Division {
 public:
  struct Part {
    Range items, rows, columns;
  };

  // The product is not empty.
  Division(const ProductSizes& sizes, int64_t most_rows, int64_t panel_columns, int64_t lanes, int64_t workers);

  int64_t tasks() const;
  Part part(int64_t task) const;

  // Of the largest block, in multiply-adds of whole vectors.
  int64_t block_work() const { return work(row_blocks_, column_blocks_); }

  // A longer sum is done in rounds of about this many terms, to keep tasks short.
  int64_t round_terms() const { return round_terms_; }

 private:
  int64_t work(int64_t row_blocks, int64_t column_blocks) const;
  void level_workers();

  const ProductSizes sizes_;
  const int64_t panel_columns_, lanes_, workers_, bands_, panels_;
  int64_t items_per_task_ = 1, row_blocks_, column_blocks_, round_terms_;
};

}  // namespace holdall::HOLDALL_ISA
