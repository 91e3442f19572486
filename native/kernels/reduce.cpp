// Sums, maxima and minima over any axes.
#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

// Neighbouring outputs are reduced together, up to this many bytes of them.
constexpr int64_t kStripBytes = 2048;

// With fewer strips than this for each worker, the workers share the blocks of one strip instead.
constexpr int64_t kStripsPerWorker = 4;
constexpr int64_t kSharedBytes = 65536;

// The part of a reduction that depends on its type and kind. Results are dense and aligned.
struct Arithmetic {
  void (*clear)(std::byte* results, int64_t width);
  void (*fold)(std::byte* result, const std::byte* terms, int64_t count);
  void (*chain)(std::byte* results, const std::byte* terms, int64_t stride, int64_t count, int64_t width);
};

template <class T, class Combine>
void clear(std::byte* results, int64_t width) {
  std::fill_n(typed<T>(results), width, Combine::template identity<T>);
}

template <class T, class Combine>
void fold(std::byte* result, const std::byte* terms, int64_t count) {
  *typed<T>(result) = fold_block(typed<T>(terms), count, Combine{});
}

template <class T, class Combine, int Terms>
HOLDALL_INLINE void chain_some(T* results, const std::byte* terms, int64_t stride, int64_t width) {
  int64_t at = 0;
  for (; at + kLanes<T> <= width; at += kLanes<T>) {
    Vec<T> result = load(results + at);
    for (int term = 0; term < Terms; ++term) result = Combine{}(result, load(typed<T>(terms + term * stride) + at));
    store(results + at, result);
  }
  for (width %= kLanes<T>; width > 0; --width, ++at) {
    T result = results[at];
    for (int term = 0; term < Terms; ++term) result = Combine{}(result, read(typed<T>(terms + term * stride) + at));
    results[at] = result;
  }
}

// Combines `count` rows of `width` terms into the results, one row after another.
template <class T, class Combine>
void chain(std::byte* results, const std::byte* terms, int64_t stride, int64_t count, int64_t width) {
  if constexpr (std::is_floating_point_v<T>) {
    for (; count >= 4; count -= 4, terms += 4 * stride)
      chain_some<T, Combine, 4>(typed<T>(results), terms, stride, width);
  }
  for (; count > 0; --count, terms += stride) chain_some<T, Combine, 1>(typed<T>(results), terms, stride, width);
}

template <class T, class Combine>
constexpr Arithmetic kArithmetic{clear<T, Combine>, fold<T, Combine>, chain<T, Combine>};

Arithmetic arithmetic_of(int64_t kind, DType dtype) {
  if (kind == 0) return with_wrapping(dtype, []<class T>(T) { return kArithmetic<T, Sum>; });
  return with_number(dtype, [kind]<class T>(T) { return kind == 1 ? kArithmetic<T, Max> : kArithmetic<T, Min>; });
}

// Neighbouring outputs: where their first terms and their totals lie.
struct Strip {
  std::byte* terms;
  std::byte* totals;
  int64_t width;
};

class Reduction {
 public:
  explicit Reduction(const Call& call)
      : x_(call.inputs[0]),
        y_(call.outputs[0]),
        arithmetic_(arithmetic_of(call.attrs[0], x_.dtype)),
        kept_({{&x_}, {&y_}}, y_.rank, Order::by_stride),
        terms_({{&x_, y_.rank}}, call.attrs[1], Order::row_major),
        item_(item_bytes(x_.dtype)),
        period_(std::min(call.attrs[2], std::max<int64_t>(terms_.count, 1))),
        blocks_per_period_(ceil_div(period_, kSumBlock)),
        blocks_(terms_.count / period_ * blocks_per_period_ + ceil_div(terms_.count % period_, kSumBlock)),
        along_rows_(call.attrs[3]),
        first_(call.first) {}

  void run(Team& team) const {
    if (kept_.count == 0) return;
    const Tiles<2> strips{kept_, 1, strip_width()};
    const int64_t elements = strips.width * terms_.count;
    const bool few = strips.count() < kStripsPerWorker * team.workers();
    if (elements >= (few ? 2 : 256) * kTaskElements && blocks_ > 1) {
      visit(strips, 0, strips.count(), [&](const Strip& strip) { reduce_together(strip, team); });
    } else {
      for_ranges(team, strips.count(), elements, [&](int64_t begin, int64_t end, Worker) {
        visit(strips, begin, end, [&](const Strip& strip) { reduce_alone(strip); });
      });
    }
  }

 private:
  int64_t strip_width() const {
    const int64_t columns = kept_.columns(), widest = kStripBytes / item_;
    // Folding reads one output's terms after another's, so a strip gains nothing from length, beyond less overhead.
    if (along_rows_) return std::min(columns, terms_.count > kSumBlock ? 1 : kTaskElements / kSumBlock);
    return std::min(columns, round_up(ceil_div(columns, ceil_div(columns, widest)), kAlignment / item_));
  }

  template <class Body>
  void visit(const Tiles<2>& strips, int64_t begin, int64_t end, const Body& body) const {
    strips.visit(begin, end, [&](const auto& offset, int64_t, int64_t width) {
      body(Strip{x_.data + offset(0), y_.data + offset(1), width});
    });
  }

  void reduce_alone(const Strip& strip) const {
    alignas(kAlignment) std::byte totals[kStripBytes], results[kStripBytes];
    load_totals(totals, strip);
    for (int64_t block = 0; block < blocks_; ++block) {
      reduce_block(results, strip, block);
      arithmetic_.chain(totals, results, 0, 1, strip.width);
    }
    store_totals(strip, totals);
  }

  // The blocks' results are gathered in one worker's scratch, which all may reach, and then added in order.
  void reduce_together(const Strip& strip, Team& team) const {
    std::byte* results = nullptr;
    team.for_each(1, [&](int64_t, Worker worker) { results = worker.scratch; });
    if (results == nullptr) return;  // The run has stopped.
    alignas(kAlignment) std::byte totals[kStripBytes];
    load_totals(totals, strip);
    const int64_t pitch = strip.width * item_, capacity = kSharedBytes / pitch;
    for (int64_t done = 0; done < blocks_ && !team.stopped(); done += capacity) {
      const int64_t blocks = std::min(capacity, blocks_ - done);
      for_ranges(team, blocks, strip.width * terms_.count / blocks_, [&](int64_t begin, int64_t end, Worker) {
        alignas(kAlignment) std::byte own[kStripBytes];
        for (int64_t block = begin; block < end; ++block) {
          reduce_block(own, strip, done + block);
          std::memcpy(results + block * pitch, own, pitch);
        }
      });
      arithmetic_.chain(totals, results, pitch, blocks, strip.width);
    }
    store_totals(strip, totals);
  }

  void load_totals(std::byte* totals, const Strip& strip) const {
    if (first_) return arithmetic_.clear(totals, strip.width);
    copy_tile({totals, 0, item_}, {strip.totals, 0, kept_.column_stride(1)}, 1, strip.width, item_);
  }

  void store_totals(const Strip& strip, std::byte* totals) const {
    if (y_.dtype == DType::boolean) {
      for (int64_t at = 0; at < strip.width; ++at) totals[at] = std::byte{totals[at] != std::byte{0}};
    }
    copy_tile({strip.totals, 0, kept_.column_stride(1)}, {totals, 0, item_}, 1, strip.width, item_);
  }

  void reduce_block(std::byte* results, const Strip& strip, int64_t block) const {
    const int64_t within = block % blocks_per_period_ * kSumBlock,
                  start = block / blocks_per_period_ * period_ + within;
    const int64_t count = std::min({kSumBlock, period_ - within, terms_.count - start});
    along_rows_ ? fold_each(results, strip, start, count) : chain_all(results, strip, start, count);
  }

  // Calls body(offset, done, length) for each evenly strided run of the terms [start, start + count).
  template <class Body>
  void for_runs(int64_t start, int64_t count, const Body& body) const {
    Cursor cursor(terms_, start);
    for (int64_t done = 0, length; done < count; done += length, cursor.advance(length)) {
      length = std::min(cursor.run(), count - done);
      body(cursor[0], done, length);
    }
  }

  void fold_each(std::byte* results, const Strip& strip, int64_t start, int64_t count) const {
    alignas(kAlignment) std::byte buffer[kSumBlock * sizeof(double)];
    const Cursor cursor(terms_, start);
    const int64_t stride = terms_.column_stride(0);
    const bool dense = stride == item_ && cursor.run() >= count;
    for (int64_t output = 0; output < strip.width; ++output) {
      std::byte* terms = strip.terms + output * kept_.column_stride(0);
      if (!dense) {
        for_runs(start, count, [&](int64_t offset, int64_t done, int64_t length) {
          copy_tile({buffer + done * item_, 0, item_}, {terms + offset, 0, stride}, 1, length, item_);
        });
      }
      arithmetic_.fold(results + output * item_, dense ? terms + cursor[0] : buffer, count);
    }
  }

  void chain_all(std::byte* results, const Strip& strip, int64_t start, int64_t count) const {
    alignas(kAlignment) std::byte buffer[kStripBytes];
    const int64_t stride = terms_.column_stride(0), spacing = kept_.column_stride(0);
    arithmetic_.clear(results, strip.width);
    for_runs(start, count, [&](int64_t offset, int64_t, int64_t length) {
      std::byte* terms = strip.terms + offset;
      if (spacing == item_ || strip.width == 1) return arithmetic_.chain(results, terms, stride, length, strip.width);
      const int64_t pitch = strip.width * item_, capacity = kStripBytes / pitch;
      for (int64_t done = 0; done < length; done += capacity) {
        const int64_t rows = std::min(capacity, length - done);
        copy_tile({buffer, pitch, item_}, {terms + done * stride, stride, spacing}, rows, strip.width, item_);
        arithmetic_.chain(results, buffer, pitch, rows, strip.width);
      }
    });
  }

  const Operand &x_, &y_;
  const Arithmetic arithmetic_;
  const Loops<2> kept_;
  const Loops<1> terms_;
  const int64_t item_, period_, blocks_per_period_, blocks_;
  const bool along_rows_, first_;
};

size_t reduce_scratch(const Call& call) { return call.inputs[0].count() >= 2 * kTaskElements ? kSharedBytes : 0; }

void run_reduce(const Call& call, Team& team) { Reduction(call).run(team); }

}  // namespace

// x[kept..., reduced...] -> y[kept...]. attrs: kind (sum, max, min), number of reduced axes, period, along_rows.
// Terms are numbered in row-major order. With along_rows a block is combined in vector lanes and folded; without, it
// is a chain, and the lanes hold neighbouring outputs. Only that flag decides the arithmetic, never strides or sizes.
const Kernel reduce_kernel{reduce_scratch, run_reduce};

}  // namespace holdall::HOLDALL_ISA
