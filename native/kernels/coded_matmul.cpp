// A float32 product whose right factor stays compressed: it is decoded as it is packed, and never exists whole.
//
// inputs:  a[M, K], codes[K or more, N] (for 4 bits, two terms to a row, the first in the low half), scales[blocks, N]
//          and zeros[blocks, N]. Term k is (code - zeros[k / block]) * scales[k / block].
// outputs: c[M, N], with dense rows.
// attrs:   coding, block, transposed. If that is set, a is [M, N] and c is [M, K], and the sum may be cut.
//
// The bits are those of `matmul` on the decoded factor.
#include "kernels/codes.h"
#include "kernels/kernels.h"
#include "kernels/product.h"

namespace holdall::HOLDALL_ISA {
namespace {

enum class Coding : int64_t { int8, uint8, uint4 };

constexpr int kWidth = kLanes<float>;

template <Coding kCoding>
class CodedMatmul final : public Product<float> {
  static constexpr int kBits = kCoding == Coding::uint4 ? 4 : 8;
  using Code = uint8_t;
  static constexpr int kTermsPerCode = 8 / kBits, kTermsPerWord = 32 / kBits;

 public:
  explicit CodedMatmul(const Call& call)
      : call_(call), left_(matrix_of<float>(call.inputs[0])), codes_(matrix_of<Code>(call.inputs[1])) {
    rows = call.outputs[0].shape[0];
    columns = call.outputs[0].shape[1];
    depth = call.inputs[0].shape[1];
    resume = !call.first;
    choose_left(left_.row_stride, left_.column_stride);
  }

  Chunk chunk_at(int64_t begin) const override { return periodic_chunk(begin, depth, kSumBlock); }

  Matrix<float> left(int64_t, Range rows, Chunk chunk, float* spare, int64_t pitch) const override {
    return as_chosen(left_.from(rows.begin, chunk.begin), rows.count, chunk.depth, spare, pitch);
  }

  void pack_right(int64_t, Chunk chunk, Range columns, Panels<float> panels, Prefetcher* ahead) const override {
    const Range terms{chunk.begin, chunk.depth};
    if (transposed_) return pack_transposed(columns, terms, panels, ahead);
    for (int64_t done = 0; done < columns.count; done += kWidth) {
      fetch_for(terms, ahead);
      decode(terms, vector_of(columns, done), panels.at(0, done), kTileColumns<float>);
    }
  }

  Region left_region(int64_t, Range rows, Chunk chunk) const override {
    return region_of(left_.from(rows.begin, chunk.begin), rows.count, chunk.depth);
  }

  Region right_region(int64_t, Chunk chunk, Range columns) const override {
    Range terms{chunk.begin, chunk.depth};
    if (transposed_) std::swap(terms, columns);
    const Matrix<Code> corner = codes_.from(terms.begin / kTermsPerCode, columns.begin);
    return region_of(corner, ceil_div(terms.count, kTermsPerCode), columns.count);
  }

  void locate(int, int64_t, Range rows, RowPlaces<float>& places) const override {
    const Matrix<float> output = matrix_of<float>(call_.outputs[0]);
    for (int64_t row = 0; row < rows.count; ++row) places.starts[row] = output.from(rows.begin + row, 0).data;
    places.column_stride = 1;
  }

 private:
  template <class T>
  static Matrix<T> matrix_of(const Operand& operand) {
    return {elements<T>(operand), operand.strides[0], operand.strides[1]};
  }

  Vec<float> of_block(int input, int64_t block, Range lanes) const {
    const Matrix<float> numbers = matrix_of<float>(call_.inputs[input]).from(block, lanes.begin);
    return load_strided(numbers.data, numbers.column_stride, lanes.count);
  }

  static Range vector_of(Range columns, int64_t done) {
    return {columns.begin + done, std::min<int64_t>(kWidth, columns.count - done)};
  }

  static void fetch_for(Range terms, Prefetcher* ahead) {
    if (ahead != nullptr) ahead->fetch(ceil_div(terms.count * kWidth * kBits / 8, kSpanBytes));
  }

  // The ranges are those of the codes, whose terms are the panels' columns.
  void pack_transposed(Range terms, Range columns, Panels<float> panels, Prefetcher* ahead) const {
    alignas(kVectorBytes) float decoded[kTileColumns<float> * kWidth];
    for (int64_t done = 0; done < columns.count; done += kWidth) {
      fetch_for(terms, ahead);
      const Range lanes = vector_of(columns, done);
      for_each_panel(terms, panels, [&](Range part, float* panel) {
        decode(part, lanes, decoded, kWidth);
        copy_matrix(panel + done * kTileColumns<float>, kTileColumns<float>, {decoded, 1, kWidth}, lanes.count,
                    part.count);
      });
    }
  }

  // Writes a vector of columns for each term, `pitch` apart.
  void decode(Range terms, Range lanes, float* to, int64_t pitch) const {
    const int64_t block = call_.attrs[1];
    for (int64_t term = terms.begin, index = term / block; term < terms.end(); ++index) {
      const int64_t end = std::min(terms.end(), (index + 1) * block);
      decode_block({term, end - term}, lanes, index, to + (term - terms.begin) * pitch, pitch);
      term = end;
    }
  }

  void decode_block(Range terms, Range lanes, int64_t block, float* to, int64_t pitch) const {
    const Vec<float> scales = of_block(2, block, lanes), zeros = of_block(3, block, lanes);
    const auto put = [&](Words bits) __attribute__((always_inline)) {
      const Words whole = kCoding == Coding::int8 ? bits << 24 >> 24 : bits & ((1 << kBits) - 1);
      store(to, (as_floats(whole) - zeros) * scales);
      to += pitch;
    };
    const Matrix<Code> codes = codes_.from(0, lanes.begin);
    int64_t term = terms.begin;
    // Where a column's codes are side by side, each lane takes a word of them at a time.
    if (codes.row_stride == 1 && lanes.count == kWidth && term % kTermsPerCode == 0) {
      for (; term + kTermsPerWord <= terms.end(); term += kTermsPerWord) {
        Words words{};
        HOLDALL_UNROLL
        for (int lane = 0; lane < kWidth; ++lane) {
          words[lane] = read(reinterpret_cast<const int32_t*>(codes.from(term / kTermsPerCode, lane).data));
        }
        HOLDALL_UNROLL
        for (int part = 0; part < kTermsPerWord; ++part) put(words >> part * kBits);
      }
    }
    for (; term < terms.end(); ++term) {
      const Words row = load_codes(codes.from(term / kTermsPerCode, 0).data, codes.column_stride, lanes.count);
      put(row >> static_cast<int>(term % kTermsPerCode) * kBits);
    }
  }

  const Call& call_;
  const Matrix<float> left_;
  const Matrix<Code> codes_;
  const bool transposed_ = call_.attrs[2] != 0;
};

size_t coded_matmul_scratch(const Call& call) {
  const Operand& output = call.outputs[0];
  return product_scratch_bytes(DType::f32, output.shape[0], call.inputs[0].shape[1], output.shape[1]);
}

void coded_matmul(const Call& call, Team& team) {
  switch (static_cast<Coding>(call.attrs[0])) {
    case Coding::int8:
      return multiply(CodedMatmul<Coding::int8>(call), team);
    case Coding::uint8:
      return multiply(CodedMatmul<Coding::uint8>(call), team);
    case Coding::uint4:
      return multiply(CodedMatmul<Coding::uint4>(call), team);
  }
}

}  // namespace

const Kernel coded_matmul_kernel{coded_matmul_scratch, coded_matmul};

}  // namespace holdall::HOLDALL_ISA
