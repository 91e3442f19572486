// The check that every program passes before it can run.
#pragma once

#include "runtime/program.h"

namespace holdall {

// Throws PlanBug unless the steps compute what the calls mean.
void verify(const Program& program);

}  // namespace holdall
