// First fit: each buffer in turn takes the lowest gap that holds it.
#pragma once

#include "plan/pack_problem.h"

namespace holdall::packing {

// The best of a few orders, stopping at the first that is no higher than `goal`.
Layout pack_greedily(const Problem& problem, int64_t goal, StepClock& clock);

}  // namespace holdall::packing
