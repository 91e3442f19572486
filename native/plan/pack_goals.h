// How the search's effort is spent: on which buffers, and aimed at which heights.
#pragma once

#include "plan/pack_problem.h"

namespace holdall::packing {

// Searches for a layout no higher than `goal`, then for the nearest miss. The result is never higher than `known`.
Layout improve(const Problem& problem, Layout known, int64_t goal, int64_t effort, StepClock& clock);

}  // namespace holdall::packing
