// Memory straight from the system, so that the process grows by what was asked for and shrinks when it is freed.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "python/bindings.h"
#include "runtime/pager.h"
#include "runtime/pages.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>, nb::c_contig>;
using ReadOnlyBytes = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>, nb::c_contig>;

struct Mapping {
  void* start;
  size_t bytes;
};

nb::capsule owner_of(void* start, size_t bytes) {
  return {new Mapping{start, bytes}, [](void* erased) noexcept {
            const auto* mapping = static_cast<Mapping*>(erased);
            munmap(mapping->start, mapping->bytes);
            delete mapping;
          }};
}

Bytes allocate(size_t bytes) {
  const size_t length = std::max<size_t>(bytes, 1);
  void* start = map_zeros(length);
  return Bytes(start, {bytes}, owner_of(start, length));
}

// Unlike Python's mmap it keeps no descriptor, so that each of a model's weights can have a mapping of its own.
ReadOnlyBytes map_file(int descriptor, size_t offset, size_t bytes) {
  const size_t lead = offset % page_bytes(), length = std::max<size_t>(lead + bytes, 1);
  void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, static_cast<off_t>(offset - lead));
  if (start == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  return ReadOnlyBytes(static_cast<const uint8_t*>(start) + lead, {bytes}, owner_of(start, length));
}

// Closes the descriptor when it goes. A finalizer in Python would swallow a Ctrl-C that landed in it.
nb::capsule closer_of(int descriptor) {
  return {new int(descriptor), [](void* erased) noexcept {
            close(*static_cast<int*>(erased));
            delete static_cast<int*>(erased);
          }};
}

// One call, so that the thread cannot outlive the mappings, whatever `action` raises.
nb::object while_paging_in(const std::vector<ReadOnlyBytes>& mappings, nb::callable action) {
  std::vector<std::span<const uint8_t>> ranges;
  for (const ReadOnlyBytes& mapping : mappings) ranges.emplace_back(mapping.data(), mapping.size());
  const Pager pager(std::move(ranges));
  return action();
}

void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

}  // namespace

void bind_memory(nb::module_& module) {
  module.def("allocate", allocate, "bytes"_a);
  module.def("map_file", map_file, "descriptor"_a, "offset"_a, "bytes"_a);
  module.def("expect_bytes", expect_bytes, "descriptor"_a, "offset"_a, "bytes"_a);
  module.def("closer_of", closer_of, "descriptor"_a);
  module.def("while_paging_in", while_paging_in, "mappings"_a, "action"_a);
  module.def("trim_heap", trim_heap);
}

}  // namespace holdall
