// The instructions of the map kernel.
#pragma once

#include <cstdint>

// clang-format off
#define HOLDALL_MAP_OPS(X) \
  X(constant) X(cast) X(bitcast) \
  X(negative) X(abs) X(sign) X(floor) X(ceil) X(round) X(relu) X(logical_not) X(isnan) X(isinf) \
  X(sqrt) X(exp) X(log) X(sin) X(cos) X(arctan) X(tanh) X(sigmoid) X(erf) X(from_float16) X(from_bfloat16) \
  X(add) X(subtract) X(multiply) X(divide) X(fmod) X(power) X(maximum) X(minimum) \
  X(equal) X(less) X(less_equal) X(logical_and) X(logical_or) X(bitwise_and) X(uniform) \
  X(where)
// clang-format on

namespace holdall {

#define HOLDALL_ENUMERATE(name) name,
enum class MapOp : int64_t { HOLDALL_MAP_OPS(HOLDALL_ENUMERATE) };
#undef HOLDALL_ENUMERATE

constexpr int kMaxMapOperands = 16;
constexpr int kMaxMapInstructions = 48;

}  // namespace holdall
