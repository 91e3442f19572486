// The team of threads, the tables that Python needs to describe a kernel call, and single calls for the kernels' tests.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "kernels/kernels.h"
#include "kernels/map_ops.h"
#include "python/bindings.h"
#include "runtime/isa.h"
#include "runtime/team.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using Input = nb::ndarray<nb::ro, nb::device::cpu>;
using Output = nb::ndarray<nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

DType dtype_of(nb::dlpack::dtype dtype) {
  const nb::dlpack::dtype known[] = {nb::dtype<float>(),    nb::dtype<double>(),   nb::dtype<int8_t>(),
                                     nb::dtype<int16_t>(),  nb::dtype<int32_t>(),  nb::dtype<int64_t>(),
                                     nb::dtype<uint8_t>(),  nb::dtype<uint16_t>(), nb::dtype<uint32_t>(),
                                     nb::dtype<uint64_t>(), nb::dtype<bool>()};
  for (size_t index = 0; index < std::size(known); ++index) {
    if (dtype == known[index]) return static_cast<DType>(index);
  }
  throw std::invalid_argument("kernels do not take this element type");
}

template <class Array>
std::vector<Operand> operands_of(const std::vector<Array>& arrays) {
  std::vector<Operand> operands(arrays.size());
  for (size_t index = 0; index < arrays.size(); ++index) {
    const Array& array = arrays[index];
    if (array.ndim() > kMaxRank) throw std::invalid_argument("too many dimensions");
    Operand& operand = operands[index];
    operand.data = static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(array.data())));
    operand.dtype = dtype_of(array.dtype());
    operand.rank = static_cast<int>(array.ndim());
    for (int axis = 0; axis < operand.rank; ++axis) {
      operand.shape[axis] = static_cast<int64_t>(array.shape(axis));
      operand.strides[axis] = array.stride(axis);
    }
  }
  return operands;
}

size_t scratch_bytes(int64_t kernel, const std::vector<Input>& inputs, const std::vector<Input>& outputs,
                     const std::vector<int64_t>& attrs) {
  const auto read = operands_of(inputs), written = operands_of(outputs);
  return scratch_per_worker(kernel_at(kernel), Call{read, written, attrs});
}

std::optional<std::tuple<FaultKind, int64_t, int64_t>> call(Team& team, int64_t kernel,
                                                            const std::vector<Input>& inputs,
                                                            const std::vector<Output>& outputs,
                                                            const std::vector<int64_t>& attrs, const Bytes& scratch,
                                                            bool first, bool last) {
  const auto read = operands_of(inputs), written = operands_of(outputs);
  const Call call{read, written, attrs, first, last};
  const size_t bytes = scratch_per_worker(kernel_at(kernel), call);
  if (bytes != 0 && (scratch.size() < bytes * team.workers() || uintptr_t(scratch.data()) % kAlignment != 0)) {
    throw std::invalid_argument("the scratch array is too small or not aligned");
  }
  nb::gil_scoped_release released;
  Team::Session session(team, nullptr);
  team.set_scratch(reinterpret_cast<std::byte*>(scratch.data()), bytes);
  kernel_at(kernel).run(call, team);
  const Fault fault = team.fault();
  if (fault.kind == FaultKind::none) return std::nullopt;
  return std::tuple(fault.kind, fault.value, fault.limit);
}

// A task waits for the others to start, so each is on a thread of its own, unless the system has refused some.
void on_each_thread(Team& team, const nb::callable& callback) {
  nb::object raised;
  {
    const nb::gil_scoped_release released;
    const Team::Session session(team, nullptr);
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    std::atomic<int> started = 0;
    team.for_each(team.workers(), [&](int64_t, Worker worker) {
      ++started;
      while (started < team.workers() && std::chrono::steady_clock::now() < give_up) std::this_thread::yield();
      const nb::gil_scoped_acquire acquired;
      try {
        callback(worker.index);
      } catch (const nb::python_error& error) {
        raised = nb::borrow(error.value());
      }
    });
  }
  if (raised.is_valid()) raise_again(raised);
}

}  // namespace

void bind_kernels(nb::module_& module) {
#define HOLDALL_NAME(name) #name,
  module.attr("MAP_OPS") = std::vector<std::string>{HOLDALL_MAP_OPS(HOLDALL_NAME)};
  module.attr("KERNELS") = kernel_names();
  module.attr("DTYPES") = std::vector<std::string>(std::begin(kDTypeNames), std::end(kDTypeNames));
  module.attr("ALIGNMENT") = kAlignment;
  module.attr("MAX_RANK") = kMaxRank;
  module.attr("MAX_MAP_OPERANDS") = kMaxMapOperands;
  module.attr("MAX_MAP_INSTRUCTIONS") = kMaxMapInstructions;
  module.attr("SUM_BLOCK") = kSumBlock;
  module.attr("PAGE_KEYS") = kPageKeys;

  nb::enum_<FaultKind>(module, "Fault")
      .value("INDEX_OUT_OF_RANGE", FaultKind::index_out_of_range)
      .value("LABEL_OUT_OF_RANGE", FaultKind::label_out_of_range)
      .value("NOT_FINITE", FaultKind::not_finite);
  nb::class_<Team>(module, "Team")
      .def(nb::init<int>(), "workers"_a)
      .def("on_each_thread", on_each_thread, "callback"_a)
      .def_prop_ro("workers", &Team::workers);

  module.def("available_isas", available_isas);
  module.def("current_isa", current_isa);
  module.def("select_isa", select_isa, "name"_a);
  module.def("scratch_bytes", scratch_bytes, "kernel"_a, "inputs"_a.noconvert(), "outputs"_a.noconvert(), "attrs"_a);
  module.def("call", call, "team"_a, "kernel"_a, "inputs"_a.noconvert(), "outputs"_a.noconvert(), "attrs"_a,
             "scratch"_a.noconvert(), "first"_a = true, "last"_a = true);
}

}  // namespace holdall
