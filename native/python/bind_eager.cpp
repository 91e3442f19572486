// Eager dispatch: a kernel call described once and then run on buffers, at the cost of one Python call.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>

#include "python/bindings.h"
#include "python/eager/buffer.h"
#include "python/eager/dispatch.h"
#include "runtime/isa.h"
#include "runtime/team.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace holdall {
namespace {

using namespace eager;
using Numbers = std::vector<int64_t>;

// An operand without its memory.
struct Strided {
  Operand operand{};
  int64_t offset_bytes;

  Strided(size_t dtype, const Numbers& shape, const Numbers& strides, int64_t offset) {
    if (dtype >= std::size(kDTypeNames) || shape.size() > kMaxRank || strides.size() != shape.size()) {
      throw std::invalid_argument("not a layout that kernels take");
    }
    operand.dtype = static_cast<DType>(dtype);
    operand.rank = static_cast<int>(shape.size());
    std::ranges::copy(shape, operand.shape);
    std::ranges::copy(strides, operand.strides);
    offset_bytes = offset * item_bytes(operand.dtype);
  }
};

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = dtype == DType::boolean ? Code::Bool
                    : dtype >= DType::u8    ? Code::UInt
                    : dtype >= DType::i8    ? Code::Int
                                            : Code::Float;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * item_bytes(dtype)), 1};
}

// The array pins the buffer for as long as it lives.
nb::ndarray<nb::numpy, nb::ro> as_array(nb::handle buffer, const Strided& layout) {
  auto pin = std::make_unique<Pin>(buffer);
  const std::byte* data = pin->data() + layout.offset_bytes;
  const nb::capsule owner(pin.get(), [](void* erased) noexcept { delete static_cast<Pin*>(erased); });
  pin.release();
  const Operand& operand = layout.operand;
  size_t shape[kMaxRank];
  std::copy_n(operand.shape, operand.rank, shape);
  return {data, static_cast<size_t>(operand.rank), shape, owner, operand.strides, dlpack_type(operand.dtype)};
}

template <class... Arguments>
nb::object new_buffer(Arguments... arguments) {
  static const nb::handle type = nb::type<Buffer>();
  nb::object buffer = nb::inst_alloc(type);
  new (nb::inst_ptr<Buffer>(buffer)) Buffer(std::move(arguments)...);
  nb::inst_mark_ready(buffer);
  return buffer;
}

class Launch {
 public:
  // `refuse(kind, value, limit)` raises the error for a fault. A call that is `brief` keeps the GIL.
  Launch(Team& team, bool brief, int64_t kernel, const std::vector<Strided>& layouts, Numbers attrs,
         Numbers output_bytes, nb::callable refuse)
      : team_(team),
        brief_(brief),
        kernel_(kernel),
        attrs_(std::move(attrs)),
        output_bytes_(std::move(output_bytes)),
        refuse_(std::move(refuse)) {
    if (layouts.size() < output_bytes_.size()) throw std::invalid_argument("each output needs a layout");
    for (const Strided& layout : layouts) {
      operands_.push_back(layout.operand);
      offsets_.push_back(layout.offset_bytes);
    }
  }

  // What a run allocates: its outputs and its scratch.
  size_t bytes() const {
    size_t total = scratch_bytes() * team_.workers();
    for (const int64_t bytes : output_bytes_) total += bytes;
    return total;
  }

  nb::list run(const nb::list& inputs) const {
    if (inputs.size() != input_count()) throw std::invalid_argument("wrong number of buffers");
    std::vector<Pin> pins;
    pins.reserve(operands_.size());
    for (const nb::handle input : inputs) pins.emplace_back(input);
    nb::list outputs;
    for (const int64_t bytes : output_bytes_) {
      const nb::object output = new_buffer(static_cast<size_t>(bytes));
      pins.emplace_back(output);
      outputs.append(output);
    }
    std::vector<Operand> operands = operands_;
    for (size_t index = 0; index < pins.size(); ++index) operands[index].data = pins[index].data() + offsets_[index];
    const Fault fault = compute(call_of(operands));
    if (fault.kind != FaultKind::none) refuse_(fault.kind, fault.value, fault.limit);
    return outputs;
  }

 private:
  size_t input_count() const { return operands_.size() - output_bytes_.size(); }
  size_t scratch_bytes() const { return scratch_per_worker(kernel_at(kernel_), call_of(operands_)); }

  Call call_of(std::span<const Operand> operands) const {
    return {operands.first(input_count()), operands.subspan(input_count()), attrs_};
  }

  Fault compute(const Call& call) const {
    const size_t bytes = scratch_bytes();
    const Allocation scratch(bytes * team_.workers());
    const Kernel& kernel = kernel_at(kernel_);
    std::optional<nb::gil_scoped_release> released;
    if (!brief_) released.emplace();
    const Team::Session session(team_, nullptr);
    team_.set_scratch(scratch.data(), bytes);
    kernel.run(call, team_);
    return team_.fault();
  }

  Team& team_;
  bool brief_;
  int64_t kernel_;
  Numbers attrs_, output_bytes_, offsets_;
  std::vector<Operand> operands_;
  nb::callable refuse_;
};

nb::object value_of(nb::handle context_variable) {
  PyObject* found = nullptr;
  if (PyContextVar_Get(context_variable.ptr(), Py_None, &found) != 0) throw nb::python_error();
  return nb::steal(found);
}

// The path of every eager op, from tensors to tensors. While the context variable `guard` is set, its value runs
// the launch.
struct Computation {
  nb::object launch, cost, guard;
  TensorFields fields;
  nb::list forms;

  nb::list run(nb::handle tensors) const {
    nb::list buffers;
    for (const nb::handle tensor : Items(tensors)) buffers.append(fields.get(tensor, Field::source));
    const nb::object keeper = value_of(guard);
    nb::list results = keeper.is_none() ? nb::inst_ptr<Launch>(launch)->run(buffers)
                                        : nb::cast<nb::list>(keeper.attr("run")(launch, cost, buffers));
    for (size_t index = 0; index < results.size(); ++index) results[index] = fields.make(results[index], forms[index]);
    return results;
  }
};

// A primitive that moves no data: each result is the first input's buffer from some byte on, in another form.
struct Viewing {
  TensorFields fields;
  std::vector<std::pair<int64_t, nb::object>> views;

  nb::list run(nb::handle tensors) const {
    const nb::object buffer = nb::borrow(fields.get(tensors[0], Field::source));
    nb::list results;
    for (const auto& [offset, form] : views) {
      results.append(fields.make(offset == 0 ? buffer : new_buffer(nb::handle(buffer), offset, nb::none()), form));
    }
    return results;
  }
};

// A number, of which each run gives a new copy.
struct Literal {
  nb::bytes number;
  nb::object guard;
  TensorFields fields;
  nb::object form;

  nb::list run(nb::handle) const {
    if (const nb::object keeper = value_of(guard); !keeper.is_none()) keeper.attr("make_room")(number.size());
    const nb::object buffer = new_buffer(number.size());
    std::memcpy(Pin(buffer).data(), number.c_str(), number.size());
    nb::list results;
    results.append(fields.make(buffer, form));
    return results;
  }
};

}  // namespace

void bind_eager(nb::module_& module) {
  nb::set_leak_warnings(false);  // Tensors that outlive the interpreter's shutdown are no fault of their user.

  nb::class_<Strided>(module, "Strided")
      .def(nb::init<size_t, const Numbers&, const Numbers&, int64_t>(), "dtype"_a, "shape"_a, "strides"_a, "offset"_a);

  nb::class_<Buffer>(module, "Buffer")
      .def_prop_ro("nbytes", &Buffer::bytes)
      .def_prop_ro("offset", &Buffer::offset)
      .def_prop_ro("views", &Buffer::views)
      .def_prop_ro("resident", &Buffer::resident)
      .def_prop_ro("keeper", &Buffer::keeper)
      .def("evict", &Buffer::evict)
      .def("refill", &Buffer::refill)
      .def("array", as_array)
      .def(
          "view", [](nb::handle self, int64_t offset, nb::object keeper) { return new_buffer(self, offset, keeper); },
          "offset"_a, "keeper"_a = nb::none());

  nb::class_<Launch>(module, "Launch")
      .def(nb::init<Team&, bool, int64_t, const std::vector<Strided>&, Numbers, Numbers, nb::callable>(),
           nb::keep_alive<1, 2>())
      .def_prop_ro("nbytes", &Launch::bytes)
      .def("run", &Launch::run);

  nb::class_<Computation>(module, "Computation")
      .def("__init__",
           [](Computation* self, nb::handle_t<Launch> launch, nb::object cost, nb::object guard, TensorFields fields,
              nb::list forms) {
             new (self) Computation{nb::borrow(launch), cost, guard, fields, forms};
           })
      .def("run", &Computation::run);

  nb::class_<Viewing>(module, "Viewing")
      .def(nb::init<TensorFields, std::vector<std::pair<int64_t, nb::object>>>())
      .def("run", &Viewing::run);

  nb::class_<Literal>(module, "Literal")
      .def(nb::init<nb::bytes, nb::object, TensorFields, nb::object>())
      .def("run", &Literal::run);

  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<TensorFields, nb::callable, nb::type_object>())
      .def("apply", &Dispatcher::apply);

  nb::class_<TensorFields>(module, "TensorFields")
      .def(nb::init<nb::type_object>())
      .def("untracked", &TensorFields::untracked)
      .def("on_tape", &TensorFields::on_tape);

  module.def("replay", replay);
  module.def("borrow", [](nb::handle array) { return new_buffer(array); });
  module.def("memory_counts", [] {
    const MemoryCounts& counts = memory_counts();
    return std::tuple(counts.buffers, counts.live_bytes, counts.peak_bytes);
  });
  module.def("reset_peak_bytes", [] { memory_counts().peak_bytes = memory_counts().live_bytes; });
}

}  // namespace holdall
