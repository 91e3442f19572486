// Kernels that walk along the last axis in order.
#include <bit>
#include <functional>

#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

// top_k rules out this many numbers at a time.
constexpr int64_t kScreened = 64;

// As in NumPy, a NaN is more extreme than any number.
template <class T>
bool same(T a, T b) {
  return a == b || (a != a && b != b);
}

template <class T, class Extreme>
int64_t find_extreme(Line<T>& line, int64_t length, bool take_last) {
  T best = Extreme::template identity<T>;
  int64_t begin = 0, end = std::min(length, kSumBlock);
  for_blocks(length, [&](int64_t start, int64_t count) {
    const T candidate = fold_block(line.block(start, count), count, Extreme{});
    if (same(candidate, best) ? !take_last : same(Extreme{}(best, candidate), best)) return;
    best = candidate;
    begin = start;
    end = start + count;
  });
  int64_t index = take_last ? end - 1 : begin;
  for (int64_t left = end - begin; left > 1 && !same(line[index], best); --left) index += take_last ? -1 : 1;
  return index;
}

// Any nonzero byte is true, so the bytes cannot be compared as numbers.
int64_t find_truth(const Line<uint8_t>& line, int64_t length, bool truth, bool take_last) {
  for (int64_t step = 0; step < length; ++step) {
    const int64_t index = take_last ? length - 1 - step : step;
    if ((line[index] != 0) == truth) return index;
  }
  return take_last ? length - 1 : 0;
}

template <class T>
int64_t arg_extreme(const Operand& x, int64_t offset, bool is_min, bool take_last) {
  Line<T> line(x, offset);
  const int64_t length = line_length(x);
  if constexpr (std::is_same_v<T, uint8_t>) {
    if (x.dtype == DType::boolean) return find_truth(line, length, !is_min, take_last);
  }
  return is_min ? find_extreme<T, Min>(line, length, take_last) : find_extreme<T, Max>(line, length, take_last);
}

void run_arg_extreme(const Call& call, Team& team) {
  const Operand &x = call.inputs[0], &y = call.outputs[0];
  const auto find = with_number(x.dtype, []<class T>(T) { return &arg_extreme<T>; });
  for_positions(team, Loops<2>({{&x}, {&y}}, x.rank - 1, Order::by_stride), line_length(x), [&](const Cursor<2>& at) {
    *typed<int64_t>(y.data + at[1]) = find(x, at[0], call.attrs[0], call.attrs[1]);
  });
}

// Orders the positions of a line, best first, as entries of a heap. Those of 64-bit numbers are the positions.
template <class T>
struct ByLookup {
  const Line<T>& line;
  bool smallest;

  int64_t entry(int64_t position) const { return position; }
  int64_t position(int64_t entry) const { return entry; }
  bool operator()(int64_t one, int64_t other) const {
    const T a = line[one], b = line[other];
    return same(a, b) ? one < other : (a > b || a != a) != smallest;
  }
};

// A narrower number fits above its position, so that entries compare as integers.
template <class T>
struct ByKey : ByLookup<T>, std::less<int64_t> {
  using std::less<int64_t>::operator();

  int64_t entry(int64_t position) const {
    const int32_t key = key_of(this->line[position]);
    return int64_t{this->smallest ? key : ~key} << 32 | position;
  }
  int64_t position(int64_t entry) const { return entry & UINT32_MAX; }

  static int32_t key_of(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      const int32_t size = std::bit_cast<int32_t>(value) & INT32_MAX;
      return value != value ? INT32_MAX : value == 0 ? 0 : value < 0 ? -size : size;
    } else {
      return std::is_same_v<T, uint32_t> ? value ^ INT32_MIN : value;
    }
  }
};

// Keeps the best entries so far in a heap, which lies in the result and has the worst of them on top.
template <class T, class Order>
void choose(Line<T>& line, int64_t length, Order order, int64_t* chosen, int64_t count) {
  for (int64_t position = 0; position < count; ++position) chosen[position] = order.entry(position);
  std::make_heap(chosen, chosen + count, order);
  for (int64_t start = count; start < length; start += kScreened) {
    const int64_t size = std::min(kScreened, length - start);
    const T *block = line.block(start, size), worst = line[order.position(chosen[0])];
    // Soon most blocks hold nothing better. A NaN on either side fails both comparisons.
    if (order.smallest ? fold_block(block, size, Min{}) >= worst : fold_block(block, size, Max{}) <= worst) continue;
    for (int64_t at = 0; at < size; ++at) {
      if (order.smallest ? read(block + at) >= worst : read(block + at) <= worst) continue;
      const int64_t entry = order.entry(start + at);
      if (!order(entry, chosen[0])) continue;
      std::pop_heap(chosen, chosen + count, order);
      chosen[count - 1] = entry;
      std::push_heap(chosen, chosen + count, order);
    }
  }
  std::sort_heap(chosen, chosen + count, order);
  for (int64_t place = 0; place < count; ++place) chosen[place] = order.position(chosen[place]);
}

template <class T>
void top_k(const Operand& x, int64_t offset, bool smallest, int64_t* chosen, int64_t count) {
  Line<T> line(x, offset);
  const int64_t length = line_length(x);
  if constexpr (sizeof(T) <= 4) {
    if (length <= UINT32_MAX) return choose(line, length, ByKey<T>{{line, smallest}, {}}, chosen, count);
  }
  choose(line, length, ByLookup<T>{line, smallest}, chosen, count);
}

void run_top_k(const Call& call, Team& team) {
  const Operand &x = call.inputs[0], &y = call.outputs[0];
  if (y.count() == 0) return;
  const auto pick = with_number(x.dtype, []<class T>(T) { return &top_k<T>; });
  for_positions(team, Loops<2>({{&x}, {&y}}, x.rank - 1, Order::by_stride), line_length(x), [&](const Cursor<2>& at) {
    pick(x, at[0], call.attrs[0], typed<int64_t>(y.data + at[1]), line_length(y));
  });
}

template <class T>
void cumsum(const Operand& x, int64_t x_offset, const Operand& y, int64_t y_offset) {
  const T* from = typed<T>(x.data + x_offset);
  T* to = typed<T>(y.data + y_offset);
  const int64_t length = line_length(x), from_stride = x.strides[x.rank - 1], to_stride = y.strides[y.rank - 1];
  T total = 0;
  for (int64_t index = 0; index < length; ++index) to[index * to_stride] = total += read(from + index * from_stride);
}

void run_cumsum(const Call& call, Team& team) {
  const Operand &y = call.outputs[0], &x = with_dense_lines(team, call.inputs[0], y);
  const auto add_up = with_wrapping(x.dtype, []<class T>(T) { return &cumsum<T>; });
  for_positions(team, Loops<2>({{&x}, {&y}}, x.rank - 1, Order::by_stride), line_length(x),
                [&](const Cursor<2>& at) { add_up(x, at[0], y, at[1]); });
}

}  // namespace

// x[..., n] -> int64 y[...], with n at least 1. attrs: is_min, take_last.
const Kernel arg_extreme_kernel{no_scratch, run_arg_extreme};

// x[..., n] -> int64 y[..., k], with k at most n and y's last axis dense: the positions of the k largest, in order.
// Of equal entries the earlier comes first, and a NaN is larger than any number. attrs: smallest.
const Kernel top_k_kernel{no_scratch, run_top_k};

// x[..., n] -> y[..., n], added one term at a time. y may be x.
const Kernel cumsum_kernel{no_scratch, run_cumsum};

}  // namespace holdall::HOLDALL_ISA
