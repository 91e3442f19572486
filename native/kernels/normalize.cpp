// Kernels that scale each line by a statistic of it: layer and RMS norm, and softmax.
#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

template <class T, class Combine>
HOLDALL_INLINE T fold_line(Line<T>& line, int64_t length, Combine combine) {
  T total = Combine::template identity<T>;
  for_blocks(length, [&](int64_t start, int64_t count) {
    total = combine(total, fold_block(line.block(start, count), count, combine));
  });
  return total;
}

// to = (from - shift) * scale
template <class T>
HOLDALL_INLINE void rescale(Line<T>& to, Line<T>& from, int64_t length, T shift, T scale) {
  for_blocks(length, [&](int64_t start, int64_t count) {
    const T* terms = from.block(start, count);
    T* results = to.place(start);
    int64_t at = 0;
    for (; at + kLanes<T> <= count; at += kLanes<T>) store(results + at, (load(terms + at) - shift) * scale);
    if (at < count) store_some(results + at, (load_some(terms + at, count - at) - shift) * scale, count - at);
    to.commit(start, count);
  });
}

template <class T>
__attribute__((flatten)) T normalize_line(Line<T>& y, Line<T>& x, int64_t length, T epsilon, bool centered) {
  const T mean = centered ? fold_line(x, length, Sum{}) / T(length) : 0;
  T squares = 0;
  for_blocks(length, [&](int64_t start, int64_t count) {
    const T* terms = x.block(start, count);
    squares += fold_terms<T>(count, Sum{}, [&](int64_t at, int64_t lanes) {
      const Vec<T> deviation = load_up_to(terms + at, lanes, mean) - mean;
      return deviation * deviation;
    });
  });
  const T inverse_std = 1 / std::sqrt(squares / T(length) + epsilon);
  rescale(y, x, length, mean, inverse_std);
  return inverse_std;
}

void run_normalize(const Call& call, Team& team) {
  const Operand &y = call.outputs[0], &inverse_std = call.outputs[1], &x = with_dense_lines(team, call.inputs[0], y);
  const Loops<3> lines({{&x}, {&y}, {&inverse_std}}, x.rank - 1, Order::by_stride);
  with_float(x.dtype, [&]<class T>(T) {
    for_positions(team, lines, line_length(x), [&](const Cursor<3>& at) {
      Line<T> from(x, at[0]), to(y, at[1]);
      *typed<T>(inverse_std.data + at[2]) = normalize_line(to, from, line_length(x), T(call.real(0)), call.attrs[1]);
    });
  });
}

// The sum of exp(terms - shift). Each vector of them is also given to keep(at, powers, lanes).
template <class T, class Keep>
HOLDALL_INLINE T sum_of_powers(const T* terms, int64_t count, T shift, const Keep& keep) {
  return fold_terms<T>(count, Sum{}, [&](int64_t at, int64_t lanes) {
    const Vec<T> powers = exp_of_negative(load_up_to(terms + at, lanes, Max::identity<T>) - shift);
    keep(at, powers, lanes);
    return powers;
  });
}

template <class T>
__attribute__((flatten)) void softmax_line(Line<T>& y, Line<T>& x, int64_t length) {
  const T largest = fold_line(x, length, MaxOfNumbers{});
  T total = 0;
  for_blocks(length, [&](int64_t start, int64_t count) {
    T* results = y.place(start);
    total += sum_of_powers(x.block(start, count), count, largest, [results](int64_t at, Vec<T> powers, int64_t lanes) {
      store_up_to(results + at, powers, lanes);
    });
    y.commit(start, count);
  });
  rescale(y, y, length, T{0}, 1 / total);
}

void run_softmax(const Call& call, Team& team) {
  const Operand &y = call.outputs[0], &x = with_dense_lines(team, call.inputs[0], y);
  const Loops<2> lines({{&x}, {&y}}, x.rank - 1, Order::by_stride);
  with_float(x.dtype, [&]<class T>(T) {
    for_positions(team, lines, line_length(x), [&](const Cursor<2>& at) {
      Line<T> from(x, at[0]), to(y, at[1]);
      softmax_line(to, from, line_length(x));
    });
  });
}

// `total` is the sum of exp(logit - largest) over the classes so far.
template <class T>
struct Running {
  T largest = Max::identity<T>, total = 0;
};

template <class T>
__attribute__((flatten)) Running<T> absorb(Running<T> running, Line<T>& logits, int64_t length) {
  for_blocks(length, [&](int64_t start, int64_t count) {
    const T* terms = logits.block(start, count);
    const T largest = fold_block(terms, count, MaxOfNumbers{});
    if (largest > running.largest) {
      running.total *= exp_of_negative(splat(running.largest - largest))[0];
      running.largest = largest;
    }
    // Until a finite logit appears there is nothing to shift by, and -inf - -inf would be NaN.
    const T shift = running.largest == Max::identity<T> ? 0 : running.largest;
    running.total += sum_of_powers(terms, count, shift, [](int64_t, Vec<T>, int64_t) {});
  });
  return running;
}

void run_softmax_stats(const Call& call, Team& team) {
  const Operand &logits = call.inputs[0], &labels = call.inputs[1];
  const Operand &largest = call.outputs[0], &total = call.outputs[1], &picked = call.outputs[2];
  const int64_t classes = call.attrs[0], ignored = call.attrs[1], length = line_length(logits);
  const int64_t first_class = length == 0 ? 0 : read(typed<int32_t>(call.inputs[2].data));
  const Loops<5> lines({{&logits}, {&labels}, {&largest}, {&total}, {&picked}}, logits.rank - 1, Order::by_stride);
  with_float(logits.dtype, [&]<class T>(T) {
    for_positions(team, lines, length, [&](const Cursor<5>& at) {
      const int64_t label = read(typed<int64_t>(labels.data + at[1]));
      if (label != ignored && (label < 0 || label >= classes)) {
        return team.fail({FaultKind::label_out_of_range, label, classes});
      }
      Line<T> line(logits, at[0]);
      T &line_largest = *typed<T>(largest.data + at[2]), &line_total = *typed<T>(total.data + at[3]);
      const Running<T> running = absorb(call.first ? Running<T>{} : Running<T>{line_largest, line_total}, line, length);
      line_largest = running.largest;
      line_total = running.total;
      const bool here = label != ignored && label >= first_class && label - first_class < length;
      if (here || call.first) *typed<T>(picked.data + at[4]) = here ? line[label - first_class] : 0;
    });
  });
}

}  // namespace

// x[..., n] -> y[..., n], inverse_std[..., 1]. attrs: epsilon, centered. Uncentred, it is RMS norm. y may be x.
const Kernel normalize_kernel{no_scratch, run_normalize};

// x[..., n] -> y[..., n]. y may be x.
const Kernel softmax_kernel{no_scratch, run_softmax};

// logits[..., n], int64 labels[...], int32 classes[n] -> max[...], sum[...] of exp(logit - max), picked[...].
// attrs: total classes, ignored label. `classes` numbers this piece's columns consecutively. Pieces cut between blocks
// give the bits of the whole. A NaN logit shows in the sum, not in the max.
const Kernel softmax_stats_kernel{no_scratch, run_softmax_stats};

}  // namespace holdall::HOLDALL_ISA
