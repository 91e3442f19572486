// inputs:  q, k, v, out and stats as in attention, g (the gradient of out), and optionally the mask.
// outputs: dq, dk, dv, with dense rows.
// attrs:   as in attention.
//
// The weights are recomputed from `stats`. One task owns a head, and adds to dk and dv one block of queries at a time.
#include "kernels/attention_head.h"
#include "kernels/kernels.h"
#include "kernels/vector_math.h"

namespace holdall::HOLDALL_ISA {
namespace {

// The block of the sums over queries, so changing it changes the bits of dk and dv.
constexpr int64_t kQueryBlock = 8 * kTileRows;

enum Input : size_t { kQ, kK, kV, kOut, kStats, kGradient, kMask };

template <class T>
class AttentionGrad {
 public:
  AttentionGrad(const Call& call, Carver<T>& scratch)
      : call_(call),
        keys_(call.inputs[kK].shape[2]),
        depth_(call.inputs[kK].shape[3]),
        width_(call.inputs[kV].shape[3]),
        keys_as_columns_(scratch.panels(depth_, keys_)),
        values_as_columns_(scratch.panels(width_, keys_)),
        keys_as_terms_(scratch.panels(keys_, depth_)),
        query_panels_(scratch.panels(kQueryBlock, depth_)),
        gradient_panels_(scratch.panels(kQueryBlock, width_)),
        weights_(scratch.rows(kQueryBlock, keys_)),
        slopes_(scratch.rows(kQueryBlock, keys_)),
        key_totals_(scratch.rows(keys_, depth_)),
        value_totals_(scratch.rows(keys_, width_)) {}

  void run(int64_t head, bool has_next, Team& team, Worker worker) {
    const int64_t queries = call_.inputs[kQ].shape[2];
    next_ = {};
    if (has_next) {
      for (const Input index : {kK, kV}) next_.add<T>(call_.inputs[index], head + 1, {0, keys_});
      for (const Input index : {kQ, kOut, kGradient}) next_.add<T>(call_.inputs[index], head + 1, {0, queries});
      next_.add<T>(call_.outputs[0], head + 1, {0, queries}, Use::write);
    }
    for (const int index : {1, 2}) next_.add<T>(call_.outputs[index], head, {0, keys_}, Use::write);
    next_.spread_over(queries * keys_ * (2 * depth_ + width_));

    const Matrix<T> k = input(kK, head);
    keys_as_columns_.pack(k.transposed(), keys_);
    keys_as_terms_.pack(k, depth_);
    values_as_columns_.pack(input(kV, head).transposed(), keys_);
    std::fill_n(key_totals_.data, keys_ * key_totals_.pitch, T{0});
    std::fill_n(value_totals_.data, keys_ * value_totals_.pitch, T{0});
    const Scoring<T> scoring(call_, kMask, head);
    for (int64_t begin = 0; begin < queries; begin += kQueryBlock) {
      if (team.should_stop(worker)) return;
      run_block(head, scoring, {begin, std::min(kQueryBlock, queries - begin)});
    }
    write(output(1, head), key_totals_, depth_);
    write(output(2, head), value_totals_, width_);
  }

 private:
  Matrix<T> input(Input index, int64_t head) const { return head_of<T>(call_.inputs[index], head); }
  Rows<T> output(int index, int64_t head) const { return Rows<T>::of(head_of<T>(call_.outputs[index], head)); }

  void run_block(int64_t head, const Scoring<T>& scoring, Range block) {
    const auto rows_of = [&](Input index) { return input(index, head).from(block.begin, 0); };
    const Matrix<T> q = rows_of(kQ), gradient = rows_of(kGradient), out = rows_of(kOut), stats = rows_of(kStats);
    const Range visible = scoring.visible_keys(block), columns = in_whole_vectors<T>(visible);
    const Panels<T> query_panels{query_panels_.data, block.count}, gradient_panels{gradient_panels_.data, block.count};
    query_panels.pack(q, depth_);
    gradient_panels.pack(gradient, width_);
    T means[kQueryBlock];
    for (int64_t row = 0; row < block.count; ++row) means[row] = dot(gradient.from(row, 0), out.from(row, 0));
    multiply_rows(weights_, block.count, q, {0, depth_}, keys_as_columns_, columns, next_);
    multiply_rows(slopes_, block.count, gradient, {0, width_}, values_as_columns_, columns, next_);

    for (int64_t row = 0; row < block.count; ++row) {
      const T shift = shift_for(read(stats.from(row, 0).data)), mean = means[row], scale = scoring.scale;
      const T reciprocal = reciprocal_of(read(stats.from(row, 1).data), call_.attrs[1] != 0);
      T *weights = weights_[row], *slopes = slopes_[row];
      scoring.for_each_vector(block.begin + row, weights, visible, [=](int64_t key, Vec<T> score) {
        const Vec<T> weight = exp_of_negative(score - shift) * reciprocal;
        store(weights + key, weight);
        store(slopes + key, weight * ((load(slopes + key) - mean) * scale));
      });
    }

    multiply_rows(output(0, head).from(block.begin, 0), block.count, slopes_.matrix(), visible, keys_as_terms_,
                  {0, depth_}, next_);
    const auto accumulate = [&](Rows<T> totals, Rows<T> factors, Panels<T> panels, int64_t count) {
      multiply_rows(totals.from(visible.begin, 0), visible.count, factors.matrix().from(0, visible.begin).transposed(),
                    {0, block.count}, panels, in_whole_vectors<T>({0, count}), next_, true);
    };
    accumulate(key_totals_, slopes_, query_panels, depth_);
    accumulate(value_totals_, weights_, gradient_panels, width_);
  }

  T dot(Matrix<T> a, Matrix<T> b) const {
    Vec<T> sum{};
    for (int64_t column = 0; column < width_; column += kLanes<T>) {
      sum = fma(load_strided(a.from(0, column).data, a.column_stride, width_ - column),
                load_strided(b.from(0, column).data, b.column_stride, width_ - column), sum);
    }
    return sum_lanes<T>(sum);
  }

  void write(Rows<T> to, Rows<T> totals, int64_t columns) const {
    for (int64_t key = 0; key < keys_; ++key) {
      for (int64_t column = 0; column < columns; column += kLanes<T>) {
        store_up_to(to[key] + column, load(totals[key] + column), columns - column);
      }
    }
  }

  const Call& call_;
  const int64_t keys_, depth_, width_;
  const Panels<T> keys_as_columns_, values_as_columns_, keys_as_terms_, query_panels_, gradient_panels_;
  const Rows<T> weights_;
  const Rows<T> slopes_;  // The gradient of the weights, and then of the dot products.
  const Rows<T> key_totals_, value_totals_;
  NextHead next_;
};

template <class T>
void differentiate(const Call& call, Team& team) {
  const Operand &q = call.inputs[kQ], &v = call.inputs[kV];
  const int64_t heads = q.shape[0] * q.shape[1];
  const int64_t head_work = (q.shape[2] + kTileRows) * (v.shape[2] + 1) * (3 * q.shape[3] + 2 * v.shape[3] + 1);
  const int64_t task_heads = heads_per_task(heads, head_work, team.workers());
  team.for_each(ceil_div(heads, task_heads), [&](int64_t task, Worker worker) {
    Carver<T> scratch(worker.scratch);
    AttentionGrad<T> gradient(call, scratch);
    const int64_t end = std::min(heads, (task + 1) * task_heads);
    for (int64_t head = task * task_heads; head < end; ++head) gradient.run(head, head + 1 < end, team, worker);
  });
}

void attention_grad(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return differentiate<float>(call, team);
  differentiate<double>(call, team);
}

}  // namespace

const Kernel attention_grad_kernel{carved_bytes<AttentionGrad>, attention_grad};

}  // namespace holdall::HOLDALL_ISA
