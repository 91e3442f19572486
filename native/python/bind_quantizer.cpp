// The quantiser on NumPy arrays.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "python/bindings.h"
#include "quantize/quantize.h"
#include "runtime/team.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using Numbers = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Blocks = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;

bool quantize_into(Team& team, const std::string& encoding, const Numbers& numbers, const Blocks& blocks,
                   std::optional<uint64_t> key) {
  const nb::gil_scoped_release released;
  return quantize(team, encoding, {numbers.data(), numbers.size()}, {blocks.data(), blocks.size()}, key);
}

}  // namespace

void bind_quantizer(nb::module_& module) {
  module.def("quantize", quantize_into, "team"_a, "encoding"_a, "numbers"_a.noconvert(), "blocks"_a.noconvert(),
             "key"_a.none());
}

}  // namespace holdall
