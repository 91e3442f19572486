// What attention and its gradient share: one head's matrices, products of them in scratch, and the mask.
#pragma once

#include <limits>

#include "kernels/dtypes.h"
#include "kernels/product.h"

namespace holdall::HOLDALL_ISA {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// The matrix of one head of a [B, H, rows, columns] operand. Heads are counted across the batch.
template <class T>
Matrix<T> head_of(const Operand& operand, int64_t head) {
  const int64_t heads = operand.shape[1];
  return {elements<T>(operand) + head / heads * operand.strides[0] + head % heads * operand.strides[1],
          operand.strides[2], operand.strides[3]};
}

// Dense rows that a kernel writes.
template <class T>
struct Rows {
  T* data;
  int64_t pitch;

  static Rows of(Matrix<T> output) { return {const_cast<T*>(output.data), output.row_stride}; }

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

// Fetches the matrices of the next head, a share with each tile of this one. Their rows lie far apart.
class NextHead {
 public:
  template <class T>
  void add(const Operand& operand, int64_t head, Range rows, Use use = Use::read) {
    const Matrix<T> matrix = head_of<T>(operand, head).from(rows.begin, 0);
    uses_[count_] = use;
    total_ += (matrices_[count_++] = Prefetcher(region_of(matrix, rows.count, operand.shape[3]))).left();
  }

  // `work` counts the multiply-adds that are sure to come before the next head.
  void spread_over(int64_t work) { spans_per_work_ = static_cast<float>(total_) / static_cast<float>(work + 1); }

  HOLDALL_INLINE void deal(SpanList& list, int64_t work) {
    list.clear();
    while (current_ < count_ && matrices_[current_].left() == 0) ++current_;
    if (current_ == count_) return;
    list.add(matrices_[current_], static_cast<int64_t>(spans_per_work_ * work) + 1);
    if (uses_[current_] == Use::write) list.written = list.count;
  }

 private:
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
                   NextHead& next, bool resume = false) {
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

// Turns a head's dot products into scores.
template <class T>
struct Scoring {
  T scale;
  int64_t keys;
  Matrix<T> mask;  // Without data if there is none.

  Scoring(const Call& call, size_t mask_input, int64_t head)
      : scale(static_cast<T>(call.real(0))),
        keys(call.inputs[1].shape[2]),
        mask(call.inputs.size() > mask_input ? head_of<T>(call.inputs[mask_input], head) : Matrix<T>{}) {}

  // Calls visit(key, scores) for each vector of `visible` keys. Lanes past the last key score minus infinity.
  template <class Visit>
  HOLDALL_INLINE void for_each_vector(int64_t query, const T* products, Range visible, Visit visit) const {
    const int64_t whole = std::min(visible.end(), keys / kLanes<T> * kLanes<T>), step = mask.column_stride;
    const T* biases = mask.from(query, 0).data;
    const T factor = scale;
    int64_t key = visible.begin;
    if (biases == nullptr) {
      for (; key < whole; key += kLanes<T>) visit(key, load(products + key) * factor);
    } else if (step == 1) {
      for (; key < whole; key += kLanes<T>) visit(key, load(products + key) * factor + load(biases + key));
    }
    for (; key < visible.end(); key += kLanes<T>) {
      Vec<T> scores = load(products + key) * factor;
      if (biases != nullptr) scores += load_strided(biases + key * step, step, keys - key);
      const T left = static_cast<T>(std::min<int64_t>(keys - key, kLanes<T>));
      visit(key, lane_numbers() < left ? scores : splat(-kInfinity<T>));
    }
  }

  // The keys that can matter to some queries, from a multiple of the lanes. A key that the mask hides has weight
  // exactly zero, but only in a row that sees some other key.
  Range visible_keys(Range queries) const {
    const Range all{0, keys};
    if (mask.data == nullptr || mask.column_stride == 0) return all;
    const int64_t vectors = ceil_div(keys, kLanes<T>);
    int64_t begin = vectors, end = 0;
    // The last query first: under a causal mask it sees the most, and the others then only confirm it.
    for (int64_t query = mask.row_stride == 0 ? queries.begin : queries.end() - 1; query >= queries.begin; --query) {
      int64_t first = 0;
      while (first < vectors && !sees(query, first, first + 1)) ++first;
      if (first == vectors) return all;
      begin = std::min(begin, first);
      end = std::max(end, first + 1);
      if (end < vectors && sees(query, end, vectors)) {
        for (end = vectors; !sees(query, end - 1, end);) --end;
      }
    }
    return {begin * kLanes<T>, std::min(end * kLanes<T>, keys) - begin * kLanes<T>};
  }

 private:
  static constexpr T kHidden = static_cast<T>(-1e30);

  static HOLDALL_INLINE Vec<T> lane_numbers() {
    static constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
  }

  // Whether the mask lets a query see any key in some vectors of keys. A NaN counts as seen.
  HOLDALL_INLINE bool sees(int64_t query, int64_t first_vector, int64_t end_vector) const {
    const T* biases = mask.from(query, 0).data;
    const int64_t step = mask.column_stride, end = std::min(end_vector * kLanes<T>, keys);
    int64_t key = first_vector * kLanes<T>;
    Vec<T> seen{};
    for (; step == 1 && key + kLanes<T> <= end; key += kLanes<T>)
      seen = load(biases + key) <= kHidden ? seen : splat(T{1});
    if (max_lanes<T>(seen) > 0) return true;
    for (; key < end; ++key) {
      if (!(read(biases + key * step) <= kHidden)) return true;
    }
    return false;
  }
};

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
  const int64_t turns = std::max(ceil_div(heads, 8 * workers), ceil_div(heads * head_work, kMostHeadsWork * workers));
  return std::max(ceil_div(heads, std::max<int64_t>(turns, 1) * workers), ceil_div(kLeastHeadsWork, head_work));
}

}  // namespace holdall::HOLDALL_ISA
