// Reading a weight[N, blocks, bytes in a block] as float32, exactly. Its last two axes are dense, and the first
// attribute is its encoding.
//
// decode_blocks
//   inputs:  the weight.
//   outputs: numbers[N, blocks, weights in a block], dense in the last two axes.
// decoding_matmul
//   inputs:  a[M, N], the weight, and up to two addends of the output's shape, whose last two axes are spaced as one.
//   outputs: c[M, blocks, weights in a block], dense in the last two axes.
//   attrs:   encoding, relu. The bits are those of `matmul` on the decoded weight, which is made as it is packed.
#include "kernels/kernels.h"
#include "kernels/loops.h"
#include "kernels/product.h"
#include "kernels/quantized_blocks.h"

namespace holdall::HOLDALL_ISA {
namespace {

// Calls put(lane, term, vector) with the weights of each lane's row, a vector at a time.
template <Coding kCoding>
HOLDALL_INLINE void decode_group(const Group& group, const auto& put) {
#pragma GCC unroll 1
  for (int term = 0; term < kGroupTerms; term += kGroupRows) {
    const Vec<float> scale = kCoding.form == Form::halved && term >= kGroupTerms / 2 ? group.second : group.first;
    Vec<float> square[kGroupRows];
    HOLDALL_UNROLL
    for (int line = 0; line < kGroupRows; ++line) {
      const Words codes = group.codes[term / 4 + line / 4] << (24 - line % 4 * 8) >> 24;
      if constexpr (kCoding.form == Form::shifted) {
        square[line] = fma(scale, as_floats(codes), group.second);
      } else {
        square[line] = scale * as_floats(kCoding.form == Form::bytes ? codes : codes - (1 << (kCoding.bits - 1)));
      }
    }
    transpose<float>(square);
    HOLDALL_UNROLL
    for (int lane = 0; lane < kGroupRows; ++lane) put(lane, term, square[lane]);
  }
}

// Calls put(row, column, vector) for the weights of some rows, in whole groups. Both count from the ranges' starts.
template <class Encoding>
HOLDALL_INLINE void decode(const Operand& weight, Range rows, Range groups, const auto& put) {
  Group unpacked[Encoding::kGroups];
  for (int64_t top = 0; top < rows.count; top += kGroupRows) {
    const int64_t height = rows.count - top;
    for (int64_t group = groups.begin; group < groups.end(); ++group) {
      if (group == groups.begin || group % Encoding::kGroups == 0) {
        unpack_blocks<Encoding>(rows_of(weight, rows.begin + top, group / Encoding::kGroups), 1, unpacked, 1);
      }
      const int64_t column = (group - groups.begin) * kGroupTerms;
      decode_group<Encoding::kCoding>(
          unpacked[group % Encoding::kGroups], [&](int lane, int term, Vec<float> numbers)
                                                   __attribute__((always_inline)) {
                                                     if (lane < height) put(top + lane, column + term, numbers);
                                                   });
    }
  }
}

void decode_blocks(const Call& call, Team& team) {
  const Operand &weight = call.inputs[0], &output = call.outputs[0];
  const int64_t rows = output.shape[0], columns = output.shape[1] * output.shape[2], pitch = output.strides[0];
  with_encoding(call.attrs[0], [&]<class Encoding>(Encoding) {
    for_ranges(team, ceil_div(rows, kGroupRows), kGroupRows * columns, [&](int64_t begin, int64_t end, Worker) {
      const Range own{begin * kGroupRows, std::min(end * kGroupRows, rows) - begin * kGroupRows};
      float* const to = elements<float>(output) + own.begin * pitch;
      decode<Encoding>(weight, own, {0, columns / kGroupTerms}, [=](int64_t row, int64_t column, Vec<float> numbers) {
        store(to + row * pitch + column, numbers);
      });
    });
  });
}

template <class Encoding>
void pack_decoded(const Operand& weight, Range terms, Range columns, Panels<float> panels) {
  const int64_t first = columns.begin / kGroupTerms, skipped = columns.begin % kGroupTerms;
  decode<Encoding>(
      weight, terms, {first, ceil_div(columns.end(), kGroupTerms) - first},
      [=](int64_t term, int64_t column, Vec<float> numbers) __attribute__((always_inline)) {
        const uint64_t place = column - skipped;
        if (place < static_cast<uint64_t>(columns.count)) store(panels.at(term, place), numbers);
      });
}

class DecodingMatmul final : public Product<float> {
 public:
  explicit DecodingMatmul(const Call& call)
      : call_(call),
        weight_(call.inputs[1]),
        left_{elements<float>(call.inputs[0]), call.inputs[0].strides[0], call.inputs[0].strides[1]} {
    rows = call.outputs[0].shape[0];
    columns = call.outputs[0].shape[1] * call.outputs[0].shape[2];
    depth = weight_.shape[0];
    resume = !call.first;
    addend_count = call.last ? static_cast<int>(call.inputs.size()) - 2 : 0;
    relu = call.last && call.attrs[1] != 0;
    choose_left(left_.row_stride, left_.column_stride);
  }

  Chunk chunk_at(int64_t begin) const override { return periodic_chunk(begin, depth, kSumBlock); }

  Matrix<float> left(int64_t, Range rows, Chunk chunk, float* spare, int64_t pitch) const override {
    return as_chosen(left_.from(rows.begin, chunk.begin), rows.count, chunk.depth, spare, pitch);
  }

  void pack_right(int64_t, Chunk chunk, Range columns, Panels<float> panels, Prefetcher*) const override {
    with_encoding(call_.attrs[0], [&]<class Encoding>(Encoding) {
      pack_decoded<Encoding>(weight_, {chunk.begin, chunk.depth}, columns, panels);
    });
  }

  Region left_region(int64_t, Range rows, Chunk chunk) const override {
    return region_of(left_.from(rows.begin, chunk.begin), rows.count, chunk.depth);
  }

  Region right_region(int64_t, Chunk chunk, Range columns) const override {
    const int64_t weights = call_.outputs[0].shape[2], first = columns.begin / weights;
    const int64_t bytes = (ceil_div(columns.end(), weights) - first) * weight_.shape[2];
    return {rows_of(weight_, chunk.begin, first).start, chunk.depth, bytes, weight_.strides[0]};
  }

  void locate(int operand, int64_t, Range rows, RowPlaces<float>& places) const override {
    const Operand& own = operand == 0 ? call_.outputs[0] : call_.inputs[1 + operand];
    for (int64_t row = 0; row < rows.count; ++row) {
      places.starts[row] = elements<float>(own) + (rows.begin + row) * own.strides[0];
    }
    places.column_stride = own.strides[2];
  }

 private:
  const Call& call_;
  const Operand& weight_;
  const Matrix<float> left_;
};

size_t decoding_matmul_scratch(const Call& call) {
  const Operand& output = call.outputs[0];
  return product_scratch_bytes(DType::f32, output.shape[0], call.inputs[1].shape[0], output.shape[1] * output.shape[2]);
}

void decoding_matmul(const Call& call, Team& team) { multiply(DecodingMatmul(call), team); }

}  // namespace

const Kernel decode_blocks_kernel{[](const Call&) { return size_t{0}; }, decode_blocks};
const Kernel decoding_matmul_kernel{decoding_matmul_scratch, decoding_matmul};

}  // namespace holdall::HOLDALL_ISA
