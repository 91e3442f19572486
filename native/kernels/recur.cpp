// The steps of an LSTM or GRU, in float32. The input's share of each gate has been worked out for all steps before.
//
// inputs:  projected[T, B, G * H] with a dense last axis, weight[H, G * H], bias[B, G * H], hidden[B, H], and for an
//          LSTM memory[B, H]. An LSTM's gates are input, output, forget and candidate; a GRU's are update, reset and
//          candidate.
// outputs: every hidden[T, B, H], room for one step's gates[B, G * H], and for an LSTM the last memory[B, H]. Their
//          last axes are dense.
#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

using V = Vec<float>;

Operand step_of(const Operand& steps, int64_t step) {
  return {.data = steps.data + step * steps.strides[0] * item_bytes(steps.dtype),
          .dtype = steps.dtype,
          .rank = 2,
          .shape = {steps.shape[1], steps.shape[2]},
          .strides = {steps.strides[1], steps.strides[2]}};
}

// The state's share of each gate: hidden * weight + bias.
class Carry {
 public:
  Carry(const Call& call, const Operand& hidden)
      : inputs_{hidden, call.inputs[1], call.inputs[2]}, gates_(call.outputs.subspan(1, 1)) {}

  Call call() const { return {inputs_, gates_, kAttrs}; }

 private:
  static constexpr int64_t kAttrs[] = {kSumBlock, 0};
  const Operand inputs_[3];
  const std::span<const Operand> gates_;
};

// One vector of neighbouring units of one example.
struct Units {
  int64_t example, first, width;

  float* in(const Operand& array, int gate = 0) const {
    return typed<float>(array.data) + example * array.strides[0] + gate * width + first;
  }
  V get(const Operand& array, int gate = 0) const { return load_up_to(in(array, gate), width - first); }
  void set(const Operand& array, V values) const { store_up_to(in(array), values, width - first); }
};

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

size_t recur_scratch(const Call& call) { return matmul_kernel.scratch_bytes(Carry(call, call.inputs[3]).call()); }

void recur(const Call& call, Team& team) {
  const Operand &hiddens = call.outputs[0], &carried = call.outputs[1];
  const bool is_lstm = call.outputs.size() == 3;
  const int64_t width = hiddens.shape[2];
  if (is_lstm) copy_operand(team, call.outputs[2], call.inputs[4]);
  if (hiddens.count() == 0) return;
  copy_operand(team, step_of(hiddens, 0), call.inputs[3]);
  for (int64_t step = 0; step < hiddens.shape[0] && !team.stopped(); ++step) {
    const Operand before = step_of(hiddens, std::max<int64_t>(step - 1, 0)), after = step_of(hiddens, step);
    const Operand projected = step_of(call.inputs[0], step);
    matmul_kernel.run(Carry(call, before).call(), team);
    for_ranges(team, hiddens.shape[1], carried.shape[1], [&](int64_t begin, int64_t end, Worker) {
      for (Units units{begin, 0, width}; units.example < end; ++units.example) {
        for (units.first = 0; units.first < width; units.first += kLanes<float>) {
          units.set(after, is_lstm ? lstm_cell(units, projected, carried, call.outputs[2])
                                   : gru_cell(units, projected, carried, before));
        }
      }
    });
  }
}

}  // namespace

const Kernel recur_kernel{recur_scratch, recur};

}  // namespace holdall::HOLDALL_ISA
