// The steps of an LSTM or GRU, in float32. The input's share of each gate has been worked out for all steps before.
//
// inputs:  projected[T, B, G * H] with a dense last axis, weight[H, G * H], bias[B, G * H], hidden[B, H], and for an
//          LSTM memory[B, H]. An LSTM's gates are input, output, forget and candidate; a GRU's are update, reset and
//          candidate.
// outputs: every hidden[T, B, H], room for one step's gates[B, G * H], and for an LSTM the last memory[B, H]. Their
//          last axes are dense.
#include "kernels/recur.h"

namespace holdall::HOLDALL_ISA {
namespace {

using V = Units::V;

V lstm_cell(const Units& units, const Operand& projected, const Operand& carried, const Operand& memory) {
  const auto gate = [&](int index) { return units.get(projected, index) + units.get(carried, index); };
  const V kept = sigmoid(gate(2)) * units.get(memory) + sigmoid(gate(0)) * tanh(gate(3));
  units.set(memory, kept);
  return sigmoid(gate(1)) * tanh(kept);
}

V gru_cell(const Units& units, const Operand& projected, const Operand& carried, const Operand& hidden) {
  const auto gate = [&](int index) { return sigmoid(units.get(projected, index) + units.get(carried, index)); };
  const V update = gate(0), candidate = tanh(units.get(projected, 2) + gate(1) * units.get(carried, 2));
  return (1 - update) * candidate + update * units.get(hidden);
}

// The state's share of each gate.
StepProduct carry(const Call& call, const Operand& hidden) {
  return {hidden, call.inputs[1], &call.inputs[2], call.outputs[1]};
}

size_t recur_scratch(const Call& call) { return carry(call, call.inputs[3]).scratch_bytes(); }

void recur(const Call& call, Team& team) {
  const Operand &hiddens = call.outputs[0], &carried = call.outputs[1];
  const bool is_lstm = call.outputs.size() == 3;
  if (is_lstm) copy_operand(team, call.outputs[2], call.inputs[4]);
  if (hiddens.count() == 0) return;
  copy_operand(team, step_of(hiddens, 0), call.inputs[3]);
  for (int64_t step = 0; step < hiddens.shape[0] && !team.stopped(); ++step) {
    const Operand before = step_of(hiddens, std::max<int64_t>(step - 1, 0)), after = step_of(hiddens, step);
    const Operand projected = step_of(call.inputs[0], step);
    carry(call, before).run(team);
    for_units(team, after, carried.shape[1], [&](const Units& units) {
      units.set(after, is_lstm ? lstm_cell(units, projected, carried, call.outputs[2])
                               : gru_cell(units, projected, carried, before));
    });
  }
}

}  // namespace

const Kernel recur_kernel{recur_scratch, recur};

}  // namespace holdall::HOLDALL_ISA
