// The 16-bit floats that a product's right factor may be stored in. They become float32 in registers, exactly.
#pragma once

#include "kernels/float16.h"
#include "kernels/product_tile.h"
#include "kernels/transpose.h"

namespace holdall::HOLDALL_ISA {

enum class Encoding : int64_t { float16, bfloat16 };

// `first` and `second` widen one of the two neighbours that each lane holds.
struct Float16 {
  uint16_t bits;

  static HOLDALL_INLINE Vec<float> first(Words pairs) { return half_of(pairs, 0); }
  static HOLDALL_INLINE Vec<float> second(Words pairs) { return half_of(pairs, 1); }
};

struct Bfloat16 {
  uint16_t bits;

  static HOLDALL_INLINE Vec<float> first(Words pairs) { return from_bfloat16(pairs); }
  static HOLDALL_INLINE Vec<float> second(Words pairs) { return (Vec<float>)(pairs & ~0xffff); }
};

template <class T>
concept Half = std::is_same_v<T, Float16> || std::is_same_v<T, Bfloat16>;

// The first `count` of a vector's worth of numbers that lie `stride` apart, and zeros in the other lanes.
template <Half Stored>
HOLDALL_INLINE Vec<float> load_widened(const Stored* from, int64_t stride, int64_t count) {
  return Stored::first(load_codes(reinterpret_cast<const uint16_t*>(from), stride, count));
}

// Calls put(term, vector) for each term of at most a vector of columns, in order. Where a column's terms are side by
// side they are transposed in pairs, which takes half the shuffles that float32 does.
template <Half Stored, class Put>
HOLDALL_INLINE void for_each_widened(Matrix<Stored> from, int64_t terms, int64_t columns, Prefetcher* ahead, Put put) {
  const int64_t pairs = from.row_stride == 1 && from.column_stride % 2 == 0 ? terms / 2 : 0;
  for_each_transposed(reinterpret_cast<const float*>(from.data), from.column_stride / 2, pairs, columns, ahead,
                      [&](int64_t pair, int64_t, Vec<float> bits) __attribute__((always_inline)) {
                        put(2 * pair, Stored::first((Words)bits));
                        put(2 * pair + 1, Stored::second((Words)bits));
                      });
  for (int64_t term = 2 * pairs; term < terms; ++term) {
    put(term, load_widened(from.from(term, 0).data, from.column_stride, columns));
  }
}

// As Panels::pack.
template <Half Stored>
void pack_widened(const Panels<float> panels, Matrix<Stored> from, int64_t columns, Prefetcher* ahead) {
  constexpr int64_t lanes = kLanes<float>, width = kTileColumns<float>;
  int64_t column = 0;
  if (from.column_stride == 1) {
    // Row by row, so that each page is visited once.
    const int64_t whole = columns / width, spans = ceil_div(columns * sizeof(Stored), kSpanBytes);
    for (int64_t term = 0; term < panels.depth; ++term) {
      if (ahead != nullptr) ahead->fetch(spans);
      const Stored* source = from.from(term, 0).data;
      float* target = panels.at(term, 0);
      for (int64_t panel = 0; panel < whole; ++panel, source += width, target += panels.pitch()) {
        HOLDALL_UNROLL
        for (int part = 0; part < width; part += lanes) store(target + part, load_widened(source + part, 1, lanes));
      }
    }
    column = whole * width;
  }
  for (; column < columns; column += lanes) {
    float* const target = panels.at(0, column);
    for_each_widened(
        from.from(0, column), panels.depth, std::min(lanes, columns - column), ahead,
        [=](int64_t term, Vec<float> part) __attribute__((always_inline)) { store(target + term * width, part); });
  }
}

}  // namespace holdall::HOLDALL_ISA
