#include "runtime/isa.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels/kernels.h"
#include "runtime/exchange.h"
#include "runtime/experts.h"
#include "runtime/rows.h"

namespace holdall {

// clang-format off
namespace baseline { extern const Kernel* const kernel_table[]; }
namespace avx2 { extern const Kernel* const kernel_table[]; }
namespace avx512 { extern const Kernel* const kernel_table[]; }
namespace neon { extern const Kernel* const kernel_table[]; }
namespace avx512_vnni { extern const Kernel integer_matmul_kernel, round_groups_kernel, quantized_matmul_kernel; }
namespace neon_dot { extern const Kernel integer_matmul_kernel, round_groups_kernel, quantized_matmul_kernel; }
// clang-format on

namespace {

#define HOLDALL_NAME(name) #name,
constexpr const char* kKernelNames[] = {HOLDALL_KERNELS(HOLDALL_NAME) "all_reduce", "expert_matmul",
                                        "expert_matmul_grad", "read_rows"};
// The last are the same for every instruction set.
constexpr const Kernel* kCommonKernels[] = {&all_reduce_kernel, &expert_matmul_kernel, &expert_matmul_grad_kernel,
                                            &read_rows_kernel};
constexpr int64_t kOwnKernels = std::ssize(kKernelNames) - std::ssize(kCommonKernels);

}  // namespace

struct Isa {
  const char* name;
  std::array<const Kernel*, kOwnKernels> kernels;

  Isa(const char* name, const Kernel* const* table) : name(name) { std::copy_n(table, kOwnKernels, kernels.begin()); }

  // This set, with the kernels that gain from dot products of bytes.
  Isa with_dots(const char* own_name, const Kernel& integer_matmul, const Kernel& round_groups,
                const Kernel& quantized_matmul) const {
    Isa isa(own_name, kernels.data());
    isa.kernels[kernel_index("integer_matmul")] = &integer_matmul;
    isa.kernels[kernel_index("round_groups")] = &round_groups;
    isa.kernels[kernel_index("quantized_matmul")] = &quantized_matmul;
    return isa;
  }
};

namespace {

std::vector<Isa> detect() {
#if defined(HOLDALL_ONLY_ISA)
  return {{HOLDALL_ONLY_ISA_NAME, HOLDALL_ONLY_ISA::kernel_table}};
#elif defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<Isa> found{{"baseline", baseline::kernel_table}};
  // Every processor that has these two has F16C, which not every compiler can ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", avx2::kernel_table});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", avx512::kernel_table});
    if (__builtin_cpu_supports("avx512vnni")) {
      using namespace avx512_vnni;
      found.push_back(
          found.back().with_dots("avx512_vnni", integer_matmul_kernel, round_groups_kernel, quantized_matmul_kernel));
    }
  }
  return found;
#elif defined(__aarch64__)
  std::vector<Isa> found{{"neon", neon::kernel_table}};
#if defined(__linux__)
  const bool has_dots = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  const bool has_dots = true;
#else
  const bool has_dots = false;
#endif
  using namespace neon_dot;
  if (has_dots)
    found.push_back(
        found.back().with_dots("neon_dot", integer_matmul_kernel, round_groups_kernel, quantized_matmul_kernel));
  return found;
#else
  return {{"baseline", baseline::kernel_table}};
#endif
}

// It is never destroyed, since other threads may still run while the process exits.
const std::vector<Isa>& available = *new std::vector(detect());
const Isa* selected = &available.back();
thread_local const Isa* scoped = nullptr;

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : available) names.emplace_back(isa.name);
  return names;
}

std::string current_isa() { return selected->name; }

void select_isa(const std::string& name) { selected = &isa_named(name); }

const Isa& selected_isa() { return scoped != nullptr ? *scoped : *selected; }

IsaScope::IsaScope(const Isa& isa) : before_(scoped) { scoped = &isa; }

IsaScope::~IsaScope() { scoped = before_; }

const Isa& isa_named(const std::string& name) {
  for (const Isa& isa : available) {
    if (name == isa.name) return isa;
  }
  throw std::invalid_argument("this machine has no instruction set named " + name);
}

std::vector<std::string> kernel_names() { return {std::begin(kKernelNames), std::end(kKernelNames)}; }

int64_t kernel_index(std::string_view name) { return std::ranges::find(kKernelNames, name) - kKernelNames; }

const Kernel& kernel_at(int64_t index) {
  if (index < 0 || index >= std::ssize(kKernelNames)) throw std::invalid_argument("no such kernel");
  return index < kOwnKernels ? *selected_isa().kernels[index] : *kCommonKernels[index - kOwnKernels];
}

}  // namespace holdall
