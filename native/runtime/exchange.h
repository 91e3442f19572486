// The step in which ranks average an array. It is the one kernel that calls out, and the one that may throw.
#pragma once

#include "runtime/call.h"

namespace holdall {

// x, and any operands to wait for -> y. Both are dense and do not overlap. attrs: position, replicas.
extern const Kernel all_reduce_kernel;

}  // namespace holdall
