#include "kernels/thin_product.h"

#include "kernels/halves.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr int kSlabTerms = 8;       // Rows of the right factor that are read side by side.
constexpr int64_t kMaxSums = 6144;  // They stay in the first-level cache.

// One stream does not keep the memory busy, so several panels are read side by side, a few terms at a time.
constexpr int64_t kStripColumns = 6 * kStoredColumns;
constexpr int kPanelSlabTerms = 4;

// One chain takes longer than memory takes to deliver its halves, so the chains of several blocks run side by side.
constexpr int64_t kBlocksAbreast = 4;

// Continues the chains in `sums`, whose rows are `pitch` apart, by some terms.
template <class Stored>
struct Step {
  float* sums;
  int64_t pitch;
  Matrix<float> left;
  Matrix<Stored> right;
  StoredPanels<float> stored;
  int64_t terms, columns;
  Span ahead;  // The part of the next strip of dense columns that is to be fetched meanwhile.
};

template <int Rows>
struct Chains {
  Vec<float> sums[Rows];

  HOLDALL_INLINE Chains(const auto& step, int64_t column) {
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) sums[row] = load(step.sums + row * step.pitch + column);
  }

  HOLDALL_INLINE void add(Matrix<float> left, int64_t term, Vec<float> factors) {
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) sums[row] = fma(splat(read(left.from(row, term).data)), factors, sums[row]);
  }

  HOLDALL_INLINE void save(const auto& step, int64_t column) const {
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) store(step.sums + row * step.pitch + column, sums[row]);
  }
};

HOLDALL_INLINE Vec<float> load_factors(const float* from, int64_t count) { return load_up_to(from, count); }
HOLDALL_INLINE Vec<float> load_factors(const Half auto* from, int64_t count) { return load_widened(from, 1, count); }

// At most kSlabTerms terms.
template <int Rows, class Stored>
void add_dense_rows(const Step<Stored> step) {
  float copied[Rows][kSlabTerms];
  for (int row = 0; row < Rows; ++row) {
    for (int term = 0; term < step.terms; ++term) copied[row][term] = read(step.left.from(row, term).data);
  }
  const Matrix<float> left{copied[0], kSlabTerms, 1};
  const Matrix<Stored> right{step.right.data, step.right.row_stride, 1};
  int64_t column = 0;
  for (; step.terms == kSlabTerms && column + kWidth <= step.columns; column += kWidth) {
    Chains<Rows> chains(step, column);
    HOLDALL_UNROLL
    for (int term = 0; term < kSlabTerms; ++term) {
      chains.add(left, term, load_factors(right.from(term, column).data, kWidth));
    }
    chains.save(step, column);
  }
  for (; column < step.columns; column += kWidth) {
    Chains<Rows> chains(step, column);
    for (int term = 0; term < step.terms; ++term) {
      chains.add(left, term, load_factors(right.from(term, column).data, step.columns - column));
    }
    chains.save(step, column);
  }
}

// At most one vector of columns.
template <int Rows>
void add_dense_columns(const Step<float> step) {
  const Matrix<float> left{step.left.data, step.left.row_stride, 1};
  Chains<Rows> chains(step, 0);
  for_each_transposed(
      step.right.data, step.right.column_stride, step.terms, step.columns,
      nullptr, [&](int64_t term, int64_t, Vec<float> factors) __attribute__((always_inline)) {
        chains.add(left, term, factors);
      });
  chains.save(step, 0);
}

// Several whole blocks of one row and a whole vector of columns, whose chains take turns.
template <Half Stored>
void add_blocks(const Step<Stored> step) {
  const Matrix<float> left{step.left.data, step.left.row_stride, 1};
  const Matrix<Stored> right{step.right.data, 1, step.right.column_stride};
  Span ahead = step.ahead;
  for (int64_t done = 0; done < kSumBlock; done += 2 * kWidth) {
    for (int64_t term = done, column = 0; term < step.terms; term += kSumBlock, column += kWidth) {
      Vec<float> square[kWidth];
      HOLDALL_UNROLL
      for (int line = 0; line < kWidth; ++line) {
        square[line] = load(reinterpret_cast<const float*>(right.from(term, line).data));
      }
      prefetch<sizeof square>(std::exchange(ahead, ahead + sizeof square));
      transpose<float>(square);
      Chains<1> chains(step, column);
      HOLDALL_UNROLL
      for (int line = 0; line < kWidth; ++line) {
        chains.add(left.from(0, term), 2 * line, Stored::first((Words)square[line]));
        chains.add(left.from(0, term), 2 * line + 1, Stored::second((Words)square[line]));
      }
      chains.save(step, column);
    }
  }
}

template <int Rows, Half Stored>
void add_dense_columns(const Step<Stored> step) {
  if (step.terms > kSumBlock) return add_blocks(step);
  const Matrix<float> left{step.left.data, step.left.row_stride, 1};
  Chains<Rows> chains(step, 0);
  Prefetcher ahead({reinterpret_cast<const void*>(step.ahead), 1, step.terms * kWidth * int64_t{sizeof(Stored)}});
  for_each_widened(
      step.right, step.terms, step.columns, &ahead,
      [&](int64_t term, Vec<float> factors) __attribute__((always_inline)) { chains.add(left, term, factors); });
  chains.save(step, 0);
}

template <int Rows, int Terms>
HOLDALL_INLINE void add_panel_slab(const Step<float>& step, int64_t first) {
  float copied[Rows][Terms];
  for (int row = 0; row < Rows; ++row) std::memcpy(copied[row], step.left.from(row, first).data, sizeof copied[row]);
  for (int64_t column = 0; column < step.columns; column += kWidth) {
    Chains<Rows> chains(step, column);
    HOLDALL_UNROLL
    for (int term = 0; term < Terms; ++term) {
      chains.add({copied[0], Terms, 1}, term, load(step.stored.from(first + term, column).data));
    }
    chains.save(step, column);
  }
}

template <int Rows>
void add_panels(const Step<float> step) {
  int64_t term = 0;
  for (; term + kPanelSlabTerms <= step.terms; term += kPanelSlabTerms) {
    add_panel_slab<Rows, kPanelSlabTerms>(step, term);
  }
  for (; term < step.terms; ++term) add_panel_slab<Rows, 1>(step, term);
}

template <class Stored>
using Add = void (*)(Step<Stored>);
template <class Stored>
constexpr Add<Stored> kAddDenseRows[] = {add_dense_rows<1>, add_dense_rows<2>, add_dense_rows<3>,
                                         add_dense_rows<4>, add_dense_rows<5>, add_dense_rows<6>};
template <class Stored>
constexpr Add<Stored> kAddDenseColumns[] = {add_dense_columns<1>, add_dense_columns<2>, add_dense_columns<3>,
                                            add_dense_columns<4>, add_dense_columns<5>, add_dense_columns<6>};
constexpr Add<float> kAddPanels[] = {add_panels<1>, add_panels<2>, add_panels<3>,
                                     add_panels<4>, add_panels<5>, add_panels<6>};

template <class Stored>
class ThinTask {
 public:
  ThinTask(const Product<float>& product, int64_t item, Matrix<float> left, Matrix<Stored> right)
      : product_(product), left_(left), right_(right) {
    for (int operand = 0; operand <= product.addend_count; ++operand) {
      places_[operand].starts = starts_[operand];
      product.locate(operand, item, {0, product.rows}, places_[operand]);
    }
  }

  void run(Range columns) {
    const int64_t most = stored_ ? kStripColumns : dense_rows_ ? kMaxSums / product_.rows / kWidth * kWidth : kWidth;
    const int64_t step = stored_ ? kStoredColumns : kWidth;
    const int64_t width = round_up(ceil_div(columns.count, ceil_div(columns.count, most)), step);
    for (int64_t column = columns.begin; column < columns.end(); column += width) {
      const Range strip{column, std::min(width, columns.end() - column)};
      for (Range block{0, 0}; (block.begin = block.end()) < product_.depth;) {
        const Chunk chunk = product_.chunk_at(block.begin);
        block.count = std::min(chunk.block, chunk.depth);
        const int64_t blocks = blocks_abreast(block, strip), pitch = blocks * width;
        sum_blocks({block.begin, blocks * block.count}, strip, pitch);
        for (int64_t index = 0; index < blocks; ++index) {
          if (index > 0) block.begin = block.end();
          add_to_totals(block, strip, sums_ + index * width, pitch);
        }
      }
    }
  }

 private:
  // How many blocks are summed at once, from this one on.
  int64_t blocks_abreast(Range first, Range columns) const {
    if (!Half<Stored> || dense_rows_ || product_.rows > 1 || first.count != kSumBlock || columns.count != kWidth) return 1;
    int64_t count = 1;
    for (; count < kBlocksAbreast && first.end() + count * kSumBlock <= product_.depth; ++count) {
      const Chunk next = product_.chunk_at(first.begin + count * kSumBlock);
      if (std::min(next.block, next.depth) != kSumBlock) break;
    }
    return count;
  }

  void sum_blocks(Range block, Range columns, int64_t pitch) {
    std::fill_n(sums_, product_.rows * pitch, 0.0f);
    const Add<Stored>* add = dense_rows_ ? kAddDenseRows<Stored> : kAddDenseColumns<Stored>;
    if constexpr (!Half<Stored>) add = stored_ ? kAddPanels : add;
    const int64_t next_strip = columns.end() * right_.column_stride + block.begin * columns.count;
    const Span ahead = reinterpret_cast<Span>(right_.data) + next_strip * sizeof(Stored);
    for (int64_t term = block.begin, terms; term < block.end(); term += terms) {
      terms = std::min<int64_t>(block.end() - term, dense_rows_ ? kSlabTerms : block.count);
      const StoredPanels<float> stored = stored_ ? stored_.from(term, columns.begin) : stored_;
      for (int64_t top = 0, height; top < product_.rows; top += height) {
        height = next_band_rows(product_.rows - top);
        add[height - 1]({sums_ + top * pitch, pitch, left_.from(top, term), right_.from(term, columns.begin), stored,
                         terms, columns.count, ahead});
      }
    }
  }

  void add_to_totals(Range block, Range columns, const float* sums, int64_t pitch) const {
    const bool resume = product_.resume || block.begin > 0, last = block.end() == product_.depth;
    for (int64_t row = 0; row < product_.rows; ++row) {
      for (int64_t column = columns.begin; column < columns.end(); column += kWidth) {
        const int64_t count = columns.end() - column;
        Vec<float> sum = load(sums + row * pitch + column - columns.begin);
        for (int operand = resume ? 0 : 1; operand <= (last ? product_.addend_count : 0); ++operand) {
          const int64_t stride = operand == 0 ? 1 : places_[operand].column_stride;
          sum += load_strided(starts_[operand][row] + column * stride, stride, count);
        }
        store_up_to(const_cast<float*>(starts_[0][row]) + column,
                    last && product_.relu ? rectify(sum, product_.ceiling) : sum, count);
      }
    }
  }

  const Product<float>& product_;
  const Matrix<float> left_;
  const Matrix<Stored> right_;
  const StoredPanels<float> stored_ = product_.stored;
  const bool dense_rows_ = !stored_ && right_.column_stride == 1;
  const float* starts_[1 + kMaxAddends][kMaxThinRows];
  RowPlaces<float> places_[1 + kMaxAddends];
  alignas(kAlignment) float sums_[kMaxSums];
};

}  // namespace

template <class Stored>
void multiply_thin(const Product<float>& product, int64_t item, Matrix<float> left, Matrix<Stored> right,
                   Range columns) {
  ThinTask<Stored>(product, item, left, right).run(columns);
}

template void multiply_thin(const Product<float>&, int64_t, Matrix<float>, Matrix<float>, Range);
template void multiply_thin(const Product<float>&, int64_t, Matrix<float>, Matrix<Float16>, Range);
template void multiply_thin(const Product<float>&, int64_t, Matrix<float>, Matrix<Bfloat16>, Range);

}  // namespace holdall::HOLDALL_ISA
