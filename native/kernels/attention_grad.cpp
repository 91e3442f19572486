// inputs:  q, k, v, out and stats as in attention, g (the gradient of out), int64[S] and int64[T] that count the
//          queries and the keys of the whole call from 0, and those in attention_scores.h, which has the attrs.
// outputs: dq, dk, dv, with dense rows.
//
// The weights are recomputed from `stats`. dq is a sum over keys, and dk and dv are sums over queries, so a piece of
// the call resumes dq unless it starts at key 0, and the other two unless it starts at query 0.
//
// A task owns a block of keys, with its part of dk and dv, and walks down the rows. It adds to each block of dq after
// the task with the keys before its own has, so the threads can share one head and still add in order.
#include <atomic>
#include <thread>

#include "kernels/attention_scores.h"
#include "kernels/kernels.h"
#include "kernels/vector_math.h"

namespace holdall::HOLDALL_ISA {
namespace {

enum Input : size_t { kQ, kK, kV, kOut, kStats, kGradient, kQueryNumbers, kKeyNumbers, kOptional };

// How many steps each running task has done. Tasks start in order and wait only for earlier ones, so one always runs.
class Progress {
 public:
  explicit Progress(int64_t steps) : steps_(steps) {}

  int64_t next_task() { return started_.fetch_add(1, std::memory_order_relaxed); }

  // Waits until the task's counter is free. False if the run stops first.
  bool start(int64_t task, Team& team, Worker worker) const {
    return task < kCounters || await(task - kCounters, steps_, team, worker);
  }

  void report(int64_t task, int64_t done) {
    counters_[task % kCounters].mark.store(task * steps_ + done, std::memory_order_release);
  }

  void finish(int64_t task) { report(task, steps_); }

  bool await(int64_t task, int64_t done, Team& team, Worker worker) const {
    while (counters_[task % kCounters].mark.load(std::memory_order_acquire) < task * steps_ + done) {
      if (team.should_stop(worker)) return false;
      std::this_thread::yield();
    }
    return true;
  }

 private:
  static constexpr int64_t kCounters = 64;
  struct alignas(kLineBytes) Counter {
    std::atomic<int64_t> mark{0};  // It only rises, from one task to the next.
  };

  const int64_t steps_;
  std::atomic<int64_t> started_{0};
  Counter counters_[kCounters];
};

// A task's place among the others. Without `progress` it has all the keys of its heads.
struct Turn {
  Team& team;
  Worker worker;
  Progress* progress;
  int64_t task, earlier;  // The latter has the keys before, or is negative.
  int64_t done = 0;

  bool await_step() const { return earlier < 0 || progress->await(earlier, done + 1, team, worker); }

  void end_step() {
    if (progress != nullptr) progress->report(task, ++done);
  }
};

constexpr int64_t kStripRows = 3 * kTileRows;

// A block of rows as a few strips, each with the keys that it sees. They follow the edge of a causal mask closely.
class Strips {
 public:
  struct Strip {
    Range rows, visible;
  };

  Range keys{0, 0};  // Those that any strip sees.
  int64_t scores = 0;

  std::span<const Strip> all() const { return {strips_, count_}; }

  void add(Range rows, Range visible) {
    scores += rows.count * visible.count;
    Strip& last = strips_[count_ - (count_ > 0)];
    if (count_ > 0 && last.visible.begin == visible.begin && last.visible.count == visible.count) {
      last.rows.count += rows.count;
      return;
    }
    strips_[count_++] = {rows, visible};
    if (visible.count == 0) return;
    const int64_t begin = keys.count == 0 ? visible.begin : std::min(keys.begin, visible.begin);
    keys = {begin, std::max(keys.end(), visible.end()) - begin};
  }

  // Rows that include all that see a key from `key` to `end`, which it sets to a whole number of tiles further on.
  Range rows_that_see(int64_t key, int64_t& end) const {
    end = keys.end();
    for (const Strip& strip : all()) {
      for (const int64_t edge : {strip.visible.begin, strip.visible.end()}) {
        if (edge > key) end = std::min(end, key + round_up(edge - key, kTileRows));
      }
    }
    int64_t top = kRowBlock, bottom = 0;
    for (const auto& [rows, visible] : all()) {
      if (visible.begin < end && key < visible.end()) top = std::min(top, rows.begin), bottom = rows.end();
    }
    return bottom == 0 ? Range{0, 0} : Range{top, bottom - top};
  }

 private:
  Strip strips_[ceil_div(kRowBlock, kStripRows)];
  size_t count_ = 0;
};

inline int64_t first_number(const Operand& numbers) {
  return numbers.shape[0] == 0 ? 0 : read(typed<int64_t>(numbers.data));
}

template <class T>
class AttentionGrad {
 public:
  AttentionGrad(const Call& call, Carver<T>& scratch)
      : call_(call),
        settings_(call, kOptional),
        rows_(rows_per_head(call.inputs[kQ])),
        most_keys_(std::min(call.inputs[kK].shape[2], kKeyBlock)),
        depth_(call.inputs[kK].shape[3]),
        width_(call.inputs[kV].shape[3]),
        keys_as_columns_(scratch.panels(depth_, most_keys_)),
        values_as_columns_(scratch.panels(width_, most_keys_)),
        keys_as_terms_(scratch.panels(most_keys_, depth_)),
        query_panels_(scratch.panels(kRowBlock, depth_)),
        gradient_panels_(scratch.panels(kRowBlock, width_)),
        queries_(scratch.rows(kRowBlock, depth_)),
        gradients_(scratch.rows(kRowBlock, width_)),
        weights_(scratch.rows(kRowBlock, most_keys_)),
        slopes_(scratch.rows(kRowBlock, most_keys_)),
        key_totals_(scratch.rows(most_keys_, depth_)),
        value_totals_(scratch.rows(most_keys_, width_)) {}

  // False if the run stops.
  bool run(int64_t head, Range keys, bool has_next, Turn& turn) {
    const Matrix<T> k = head_of<T>(call_.inputs[kK], head).from(keys.begin, 0);
    keys_as_columns_.pack(k.transposed(), keys.count);
    keys_as_terms_.depth = keys.count;
    keys_as_terms_.pack(k, depth_);
    values_as_columns_.pack(head_of<T>(call_.inputs[kV], head).from(keys.begin, 0).transposed(), keys.count);
    const Matrix<T> dk = head_of<T>(call_.outputs[1], head).from(keys.begin, 0);
    const Matrix<T> dv = head_of<T>(call_.outputs[2], head).from(keys.begin, 0);
    start_totals(key_totals_, dk, keys.count, depth_);
    start_totals(value_totals_, dv, keys.count, width_);

    const int64_t origin = first_number(call_.inputs[kKeyNumbers]);
    for (int64_t top = 0; top < rows_; top += kRowBlock) {
      const RowBlock block(block_at(top, kRowBlock, rows_), call_.inputs[kQ].shape[2]);
      const Scoring<T> scoring(settings_, head, block, keys, origin);
      const Strips strips = strips_of(head, block, scoring);
      if (strips.keys.count > 0) {
        foresee(head, top + block.count, keys, has_next, strips.scores);
        find_slopes(head, block, scoring, strips);
        add_to_totals(key_totals_, slopes_, query_panels_, queries_, strips, depth_);
        add_to_totals(value_totals_, weights_, gradient_panels_, gradients_, strips, width_);
      }
      const bool resumes = origin + keys.begin > 0, adds = strips.keys.count > 0 || !resumes;
      for (const auto& [rows, visible] : adds ? strips.all() : strips.all().first(0)) {
        multiply_rows(queries_.from(rows.begin, 0), rows.count, slopes_.from(rows.begin, 0).matrix(), visible,
                      keys_as_terms_, in_whole_vectors<T>({0, depth_}), next_);
      }
      // A step that adds nothing waits too, since later tasks take its report for those of all earlier ones.
      if (turn.team.stopped() || !turn.await_step()) return false;
      if (adds) add_to_queries(BlockRows<T>(call_.outputs[0], head, block), block.count, resumes);
      turn.end_step();
      if (top % kSumBlock == 0 && top > 0 && turn.team.should_stop(turn.worker)) return false;
    }
    write(dk, key_totals_, keys.count, depth_);
    write(dv, value_totals_, keys.count, width_);
    return true;
  }

 private:
  void start_totals(Rows<T> totals, Matrix<T> stored, int64_t keys, int64_t columns) const {
    std::fill_n(totals.data, keys * totals.pitch, T{0});
    if (first_number(call_.inputs[kQueryNumbers]) > 0) copy_matrix(totals.data, totals.pitch, stored, keys, columns);
  }

  void foresee(int64_t head, int64_t next_row, Range keys, bool has_next, int64_t scores) {
    next_.clear();
    const bool goes_on = next_row < rows_;
    if (!goes_on) {
      for (const int index : {1, 2}) next_.add_keys<T>(call_.outputs[index], head, keys, Use::write);
    }
    if (!goes_on && has_next) {
      for (const Input index : {kK, kV}) next_.add_keys<T>(call_.inputs[index], head + 1, keys);
    }
    if (goes_on || has_next) {
      const Range rows = block_at(goes_on ? next_row : 0, kRowBlock, rows_);
      for (const Input index : {kQ, kOut, kGradient}) next_.add_rows<T>(call_.inputs[index], head + !goes_on, rows);
      next_.add_rows<T>(call_.outputs[0], head + !goes_on, rows, Use::write);
    }
    next_.spread_over(scores * 2 * (depth_ + width_));
  }

  Strips strips_of(int64_t head, const RowBlock& block, const Scoring<T>& scoring) const {
    const BlockRows<T> stats(call_.inputs[kStats], head, block);
    T maxima[kRowBlock];
    for (int64_t row = 0; row < block.count; ++row) maxima[row] = read(stats[row]);
    Strips strips;
    for (int64_t top = 0; top < block.count; top += kStripRows) {
      const Range rows = block_at(top, kStripRows, block.count);
      strips.add(rows, scoring.visible_keys(rows, maxima));
    }
    return strips;
  }

  // Fills `weights_` and `slopes_`, and copies the block's queries and gradients on the way.
  void find_slopes(int64_t head, const RowBlock& block, const Scoring<T>& scoring, const Strips& strips) {
    const BlockRows<T> out(call_.inputs[kOut], head, block), stats(call_.inputs[kStats], head, block);
    BlockRows<T>(call_.inputs[kQ], head, block).copy_to(queries_.data, queries_.pitch, depth_);
    BlockRows<T>(call_.inputs[kGradient], head, block).copy_to(gradients_.data, gradients_.pitch, width_);
    T means[kRowBlock], shifts[kRowBlock], reciprocals[kRowBlock];
    for (int64_t row = 0; row < block.count; ++row) {
      means[row] = dot(gradients_[row], out[row], out.step);
      shifts[row] = shift_for(read(stats[row]));
      reciprocals[row] = reciprocal_of(read(stats[row] + stats.step), settings_.zero_empty_rows);
    }
    for (const auto& [rows, visible] : strips.all()) {
      const auto multiply = [&, rows = rows, columns = in_whole_vectors<T>(visible)](
                                Rows<T> result, Rows<T> left, int64_t terms, Panels<T> right) {
        multiply_rows(result.from(rows.begin, 0), rows.count, left.from(rows.begin, 0).matrix(), {0, terms}, right,
                      columns, next_);
      };
      multiply(weights_, queries_, depth_, keys_as_columns_);
      multiply(slopes_, gradients_, width_, values_as_columns_);
      for (int64_t row = rows.begin; row < rows.end(); ++row) {
        differentiate_row(scoring, row, visible, shifts[row], reciprocals[row], means[row]);
        if (visible.count == strips.keys.count) continue;
        clear_around(weights_[row], visible, strips.keys);
        clear_around(slopes_[row], visible, strips.keys);
      }
    }
  }

  HOLDALL_INLINE void differentiate_row(const Scoring<T>& scoring, int64_t row, Range visible, T shift, T reciprocal,
                                        T mean) const {
    const T scale = settings_.scale;
    T *weights = weights_[row], *slopes = slopes_[row];
    if (settings_.seeds == nullptr) {
      return scoring.for_each_vector(row, weights, visible, [=](int64_t key, Vec<T> score) {
        const Vec<T> weight = exp_of_negative(score - shift) * reciprocal;
        store(weights + key, weight);
        store(slopes + key, weight * ((load(slopes + key) - mean) * scale));
      });
    }
    T factors[kKeyBlock];
    scoring.draw(row, in_whole_vectors<T>(visible), factors);
    scoring.for_each_vector(row, weights, visible, [=, &factors](int64_t key, Vec<T> score) {
      const Vec<T> weight = exp_of_negative(score - shift) * reciprocal, factor = load(factors + key);
      store(weights + key, weight * factor);
      store(slopes + key, weight * ((load(slopes + key) * factor - mean) * scale));
    });
  }

  static HOLDALL_INLINE void clear_around(T* row, Range kept, Range keys) {
    for (int64_t key = keys.begin; key < kept.begin; key += kLanes<T>) store(row + key, Vec<T>{});
    for (int64_t key = std::max(keys.begin, round_up(kept.end(), kLanes<T>)); key < keys.end(); key += kLanes<T>) {
      store(row + key, Vec<T>{});
    }
  }

  // totals += factors^T x terms, where each stretch of keys takes only the rows that see it.
  void add_to_totals(Rows<T> totals, Rows<T> factors, Panels<T> panels, Rows<T> terms, const Strips& strips,
                     int64_t columns) {
    panels.depth = strips.all().back().rows.end();
    panels.pack(terms.matrix(), columns);
    for (int64_t key = strips.keys.begin, end; key < strips.keys.end(); key = end) {
      const Range rows = strips.rows_that_see(key, end);
      multiply_rows(totals.from(key, 0), end - key, factors.matrix().from(0, key).transposed(), rows, panels,
                    in_whole_vectors<T>({0, columns}), next_, true);
    }
  }

  void add_to_queries(const BlockRows<T>& dq, int64_t rows, bool resumes) const {
    for (int64_t row = 0, depth = depth_; row < rows; ++row) {
      const T* part = queries_[row];
      T* total = dq[row];
      int64_t column = 0;
      for (; !resumes && column + kLanes<T> <= depth; column += kLanes<T>) store(total + column, load(part + column));
      for (; column < depth; column += kLanes<T>) {
        const Vec<T> sum = load(part + column);
        store_up_to(total + column, resumes ? load_up_to(total + column, depth - column) + sum : sum, depth - column);
      }
    }
  }

  T dot(const T* padded, const T* other, int64_t step) const {
    Vec<T> sum{};
    for (int64_t column = 0; column < width_; column += kLanes<T>) {
      sum = fma(load(padded + column), load_strided(other + column * step, step, width_ - column), sum);
    }
    return sum_lanes<T>(sum);
  }

  static void write(Matrix<T> to, Rows<T> totals, int64_t keys, int64_t columns) {
    for (int64_t key = 0; key < keys; ++key) {
      for (int64_t column = 0; column < columns; column += kLanes<T>) {
        store_up_to(const_cast<T*>(to.from(key, 0).data) + column, load(totals[key] + column), columns - column);
      }
    }
  }

  const Call& call_;
  const Settings<T> settings_;
  const int64_t rows_, most_keys_, depth_, width_;
  Panels<T> keys_as_columns_, values_as_columns_, keys_as_terms_, query_panels_, gradient_panels_;
  const Rows<T> queries_;  // And then their part of dq.
  const Rows<T> gradients_, weights_;
  const Rows<T> slopes_;  // The gradient of the weights, and then of the dot products.
  const Rows<T> key_totals_, value_totals_;
  Upcoming next_;
};

template <class T>
void differentiate(const Call& call, Team& team) {
  const Operand &q = call.inputs[kQ], &v = call.inputs[kV];
  const int64_t heads = q.shape[0] * q.shape[1], rows = rows_per_head(q), keys = v.shape[2];
  const int64_t head_work = (rows + kTileRows) * (keys + 1) * (3 * q.shape[4] + 2 * v.shape[3] + 1);
  const int64_t task_heads = heads_per_task(heads, head_work, team.workers());
  const int64_t runs = ceil_div(heads, task_heads), key_blocks = std::max<int64_t>(ceil_div(keys, kKeyBlock), 1);
  const auto run_task = [&](Turn turn) {
    Carver<T> scratch(turn.worker.scratch);
    AttentionGrad<T> gradient(call, scratch);
    const Range own_keys = block_at(turn.task / runs * kKeyBlock, kKeyBlock, keys);
    const Range own_heads = block_at(turn.task % runs * task_heads, task_heads, heads);
    for (int64_t head = own_heads.begin; head < own_heads.end(); ++head) {
      if (!gradient.run(head, own_keys, head + 1 < own_heads.end(), turn)) return false;
    }
    return true;
  };
  if (key_blocks == 1) {
    return team.for_each(runs, [&](int64_t task, Worker worker) { run_task({team, worker, nullptr, task, -1}); });
  }
  Progress progress(task_heads * ceil_div(rows, kRowBlock) + 1);
  team.for_each(runs * key_blocks, [&](int64_t, Worker worker) {
    const int64_t task = progress.next_task();
    if (progress.start(task, team, worker) && run_task({team, worker, &progress, task, task - runs})) {
      progress.finish(task);
    }
  });
}

void attention_grad(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return differentiate<float>(call, team);
  differentiate<double>(call, team);
}

}  // namespace

const Kernel attention_grad_kernel{carved_bytes<AttentionGrad>, attention_grad};

}  // namespace holdall::HOLDALL_ISA
