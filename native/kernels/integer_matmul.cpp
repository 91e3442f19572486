// inputs:  a[M, K] and b[K, N], each int8 or uint8; a's zero point, a scalar, and b's, [N], as int32.
// outputs: c[M, N] = (a - a's zero) x (b - b's zero), int32, with dense rows.
//
// Both factors are packed as pairs of 16-bit terms, less their zero points, so no product saturates. The sums are
// exact, or wrap, and so no order of adding can change a bit.
#include <algorithm>

#include "kernels/codes.h"
#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/matrix_copy.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int kWidth = kLanes<int32_t>;
constexpr int kRows = 6, kVectors = 2, kPanelColumns = kVectors * kWidth;  // The register tile.
constexpr int64_t kChunkTerms = 512, kGroupColumns = 128;  // What is packed at a time stays in the second-level cache.
constexpr int64_t kMostTaskRows = 32 * kRows, kMostTaskColumns = 16 * kGroupColumns;
constexpr int64_t kLeastTaskWork = 1 << 19;  // Multiplications.
constexpr int64_t kPrefetchedTerms = 16;

// Adds to each lane the products of its two pairs of halves.
HOLDALL_INLINE void add_products(Words& sums, Words a, Words b) {
#if defined(__AVX512F__)
  sums += (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  sums += (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  sums += (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  sums += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
#if defined(__x86_64__)
  asm volatile("" : "+v"(sums));  // Or the compiler makes several products first, and runs out of registers.
#endif
}

struct Totals {
  int32_t* data;
  int64_t pitch, columns;
  bool resume;
};

// Rows of `left` are kChunkTerms apart.
template <int Rows>
void multiply_tile(const int16_t* left, const int32_t* panel, int64_t pairs, Totals totals) {
  Words sums[Rows][kVectors] = {};
#pragma GCC unroll 2
  for (int64_t pair = 0; pair < pairs; ++pair, left += 2, panel += kPanelColumns) {
    const Words first = load(panel), second = load(panel + kWidth);
    HOLDALL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Words terms = splat(read(reinterpret_cast<const int32_t*>(left + row * kChunkTerms)));
      add_products(sums[row][0], terms, first);
      add_products(sums[row][1], terms, second);
    }
  }
  int32_t edge[Rows][kPanelColumns];
  const bool whole = totals.columns >= kPanelColumns;
  HOLDALL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    int32_t* to = whole ? totals.data + row * totals.pitch : edge[row];
    HOLDALL_UNROLL
    for (int part = 0; part < kVectors; ++part, to += kWidth) {
      store(to, whole && totals.resume ? sums[row][part] + load(to) : sums[row][part]);
    }
  }
  for (int row = 0; !whole && row < Rows; ++row) {
    int32_t* to = totals.data + row * totals.pitch;
    for (int64_t at = 0; at < totals.columns; ++at) to[at] = edge[row][at] + (totals.resume ? to[at] : 0);
  }
}

constexpr decltype(&multiply_tile<1>) kTiles[kRows] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                       multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};

template <class Code>
void pack_left(int16_t* __restrict to, Matrix<Code> from, int64_t rows, int64_t terms, int32_t zero) {
  for (int64_t row = 0; row < rows; ++row, to += kChunkTerms) {
    const Code* __restrict codes = from.from(row, 0).data;
    if (from.column_stride == 1) {
      for (int64_t term = 0; term < terms; ++term) to[term] = static_cast<int16_t>(codes[term] - zero);
    } else {
      for (int64_t term = 0; term < terms; ++term) to[term] = static_cast<int16_t>(codes[term * from.column_stride] - zero);
    }
    if (terms % 2 == 1) to[terms] = 0;
  }
}

// An odd last term is paired with itself, and meets a zero in the left factor.
template <class Code>
void pack_right(int32_t* to, Matrix<Code> from, int64_t terms, int64_t columns, const int32_t* zeros) {
  const int64_t panel_pitch = ceil_div(terms, 2) * kPanelColumns;
  for (int64_t term = 0; term < terms; term += 2, to += kPanelColumns) {
    const Code *even = from.from(term, 0).data, *odd = from.from(std::min(term + 1, terms - 1), 0).data;
    for (int64_t at = 0; from.column_stride == 1 && at < columns + kLineBytes; at += kLineBytes) {
      __builtin_prefetch(even + kPrefetchedTerms * from.row_stride + at);
      __builtin_prefetch(odd + kPrefetchedTerms * from.row_stride + at);
    }
    const auto pack = [&](int64_t column, int64_t stride, int64_t count) __attribute__((always_inline)) {
      const Words low = load_codes(even + column * stride, stride, count) - load(zeros + column);
      const Words high = load_codes(odd + column * stride, stride, count) - load(zeros + column);
      store(to + column / kPanelColumns * panel_pitch + column % kPanelColumns, (low & 0xffff) | high << 16);
    };
    int64_t column = 0;
    for (; from.column_stride == 1 && column + kPanelColumns <= columns; column += kPanelColumns) {
      pack(column, 1, kWidth);
      pack(column + kWidth, 1, kWidth);
    }
    for (; column < round_up(columns, kPanelColumns); column += kWidth) pack(column, from.column_stride, columns - column);
  }
}

template <class Body>
void with_codes(const Operand& operand, int64_t row, int64_t column, const Body& body) {
  const auto call = [&]<class Code>(Code) {
    body(Matrix<Code>{typed<Code>(operand.data), operand.strides[0], operand.strides[1]}.from(row, column));
  };
  operand.dtype == DType::i8 ? call(int8_t{}) : call(uint8_t{});
}

constexpr int64_t kPackedRightBytes = kChunkTerms * kGroupColumns * sizeof(int16_t);

void multiply_block(const Call& call, int64_t top, int64_t rows, int64_t begin, int64_t end, std::byte* scratch) {
  const Operand &output = call.outputs[0], &right_zeros = call.inputs[3];
  const int64_t depth = call.inputs[0].shape[1];
  int32_t* const right = typed<int32_t>(scratch);
  int16_t* const left = typed<int16_t>(scratch + kPackedRightBytes);
  for (int64_t term = 0; term == 0 || term < depth; term += kChunkTerms) {
    const int64_t terms = std::min(kChunkTerms, depth - term), pairs = ceil_div(terms, 2);
    const int32_t left_zero = read(typed<int32_t>(call.inputs[2].data));
    with_codes(call.inputs[0], top, term, [&](auto codes) { pack_left(left, codes, rows, terms, left_zero); });
    for (int64_t group = begin; group < end; group += kGroupColumns) {
      const int64_t columns = std::min(kGroupColumns, end - group);
      int32_t zeros[kGroupColumns] = {};
      for (int64_t at = 0; at < columns; ++at) {
        zeros[at] = read(typed<int32_t>(right_zeros.data) + (group + at) * right_zeros.strides[0]);
      }
      with_codes(call.inputs[1], term, group, [&](auto codes) { pack_right(right, codes, terms, columns, zeros); });
      for (int64_t at = 0; at < columns; at += kPanelColumns) {
        for (int64_t row = 0; row < rows; row += kRows) {
          int32_t* const corner = typed<int32_t>(output.data) + (top + row) * output.strides[0] + group + at;
          kTiles[std::min<int64_t>(kRows, rows - row) - 1](left + row * kChunkTerms, right + at * pairs, pairs,
                                                           {corner, output.strides[0], columns - at, term > 0});
        }
      }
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
    multiply_block(call, top, std::min(height, rows - top), begin, std::min(begin + width, columns), worker.scratch);
  });
}

}  // namespace

const Kernel integer_matmul_kernel{integer_matmul_scratch, integer_matmul};

}  // namespace holdall::HOLDALL_ISA
