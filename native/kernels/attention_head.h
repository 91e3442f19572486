// What attention and its gradient share: one head's matrices, and products of them in scratch.
//
// A head is one of the keys and values. The C heads of queries that share it are interleaved as its rows, so row r is
// query r / C of the sharer r % C. One block of rows then serves all sharers from one packing of the keys.
#pragma once

#include <limits>

#include "kernels/dtypes.h"
#include "kernels/product.h"

namespace holdall::HOLDALL_ISA {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// The blocks of the sums over keys and over rows, so changing either changes bits. Both divide a block of a sum.
constexpr int64_t kKeyBlock = kSumBlock;
constexpr int64_t kRowBlock = 64;

// Where a head starts in an operand of [B, H, ...]. Heads are counted across the batch.
template <class T>
T* start_of_head(const Operand& operand, int64_t head) {
  const int64_t heads = operand.shape[1];
  return typed<T>(operand.data) + head / heads * operand.strides[0] + head % heads * operand.strides[1];
}

// The matrix of one head of a [B, H, keys, columns] operand.
template <class T>
Matrix<T> head_of(const Operand& operand, int64_t head) {
  return {start_of_head<T>(operand, head), operand.strides[2], operand.strides[3]};
}

// Which query of which sharer each of some neighbouring rows is.
struct RowBlock {
  int64_t count;
  int64_t sharers[kRowBlock], queries[kRowBlock];

  RowBlock(Range rows, int64_t sharing) : count(rows.count) {
    int64_t query = rows.begin / sharing, sharer = rows.begin % sharing;
    for (int64_t row = 0; row < count; ++row) {
      sharers[row] = sharer;
      queries[row] = query;
      if (++sharer == sharing) sharer = 0, ++query;
    }
  }
};

// A block's rows in one head of a [B, H, C, queries, ...] operand.
template <class T>
class BlockRows {
 public:
  BlockRows(const Operand& operand, int64_t head, const RowBlock& block)
      : block_(block),
        data_(start_of_head<T>(operand, head)),
        sharer_stride_(operand.strides[2]),
        query_stride_(operand.strides[3]),
        step(operand.strides[operand.rank - 1]) {}

  HOLDALL_INLINE T* operator[](int64_t row) const {
    return data_ + block_.sharers[row] * sharer_stride_ + block_.queries[row] * query_stride_;
  }

  // Each row is filled up with zeros to a whole number of vectors.
  void copy_to(T* to, int64_t pitch, int64_t columns) const {
    const int64_t whole = step == 1 ? columns - columns % (2 * kLanes<T>) : 0;
    for (int64_t row = 0, rows = block_.count; row < rows; ++row, to += pitch) {
      const T* from = (*this)[row];
      int64_t column = 0;
      for (; column < whole; column += 2 * kLanes<T>) {
        store(to + column, load(from + column));
        store(to + column + kLanes<T>, load(from + column + kLanes<T>));
      }
      for (; column < columns; column += kLanes<T>) {
        store(to + column, load_strided(from + column * step, step, columns - column));
      }
    }
  }

 private:
  const RowBlock& block_;
  T* const data_;
  const int64_t sharer_stride_, query_stride_;

 public:
  const int64_t step;  // From one column to the next.
};

inline int64_t rows_per_head(const Operand& query) { return query.shape[2] * query.shape[3]; }

// The block of at most `size` that starts at `begin`.
inline Range block_at(int64_t begin, int64_t size, int64_t end) { return {begin, std::min(size, end - begin)}; }

// Dense rows that a kernel writes.
template <class T>
struct Rows {
  T* data;
  int64_t pitch;

  T* operator[](int64_t row) const { return data + row * pitch; }
  Rows from(int64_t row, int64_t column) const { return {data + row * pitch + column, pitch}; }
  Matrix<T> matrix() const { return {data, pitch, 1}; }
};

// Cuts a worker's scratch into arrays. Without a base it only measures.
template <class T>
class Carver {
 public:
  explicit Carver(std::byte* base) : base_(base) {}

  size_t bytes() const { return bytes_; }

  T* array(int64_t count) {
    T* start = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += round_up(count * sizeof(T), kAlignment);
    return start;
  }

  Panels<T> panels(int64_t depth, int64_t columns) { return {array(Panels<T>::elements(depth, columns)), depth}; }

  // An odd number of lines in a row spreads a column over all sets of the cache.
  Rows<T> rows(int64_t count, int64_t columns) {
    constexpr int64_t line = kLineBytes / sizeof(T);
    const int64_t pitch = (ceil_div(columns, line) | 1) * line;
    return {array(count * pitch), pitch};
  }

 private:
  std::byte* base_;
  size_t bytes_ = 0;
};

// The scratch that a class carves when it is made for a call.
template <template <class> class Work>
size_t carved_bytes(const Call& call) {
  return with_float(call.outputs[0].dtype, [&]<class T>(T) {
    Carver<T> scratch(nullptr);
    const Work<T> unused(call, scratch);
    return scratch.bytes();
  });
}

// Fetches what the next step reads and writes, a share with each tile of this one. Its rows lie far apart.
class Upcoming {
 public:
  template <class T>
  void add_keys(const Operand& operand, int64_t head, Range keys, Use use = Use::read) {
    add(region_of(head_of<T>(operand, head).from(keys.begin, 0), keys.count, operand.shape[3]), use);
  }

  // Of sharers that do not lie side by side, only the first is fetched.
  template <class T>
  void add_rows(const Operand& operand, int64_t head, Range rows, Use use = Use::read) {
    const int64_t sharing = operand.shape[2], columns = operand.shape[4];
    const Matrix<T> first{start_of_head<T>(operand, head), operand.strides[3], operand.strides[4]};
    const int64_t together = operand.strides[2] == columns && first.column_stride == 1 ? sharing : 1;
    add(region_of(first.from(rows.begin / sharing, 0), ceil_div(rows.count, sharing), together * columns), use);
  }

  // `work` counts the multiply-adds that are sure to come before the next step.
  void spread_over(int64_t work) { spans_per_work_ = static_cast<float>(total_) / static_cast<float>(work + 1); }

  void clear() { total_ = count_ = current_ = 0; }

  HOLDALL_INLINE void deal(SpanList& list, int64_t work) {
    list.clear();
    while (current_ < count_ && matrices_[current_].left() == 0) ++current_;
    if (current_ == count_) return;
    list.add(matrices_[current_], static_cast<int64_t>(spans_per_work_ * work) + 1);
    if (uses_[current_] == Use::write) list.written = list.count;
  }

 private:
  void add(Region region, Use use) {
    uses_[count_] = use;
    total_ += (matrices_[count_++] = Prefetcher(region)).left();
  }

  Prefetcher matrices_[8];
  Use uses_[8];
  int count_ = 0;
  int current_ = 0;
  int64_t total_ = 0;
  float spans_per_work_ = 0;
};

// result[:, columns] (+)= left[:, terms] x right[terms, columns], where `columns` starts at a multiple of the lanes.
// Blocks restart at multiples of kSumBlock counted from term 0, so leaving out terms that are zero changes no bit.
template <class T>
void multiply_rows(Rows<T> result, int64_t rows, Matrix<T> left, Range terms, Panels<T> right, Range columns,
                   Upcoming& next, bool resume = false) {
  Band<T> band;
  band.block = kSumBlock;
  int64_t term = terms.begin;
  do {
    band.right = {right.at(term, 0), right.depth};
    band.depth = std::min(kSumBlock - term % kSumBlock, terms.end() - term);
    band.resume = resume || term > terms.begin;
    for (int64_t top = 0, height; top < rows; top += height) {
      height = next_band_rows(rows - top);
      band.left = left.from(top, term);
      for (int row = 0; row < height; ++row) band.totals[row] = result[top + row];
      next.deal(band.ahead, height * columns.count * band.depth);
      multiply_band(band, static_cast<int>(height), columns.begin, columns.end());
    }
    term += band.depth;
  } while (term < terms.end());
}

// What a row's scores are lowered by before the exponential. A row of minus infinities has a sum of zero.
template <class T>
HOLDALL_INLINE T shift_for(T maximum) {
  return maximum == -kInfinity<T> ? 0 : maximum;
}

template <class T>
HOLDALL_INLINE T reciprocal_of(T sum, bool zero_empty_rows) {
  return sum == 0 && zero_empty_rows ? 0 : 1 / sum;
}

// Keys as columns of a product: whole vectors are faster, and both the panels and the rows of scores have room.
template <class T>
Range in_whole_vectors(Range keys) {
  return {keys.begin, round_up(keys.count, kLanes<T>)};
}

// Work is counted in multiply-adds.
constexpr int64_t kLeastHeadsWork = 1 << 19;
constexpr int64_t kMostHeadsWork = 1 << 28;

// A task takes several heads where it can, because only its first has to wait for memory.
inline int64_t heads_per_task(int64_t heads, int64_t head_work, int64_t workers) {
  head_work = std::clamp<int64_t>(head_work, 1, kMostHeadsWork);  // It can overflow for keys that are broadcast.
  const int64_t turns = std::max(ceil_div(heads, 8 * workers), ceil_div(heads * head_work, kMostHeadsWork * workers));
  return std::max(ceil_div(heads, std::max<int64_t>(turns, 1) * workers), ceil_div(kLeastHeadsWork, head_work));
}

}  // namespace holdall::HOLDALL_ISA
