// The gradient of the gated delta rule, with the letters of delta_rule.cpp.
//
// inputs:  q, k, e, g, beta, the first state, and the gradients of o and of the last state.
// outputs: the gradients of q, k, v, g, beta and the first state.
//
// No state is kept for any position. F, the gradient that later positions give a state, runs backwards without the
// states, and given e the states run forwards without any sum. So three passes each hold one panel: of F, of F
// transposed, and of the state transposed. With d = beta e, and S the state after its decay:
//
//   dd = k F + (k . q) do     dv = beta dd     dbeta = dd . e     F <- exp(g) (F + outer(q, do) - outer(k, dv))
//   dq = S do + (d . do) k    dk = F d + (d . do) q - S dv
//   dg = the next position's dg + q . S do - k . S dv - k . F d
//
// The last leaves out what a position reads of its own writing. That would cancel, and its rounding would drown the
// gradient of a head that forgets quickly.
#include "kernels/delta_rule.h"

namespace holdall::HOLDALL_ISA {
namespace {

using namespace delta;

class HeadGradient {
 public:
  HeadGradient(const Call& call, Head head, Team& team, Worker worker)
      : in_(call.inputs), out_(call.outputs), head_(head), team_(team), worker_(worker) {}

  void run() const {
    for (int64_t t = 0; t < length_; ++t) {
      *dg[t] = *dbeta[t] = 0;
      if (head_.sharer == 0) std::fill_n(dq[t], depth_, 0.0f), std::fill_n(dk[t], depth_, 0.0f);
    }
    double later = 0;
    for (int64_t first = 0; first < width_; first += kPanelColumns)
      to_values(first, std::min(kPanelColumns, width_ - first));
    for (int64_t first = 0; first < depth_; first += kPanelColumns) {
      to_written_keys(first, std::min(kPanelColumns, depth_ - first));
      later += to_readers(first, std::min(kPanelColumns, depth_ - first));
    }
    for (int64_t t = length_ - 1; t >= 0; --t) *dg[t] = later += *dg[t];
  }

 private:
  void to_values(int64_t first, int64_t count) const {
    const Panel future(worker_, head_.state(in_[7]), depth_, first, count);
    for (int64_t t = length_ - 1; t >= 0 && !must_stop(team_, worker_, t); --t) {
      for (const Track& next : {q, k}) next.fetch(t - 1, 0, depth_);
      for (const Track& next : {e, dout, dv}) next.fetch(t - 1, first, count);
      const float decay = decay_from(g[t]), *query = q[t], *key = k[t];
      const Strip to_out = Strip::at(dout[t] + first, count);
      const Strip to_written = future.weighted(key).plus(dot(key, query, depth_), to_out);
      const Strip to_value = to_written * read(beta[t]), added = to_out * decay, taken = to_value * -decay;
      to_value.put(dv[t] + first, count);
      *dbeta[t] += to_written.dot(Strip::at(e[t] + first, count));
      future.change([&](int64_t row, const Strip& old) {
        return (old * decay).plus(read(query + row), added).plus(read(key + row), taken);
      });
    }
    head_.put(out_[5], future, first, count);
  }

  void to_written_keys(int64_t first, int64_t count) const {
    const Panel future(worker_, head_.state(in_[7]).transposed(), width_, first, count);
    for (int64_t t = length_ - 1; t >= 0 && !must_stop(team_, worker_, t); --t) {
      for (const Track& next : {e, dout, dv}) next.fetch(t - 1, 0, width_);
      for (const Track& next : {q, k, dk}) next.fetch(t - 1, first, count);
      const float decay = decay_from(g[t]), *to_out = dout[t], *to_value = dv[t];
      const Strip key = Strip::at(k[t] + first, count), to_key = future.weighted(e[t]) * read(beta[t]);
      const Strip added = Strip::at(q[t] + first, count) * decay, taken = key * -decay;
      Strip::at(dk[t] + first, count).plus(1, to_key).put(dk[t] + first, count);
      *dg[t] -= key.dot(to_key);
      future.change([&](int64_t row, const Strip& old) {
        return (old * decay).plus(read(to_out + row), added).plus(read(to_value + row), taken);
      });
    }
  }

  // Returns the panel's share of the last state's product with its gradient, which stands for the dg after the last.
  float to_readers(int64_t first, int64_t count) const {
    const Panel state(worker_, head_.state(in_[5]).transposed(), width_, first, count);
    for (int64_t t = 0; t < length_ && !must_stop(team_, worker_, t); ++t) {
      for (const Track& next : {e, dout, dv}) next.fetch(t + 1, 0, width_);
      for (const Track& next : {q, k, dq, dk}) next.fetch(t + 1, first, count);
      const float decay = decay_from(g[t]), *error = e[t], own = read(beta[t]) * dot(error, dout[t], width_);
      const Strip query = Strip::at(q[t] + first, count), key = Strip::at(k[t] + first, count);
      const Strip to_query = state.weighted(dout[t]) * decay, to_key = state.weighted(dv[t]) * -decay;
      Strip::at(dq[t] + first, count).plus(1, to_query.plus(own, key)).put(dq[t] + first, count);
      Strip::at(dk[t] + first, count).plus(1, to_key.plus(own, query)).put(dk[t] + first, count);
      *dg[t] += query.dot(to_query) + key.dot(to_key);
      const Strip written = key * read(beta[t]);
      state.change([&](int64_t row, const Strip& old) { return (old * decay).plus(read(error + row), written); });
    }
    const Matrix<float> to_last = head_.state(in_[7]).transposed();
    float sum = 0;
    for (int64_t row = 0; row < width_; ++row)
      sum += state[row].dot(Strip::at(to_last.from(row, first).data, count, to_last.column_stride));
    return sum;
  }

  const std::span<const Operand> in_, out_;
  const Head head_;
  Team& team_;
  const Worker worker_;
  const int64_t length_ = in_[0].shape[1], depth_ = in_[0].shape[3], width_ = in_[2].shape[4];
  const Track q = head_.of_keys(in_[0]), k = head_.of_keys(in_[1]), e = head_.of_values(in_[2]);
  const Track g = head_.of_values(in_[3]), beta = head_.of_values(in_[4]), dout = head_.of_values(in_[6]);
  const Track dq = head_.of_keys(out_[0]), dk = head_.of_keys(out_[1]), dv = head_.of_values(out_[2]);
  const Track dg = head_.of_values(out_[3]), dbeta = head_.of_values(out_[4]);
};

size_t delta_rule_grad_scratch(const Call& call) {
  return std::max(call.inputs[0].shape[3], call.inputs[2].shape[4]) * sizeof(Strip);
}

void delta_rule_grad(const Call& call, Team& team) {
  const int64_t* shape = call.inputs[2].shape;
  team.for_each(shape[0] * shape[2], [&](int64_t task, Worker worker) {
    for (int64_t sharer = 0; sharer < shape[3]; ++sharer)
      HeadGradient(call, {task / shape[2], task % shape[2], sharer}, team, worker).run();
  });
}

}  // namespace

const Kernel delta_rule_grad_kernel{delta_rule_grad_scratch, delta_rule_grad};

}  // namespace holdall::HOLDALL_ISA
