// Kernels that place elements without arithmetic on them.
#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

template <class T>
void copy_if_finite(const Operand& y, const Operand& x, Team& team) {
  const Loops<2> loops({{&x}, {&y}}, x.rank, Order::by_stride);
  const int64_t item = sizeof(T), x_stride = loops.column_stride(0), y_stride = loops.column_stride(1);
  for_ranges(team, loops.count, 1, [&](int64_t begin, int64_t end, Worker) {
    alignas(kAlignment) std::byte buffer[kSumBlock * sizeof(T)];
    Cursor cursor(loops, begin);
    T residue = 0;  // x - x is zero for a finite x, and otherwise NaN.
    for (int64_t count; begin < end; begin += count, cursor.advance(count)) {
      count = std::min({cursor.run(), end - begin, kSumBlock});
      const TileAt from{x.data + cursor[0], 0, x_stride};
      if (x_stride != item) copy_tile({buffer, 0, item}, from, 1, count, item);
      const T* terms = typed<T>(x_stride == item ? from.data : buffer);
      residue += fold_terms<T>(count, Sum{}, [terms](int64_t at, int64_t lanes) {
        const Vec<T> vector = load_up_to(terms + at, lanes);
        return vector - vector;
      });
      if (y.data != x.data) copy_tile({y.data + cursor[1], 0, y_stride}, from, 1, count, item);
    }
    if (residue != 0) team.fail({FaultKind::not_finite, 0, 0});
  });
}

void run_require_finite(const Call& call, Team& team) {
  with_float(call.inputs[0].dtype, [&]<class T>(T) { copy_if_finite<T>(call.outputs[0], call.inputs[0], team); });
}

void run_iota(const Call& call, Team& team) {
  const Operand& y = call.outputs[0];
  for_ranges(team, y.shape[0], 1, [&](int64_t begin, int64_t end, Worker) {
    with_bits(item_bytes(y.dtype), [&, data = y.data, stride = y.strides[0]]<class T>(T) {
      for (int64_t index = begin; index < end; ++index) typed<T>(data)[index * stride] = T(index);
    });
  });
}

void run_concat(const Call& call, Team& team) {
  const int64_t axis = call.attrs[0];
  Operand part = call.outputs[0];
  for (const Operand& input : call.inputs) {
    part.shape[axis] = input.shape[axis];
    copy_operand(team, part, input);
    part.data += part.shape[axis] * part.strides[axis] * item_bytes(part.dtype);
  }
}

void run_embed(const Call& call, Team& team) {
  const Operand &x = call.inputs[0], &y = call.outputs[0];
  if (x.count() < y.count()) {
    std::byte zero[sizeof(int64_t)] = {};
    copy_operand(team, y, {.data = zero, .dtype = y.dtype, .rank = y.rank, .shape = {}, .strides = {}});
  }
  Operand part = y;
  for (int axis = 0; axis < y.rank; ++axis) {
    part.data += call.attrs[2 * axis] * y.strides[axis] * item_bytes(y.dtype);
    part.shape[axis] = x.shape[axis];
    part.strides[axis] *= call.attrs[2 * axis + 1];
  }
  copy_operand(team, part, x);
}

}  // namespace

// x -> y, a copy. It fails if any element is NaN or infinite. y may be x.
const Kernel require_finite_kernel{no_scratch, run_require_finite};

// -> integer y[n] = 0, 1, ..., n - 1.
const Kernel iota_kernel{no_scratch, run_iota};

// Any number of inputs -> y. attrs: axis.
const Kernel concat_kernel{no_scratch, run_concat};

// x -> y, which is zero except that y[start + i * step, ...] = x[i, ...]. attrs: start and step for each axis. A step
// may be negative. Every element of x lands inside y.
const Kernel embed_kernel{no_scratch, run_embed};

}  // namespace holdall::HOLDALL_ISA
