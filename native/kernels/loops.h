// Walking several strided arrays of one shape together.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <span>

#include "kernels/simd.h"
#include "runtime/call.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {

// About this many elements make one task: less would not repay waking a worker.
constexpr int64_t kTaskElements = 32768;

inline size_t no_scratch(const Call&) { return 0; }

// The axes of an operand from `first` on.
struct AxesOf {
  const Operand* operand;
  int first = 0;
};

enum class Order { row_major, by_stride };

// Nested loops, outermost first, over `axes` axes of each operand. Axes that every operand walks as one are merged.
// There are always at least two loops, and the last two are called rows and columns.
template <int Capacity>
struct Loops {
  int operands;
  int rank = 0;
  int64_t count = 1;
  int64_t shape[kMaxRank];
  int64_t byte_strides[kMaxRank][Capacity];

  Loops(const AxesOf (&all)[Capacity], int axes, Order order, int used = Capacity) : operands(used) {
    // The first operand gives the shape and the order.
    const int64_t* sizes = all[0].operand->shape + all[0].first;
    const int64_t* lead = all[0].operand->strides + all[0].first;
    int sorted[kMaxRank], kept = 0;
    for (int axis = 0; axis < axes; ++axis) {
      count *= sizes[axis];
      if (sizes[axis] == 1) continue;
      int place = kept++;
      for (; order == Order::by_stride && place > 0 && std::abs(lead[sorted[place - 1]]) < std::abs(lead[axis]);
           --place) {
        sorted[place] = sorted[place - 1];
      }
      sorted[place] = axis;
    }
    for (int place = 0; place < kept; ++place) append(all, sorted[place], sizes[sorted[place]]);
    while (rank < 2) prepend_single();
  }

  int64_t rows() const { return shape[rank - 2]; }
  int64_t columns() const { return shape[rank - 1]; }
  int64_t row_stride(int operand) const { return byte_strides[rank - 2][operand]; }
  int64_t column_stride(int operand) const { return byte_strides[rank - 1][operand]; }

  // Picks the axis to serve as rows, for a caller that may visit elements in any order. Returns whether an operand
  // lies transposed, so that tiles should be about square.
  bool choose_rows() {
    for (int operand = 0; operand < operands; ++operand) {
      int nearest = rank - 1;
      for (int axis = 0; axis < rank - 1; ++axis) {
        const int64_t stride = std::abs(byte_strides[axis][operand]);
        if (stride != 0 && stride < std::abs(byte_strides[nearest][operand])) nearest = axis;
      }
      if (nearest == rank - 1) continue;
      move_to_rows(nearest);
      return true;
    }
    if (rows() * columns() < kAlignment) move_to_rows(std::max_element(shape, shape + rank - 1) - shape);
    return false;
  }

 private:
  void append(const AxesOf* all, int axis, int64_t size) {
    bool merges = rank > 0;
    for (int operand = 0; operand < operands; ++operand) {
      const Operand& array = *all[operand].operand;
      byte_strides[rank][operand] = array.strides[all[operand].first + axis] * item_bytes(array.dtype);
      merges = merges && byte_strides[rank - 1][operand] == byte_strides[rank][operand] * size;
    }
    if (merges) {
      shape[rank - 1] *= size;
      std::copy_n(byte_strides[rank], operands, byte_strides[rank - 1]);
    } else {
      shape[rank++] = size;
    }
  }

  void prepend_single() {
    shape[rank] = 1;
    std::fill_n(byte_strides[rank], Capacity, 0);
    if (++rank == 2) swap_axes(0, 1);
  }

  void move_to_rows(int axis) {
    for (; axis < rank - 2; ++axis) swap_axes(axis, axis + 1);
  }

  void swap_axes(int one, int other) {
    std::swap(shape[one], shape[other]);
    std::swap_ranges(byte_strides[one], byte_strides[one] + operands, byte_strides[other]);
  }
};

// A position in all but the last `inner` loops, and each operand's byte offset there.
template <int Capacity>
class Cursor {
 public:
  Cursor(const Loops<Capacity>& loops, int64_t position, int inner = 0) : loops_(loops), rank_(loops.rank - inner) {
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      index_[axis] = 0;
      if (position == 0) continue;
      move(axis, position % loops.shape[axis]);
      position /= loops.shape[axis];
    }
  }

  int64_t operator[](int operand) const { return offsets_[operand]; }

  // How many positions the innermost loop has left, this one included.
  int64_t run() const { return loops_.shape[rank_ - 1] - index_[rank_ - 1]; }

  // `count` is at most run().
  HOLDALL_INLINE void advance(int64_t count = 1) {
    for (int axis = rank_ - 1; axis >= 0; --axis, count = 1) {
      if (index_[axis] + count < loops_.shape[axis]) return move(axis, count);
      move(axis, -index_[axis]);
    }
  }

 private:
  HOLDALL_INLINE void move(int axis, int64_t count) {
    index_[axis] += count;
    for (int operand = 0; operand < Capacity && operand < loops_.operands; ++operand) {
      offsets_[operand] += count * loops_.byte_strides[axis][operand];
    }
  }

  const Loops<Capacity>& loops_;
  int rank_;
  int64_t index_[kMaxRank];
  int64_t offsets_[Capacity] = {};
};

// Calls body(begin, end, worker) on ranges that cover `count` items of `elements` elements each.
template <class Body>
void for_ranges(Team& team, int64_t count, int64_t elements, const Body& body) {
  if (count == 0) return;
  const int64_t length = ceil_div(kTaskElements, std::max<int64_t>(elements, 1));
  const int64_t tasks = std::max<int64_t>(count / length, 1);
  team.for_each(tasks, [&](int64_t task, Worker worker) {
    body(task * length, task + 1 == tasks ? count : (task + 1) * length, worker);
  });
}

// Calls body(cursor) at every position, each of which stands for `elements` elements of work.
template <int Capacity, class Body>
void for_positions(Team& team, const Loops<Capacity>& loops, int64_t elements, const Body& body) {
  for_ranges(team, loops.count, elements, [&](int64_t begin, int64_t end, Worker) {
    Cursor cursor(loops, begin);
    for (int64_t position = begin; position < end; ++position, cursor.advance()) body(cursor);
  });
}

// Loops cut into tiles of at most `height` rows by `width` columns, numbered in row-major order.
template <int Capacity>
struct Tiles {
  const Loops<Capacity>& loops;
  int64_t height, width;
  int64_t down = ceil_div(loops.rows(), height), across = ceil_div(loops.columns(), width);

  int64_t count() const { return loops.count / (loops.rows() * loops.columns()) * down * across; }

  // Calls body(offset, rows, columns) for tiles [begin, end); offset(operand) is the byte offset of the tile's corner.
  template <class Body>
  HOLDALL_INLINE void visit(int64_t begin, int64_t end, const Body& body) const {
    Cursor plane(loops, begin / (down * across), 2);
    int64_t row = begin / across % down * height, column = begin % across * width;
    const auto offset = [&](int operand) {
      return plane[operand] + row * loops.row_stride(operand) + column * loops.column_stride(operand);
    };
    for (int64_t tile = begin; tile < end; ++tile) {
      body(offset, std::min(height, loops.rows() - row), std::min(width, loops.columns() - column));
      if ((column += width) < loops.columns()) continue;
      column = 0;
      if ((row += height) < loops.rows()) continue;
      row = 0;
      plane.advance();
    }
  }
};

}  // namespace holdall::HOLDALL_ISA
