// Attention's two products for so few rows that packing would cost more than they do, as in decoding. Keys and values
// have dense rows and are read where they lie. Each element is one chain of at most kSumBlock terms, so the bits are
// those of the register tile.
#pragma once

#include "kernels/attention_head.h"
#include "kernels/cache_pages.h"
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

// A right factor with dense rows, of float or of the bits of float16.
template <class Stored>
struct Unpacked {
  Matrix<Stored> matrix;
  int64_t terms, columns;
  bool resumes = false;          // The chains go on from what the result holds.
  const Stored* next = nullptr;  // One of the same form, to be fetched meanwhile.
};

template <class Stored>
Unpacked(Matrix<Stored>, int64_t, int64_t) -> Unpacked<Stored>;

// Computes `Vectors` vectors of columns. Only a single one may be cut short by the last column.
template <int Height, int Vectors, class Stored>
HOLDALL_INLINE void multiply_columns(Rows<float> result, Rows<float> left, Unpacked<Stored> right, int64_t column) {
  constexpr int lanes = kLanes<float>;
  const Span ahead = right.next ? reinterpret_cast<Span>(right.next) - reinterpret_cast<Span>(right.matrix.data) : 0;
  Vec<float> sums[Height][Vectors];
  HOLDALL_UNROLL
  for (int row = 0; row < Height; ++row) {
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) {
      sums[row][part] = right.resumes ? load(result[row] + column + part * lanes) : Vec<float>{};
    }
  }
  for (int64_t term = 0; term < right.terms; ++term) {
    const Stored* from = right.matrix.data + term * right.matrix.row_stride + column;
    prefetch<Vectors * lanes * sizeof(Stored)>(reinterpret_cast<Span>(from) + ahead);
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) {
      const Vec<float> factors = load_kept(from + part * lanes, Vectors > 1 ? lanes : right.columns - column);
      HOLDALL_UNROLL
      for (int row = 0; row < Height; ++row) sums[row][part] = fma(splat(left[row][term]), factors, sums[row][part]);
    }
  }
  HOLDALL_UNROLL
  for (int row = 0; row < Height; ++row) {
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) store(result[row] + column + part * lanes, sums[row][part]);
  }
}

// result = left x right
template <class Stored>
void multiply_unpacked(Rows<float> result, int64_t rows, Rows<float> left, const Unpacked<Stored>& right) {
  for_each_band(rows, [&](int64_t top, auto height) {
    int64_t column = 0;
    const auto cover = [&]<int Vectors>() __attribute__((always_inline)) {
      for (; column + (Vectors > 1 ? Vectors * kLanes<float> : 1) <= right.columns; column += Vectors * kLanes<float>) {
        multiply_columns<decltype(height)::value, Vectors>(result.from(top, 0), left.from(top, 0), right, column);
      }
    };
    if constexpr (height == 1) cover.template operator()<8>();
    if constexpr (height <= 3) cover.template operator()<4>();
    cover.template operator()<2>();
    cover.template operator()<1>();
  });
}

}  // namespace holdall::HOLDALL_ISA
