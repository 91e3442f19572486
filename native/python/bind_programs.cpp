// Whole plans: verified when they are made, and run in one call with the GIL released.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "plan/verify.h"
#include "python/bindings.h"
#include "runtime/checksum.h"
#include "runtime/execute.h"
#include "runtime/isa.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using WordArray = nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Words words_of(const WordArray& array) { return {array.data(), array.size()}; }

std::vector<size_t> scratch_sizes(const WordArray& words, const std::optional<std::string>& isa_name) {
  const IsaScope kernels(isa_name ? isa_named(*isa_name) : selected_isa());
  const CallTable calls(words_of(words));
  std::vector<size_t> sizes;
  Reference reference;
  for (int64_t index = 0; index < calls.size(); ++index) {
    calls.decode(index, reference);
    sizes.push_back(scratch_per_worker(kernel_at(reference.kernel), reference.call()));
  }
  return sizes;
}

// Runs Python's signal handlers. Once weights are changing, the first that raises is kept for the end of the run.
class SignalWatcher final : public Watcher {
 public:
  explicit SignalWatcher(const Outcome& outcome) : outcome_(outcome) {}

  bool should_stop() override {
    const nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() == 0) return false;
    const bool again = raised.is_valid();
    raised = nb::borrow(nb::python_error().value());
    return again || !outcome_.committed;
  }

  nb::object raised;

 private:
  const Outcome& outcome_;
};

// The buffers of a run's arrays, held until it ends.
class Views {
 public:
  explicit Views(size_t most) { views_.reserve(most); }
  ~Views() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  std::byte* address_of(nb::handle array, const Space& space) {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, space.writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) != 0) {
      throw nb::python_error();
    }
    views_.push_back(view);
    if (view.len < space.bytes) throw std::invalid_argument("an array is smaller than its space");
    return static_cast<std::byte*>(view.buf);
  }

 private:
  std::vector<Py_buffer> views_;
};

// `places` has an array, a descriptor and an offset, or a stack for each space. `outcome` is filled even if this raises.
void run(const Program& program, const nb::list& places, Team& team, Disk& disk, bool watch_signals, Outcome& outcome) {
  if (places.size() != program.spaces.size() || team.workers() != program.workers) {
    throw std::invalid_argument("the places or the team are not those of this program");
  }
  Views views(places.size());
  std::vector<Location> locations(places.size());
  for (size_t index = 0; index < locations.size(); ++index) {
    if (program.spaces[index].is_file && nb::isinstance<WindowCache::Stack>(places[index])) {
      locations[index].stack = nb::cast<WindowCache::Stack*>(places[index]);
    } else if (program.spaces[index].is_file) {
      std::tie(locations[index].descriptor, locations[index].offset) =
          nb::cast<std::tuple<int, int64_t>>(places[index]);
    } else {
      locations[index].address = views.address_of(places[index], program.spaces[index]);
    }
  }
  SignalWatcher watcher(outcome);
  {
    const nb::gil_scoped_release released;
    execute(program, locations, team, disk, watch_signals ? &watcher : nullptr, outcome);
  }
  if (watcher.raised.is_valid()) raise_again(watcher.raised);
}

template <typename Row>
using Rows = nb::ndarray<int64_t, nb::shape<-1, sizeof(Row) / sizeof(int64_t)>, nb::c_contig, nb::device::cpu>;

void record_into(Outcome& outcome, const Rows<Recording::Total>& totals, const Rows<Recording::Event>& events) {
  outcome.recording = {{reinterpret_cast<Recording::Total*>(totals.data()), totals.shape(0)},
                       {reinterpret_cast<Recording::Event*>(events.data()), events.shape(0)}};
}

WindowCache::Stack& add_stack(WindowCache& cache, const Rows<FilePart>& parts) {
  return cache.add({reinterpret_cast<const FilePart*>(parts.data()), parts.shape(0)});
}

int move_now(Disk& disk, bool writes, int descriptor, int64_t offset, const Bytes& memory) {
  const nb::gil_scoped_release released;
  return disk.move({writes, descriptor, offset, reinterpret_cast<std::byte*>(memory.data()), int64_t(memory.size())},
                   false);
}

uint64_t checksum_of(const nb::bytes& raw, int64_t offset) {
  return checksum({static_cast<const std::byte*>(raw.data()), raw.size()}, offset);
}

}  // namespace

void bind_programs(nb::module_& module) {
  nb::exception<PlanBug>(module, "PlanBug", PyExc_AssertionError);
  module.attr("MAX_LOOP_DEPTH") = kMaxLoopDepth;
  module.attr("DISK_SECTOR_BYTES") = Disk::kSectorBytes;
  module.attr("DISK_BLOCK_BYTES") = Disk::kBlockBytes;
  module.attr("DISK_CHUNK_BYTES") = Disk::kChunkBytes;
  module.def("scratch_sizes", scratch_sizes, "calls"_a.noconvert(), "isa"_a = nb::none());
  module.attr("BUILD_ID") = static_cast<const char*>(kBuildId);
  module.attr("CHECKSUM_BLOCK_BYTES") = kChecksumBlockBytes;
  module.def("checksum", checksum_of, "raw"_a, "offset"_a);

  nb::class_<Disk>(module, "Disk")
      .def(nb::init<bool, int64_t>(), "direct"_a, "dirty_limit"_a)
      .def("move", move_now, "writes"_a, "descriptor"_a, "offset"_a, "memory"_a.noconvert());

  nb::class_<WindowCache::Stack>(module, "Stack");
  nb::class_<WindowCache>(module, "WindowCache")
      .def(nb::init<>())
      .def("add", add_stack, "parts"_a.noconvert(), nb::rv_policy::reference_internal)
      .def("set_limit", &WindowCache::set_limit, "nbytes"_a)
      .def_prop_ro("mapped_bytes", &WindowCache::mapped_bytes);

  nb::class_<Outcome>(module, "Outcome")
      .def(nb::init<>())
      .def("record_into", record_into, "totals"_a.noconvert(), "events"_a.noconvert(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def_prop_ro("event_count", [](const Outcome& self) { return self.recording.event_count; })
      .def_ro("finished", &Outcome::finished)
      .def_ro("committed", &Outcome::committed)
      .def_ro("call", &Outcome::call)
      .def_ro("wait_seconds", &Outcome::wait_seconds)
      .def_prop_ro("disk_error",
                   [](const Outcome& self) { return std::tuple(self.disk_error.code, self.disk_error.descriptor); })
      .def_prop_ro("fault", [](const Outcome& self) {
        const auto [kind, value, limit] = self.fault;
        return kind == FaultKind::none ? std::nullopt : std::optional(std::tuple(kind, value, limit));
      });

  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, const WordArray& calls, const WordArray& plan, const WordArray& buffers,
             const WordArray& spaces, int workers) {
            Program program(words_of(calls), words_of(plan), words_of(buffers), words_of(spaces), workers);
            verify(program);
            new (self) Program(std::move(program));
          },
          "calls"_a, "plan"_a, "buffers"_a, "spaces"_a, "workers"_a)
      .def("run", run, "places"_a, "team"_a, "disk"_a, "watch_signals"_a, "outcome"_a);
}

}  // namespace holdall
