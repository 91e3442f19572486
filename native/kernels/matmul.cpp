// inputs:  a[batch..., M, K], b[batch..., K, N], and up to two addends of the output's shape.
// outputs: c[batch..., M, N], with dense rows.
// attrs:   period, relu, and for a uint16 b its encoding: it holds the bits of 16-bit floats, and c is float32.
//
// The last piece of the sum leaves c = (total + addend 0) + addend 1, rectified if `relu` is set.
//
// A float32 b with no batch may be a weight in P stored panels, or its transpose. The axis that runs across the panels
// is then two axes, which in every other operand are evenly spaced as one:
//   a[M, K] b[K, P, 16] c[M, P, 16], or a[M, P, 16] b[P, 16, N] c[M, N].
#include "kernels/halves.h"
#include "kernels/kernels.h"
#include "kernels/thin_product.h"

namespace holdall::HOLDALL_ISA {
namespace {

// Elements of the right factor: fewer are in the cache anyway, and more would make a task too long.
constexpr int64_t kLeastThinTask = 1 << 14;
constexpr int64_t kMostThinTask = 1 << 22;

template <class T, class Stored = T>
class Matmul : public Product<T> {
 public:
  explicit Matmul(const Call& call) : call_(call), batch_rank_(call.outputs[0].rank - 2) {
    const Operand& output = call.outputs[0];
    row_axis_ = batch_rank_;
    this->rows = output.shape[row_axis_];
    this->columns = output.shape[output.rank - 1];
    this->depth = call.inputs[0].shape[output.rank - 1];
    this->resume = !call.first;
    this->addend_count = call.last ? static_cast<int>(call.inputs.size()) - 2 : 0;
    this->relu = call.last && call.attrs[1] != 0;
    // Items that share the right factor become more rows of one product, which packs it less often.
    for (; batch_rank_ > 0 && continues_rows(batch_rank_ - 1); --batch_rank_) {
      if (this->rows == 1) row_axis_ = batch_rank_ - 1;
      this->rows *= output.shape[batch_rank_ - 1];
    }
    for (int axis = 0; axis < batch_rank_; ++axis) this->batch *= output.shape[axis];
    this->choose_left(call.inputs[0].strides[row_axis_], call.inputs[0].strides[output.rank - 1]);
  }

  Chunk chunk_at(int64_t begin) const override { return periodic_chunk(begin, this->depth, call_.attrs[0]); }

  Matrix<T> left(int64_t item, Range rows, Chunk chunk, T* spare, int64_t pitch) const override {
    return this->as_chosen(left_of(item).from(rows.begin, chunk.begin), rows.count, chunk.depth, spare, pitch);
  }

  void pack_right(int64_t item, Chunk chunk, Range columns, Panels<T> panels, Prefetcher* ahead) const override {
    const Matrix<Stored> corner = right_of(item).from(chunk.begin, columns.begin);
    if constexpr (Half<Stored>) {
      pack_widened(panels, corner, columns.count, ahead);
    } else {
      panels.pack(corner, columns.count, ahead);
    }
  }

  Region left_region(int64_t item, Range rows, Chunk chunk) const override {
    return region_of(left_of(item).from(rows.begin, chunk.begin), rows.count, chunk.depth);
  }

  Region right_region(int64_t item, Chunk chunk, Range columns) const override {
    return region_of(right_of(item).from(chunk.begin, columns.begin), chunk.depth, columns.count);
  }

  void locate(int operand, int64_t item, Range rows, RowPlaces<T>& places) const override {
    const Matrix<T> matrix = matrix_of(operand == 0 ? call_.outputs[0] : call_.inputs[1 + operand], item, row_axis_);
    for (int64_t row = 0; row < rows.count; ++row) places.starts[row] = matrix.from(rows.begin + row, 0).data;
    places.column_stride = matrix.column_stride;
  }

  void run(Team& team) const { is_thin() ? run_thin(team) : multiply(*this, team); }

 private:
  bool is_thin() const {
    const int64_t most_rows = this->stored ? kMaxThinPanelRows : kMaxThinRows;
    if (this->batch == 0 || this->rows == 0 || this->rows > most_rows) return false;
    const Matrix<Stored> right = right_of(0);
    if (Half<Stored> && right.column_stride != 1 && this->rows > kMaxThinWidenedRows) return false;
    return this->depth * this->columns >= kLeastThinTask && left_of(0).column_stride == 1 &&
           (right.row_stride == 1 || right.column_stride == 1);
  }

  void run_thin(Team& team) const {
    const int64_t size = this->depth * this->columns,
                  sharers = std::min(ceil_div(team.workers(), this->batch), size / kLeastThinTask);
    const int64_t parts = round_up(ceil_div(size, kMostThinTask), sharers);
    const int64_t width = round_up(ceil_div(this->columns, parts), kLineBytes / sizeof(Stored)),
                  strips = ceil_div(this->columns, width);
    team.for_each(this->batch * strips, [&](int64_t task, Worker) {
      const int64_t item = task / strips, begin = task % strips * width;
      multiply_thin(*this, item, left_of(item), right_of(item), {begin, std::min(width, this->columns - begin)});
    });
  }

  bool continues_rows(int axis) const {
    if (call_.outputs[0].shape[axis] == 1) return true;
    const auto continues = [&](const Operand& operand) {
      return this->rows == 1 || operand.strides[axis] == this->rows * operand.strides[row_axis_];
    };
    return call_.inputs[1].strides[axis] == 0 && continues(call_.inputs[0]) && continues(call_.outputs[0]) &&
           std::all_of(call_.inputs.begin() + 2, call_.inputs.end(), continues);
  }

  template <class Element = T>
  Matrix<Element> matrix_of(const Operand& operand, int64_t item, int row_axis) const {
    const Element* data = elements<Element>(operand);
    for (int axis = batch_rank_ - 1; axis >= 0; --axis) {
      const int64_t size = call_.outputs[0].shape[axis];
      data += item % size * operand.strides[axis];
      item /= size;
    }
    return {data, operand.strides[row_axis], operand.strides[operand.rank - 1]};
  }

  Matrix<T> left_of(int64_t item) const { return matrix_of(call_.inputs[0], item, row_axis_); }
  Matrix<Stored> right_of(int64_t item) const {
    return matrix_of<Stored>(call_.inputs[1], item, call_.inputs[1].rank - 2);
  }

  const Call& call_;
  int batch_rank_;
  int row_axis_;
};

// A call on panels, with each pair of axes as one. The strides of its b hold only inside a panel.
class Joined {
 public:
  explicit Joined(const Call& call) : output_(joined(call.outputs[0], 1)), call_(call) {
    for (size_t index = 0; index < call.inputs.size(); ++index) {
      inputs_[index] = joined(call.inputs[index], index == 1 && call.outputs[0].rank == 2 ? 0 : 1);
    }
    call_.inputs = {inputs_, call.inputs.size()};
    call_.outputs = {&output_, 1};
  }

  const Call& call() const { return call_; }

 private:
  static Operand joined(const Operand& x, int axis) {
    if (x.rank == 2) return x;
    Operand matrix{x.data, x.dtype, 2, {x.shape[0], x.shape[2]}, {x.strides[1 - axis], x.strides[2]}};
    matrix.shape[axis] *= x.shape[1];
    return matrix;
  }

  Operand inputs_[2 + kMaxAddends];
  const Operand output_;
  Call call_;
};

class ByPanels final : public Matmul<float> {
 public:
  ByPanels(const Joined& joined, const Operand& b) : Matmul(joined.call()) {
    stored = {elements<float>(b), b.strides[1]};
  }

  Region right_region(int64_t, Chunk chunk, Range columns) const override {
    return stored.from(chunk.begin, columns.begin).region(chunk.depth, columns.count);
  }
};

// The weight's columns are this product's terms, so each panel is packed by itself.
class ByTransposedPanels final : public Matmul<float> {
 public:
  ByTransposedPanels(const Joined& joined, const Operand& b)
      : Matmul(joined.call()), weight_{elements<float>(b), b.strides[0]} {}

  void pack_right(int64_t, Chunk chunk, Range columns, Panels<float> panels, Prefetcher* ahead) const override {
    for (int64_t term = chunk.begin, end; term < chunk.end(); term = end) {
      end = std::min(chunk.end(), round_up(term + 1, kStoredColumns));
      for_each_panel(columns, panels, [&](Range part, float* panel) {
        copy_matrix(panel + (term - chunk.begin) * kTileColumns<float>, kTileColumns<float>,
                    {weight_.from(part.begin, term).data, 1, kStoredColumns}, end - term, part.count, ahead);
      });
    }
  }

  Region right_region(int64_t, Chunk chunk, Range columns) const override {
    return weight_.from(columns.begin, chunk.begin).region(columns.count, chunk.depth);
  }

 private:
  const StoredPanels<float> weight_;
};

size_t matmul_scratch(const Call& call) {
  const Operand &a = call.inputs[0], &c = call.outputs[0];
  if (a.rank < c.rank) return product_scratch_bytes(a.dtype, a.shape[0], a.shape[1], 0);
  if (a.rank > c.rank) return matmul_scratch(Joined(call).call());
  int64_t rows = 1;
  for (int axis = 0; axis < a.rank - 1; ++axis) rows *= c.shape[axis];
  return product_scratch_bytes(a.dtype, rows, a.shape[a.rank - 1], c.shape[a.rank - 1]);
}

void matmul(const Call& call, Team& team) {
  const Operand &a = call.inputs[0], &b = call.inputs[1], &c = call.outputs[0];
  if (c.dtype == DType::f64) return multiply(Matmul<double>(call), team);
  if (a.rank < c.rank) return ByPanels(Joined(call), b).run(team);
  if (a.rank > c.rank) return multiply(ByTransposedPanels(Joined(call), b), team);
  if (b.dtype != DType::u16) return Matmul<float>(call).run(team);
  switch (static_cast<Encoding>(call.attrs[2])) {
    case Encoding::float16:
      return Matmul<float, Float16>(call).run(team);
    case Encoding::bfloat16:
      return Matmul<float, Bfloat16>(call).run(team);
  }
}

}  // namespace

const Kernel matmul_kernel{matmul_scratch, matmul};

}  // namespace holdall::HOLDALL_ISA
