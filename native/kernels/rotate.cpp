// inputs:  x[I, J, K, D], and cos and sin [I, J, K, P], where 2P <= D.
// outputs: y like x, with dense rows. It may be x.
// attrs:   interleaved, backwards.
//
// Turns P pairs of each row by their angles, and copies the rest. Pair i is (2i, 2i + 1) if `interleaved`, and
// otherwise (i, i + P).
#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/matrix_copy.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kTaskElements = 1 << 15;

template <class T>
struct Row {
  T* data;
  int64_t step;

  HOLDALL_INLINE Row(const Operand& array, int64_t i, int64_t j, int64_t k)
      : data(typed<T>(array.data) + i * array.strides[0] + j * array.strides[1] + k * array.strides[2]),
        step(array.strides[3]) {}

  // The entries `start`, `start + gap` and so on, of which `count` are left.
  HOLDALL_INLINE Vec<T> get(int64_t start, int64_t gap, int64_t count) const {
    return load_strided<T>(data + start * step, gap * step, count);
  }

  HOLDALL_INLINE void put(int64_t start, int64_t gap, int64_t count, Vec<T> vector) const {
    if (gap == 1) return store_up_to(data + start, vector, count);
    for (int lane = 0; lane < kLanes<T> && lane < count; ++lane) data[start + lane * gap] = vector[lane];
  }
};

template <class T, int64_t Gap>
void rotate_rows(const Call& call, int64_t begin, int64_t end) {
  const Operand& shaped = call.outputs[0];
  const int64_t middle = shaped.shape[1], inner = shaped.shape[2], width = shaped.shape[3];
  const int64_t pairs = call.inputs[1].shape[3], partner = Gap == 1 ? pairs : 1;
  const T direction = call.attrs[1] != 0 ? -1 : 1;
  int64_t i = begin / inner / middle, j = begin / inner % middle, k = begin % inner;
  for (int64_t row = begin; row < end; ++row) {
    const Row<T> x(call.inputs[0], i, j, k), cos(call.inputs[1], i, j, k), sin(call.inputs[2], i, j, k);
    const Row<T> y(shaped, i, j, k);
    for (int64_t pair = 0; pair < pairs; pair += kLanes<T>) {
      const int64_t left = pairs - pair, at = pair * Gap;
      const Vec<T> a = x.get(at, Gap, left), b = x.get(at + partner, Gap, left);
      const Vec<T> c = cos.get(pair, 1, left), s = sin.get(pair, 1, left) * direction;
      y.put(at, Gap, left, a * c - b * s);
      y.put(at + partner, Gap, left, a * s + b * c);
    }
    for (int64_t at = 2 * pairs; at < width; at += kLanes<T>) y.put(at, 1, width - at, x.get(at, 1, width - at));
    if (++k < inner) continue;
    k = 0;
    if (++j == middle) j = 0, ++i;
  }
}

void rotate(const Call& call, Team& team) {
  const Operand& y = call.outputs[0];
  if (y.count() == 0) return;
  const int64_t rows = y.count() / y.shape[3], task_rows = ceil_div(kTaskElements, y.shape[3]);
  team.for_each(ceil_div(rows, task_rows), [&](int64_t task, Worker) {
    with_float(y.dtype, [&]<class T>(T) {
      const auto run = call.attrs[0] != 0 ? rotate_rows<T, 2> : rotate_rows<T, 1>;
      run(call, task * task_rows, std::min(rows, (task + 1) * task_rows));
    });
  });
}

}  // namespace

const Kernel rotate_kernel{[](const Call&) { return size_t{0}; }, rotate};

}  // namespace holdall::HOLDALL_ISA
