#include "kernels/product_tile.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/product_sums.h"

namespace holdall::HOLDALL_ISA {
namespace {

// The tiles that do nearly all the work repay a longer loop: wide, at least this high, and with dense rows on the left.
constexpr int kUnrolledRows = 4;

// Whole tiles only, and addends with dense rows. A Turn of several terms needs dense rows on the left too.
template <class T, int Rows, int Vectors, int Turn, int Width>
void multiply_in_registers(const Band<T>& band, int64_t begin, int64_t end, int spans) {
  constexpr int width = Vectors * kLanes<T>;
  const Span *span = band.ahead.spans, *const spans_end = span + spans, *const written_end = span + band.ahead.written;
  const int gap = std::max(static_cast<int>(band.depth * (end - begin)) / (width * Turn) / (spans + 1), 1) * Turn;
  for (int64_t first = begin; first < end; first += width) {
    LeftWalk<T> left(band.left, Turn > 1 ? 1 : band.left.column_stride);
    const T* right = band.stored ? band.stored.from(0, first).data : band.right.at(0, first);
    int64_t done = 0;
    do {
      Sums<T, Rows, Vectors, Width> sums;
      sums.clear();
      const int64_t terms = std::min(band.block, band.depth - done);
      for (const T* const turns_end = right + terms / Turn * Turn * Width; right != turns_end;) {
        const T* stop = turns_end;
        if (span != spans_end) {
          span < written_end ? prefetch(*span, Use::write) : prefetch(*span);
          ++span;
          stop = std::min(stop, right + gap * Width);
        }
        do sums.template add_terms<Turn>(left, right, band.stored.pitch);
        while (right != stop);
      }
      for (int64_t rest = terms % Turn; rest > 0; --rest) sums.template add_terms<1>(left, right, band.stored.pitch);

      sums.finish_block(band, done, terms, band.totals, [&](int addend) { return band.addends[addend]; }, first);
      done += terms;
    } while (done < band.depth);
  }
}

template <class T, int Width, int... Size>
constexpr auto list_tiles(std::integer_sequence<int, Size...>) {
  return std::array{&multiply_in_registers<T, Size / kTileVectors<T> + 1, Size % kTileVectors<T> + 1, 1, Width>...};
}

template <class T, int Width = kTileColumns<T>>
HOLDALL_INLINE auto choose_tile(const Band<T>& band, int rows, int64_t vectors) {
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (Width != kStoredColumns) {
      if (band.stored) return choose_tile<T, kStoredColumns>(band, rows, vectors);
    }
    static constexpr std::array unrolled{&multiply_in_registers<T, 4, kTileVectors<T>, kTurnTerms, Width>,
                                         &multiply_in_registers<T, 5, kTileVectors<T>, kTurnTerms, Width>,
                                         &multiply_in_registers<T, 6, kTileVectors<T>, kTurnTerms, Width>};
    if (vectors == kTileVectors<T> && rows >= kUnrolledRows && band.left.column_stride == 1) {
      return unrolled[rows - kUnrolledRows];
    }
  }
  static constexpr auto tiles = list_tiles<T, Width>(std::make_integer_sequence<int, kTileRows * kTileVectors<T>>{});
  return tiles[(rows - 1) * kTileVectors<T> + vectors - 1];
}

// Where the panel that holds column `begin` ends, or `end` if that comes first.
template <class T>
int64_t panel_end(int64_t begin, int64_t end) {
  return std::min(end, round_up(begin + 1, kTileColumns<T>));
}

template <class T>
HOLDALL_INLINE void multiply_whole_vectors(const Band<T>& band, int rows, int64_t begin, int64_t end, int spans) {
  for (int64_t stop; begin < end; begin = stop, spans = 0) {
    const int64_t width = panel_end<T>(begin, end) - begin;
    stop = width == kTileColumns<T> ? end - end % kTileColumns<T> : begin + width;
    choose_tile(band, rows, width / kLanes<T>)(band, begin, stop, spans);
  }
}

// For a ragged edge or a strided addend: the sums of one panel go through a small buffer, and the epilogue follows.
template <class T>
__attribute__((noinline)) void multiply_through_buffer(const Band<T>& band, int rows, int64_t begin, int64_t columns) {
  alignas(kVectorBytes) T buffer[kTileRows][kTileColumns<T>];
  Band<T> plain;
  plain.left = band.left;
  if (band.stored) {
    plain.stored = band.stored.from(0, begin);
  } else {
    plain.right = {band.right.at(0, begin), band.right.depth};
  }
  plain.depth = band.depth;
  plain.block = band.block;
  plain.resume = band.resume;
  for (int row = 0; row < rows; ++row) {
    plain.totals[row] = buffer[row];
    for (int column = 0; band.resume && column < columns; column += kLanes<T>) {
      store(buffer[row] + column, load_up_to<T>(band.totals[row] + begin + column, columns - column));
    }
  }
  multiply_whole_vectors(plain, rows, 0, round_up(columns, kLanes<T>), 0);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes<T>) {
      Vec<T> sum = load(buffer[row] + column);
      for (int addend = 0; addend < band.addend_count; ++addend) {
        const int64_t stride = band.addend_strides[addend];
        sum += load_strided(band.addends[addend][row] + (begin + column) * stride, stride, columns - column);
      }
      store_up_to(band.totals[row] + begin + column, band.relu ? rectify(sum, band.ceiling) : sum, columns - column);
    }
  }
}

}  // namespace

template <class T>
void multiply_band(const Band<T>& band, int rows, int64_t begin, int64_t end) {
  const auto strides = band.addend_strides;
  if (std::all_of(strides, strides + band.addend_count, [](int64_t stride) { return stride == 1; })) {
    const int64_t whole = end % kLanes<T> == 0 ? end : std::max(begin, end - end % kTileColumns<T>);
    multiply_whole_vectors(band, rows, begin, whole, band.ahead.count);
    begin = whole;
  }
  for (int64_t stop; begin < end; begin = stop) {
    stop = panel_end<T>(begin, end);
    multiply_through_buffer(band, rows, begin, stop - begin);
  }
}

template <class T>
void Panels<T>::pack(Matrix<T> from, int64_t columns, Prefetcher* ahead) const {
  constexpr int64_t width = kTileColumns<T>;
  int64_t column = 0;
  if (from.column_stride == 1) {
    // Row by row, so that each page is visited once.
    const int64_t panels = columns / width, step = pitch(), spans = ceil_div(columns * sizeof(T), kSpanBytes);
    for (int64_t term = 0, terms = depth; term < terms; ++term) {
      if (ahead != nullptr) ahead->fetch(spans);
      const T* source = from.from(term, 0).data;
      T* target = at(term, 0);
      for (int64_t panel = 0; panel < panels; ++panel, source += width, target += step) {
        HOLDALL_UNROLL
        for (int part = 0; part < width; part += kLanes<T>) store(target + part, load(source + part));
      }
    }
    column = panels * width;
  }
  for (; column < columns; column += width) {
    copy_matrix(at(0, column), width, from.from(0, column), depth, std::min(width, columns - column), ahead);
  }
}

template struct Panels<float>;
template struct Panels<double>;
template void multiply_band(const Band<float>&, int, int64_t, int64_t);
template void multiply_band(const Band<double>&, int, int64_t, int64_t);

}  // namespace holdall::HOLDALL_ISA
