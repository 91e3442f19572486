// inputs:  q[B, H, S, D], k[B, H, T, D], v[B, H, T, E], and optionally an additive mask[B, H, S, T].
// outputs: out[B, H, S, E] with dense rows, and stats[B, H, S, 2]: each row's maximum and sum of exponentials.
// attrs:   scale (a double), zero_empty_rows.
//
// out = softmax(scale * q k^T + mask) v, for a few queries at a time. A row of minus infinities gives zeros if
// `zero_empty_rows` is set and NaN otherwise.
#include "kernels/attention_head.h"
#include "kernels/kernels.h"
#include "kernels/vector_math.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kQueryBlock = 8 * kTileRows;

template <class T>
class Attention {
 public:
  Attention(const Call& call, Carver<T>& scratch)
      : call_(call),
        keys_(call.inputs[1].shape[2]),
        depth_(call.inputs[1].shape[3]),
        width_(call.inputs[2].shape[3]),
        key_panels_(scratch.panels(depth_, keys_)),
        value_panels_(scratch.panels(keys_, width_)),
        queries_(scratch.rows(kQueryBlock, depth_)),
        scores_(scratch.rows(kQueryBlock, keys_)),
        mixed_(scratch.rows(kQueryBlock, width_)) {}

  void run(int64_t head, Range queries, bool has_next) {
    next_ = {};
    if (has_next) {
      next_.add<T>(call_.inputs[1], head + 1, {0, keys_});
      next_.add<T>(call_.inputs[2], head + 1, {0, keys_});
      next_.add<T>(call_.inputs[0], head + 1, queries);
      next_.add<T>(call_.outputs[0], head + 1, queries, Use::write);
      next_.spread_over(queries.count * keys_ * (depth_ + width_) * 2 / 3);
    }
    key_panels_.pack(head_of<T>(call_.inputs[1], head).transposed(), keys_);
    value_panels_.pack(head_of<T>(call_.inputs[2], head), width_);
    const Scoring<T> scoring(call_, 3, head);
    for (int64_t begin = queries.begin; begin < queries.end(); begin += kQueryBlock) {
      run_block(head, scoring, {begin, std::min(kQueryBlock, queries.end() - begin)});
    }
  }

 private:
  void run_block(int64_t head, const Scoring<T>& scoring, Range block) {
    const Range visible = scoring.visible_keys(block);
    copy_matrix(queries_.data, queries_.pitch, head_of<T>(call_.inputs[0], head).from(block.begin, 0), block.count,
                depth_);
    multiply_rows(scores_, block.count, queries_.matrix(), {0, depth_}, key_panels_, in_whole_vectors<T>(visible),
                  next_);

    // Each pass goes over all rows, so that one row's fold of lanes overlaps the next row's work.
    const Rows<T> stats = Rows<T>::of(head_of<T>(call_.outputs[1], head)).from(block.begin, 0);
    for (int64_t row = 0; row < block.count; ++row) {
      T* scores = scores_[row];
      Vec<T> highest = splat(-kInfinity<T>);
      scoring.for_each_vector(block.begin + row, scores, visible, [&](int64_t key, Vec<T> score) {
        store(scores + key, score);
        highest = score > highest ? score : highest;
      });
      stats[row][0] = max_lanes<T>(highest);
    }
    for (int64_t row = 0; row < block.count; ++row) {
      stats[row][1] = exponentiate(scores_[row], visible, shift_for(stats[row][0]));
    }

    multiply_rows(mixed_, block.count, scores_.matrix(), visible, value_panels_, in_whole_vectors<T>({0, width_}),
                  next_);
    const Rows<T> out = Rows<T>::of(head_of<T>(call_.outputs[0], head)).from(block.begin, 0);
    for (int64_t row = 0; row < block.count; ++row) {
      const T factor = reciprocal_of(stats[row][1], call_.attrs[1] != 0 || keys_ == 0);
      for (int64_t column = 0; column < width_; column += kLanes<T>) {
        store_up_to(out[row] + column, load(mixed_[row] + column) * factor, width_ - column);
      }
    }
  }

  // Returns the sum. A key's lane and block follow from its index alone, so hidden keys change no bit.
  static HOLDALL_INLINE T exponentiate(T* scores, Range visible, T shift) {
    constexpr int64_t block = kSumBlock * kLanes<T>;
    Vec<T> total{};
    for (int64_t key = visible.begin; key < visible.end();) {
      Vec<T> sum{};
      for (const int64_t end = std::min(visible.end(), round_up(key + 1, block)); key < end; key += kLanes<T>) {
        const Vec<T> weight = exp_of_negative(load(scores + key) - shift);
        store(scores + key, weight);
        sum += weight;
      }
      total += sum;
    }
    return sum_lanes<T>(total);
  }

  const Call& call_;
  const int64_t keys_, depth_, width_;
  const Panels<T> key_panels_, value_panels_;
  const Rows<T> queries_, scores_, mixed_;
  NextHead next_;
};

template <class T>
void attend(const Call& call, Team& team) {
  const Operand &q = call.inputs[0], &v = call.inputs[2];
  const int64_t heads = q.shape[0] * q.shape[1], queries = q.shape[2];
  if (heads == 0 || queries == 0) return;
  // Packing the keys and values costs about as much as one tile of queries.
  const int64_t head_work = (queries + kTileRows) * (v.shape[2] + 1) * (q.shape[3] + v.shape[3] + 1);
  const int64_t task_heads = heads_per_task(heads, head_work, team.workers());
  const int64_t to_share = task_heads > 1 ? 1 : ceil_div(team.workers(), heads);
  const int64_t wanted_parts = std::max(to_share, ceil_div(head_work, kMostHeadsWork));
  const int64_t task_queries = round_up(ceil_div(queries, wanted_parts), kQueryBlock);
  const int64_t parts = ceil_div(queries, task_queries);
  team.for_each(ceil_div(heads, task_heads) * parts, [&](int64_t task, Worker worker) {
    Carver<T> scratch(worker.scratch);
    Attention<T> attention(call, scratch);
    const int64_t first_head = task / parts * task_heads, first_query = task % parts * task_queries;
    const int64_t end = std::min(heads, first_head + task_heads);
    for (int64_t head = first_head; head < end; ++head) {
      attention.run(head, {first_query, std::min(task_queries, queries - first_query)}, head + 1 < end);
    }
  });
}

void attention(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return attend<float>(call, team);
  attend<double>(call, team);
}

}  // namespace

const Kernel attention_kernel{carved_bytes<Attention>, attention};

}  // namespace holdall::HOLDALL_ISA
