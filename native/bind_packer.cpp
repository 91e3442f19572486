// The arena packer on NumPy arrays.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <stdexcept>

#include "bindings.h"
#include "plan/pack.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using Column = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using OutputColumn = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<const int64_t> span_of(const Column& column) { return {column.data(), column.size()}; }

void raise_pending_signal() {
  nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

std::pair<int64_t, int64_t> pack_into(const Column& lower, const Column& upper, const Column& sizes,
                                      const OutputColumn& offsets, std::optional<int64_t> capacity, int64_t effort) {
  if (offsets.size() != sizes.size()) throw std::invalid_argument("offsets and sizes must have the same length");
  nb::gil_scoped_release released;
  const Packing packing = pack(span_of(lower), span_of(upper), span_of(sizes), capacity, effort, raise_pending_signal);
  std::ranges::copy(packing.offsets, offsets.data());
  return {packing.arena_bytes, packing.max_live_bytes};
}

}  // namespace

void bind_packer(nb::module_& module) {
  module.def("pack", pack_into, "lower"_a.noconvert(), "upper"_a.noconvert(), "sizes"_a.noconvert(),
             "offsets"_a.noconvert(), "capacity"_a.none(), "effort"_a);
}

}  // namespace holdall
