// The steps of an LSTM or GRU backwards, in float32. The gates are those of recur.cpp.
//
// inputs:  weight[G * H, H], the input's and the state's shares of the gates[T, B, G * H], and the gradient of every
//          hidden[T, B, H]. Then for an LSTM the first memory[B, H] and the gradient of the last, and for a GRU the
//          hidden state before each step[T, B, H].
// outputs: the gradients of the input's share and of the first hidden[B, H]. Then for an LSTM the gradient of the first
//          memory, and room[T, B, H]; for a GRU the gradient of the state's share, and room[B, H].
// The last axis of all but the weight is dense.
#include "kernels/recur.h"

namespace holdall::HOLDALL_ISA {
namespace {

using V = Units::V;

bool is_lstm(const Call& call) { return call.inputs.size() == 6; }

// What both cells read and write in one step.
struct Step {
  Step(const Call& call, int64_t step)
      : projected(step_of(call.inputs[1], step)),
        carried(step_of(call.inputs[2], step)),
        from_above(step_of(call.inputs[3], step)),
        from_later(call.outputs[1]),
        to_projected(step_of(call.outputs[0], step)) {}

  V gate(const Units& units, int index) const { return units.get(projected, index) + units.get(carried, index); }
  V hidden_grad(const Units& units) const { return units.get(from_above) + units.get(from_later); }

  const Operand projected, carried, from_above, from_later, to_projected;
};

Operand memory_before(const Call& call, int64_t step) {
  return step ? step_of(call.outputs[3], step - 1) : call.inputs[4];
}

// The forward pass keeps only an LSTM's last memory.
void remember(const Call& call, int64_t number, Team& team) {
  const Step step(call, number);
  const Operand before = memory_before(call, number), after = step_of(call.outputs[3], number);
  for_units(team, after, step.carried.shape[1], [&](const Units& units) {
    const auto gate = [&](int index) { return step.gate(units, index); };
    units.set(after, sigmoid(gate(2)) * units.get(before) + sigmoid(gate(0)) * tanh(gate(3)));
  });
}

void lstm_back(const Call& call, int64_t number, Team& team) {
  const Step step(call, number);
  const Operand before = memory_before(call, number), after = step_of(call.outputs[3], number);
  const Operand& to_memory = call.outputs[2];
  for_units(team, after, step.carried.shape[1], [&](const Units& units) {
    const auto opened = [&](int index) { return sigmoid(step.gate(units, index)); };
    const V enter = opened(0), leave = opened(1), forget = opened(2), candidate = tanh(step.gate(units, 3));
    const V grad = step.hidden_grad(units), shown = tanh(units.get(after));
    const V total = units.get(to_memory) + grad * leave * (1 - shown * shown);
    units.set(to_memory, total * forget);
    units.set(step.to_projected, total * candidate * enter * (1 - enter), 0);
    units.set(step.to_projected, grad * shown * leave * (1 - leave), 1);
    units.set(step.to_projected, total * units.get(before) * forget * (1 - forget), 2);
    units.set(step.to_projected, total * enter * (1 - candidate * candidate), 3);
  });
}

void gru_back(const Call& call, int64_t number, Team& team) {
  const Step step(call, number);
  const Operand before = step_of(call.inputs[4], number), to_carried = step_of(call.outputs[2], number);
  for_units(team, before, step.carried.shape[1], [&](const Units& units) {
    const V update = sigmoid(step.gate(units, 0)), reset = sigmoid(step.gate(units, 1));
    const V recalled = units.get(step.carried, 2), candidate = tanh(units.get(step.projected, 2) + reset * recalled);
    const V grad = step.hidden_grad(units), through = grad * (1 - update) * (1 - candidate * candidate);
    for (const Operand* share : {&step.to_projected, &to_carried}) {
      units.set(*share, grad * (units.get(before) - candidate) * update * (1 - update), 0);
      units.set(*share, through * recalled * reset * (1 - reset), 1);
    }
    units.set(step.to_projected, through, 2);
    units.set(to_carried, through * reset, 2);
    units.set(call.outputs[3], grad * update);
  });
}

// The gradient of the hidden state before a step. A part of a GRU's passes no gate.
StepProduct carry_back(const Call& call, int64_t step) {
  const Operand to_carried = step_of(call.outputs[is_lstm(call) ? 0 : 2], step);
  return {to_carried, call.inputs[0], is_lstm(call) ? nullptr : &call.outputs[3], call.outputs[1]};
}

size_t recur_grad_scratch(const Call& call) { return carry_back(call, 0).scratch_bytes(); }

void recur_grad(const Call& call, Team& team) {
  const Operand& to_hidden = call.outputs[1];
  const int64_t steps = call.outputs[0].shape[0];
  if (to_hidden.count() == 0) return;
  for_units(team, to_hidden, to_hidden.shape[1], [&](const Units& units) { units.set(to_hidden, V{}); });
  if (is_lstm(call)) {
    copy_operand(team, call.outputs[2], call.inputs[5]);
    for (int64_t step = 0; step < steps && !team.stopped(); ++step) remember(call, step, team);
  }
  for (int64_t step = steps - 1; step >= 0 && !team.stopped(); --step) {
    (is_lstm(call) ? lstm_back : gru_back)(call, step, team);
    carry_back(call, step).run(team);
  }
}

}  // namespace

const Kernel recur_grad_kernel{recur_grad_scratch, recur_grad};

}  // namespace holdall::HOLDALL_ISA
