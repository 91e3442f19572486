// First fit: each buffer in turn takes the lowest gap that holds it.
#pragma once

#include "plan/pack_problem.h"

namespace holdall::packing {

// The best of a few orders, stopping at the first that is no higher than `goal`.
Layout pack_greedily(const Problem& problem, int64_t goal, StepClock& clock);

// Keeps the offsets that are not negative, and fits the other buffers around them, largest first.
Layout fill_in(const Problem& problem, std::vector<int64_t> offsets, StepClock& clock);

}  // namespace holdall::packing
