// Attention's two products for so few rows that packing would cost more than they do, as in decoding. Keys and values
// have dense rows and are read where they lie. Each element is one chain of at most kSumBlock terms, so the bits are
// those of the register tile.
#pragma once

#include "kernels/attention_head.h"
#include "kernels/transpose.h"

namespace holdall::HOLDALL_ISA {

constexpr int64_t kMostThinRows = 2 * kTileRows;

// Calls body(top, rows) for each band, where the type of `rows` holds its height.
template <class Body>
void for_each_band(int64_t rows, Body body) {
  for (int64_t top = 0, height; top < rows; top += height) {
    height = next_band_rows(rows - top);
    [&]<int... Less>(std::integer_sequence<int, Less...>) {
      ((height == Less + 1 ? body(top, std::integral_constant<int, Less + 1>{}) : void()), ...);
    }(std::make_integer_sequence<int, kTileRows>{});
  }
}

// scores[:, keys] = queries x k[keys]^T. This is where the memory is waited for, so two streams are fetched meanwhile.
template <int Height>
void score_unpacked(Rows<float> scores, Rows<float> queries, Matrix<float> k, int64_t depth, Range keys,
                    Prefetcher& ahead, Prefetcher& also) {
  constexpr int lanes = kLanes<float>;
  Prefetcher first = ahead, second = also;
  for (int64_t key = keys.begin; key < keys.end(); key += lanes) {
    Vec<float> sums[Height] = {};
    const auto add = [&](int64_t term, int64_t, Vec<float> factors) __attribute__((always_inline)) {
      if (term % lanes == 0) second.fetch(ceil_div(lanes * kVectorBytes, kSpanBytes));
      HOLDALL_UNROLL
      for (int row = 0; row < Height; ++row) sums[row] = fma(splat(queries[row][term]), factors, sums[row]);
    };
    const int64_t count = std::min<int64_t>(lanes, keys.end() - key);
    for_each_transposed(k.from(key, 0).data, k.row_stride, depth, count, &first, add);
    HOLDALL_UNROLL
    for (int row = 0; row < Height; ++row) store(scores[row] + key, sums[row]);
  }
  ahead = first, also = second;
}

// Mixes `Vectors` vectors of columns. Only a single one may be cut short by `columns`.
template <int Height, int Vectors>
HOLDALL_INLINE void mix_columns(Rows<float> mixed, Rows<float> weights, Matrix<float> v, Range keys, int64_t columns) {
  Vec<float> sums[Height][Vectors] = {};
  for (int64_t key = keys.begin; key < keys.end(); ++key) {
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) {
      const float* from = v.data + key * v.row_stride + part * kLanes<float>;
      const Vec<float> factors = Vectors > 1 ? load(from) : load_up_to(from, columns);
      HOLDALL_UNROLL
      for (int row = 0; row < Height; ++row) sums[row][part] = fma(splat(weights[row][key]), factors, sums[row][part]);
    }
  }
  HOLDALL_UNROLL
  for (int row = 0; row < Height; ++row) {
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) store(mixed[row] + part * kLanes<float>, sums[row][part]);
  }
}

// mixed = weights[:, keys] x v[keys]
template <int Height>
void mix_unpacked(Rows<float> mixed, Rows<float> weights, Matrix<float> v, Range keys, int64_t width) {
  constexpr int vectors = Height <= 2 ? 4 : 2, step = vectors * kLanes<float>;
  int64_t column = 0;
  for (; column + step <= width; column += step) {
    mix_columns<Height, vectors>(mixed.from(0, column), weights, v.from(0, column), keys, step);
  }
  for (; column < width; column += kLanes<float>) {
    mix_columns<Height, 1>(mixed.from(0, column), weights, v.from(0, column), keys, width - column);
  }
}

}  // namespace holdall::HOLDALL_ISA
