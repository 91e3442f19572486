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
    Strip* const by_keys = reinterpret_cast<Strip*>(worker_.scratch);
    Strip* const by_values = by_keys + ceil_div(width_, kPanelColumns) * depth_;
    const auto each_of_values = [&](auto body) { for_panels(by_keys, depth_, width_, body); };
    const auto each_of_keys = [&](auto body) { for_panels(by_values, width_, depth_, body); };
    const Matrix<float> to_last = head_.state(in_[7]);
    each_of_values([&](const Panel& panel, auto... columns) { panel.fill(to_last, columns...); });
    each_of_keys([&](const Panel& panel, auto... columns) { panel.fill(to_last.transposed(), columns...); });
    for (int64_t end = length_; end > 0 && !team_.should_stop(worker_); end -= kStretch) {
      const int64_t begin = std::max<int64_t>(end - kStretch, 0);
      for (int64_t t = begin; t < end; ++t) {
        *dg[t] = *dbeta[t] = 0;
        if (head_.sharer == 0) std::fill_n(dq[t], depth_, 0.0f), std::fill_n(dk[t], depth_, 0.0f);
      }
      each_of_values([&](auto... panel) { to_values(panel..., begin, end); });
      each_of_keys([&](auto... panel) { to_written_keys(panel..., begin, end); });
    }
    each_of_values([&](auto... panel) { head_.put(out_[5], panel...); });

    const Matrix<float> start = head_.state(in_[5]).transposed();
    each_of_keys([&](const Panel& panel, auto... columns) { panel.fill(start, columns...); });
    for (int64_t begin = 0; begin < length_ && !team_.should_stop(worker_); begin += kStretch) {
      each_of_keys([&](auto... panel) { to_readers(panel..., begin, std::min(begin + kStretch, length_)); });
    }
    double later = 0;  // The last state's product with its gradient stands for the dg after the last.
    each_of_keys([&](const Panel& state, int64_t first, int64_t count) {
      for (int64_t row = 0; row < width_; ++row) {
        later += state[row].dot(Strip::at(to_last.from(first, row).data, count, to_last.row_stride));
      }
    });
    for (int64_t t = length_ - 1; t >= 0; --t) *dg[t] = later += *dg[t];
  }

 private:
  void to_values(const Panel future, int64_t first, int64_t count, int64_t begin, int64_t end) const {
    for (int64_t t = end - 1; t >= begin; --t) {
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
  }

  void to_written_keys(const Panel future, int64_t first, int64_t count, int64_t begin, int64_t end) const {
    for (int64_t t = end - 1; t >= begin; --t) {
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

  void to_readers(const Panel state, int64_t first, int64_t count, int64_t begin, int64_t end) const {
    for (int64_t t = begin; t < end; ++t) {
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
  const int64_t depth = call.inputs[0].shape[3], width = call.inputs[2].shape[4];
  return (ceil_div(width, kPanelColumns) * depth + ceil_div(depth, kPanelColumns) * width) * sizeof(Strip);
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
