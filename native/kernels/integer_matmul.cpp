// inputs:  a[M, K] and b[K, N], each int8 or uint8; a's zero point, a scalar, and b's, [N], as int32.
// outputs: c[M, N] = (a - a's zero) x (b - b's zero), int32, with dense rows.
//
// A lane holds a word of terms. As two 16-bit terms, less their zero points, any factors will do. Four bytes are
// faster where there is an instruction for them. Unless that is a dot product it saturates, and they serve only the
// parts of b that are proved small enough as they are packed. Either way the sums are exact, or wrap, so no choice can
// change a bit. This file is compiled once more for processors that have dot products of bytes.
#include <algorithm>
#include <numeric>

#include "kernels/byte_products.h"
#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/matrix_copy.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kWidth = kLanes<int32_t>;
constexpr int kRows = 5, kVectors = 2, kPanelColumns = kVectors * kWidth;  // The register tile.
constexpr int64_t kChunkTerms = 512, kGroupColumns = 128;  // What is packed at a time stays in the second-level cache.
constexpr int64_t kMostTaskRows = 40 * kRows, kMostTaskColumns = 16 * kGroupColumns;
constexpr int64_t kLeastTaskWork = 1 << 19;  // Multiplications.
constexpr int64_t kPrefetchedTerms = 16;
constexpr int kLargestSafeByte = 64;  // Two products of it with 255 fit in 16 bits.

constexpr bool kHasByteProducts = kHasDots || kPairsAreUnsigned;

// Adds to each lane the products of its terms. Bytes are signed on the right, and on the left only for signed dots.
template <int Terms>
HOLDALL_INLINE void add_products(Words& sums, Words left, Words right) {
  sums = Terms == 4 ? add_dots(sums, left, right) : sums + half_products(left, right);
  settle(sums);
}

// Bytes keep their zero points, so their sums start from column_starts - row_sums * zeros.
struct Tile {
  const int32_t *left, *right;
  int64_t words;
  const int32_t *row_sums, *zeros, *column_starts;
  int32_t* totals;
  int64_t pitch, columns;
  bool resume;
};

template <int Terms, int Rows>
void multiply_tile(const Tile& tile) {
  Words sums[Rows][kVectors] = {};
  HOLDALL_UNROLL
  for (int at = 0; at < (Terms == 4 ? Rows * kVectors : 0); ++at) {
    const int row = at / kVectors, part = at % kVectors;
    sums[row][part] = load(tile.column_starts + part * kWidth) - tile.row_sums[row] * load(tile.zeros + part * kWidth);
  }
  const int32_t *left = tile.left, *right = tile.right;
#pragma GCC unroll 2
  for (int64_t word = 0; word < tile.words; ++word, ++left, right += kPanelColumns) {
    const Words first = load(right), second = load(right + kWidth);
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Words terms = splat(read(left + row * kChunkTerms / Terms));
      add_products<Terms>(sums[row][0], terms, first);
      add_products<Terms>(sums[row][1], terms, second);
    }
  }
  int32_t edge[Rows][kPanelColumns];
  const bool whole = tile.columns >= kPanelColumns;
  HOLDALL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    int32_t* to = whole ? tile.totals + row * tile.pitch : edge[row];
    HOLDALL_UNROLL
    for (int part = 0; part < kVectors; ++part, to += kWidth) {
      store(to, whole && tile.resume ? sums[row][part] + load(to) : sums[row][part]);
    }
  }
  for (int row = 0; !whole && row < Rows; ++row) {
    int32_t* to = tile.totals + row * tile.pitch;
    for (int64_t at = 0; at < tile.columns; ++at) to[at] = edge[row][at] + (tile.resume ? to[at] : 0);
  }
}

template <int Terms>
constexpr void (*kTiles[kRows])(const Tile&) = {multiply_tile<Terms, 1>, multiply_tile<Terms, 2>,
                                                multiply_tile<Terms, 3>, multiply_tile<Terms, 4>,
                                                multiply_tile<Terms, 5>};

template <class Body>
void with_codes(const Operand& operand, int64_t row, int64_t column, const Body& body) {
  const auto call = [&]<class Code>(Code) {
    body(Matrix<Code>{typed<Code>(operand.data), operand.strides[0], operand.strides[1]}.from(row, column));
  };
  operand.dtype == DType::i8 ? call(int8_t{}) : call(uint8_t{});
}

constexpr int64_t kPackedRightBytes = kChunkTerms * kGroupColumns * sizeof(int16_t);

// Some rows by some terms, which meet one group of columns after another.
class Block {
 public:
  Block(const Call& call, int64_t top, int64_t rows, int64_t term, std::byte* scratch)
      : call_(call),
        top_(top),
        rows_(rows),
        term_(term),
        terms_(std::min(kChunkTerms, call.inputs[0].shape[1] - term)),
        left_zero_(read(typed<int32_t>(call.inputs[2].data))),
        right_(typed<int32_t>(scratch)),
        left_(scratch + kPackedRightBytes) {}

  // Returns false, and has done nothing, if the group's bytes could saturate.
  template <int Terms>
  bool multiply(int64_t begin, int64_t columns) {
    const Operand &output = call_.outputs[0], &zeros = call_.inputs[3];
    std::fill_n(zeros_, kGroupColumns, 0);
    for (int64_t at = 0; at < columns; ++at)
      zeros_[at] = read(typed<int32_t>(zeros.data) + (begin + at) * zeros.strides[0]);
    bool safe = true;
    with_codes(call_.inputs[1], term_, begin, [&](auto codes) { safe = pack_right<Terms>(codes, columns); });
    if (!safe) return false;
    if (left_terms_ != Terms) with_codes(call_.inputs[0], top_, term_, [&](auto codes) { pack_left<Terms>(codes); });
    const int64_t words = ceil_div(terms_, Terms), pitch = output.strides[0];
    for (int64_t at = 0; at < columns; at += kPanelColumns) {
      for (int64_t row = 0; row < rows_; row += kRows) {
        kTiles<Terms>[std::min<int64_t>(kRows, rows_ - row) - 1](
            {typed<int32_t>(left_) + row * kChunkTerms / Terms, right_ + at * words, words, row_sums_ + row,
             zeros_ + at, column_starts_ + at, typed<int32_t>(output.data) + (top_ + row) * pitch + begin + at, pitch,
             columns - at, term_ > 0});
      }
    }
    return true;
  }

 private:
  // A left byte is moved into the range that the instruction takes, and its zero point moves with it.
  int32_t left_shift() const { return 128 * ((call_.inputs[0].dtype == DType::i8) - kDotsAreSigned); }

  template <int Terms, class Code>
  void pack_left(Matrix<Code> from) {
    using Term = std::conditional_t<Terms == 4, std::conditional_t<kDotsAreSigned, int8_t, uint8_t>, int16_t>;
    const int32_t shift = Terms == 4 ? left_shift() : -left_zero_;
    const int64_t terms = terms_;
    for (int64_t row = 0; row < rows_; ++row) {
      Term* __restrict to = typed<Term>(left_) + row * kChunkTerms;
      const Code* __restrict codes = from.from(row, 0).data;
      for (int64_t term = 0; term < terms; ++term)
        to[term] = static_cast<Term>(codes[term * from.column_stride] + shift);
      std::fill(to + terms, to + round_up(terms, Terms), 0);
      row_sums_[row] = Terms == 4 ? std::accumulate(to, to + terms, int32_t{0}) : 0;
    }
    left_terms_ = Terms;
  }

  template <int Terms, class Code>
  bool pack_right(Matrix<Code> from, int64_t columns) {
    constexpr int kBits = 32 / Terms, kShift = std::is_signed_v<Code> ? 0 : 128;
    const int64_t terms = terms_, panel_pitch = ceil_div(terms, Terms) * kPanelColumns;
    Vec<uint8_t> largest{};
    std::fill_n(column_starts_, kGroupColumns, 0);
    for (int64_t term = 0; term < terms; term += Terms) {
      int32_t* const to = right_ + term / Terms * kPanelColumns;
      const Matrix<Code> rows = from.from(term, 0);
      for (int64_t at = 0; from.column_stride == 1 && at < columns + kLineBytes; at += kLineBytes) {
        for (int part = 0; part < Terms; ++part) __builtin_prefetch(rows.from(kPrefetchedTerms + part, at).data);
      }
      const auto pack = [&](uint64_t column, int64_t stride, int64_t count, int64_t parts)
          __attribute__((always_inline)) {
        Words word{};
        HOLDALL_UNROLL
        for (int part = 0; part < Terms; ++part) {
          if (part >= parts) continue;
          const Words codes = load_codes(rows.from(part, 0).data + column * stride, stride, count);
          word |= ((Terms == 4 ? codes - kShift : codes - load(zeros_ + column)) & ((1 << kBits) - 1)) << part * kBits;
        }
        if constexpr (Terms == 4) {
          for (int64_t lane = std::max<int64_t>(count, 0); lane < kWidth; ++lane) word[lane] = 0;
          const Vec<uint8_t> raised = (Vec<uint8_t>)word + kLargestSafeByte;
          largest = raised > largest ? raised : largest;
          Words sums = load(column_starts_ + column);
          add_products<4>(sums, splat(0x01010101), word);
          store(column_starts_ + column, sums);
        }
        store(to + column / kPanelColumns * panel_pitch + column % kPanelColumns, word);
      };
      int64_t column = 0;
      for (; from.column_stride == 1 && term + Terms <= terms && column + kWidth <= columns; column += kWidth) {
        pack(column, 1, kWidth, Terms);
      }
      for (; column < round_up(columns, kPanelColumns); column += kWidth) {
        pack(column, from.column_stride, columns - column, terms - term);
      }
    }
    for (int64_t at = 0; Terms == 4 && at < kGroupColumns; ++at) {
      zeros_[at] -= kShift;
      column_starts_[at] =
          (left_zero_ + left_shift()) * (static_cast<int32_t>(terms) * zeros_[at] - column_starts_[at]);
    }
    uint8_t lanes[kVectorBytes];
    store(lanes, largest);
    return kHasDots || *std::max_element(lanes, lanes + kVectorBytes) <= 2 * kLargestSafeByte;
  }

  const Call& call_;
  const int64_t top_, rows_, term_, terms_;
  const int32_t left_zero_;
  int32_t* const right_;
  std::byte* const left_;
  int left_terms_ = 0;  // In each word of the left factor as it is packed now.
  int32_t row_sums_[kMostTaskRows], zeros_[kGroupColumns], column_starts_[kGroupColumns];
};

void multiply_rows(const Call& call, int64_t top, int64_t rows, int64_t begin, int64_t end, std::byte* scratch) {
  [[maybe_unused]] bool as_bytes = true;  // A factor that has one large group probably has more.
  for (int64_t term = 0; term == 0 || term < call.inputs[0].shape[1]; term += kChunkTerms) {
    Block block(call, top, rows, term, scratch);
    for (int64_t group = begin; group < end; group += kGroupColumns) {
      const int64_t columns = std::min(kGroupColumns, end - group);
      if constexpr (kHasByteProducts) {
        if ((as_bytes = as_bytes && block.multiply<4>(group, columns))) continue;
      }
      block.multiply<2>(group, columns);
    }
  }
}

size_t integer_matmul_scratch(const Call& call) {
  return kPackedRightBytes + std::min(call.outputs[0].shape[0], kMostTaskRows) * kChunkTerms * sizeof(int16_t);
}

void integer_matmul(const Call& call, Team& team) {
  const int64_t rows = call.outputs[0].shape[0], columns = call.outputs[0].shape[1];
  if (rows == 0 || columns == 0) return;
  const int64_t height = round_up(ceil_div(rows, ceil_div(rows, kMostTaskRows)), kRows), down = ceil_div(rows, height);
  // Rows are cut no more than they must be, since each block of them packs the right factor again.
  const int64_t affordable = std::max<int64_t>(rows * columns * call.inputs[0].shape[1] / kLeastTaskWork, 1);
  const int64_t wanted = std::min(affordable, team.workers() * (down > 1 ? 4 : int64_t{1}));
  const int64_t strips = std::max(ceil_div(columns, kMostTaskColumns), ceil_div(wanted, down));
  const int64_t width = round_up(ceil_div(columns, strips), kPanelColumns), across = ceil_div(columns, width);
  team.for_each(down * across, [&](int64_t task, Worker worker) {
    const int64_t top = task / across * height, begin = task % across * width;
    multiply_rows(call, top, std::min(height, rows - top), begin, std::min(begin + width, columns), worker.scratch);
  });
}

}  // namespace

const Kernel integer_matmul_kernel{integer_matmul_scratch, integer_matmul};

}  // namespace holdall::HOLDALL_ISA
