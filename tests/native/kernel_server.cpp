// Runs the kernel calls that tests/kernel_harness.py writes to its standard input, so that the tests can drive kernels
// that are built for another processor and run under an emulator.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "runtime/call.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
extern const Kernel* const kernel_table[];
}

using namespace holdall;

namespace {

// Attributes, operands and memory follow it. An operand's `data` is an offset into that memory.
struct Request {
  int64_t kernel, workers, first, last, inputs, outputs, attrs, lines;
};

// The memory follows it.
struct Reply {
  int64_t scratch_overrun, fault, value, limit;
};

struct alignas(kAlignment) Line {
  std::byte bytes[kAlignment];

  Line() { std::ranges::fill(bytes, std::byte{0xff}); }
  bool operator==(const Line&) const = default;
};

template <class T>
std::vector<T> receive(size_t count) {
  std::vector<T> items(count);
  if (std::fread(items.data(), sizeof(T), count, stdin) != count) std::exit(0);
  return items;
}

Reply run(const Request& request, const Call& call) {
  const Kernel& kernel = *HOLDALL_ISA::kernel_table[request.kernel];
  const size_t bytes = scratch_per_worker(kernel, call);
  std::vector<Line> scratch(bytes * request.workers / kAlignment + 2);
  Team team(static_cast<int>(request.workers));
  const Team::Session session(team, nullptr);
  team.set_scratch(scratch[1].bytes, bytes);
  kernel.run(call, team);
  const Fault fault = team.fault();
  return {scratch.front() != Line() || scratch.back() != Line(), static_cast<int>(fault.kind), fault.value,
          fault.limit};
}

}  // namespace

int main() {
  for (;;) {
    const Request request = receive<Request>(1)[0];
    const auto attrs = receive<int64_t>(request.attrs);
    auto operands = receive<Operand>(request.inputs + request.outputs);
    auto memory = receive<Line>(request.lines);
    for (Operand& operand : operands) operand.data = memory[0].bytes + reinterpret_cast<intptr_t>(operand.data);
    const std::span<const Operand> all = operands;
    const Reply reply = run(
        request, {all.first(request.inputs), all.last(request.outputs), attrs, request.first != 0, request.last != 0});
    std::fwrite(&reply, sizeof reply, 1, stdout);
    std::fwrite(memory.data(), sizeof(Line), memory.size(), stdout);
    std::fflush(stdout);
  }
}
