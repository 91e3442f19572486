// The arena packer and the planner's other loops, on NumPy arrays.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <stdexcept>

#include "plan/pack.h"
#include "plan/room.h"
#include "python/bindings.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using Column = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using OutputColumn = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<const int64_t> span_of(const Column& column) { return {column.data(), column.size()}; }

std::span<int64_t> span_of(const OutputColumn& column) { return {column.data(), column.size()}; }

template <typename Row>
using Rows = nb::ndarray<int64_t, nb::shape<-1, sizeof(Row) / sizeof(int64_t)>, nb::c_contig, nb::device::cpu>;

template <typename Row>
std::span<Row> rows_of(const Rows<Row>& rows) {
  return {reinterpret_cast<Row*>(rows.data()), rows.shape(0)};
}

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
  module.def(
      "grant",
      [](const OutputColumn& live, int64_t room, const Rows<Claim>& claims, const Rows<Request>& requests,
         const OutputColumn& held, const OutputColumn& granted) {
        grant(span_of(live), room, rows_of<Claim>(claims), rows_of<Request>(requests), span_of(held), span_of(granted));
      },
      "live"_a.noconvert(), "room"_a, "claims"_a, "requests"_a, "held"_a.noconvert(), "granted"_a.noconvert());
  module.def(
      "stretch",
      [](const OutputColumn& live, int64_t room, const Rows<Wish>& wishes) {
        stretch(span_of(live), room, rows_of<Wish>(wishes));
      },
      "live"_a.noconvert(), "room"_a, "wishes"_a.noconvert());
  module.def(
      "next_tenants",
      [](const Rows<Tenancy>& all, const Rows<Tenancy>& asked, int64_t never, const OutputColumn& times) {
        next_tenants(rows_of<Tenancy>(all), rows_of<Tenancy>(asked), never, span_of(times));
      },
      "tenancies"_a, "asked"_a, "never"_a, "times"_a.noconvert());
}

}  // namespace holdall
