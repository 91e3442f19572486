// The gated delta rule, in float32. Rows of features are dense, but for those of the first state.
//
// inputs:  q and k [B, T, H, K], v[B, T, H, R, V], g and beta [B, T, H, R], and the first state S[B, H, R, K, V].
// outputs: the last state, from which a later piece of the positions goes on, and o and e like v.
//
// Each position does S *= exp(g), e = v - k S, S += outer(k, beta e), o = q S. The positions are taken one by one, so
// no bit shows where a text was cut.
#include "kernels/delta_rule.h"

namespace holdall::HOLDALL_ISA {
namespace {

using namespace delta;

void run_panel(const Call& call, Head head, const Panel state, int64_t first, int64_t count, int64_t begin,
               int64_t end) {
  const auto in = call.inputs, out = call.outputs;
  const int64_t depth = in[0].shape[3];
  const Track q = head.of_keys(in[0]), k = head.of_keys(in[1]), v = head.of_values(in[2]);
  const Track g = head.of_values(in[3]), beta = head.of_values(in[4]);
  const Track o = head.of_values(out[1]), e = head.of_values(out[2]);
  for (int64_t t = begin; t < end; ++t) {
    for (const Track& next : {q, k}) next.fetch(t + 1, 0, depth);
    for (const Track& next : {v, o, e}) next.fetch(t + 1, first, count);
    const float decay = decay_from(g[t]), *key = k[t];
    const Strip error = Strip::at(v[t] + first, count).plus(-decay, state.weighted(key));
    const Strip written = error * read(beta[t]);
    state.change([&](int64_t row, const Strip& old) { return (old * decay).plus(read(key + row), written); });
    state.weighted(q[t]).put(o[t] + first, count);
    error.put(e[t] + first, count);
  }
}

void delta_rule(const Call& call, Team& team) {
  const int64_t* shape = call.inputs[2].shape;
  const int64_t length = shape[1], heads = shape[2], sharers = shape[3], depth = call.inputs[0].shape[3];
  team.for_each(shape[0] * heads * sharers, [&](int64_t task, Worker worker) {
    const Head head{task / sharers / heads, task / sharers % heads, task % sharers};
    const auto each = [&](auto body) { for_panels(reinterpret_cast<Strip*>(worker.scratch), depth, shape[4], body); };
    const Matrix<float> start = head.state(call.first ? call.inputs[5] : call.outputs[0]);
    each([&](const Panel& panel, auto... columns) { panel.fill(start, columns...); });
    for (int64_t begin = 0; begin < length && !team.should_stop(worker); begin += kStretch) {
      each([&](auto... panel) { run_panel(call, head, panel..., begin, std::min(begin + kStretch, length)); });
    }
    each([&](auto... panel) { head.put(call.outputs[0], panel...); });
  });
}

size_t delta_rule_scratch(const Call& call) {
  return ceil_div(call.inputs[2].shape[4], kPanelColumns) * call.inputs[0].shape[3] * sizeof(Strip);
}

}  // namespace

const Kernel delta_rule_kernel{delta_rule_scratch, delta_rule};

}  // namespace holdall::HOLDALL_ISA
