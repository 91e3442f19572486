// Which compiled set of kernels this process uses.
#pragma once

#include <string>
#include <string_view>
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

// Selects a set for this thread, for as long as it lasts. So a kernel that calls others finds those of its program.
class IsaScope {
 public:
  explicit IsaScope(const Isa& isa);
  IsaScope(const IsaScope&) = delete;
  ~IsaScope();

 private:
  const Isa* const before_;
};

std::vector<std::string> kernel_names();
int64_t kernel_index(std::string_view name);
const Kernel& kernel_at(int64_t index);

}  // namespace holdall
