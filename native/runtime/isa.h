// Which compiled set of kernels this process uses.
#pragma once

#include <string>
#include <vector>

#include "runtime/call.h"

namespace holdall {

// The instruction sets that were compiled in and that this processor has, best last.
std::vector<std::string> available_isas();
std::string current_isa();
void select_isa(const std::string& name);

// One instruction set's kernels. They last as long as the process.
struct Isa;
const Isa& selected_isa();
const Isa& isa_named(const std::string& name);

std::vector<std::string> kernel_names();
const Kernel& kernel_at(int64_t index, const Isa& isa = selected_isa());

}  // namespace holdall
