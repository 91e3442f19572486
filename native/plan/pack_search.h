// An exact search for a packing within a given capacity.
//
// A valley is a level run of sections between two higher walls. If any packing exists, one exists in which nothing can
// sink, and there a valley's floor either carries a buffer that lies within it or is wasted up to the lower wall. So
// the only choice is whether some buffer goes on some valley's floor: it is placed, and if that fails, it is banned
// from there. A branch fails when a section must waste more than its slack. Failure is traced to the sections that
// caused it, and choices made elsewhere are not retried.
//
// An early mistake can hide behind a huge subtree, so the search restarts often. Each restart turns first to the
// sections and buffers that have been failing, and the limits grow without bound, which keeps the search complete.
#pragma once

#include <optional>

#include "plan/pack_problem.h"

namespace holdall::packing {

// Returns nothing if no packing fits, or if the clock reaches `deadline` first.
std::optional<Layout> search(const Problem& problem, int64_t capacity, int64_t deadline, StepClock& clock);

}  // namespace holdall::packing
