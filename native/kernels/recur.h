// What the forward and backward passes of a recurrent layer share.
#pragma once

#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {

inline Operand step_of(const Operand& steps, int64_t step) {
  return {.data = steps.data + step * steps.strides[0] * item_bytes(steps.dtype),
          .dtype = steps.dtype,
          .rank = 2,
          .shape = {steps.shape[1], steps.shape[2]},
          .strides = {steps.strides[1], steps.strides[2]}};
}

// result = left * weight, plus the addend if there is one.
class StepProduct {
 public:
  StepProduct(const Operand& left, const Operand& weight, const Operand* addend, const Operand& result)
      : inputs_{left, weight, addend ? *addend : Operand{}}, count_(addend ? 3 : 2), result_(result) {}

  size_t scratch_bytes() const { return matmul_kernel.scratch_bytes(call()); }
  void run(Team& team) const { matmul_kernel.run(call(), team); }

 private:
  Call call() const { return {{inputs_, count_}, {&result_, 1}, kAttrs}; }

  static constexpr int64_t kAttrs[] = {kSumBlock, 0};
  const Operand inputs_[3];
  const size_t count_;
  const Operand result_;
};

// One vector of neighbouring units of one example.
struct Units {
  using V = Vec<float>;

  int64_t example, first, width;

  float* in(const Operand& array, int gate = 0) const {
    return typed<float>(array.data) + example * array.strides[0] + gate * width + first;
  }
  V get(const Operand& array, int gate = 0) const { return load_up_to(in(array, gate), width - first); }
  void set(const Operand& array, V values, int gate = 0) const { store_up_to(in(array, gate), values, width - first); }
};

// Visits each vector of a state[B, H].
template <class Visit>
void for_units(Team& team, const Operand& state, int64_t work_per_example, Visit visit) {
  for_ranges(team, state.shape[0], work_per_example, [&](int64_t begin, int64_t end, Worker) {
    for (Units units{begin, 0, state.shape[1]}; units.example < end; ++units.example) {
      for (units.first = 0; units.first < units.width; units.first += kLanes<float>) visit(units);
    }
  });
}

}  // namespace holdall::HOLDALL_ISA
