// The sums of one tile of a product, in registers.
#pragma once

#include "kernels/product_tile.h"

namespace holdall::HOLDALL_ISA {

// Terms in one iteration of the inner loop. A core that is shared runs short of instruction slots before arithmetic.
constexpr int kTurnTerms = 4;

// A tile of 64-byte vectors reads a packed panel faster than the hardware brings it into the first-level cache.
constexpr int kTermsAhead = kVectorBytes == 64 ? 8 : 0;

// Walks along a band's left factor. Two pointers and two offsets reach six rows with no arithmetic.
template <class T>
class LeftWalk {
 public:
  LeftWalk(const Matrix<T>& left, int64_t column_stride)
      : second_(left.row_stride * sizeof(T)),
        third_(2 * second_),
        step_(column_stride * sizeof(T)),
        upper_(reinterpret_cast<const std::byte*>(left.data)),
        lower_(upper_ + 3 * second_) {}

  HOLDALL_INLINE T at(int row, int term) const {
    const int64_t offsets[] = {0, second_, third_};
    return read(reinterpret_cast<const T*>((row < 3 ? upper_ : lower_) + offsets[row % 3] + term * step_));
  }

  HOLDALL_INLINE void advance(int terms) {
    upper_ += terms * step_;
    lower_ += terms * step_;
  }

  // Asks for the line that lies so far beyond the first row's next term.
  HOLDALL_INLINE void fetch(int64_t bytes) const { prefetch<kLineBytes>(reinterpret_cast<Span>(upper_) + bytes); }

  // Stops the compiler from keeping each address in a register of its own, for which there are too few.
  HOLDALL_INLINE void hide() { asm("" : "+r"(upper_), "+r"(lower_), "+r"(second_), "+r"(third_)); }

 private:
  int64_t second_, third_, step_;
  const std::byte *upper_, *lower_;
};

// Left to itself in an unrolled loop, GCC overwrites a factor instead, shuffles the sums about and spills them.
template <class V>
HOLDALL_INLINE V add_product(V sum, V a, V b) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return fma(a, b, sum);
}

// The right factor's panels have `Width` columns.
template <class T, int Rows, int Vectors, int Width>
struct Sums {
  Vec<T> parts[Rows][Vectors];

  template <class Visit>
  HOLDALL_INLINE void for_each(Visit visit) {
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      HOLDALL_UNROLL
      for (int part = 0; part < Vectors; ++part) visit(parts[row][part], row, part * kLanes<T>);
    }
  }

  HOLDALL_INLINE void clear() {
    for_each([](Vec<T>& sum, int, int) { sum = Vec<T>{}; });
  }

  template <int Terms>
  HOLDALL_INLINE void add_terms(LeftWalk<T>& left, const T*& right, int64_t pitch) {
    int64_t fourth = 3 * pitch;
    HOLDALL_UNROLL
    for (int term = 0; term < Terms; ++term) {
      left.hide();
      // As in `hide`, for a tile that spans four stored panels.
      if constexpr (Vectors * kLanes<T> > 2 * Width) asm("" : "+r"(right), "+r"(pitch), "+r"(fourth));
      const int64_t panels[] = {0, pitch, 2 * pitch, fourth};
      Vec<T> factors[Vectors];
      HOLDALL_UNROLL
      for (int part = 0; part < Vectors; ++part) {
        const int column = part * kLanes<T>;
        const T* from = right + panels[column / Width] + term * Width + column % Width;
        factors[part] = load(from);
        if constexpr (kTermsAhead > 0 && Terms > 1 && Width == kTileColumns<T>) {
          const Span ahead = reinterpret_cast<Span>(from) + kTermsAhead * Width * sizeof(T);
          __builtin_prefetch(reinterpret_cast<const void*>(ahead));
        }
      }
      HOLDALL_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vec<T> factor = splat(left.at(row, term));
        HOLDALL_UNROLL
        for (int part = 0; part < Vectors; ++part)
          parts[row][part] = add_product(parts[row][part], factor, factors[part]);
      }
    }
    left.advance(Terms);
    right += Terms * Width;
  }

  HOLDALL_INLINE void add_rows(const T* const* rows, int64_t first) {
    for_each([&](Vec<T>& sum, int row, int column) { sum += load(rows[row] + first + column); });
  }

  // Adds the block of `terms` terms from `done` on to the totals, and after the band's last block the addends too.
  template <class Addends>
  HOLDALL_INLINE void finish_block(const Band<T>& band, int64_t done, int64_t terms, const T* const* totals,
                                   const Addends& addends, int64_t first) {
    if (band.resume || done > 0) add_rows(totals, first);
    if (done + terms == band.depth) {
      if (band.addend_count > 0) add_rows(addends(0), first);
      if (band.addend_count > 1) add_rows(addends(1), first);
      if (band.relu) for_each([&](Vec<T>& sum, int, int) { sum = rectify(sum, band.ceiling); });
    }
    store_rows(totals, first);
  }

  HOLDALL_INLINE void store_rows(const T* const* rows, int64_t first) {
    T* starts[Rows];  // Read once, since any store might change `rows` as far as the compiler knows.
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) starts[row] = const_cast<T*>(rows[row]) + first;
    for_each([&](Vec<T>& sum, int row, int column) { store(starts[row] + column, sum); });
  }
};

}  // namespace holdall::HOLDALL_ISA
