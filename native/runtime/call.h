// What a kernel is given. Kernels never allocate, throw or keep state.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace holdall {

class Team;

constexpr int kMaxRank = 12;
constexpr int kAlignment = 64;

// Every sum is cut into blocks of this many terms, restarting at each multiple of the call's period. A block is
// computed from zero in a fixed order, and blocks are added in order to the stored total.
constexpr int64_t kSumBlock = 256;

enum class DType : int64_t { f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, boolean };
constexpr const char* kDTypeNames[] = {"float32", "float64", "int8",   "int16",  "int32", "int64",
                                       "uint8",   "uint16",  "uint32", "uint64", "bool"};

constexpr int64_t item_bytes(DType dtype) {
  constexpr int64_t bytes[] = {4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1};
  return bytes[static_cast<int>(dtype)];
}

// A strided array. Strides count elements and may be zero or negative in an input. An input's data may be off
// its natural alignment, because weights are used where they lie in a model file.
struct Operand {
  std::byte* data;
  DType dtype;
  int rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];

  int64_t count() const {
    int64_t elements = 1;
    for (int axis = 0; axis < rank; ++axis) elements *= shape[axis];
    return elements;
  }
};

struct Call {
  std::span<const Operand> inputs;
  std::span<const Operand> outputs;
  std::span<const int64_t> attrs;
  bool first = true;  // False: this piece of a sum adds to the total that the output holds.
  bool last = true;   // False: more pieces follow, so the epilogue waits.

  double real(size_t index) const { return std::bit_cast<double>(attrs[index]); }
};

struct Kernel {
  // Scratch for each worker. It reads shapes, strides and attributes, never data, and a smaller piece of the same
  // call never needs more.
  size_t (*scratch_bytes)(const Call&);
  void (*run)(const Call&, Team&);
};

inline size_t scratch_per_worker(const Kernel& kernel, const Call& call) {
  return (kernel.scratch_bytes(call) + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace holdall
