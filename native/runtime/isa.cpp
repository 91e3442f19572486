#include "runtime/isa.h"

#include <stdexcept>

#include "kernels/kernels.h"
#include "runtime/exchange.h"

namespace holdall {

// clang-format off
namespace baseline { extern const Kernel* const kernel_table[]; }
namespace avx2 { extern const Kernel* const kernel_table[]; }
namespace avx512 { extern const Kernel* const kernel_table[]; }
namespace neon { extern const Kernel* const kernel_table[]; }
// clang-format on

namespace {

#define HOLDALL_NAME(name) #name,
constexpr const char* kKernelNames[] = {HOLDALL_KERNELS(HOLDALL_NAME) "all_reduce"};
constexpr int64_t kAllReduce = std::ssize(kKernelNames) - 1;  // It is the same for every instruction set.

struct Isa {
  const char* name;
  const Kernel* const* kernels;
};

std::vector<Isa> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<Isa> found{{"baseline", baseline::kernel_table}};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", avx2::kernel_table});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", avx512::kernel_table});
  }
  return found;
#elif defined(__aarch64__)
  return {{"neon", neon::kernel_table}};
#else
  return {{"baseline", baseline::kernel_table}};
#endif
}

Isa selected = detect().back();

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect()) names.emplace_back(isa.name);
  return names;
}

std::string current_isa() { return selected.name; }

void select_isa(const std::string& name) {
  for (const Isa& isa : detect()) {
    if (name == isa.name) {
      selected = isa;
      return;
    }
  }
  throw std::invalid_argument("this machine has no instruction set named " + name);
}

std::vector<std::string> kernel_names() { return {std::begin(kKernelNames), std::end(kKernelNames)}; }

const Kernel& kernel_at(int64_t index) {
  if (index < 0 || index >= std::ssize(kKernelNames)) throw std::invalid_argument("no such kernel");
  return index == kAllReduce ? all_reduce_kernel : *selected.kernels[index];
}

}  // namespace holdall
