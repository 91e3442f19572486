// Hands each piece of an all-reduce to Python, which talks to MPI, so that the module does not link against it.
#include <stdexcept>

#include "python/bindings.h"
#include "runtime/exchange.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

nb::handle exchange;  // Kept for the life of the process.

nb::object view_of(const Operand& operand, int access) {
  const int64_t bytes = operand.count() * item_bytes(operand.dtype);
  PyObject* view = PyMemoryView_FromMemory(reinterpret_cast<char*>(operand.data), bytes, access);
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

void run_all_reduce(const Call& call, Team&) {
  const Operand &x = call.inputs[0], &y = call.outputs[0];
  if (y.count() == 0) return;
  const nb::gil_scoped_acquire acquired;
  if (!exchange.is_valid()) throw std::invalid_argument("no exchange has been set");
  exchange(view_of(x, PyBUF_READ), view_of(y, PyBUF_WRITE), item_bytes(y.dtype), call.attrs[0], call.attrs[1]);
}

}  // namespace

const Kernel all_reduce_kernel{[](const Call&) { return size_t{0}; }, run_all_reduce};

void bind_exchange(nb::module_& module) {
  module.def("set_exchange", [](nb::callable function) { exchange = function.release(); }, "function"_a);
}

}  // namespace holdall
