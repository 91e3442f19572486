// The routines that carry out the map kernel's instructions, each on one chunk of dense values.
#pragma once

#include "kernels/map_ops.h"
#include "runtime/call.h"

namespace holdall::HOLDALL_ISA {

// A routine may read and write up to the end of the group that holds its last element, so no tail has arithmetic of
// its own. A value that is the same throughout a chunk is stored as a single group.
constexpr int64_t kMapGroup = 64;

constexpr int kMaxStepOperands = 4;

struct MapStep;

// `places` says where each value lies. The result may lie exactly on an operand of the same item size.
using MapRoutine = void (*)(const MapStep& step, std::byte* const* places, int64_t count);

struct MapStep {
  MapRoutine routine;
  int64_t constant;
  uint8_t result;
  uint8_t operands[kMaxStepOperands];
  uint8_t advances[kMaxStepOperands];  // Elements from one group of an operand to the next: kMapGroup or 0.
};

constexpr int operand_count(MapOp op) {
  return op == MapOp::constant ? 0 : op < MapOp::add ? 1 : op < MapOp::where ? 2 : 3;
}

// `operand` is the type of the first operand. An instruction that is not defined for its types gives zeros.
MapRoutine find_map_routine(MapOp op, DType result, DType operand);

// where(a < b, c, d) on float32 in one pass, as in clipping and in the gradient of a rectifier.
MapRoutine select_less_routine();

constexpr bool is_pairable(MapOp op) { return op == MapOp::add || op == MapOp::subtract || op == MapOp::multiply; }

// outer(inner(a, b), c) on float32 in one pass, or outer(c, inner(a, b)) at position 1. Each is rounded as if alone.
MapRoutine pair_routine(MapOp outer, MapOp inner, int position);

}  // namespace holdall::HOLDALL_ISA
