// MegEngine Lite's C++ names, over holdall.h. It is C++14. A failure throws lite::Error.
//
// One thread uses a network and its tensors at a time. `forward` computes on the calling thread and its helpers, and
// returns when the outputs are written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../holdall.h"

#ifndef LITE_BUILD_WITH_MGE
#define LITE_BUILD_WITH_MGE 1  // Lite's programs compile to nothing without it.
#endif

enum LiteBackend { LITE_DEFAULT };
enum LiteDeviceType { LITE_CPU, LITE_CUDA, LITE_ATLAS = 3, LITE_NPU, LITE_CAMBRICON, LITE_DEVICE_DEFAULT = 7 };
enum LiteTensorPhase { LITE_IO, LITE_INPUT, LITE_OUTPUT };
enum LiteIOType { LITE_IO_VALUE, LITE_IO_SHAPE };

// Lite lacks the last three.
enum LiteDataType {
  LITE_FLOAT,
  LITE_HALF,
  LITE_INT,
  LITE_INT16,
  LITE_INT8,
  LITE_UINT8,
  LITE_UINT,
  LITE_UINT16,
  LITE_INT64,
  LITE_UINT64,
  LITE_DOUBLE,
  LITE_BOOL
};

#pragma push_macro("DEBUG")
#undef DEBUG
enum class LiteLogLevel { DEBUG, INFO, WARN, ERROR };
#pragma pop_macro("DEBUG")

namespace lite {

struct Error : std::runtime_error {
  explicit Error(const std::string& message, holdall_status code = HOLDALL_BAD_ARGUMENT)
      : std::runtime_error(message), status(code) {}

  holdall_status status;
};

// The library prints nothing at any level.
inline void set_log_level(LiteLogLevel) {}

// With no dimensions it is unset, so a model's scalar has the shape {1}.
struct Layout {
  static constexpr uint32_t MAXDIM = 7;

  size_t shapes[MAXDIM] = {};
  size_t ndim = 0;
  LiteDataType data_type = LITE_FLOAT;

  size_t get_elem_size() const {
    const size_t bytes[] = {4, 2, 4, 2, 1, 1, 4, 2, 8, 8, 8, 1};
    return bytes[data_type];
  }

  bool operator==(const Layout& other) const {
    return data_type == other.data_type && std::equal(shapes, shapes + ndim, other.shapes, other.shapes + other.ndim);
  }
};

namespace detail {

inline void require(bool condition, const char* problem) {
  if (!condition) throw Error(problem);
}

inline void check(holdall_status status) {
  if (status != HOLDALL_OK) throw Error(holdall_last_error(), status);
}

inline void require_cpu(LiteDeviceType device) {
  require(device == LITE_CPU || device == LITE_DEVICE_DEFAULT, "Holdall has no device but LITE_CPU");
}

inline size_t bytes_of(const Layout& layout) {
  require(layout.ndim <= Layout::MAXDIM, "a layout has at most 7 dimensions");
  size_t bytes = layout.ndim == 0 ? 0 : layout.get_elem_size();
  for (size_t axis = 0; axis < layout.ndim; ++axis) {
    require(!__builtin_mul_overflow(bytes, layout.shapes[axis], &bytes), "the layout is too large to address");
  }
  return bytes;
}

inline Layout layout_of(const holdall_tensor& tensor) {
  const LiteDataType types[] = {LITE_FLOAT, LITE_DOUBLE, LITE_INT8, LITE_INT16,  LITE_INT, LITE_INT64,
                                LITE_UINT8, LITE_UINT16, LITE_UINT, LITE_UINT64, LITE_BOOL};
  require(tensor.rank <= Layout::MAXDIM, "the model has a tensor of more than 7 dimensions; run it through holdall.h");
  Layout layout{{1}, std::max<size_t>(tensor.rank, 1), types[tensor.dtype]};
  std::copy_n(tensor.shape, tensor.rank, layout.shapes);
  return layout;
}

inline std::string shown(const Layout& layout) {
  const char* types[] = {"float32", "float16", "int32", "int16",  "int8",    "uint8",
                         "uint32",  "uint16",  "int64", "uint64", "float64", "bool"};
  std::string text = std::string(types[layout.data_type]) + "[";
  for (size_t axis = 0; axis < layout.ndim; ++axis) text += (axis ? "," : "") + std::to_string(layout.shapes[axis]);
  return text + "]";
}

}  // namespace detail

// An array. It takes memory, filled with zeros, when it first needs some.
class Tensor {
 public:
  Tensor(LiteDeviceType device = LITE_CPU, bool = false) : Tensor(device, Layout{}) {}
  Tensor(LiteDeviceType device, const Layout& layout, bool = false) {
    detail::require_cpu(device);
    set_layout(layout);
  }
  Tensor(int, LiteDeviceType device, const Layout& layout = {}, bool = false) : Tensor(device, layout) {}
  Tensor(LiteBackend, LiteDeviceType device = LITE_CPU, int = 0, const Layout& layout = {}, bool = false)
      : Tensor(device, layout) {}

  LiteDeviceType get_device_type() const { return LITE_CPU; }
  int get_device_id() const { return 0; }
  Layout get_layout() const { return layout_; }
  size_t get_tensor_total_size_in_byte() const { return detail::bytes_of(layout_); }
  bool is_continue_memory() const { return strides_.empty(); }

  // The memory stays if it is large enough.
  void set_layout(const Layout& layout) {
    const size_t bytes = detail::bytes_of(layout);
    if (layout == layout_) return;
    if (bytes > capacity_ || !is_continue_memory()) point_at(nullptr, 0);
    layout_ = layout;
  }

  void* get_memory_ptr() const {
    detail::require(layout_.ndim != 0, "the tensor has no layout; call set_layout first");
    if (memory_ != nullptr) return memory_.get();
    const size_t bytes = get_tensor_total_size_in_byte();
    void* zeros = std::calloc(std::max<size_t>(bytes, 1), 1);
    if (zeros == nullptr) throw Error("there is no memory for " + detail::shown(layout_), HOLDALL_NO_MEMORY);
    memory_.reset(zeros, std::free);
    capacity_ = bytes;
    return zeros;
  }

  void* get_memory_ptr(const std::vector<size_t>& index) const {
    detail::require(index.size() <= layout_.ndim, "the index has more dimensions than the tensor");
    char* at = static_cast<char*>(get_memory_ptr());
    for (size_t axis = 0; axis < index.size(); ++axis) {
      detail::require(index[axis] < layout_.shapes[axis], "the index is outside the tensor");
      at += index[axis] * stride(axis);
    }
    return at;
  }

  // Borrows the caller's memory, which must outlive its use.
  void reset(void* data, size_t bytes) {
    detail::require(layout_.ndim != 0, "the tensor has no layout; give reset one");
    detail::require(data != nullptr && bytes >= get_tensor_total_size_in_byte(),
                    "the memory is too small for the tensor");
    point_at(std::shared_ptr<void>(std::shared_ptr<void>(), data), bytes);
  }

  void reset(void* data, const Layout& layout) {
    set_layout(layout);
    reset(data, get_tensor_total_size_in_byte());
  }

  // One size may be -1, for what is left.
  void reshape(const std::vector<int>& shape) {
    detail::require(layout_.ndim != 0 && is_continue_memory(), "reshape needs a layout, and memory with no gaps");
    detail::require(!shape.empty() && shape.size() <= Layout::MAXDIM, "a shape has 1 to 7 sizes");
    Layout layout{{}, shape.size(), layout_.data_type};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      detail::require(shape[axis] > 0 || shape[axis] == -1, "a size is above 0, or -1");
      layout.shapes[axis] = static_cast<size_t>(std::abs(shape[axis]));
    }
    const size_t bytes = get_tensor_total_size_in_byte();
    detail::require(std::count(shape.begin(), shape.end(), -1) <= 1, "only one size may be -1");
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == -1) layout.shapes[axis] = bytes / detail::bytes_of(layout);
    }
    detail::require(detail::bytes_of(layout) == bytes, "reshape must keep the number of elements");
    layout_ = layout;
  }

  // A view of a part of the leading axes.
  std::shared_ptr<Tensor> slice(const std::vector<size_t>& start, const std::vector<size_t>& end,
                                const std::vector<size_t>& step = {}) {
    detail::require(end.size() == start.size() && (step.empty() || step.size() == start.size()),
                    "a slice's start, end and step have one length");
    void* first = get_memory_ptr(start);
    const auto part = std::make_shared<Tensor>(LITE_CPU, layout_);
    std::vector<size_t> strides;
    for (size_t axis = 0; axis < layout_.ndim; ++axis) {
      const size_t every = axis < step.size() ? step[axis] : 1;
      strides.push_back(stride(axis) * every);
      if (axis >= start.size()) continue;
      detail::require(every != 0 && start[axis] < end[axis] && end[axis] <= layout_.shapes[axis],
                      "the slice is empty, or outside the tensor");
      part->layout_.shapes[axis] = (end[axis] - start[axis] - 1) / every + 1;
    }
    part->point_at(std::shared_ptr<void>(memory_, first), part->get_tensor_total_size_in_byte());
    for (size_t axis = 0; axis < layout_.ndim && part->is_continue_memory(); ++axis) {
      if (part->layout_.shapes[axis] > 1 && strides[axis] != part->stride(axis)) part->strides_ = strides;
    }
    return part;
  }

  void fill_zero() {
    each_run(*this, [](void* to, const void*, size_t bytes) { std::memset(to, 0, bytes); });
  }

  // A tensor with no gaps takes the source's layout.
  void copy_from(const Tensor& source) {
    source.get_memory_ptr();
    if (is_continue_memory()) set_layout(source.layout_);
    detail::require(layout_ == source.layout_, "a slice is copied to from a tensor of its own layout");
    each_run(source, [](void* to, const void* from, size_t bytes) { std::memmove(to, from, bytes); });
  }

  void share_memory_with(const Tensor& source) {
    source.get_memory_ptr();
    *this = source;
  }

 private:
  friend class Network;

  void point_at(std::shared_ptr<void> memory, size_t bytes) {
    memory_ = std::move(memory);
    capacity_ = bytes;
    strides_.clear();
  }

  bool is_borrowed() const { return memory_ != nullptr && memory_.use_count() == 0; }

  size_t stride(size_t axis) const {
    if (!is_continue_memory()) return strides_[axis];
    size_t bytes = layout_.get_elem_size();
    while (++axis < layout_.ndim) bytes *= layout_.shapes[axis];
    return bytes;
  }

  // Visits the same elements of two tensors of one layout: all at once, or where there are gaps one by one.
  template <class Visit>
  void each_run(const Tensor& other, const Visit& visit) {
    const size_t bytes = get_tensor_total_size_in_byte(), item = layout_.get_elem_size();
    if (is_continue_memory() && other.is_continue_memory())
      return visit(get_memory_ptr(), other.get_memory_ptr(), bytes);
    std::vector<size_t> index(layout_.ndim);
    for (size_t done = 0; done < bytes; done += item) {
      visit(get_memory_ptr(index), other.get_memory_ptr(index), item);
      for (size_t axis = index.size(); axis-- > 0 && ++index[axis] == layout_.shapes[axis];) index[axis] = 0;
    }
  }

  Layout layout_;
  mutable std::shared_ptr<void> memory_;
  mutable size_t capacity_ = 0;
  std::vector<size_t> strides_;  // In bytes. Only a slice with gaps has them.
};

// These tune MegEngine, and change nothing here: the plans were made by `holdall export`.
struct Options {
  bool weight_preprocess = false, fuse_preprocess = false, fake_next_exec = false, var_sanity_check_first_run = true;
  bool const_shape = false, force_dynamic_alloc = false, force_output_dynamic_alloc = false;
  bool force_output_use_user_specified_memory = false, no_profiling_on_shape_change = false;
  uint8_t jit_level = 0, comp_node_seq_record_level = 0, graph_opt_level = 2;
  uint16_t async_exec_level = 1;
  bool enable_nchw44 = false, enable_nchw44_dot = false, enable_nchw88 = false, enable_nhwcd4 = false;
  bool enable_nchw4 = false, enable_nchw32 = false, enable_nchw64 = false, enable_f16_io_comp = false;
};

struct Config {
  bool has_compression = false;
  int device_id = 0;
  LiteDeviceType device_type = LITE_CPU;
  LiteBackend backend = LITE_DEFAULT;
  std::string bare_model_cryption_name = {};
  Options options = {};
  bool auto_optimize_inference = false;
  std::string discrete_input_name = {};
  std::string spill_dir = {};  // Lite lacks it. It is as for holdall_new_network.
};

struct IO {
  std::string name;
  bool is_host = true;
  LiteIOType io_type = LITE_IO_VALUE;
  Layout config_layout = {};  // For an input, it chooses among the exported shapes.
};

struct NetworkIO {
  std::vector<IO> inputs = {};
  std::vector<IO> outputs = {};
};

using AsyncCallback = std::function<void()>;
using StartCallback =
    std::function<void(const std::unordered_map<std::string, std::pair<IO, std::shared_ptr<Tensor>>>&)>;
using FinishCallback = StartCallback;

// An exported model with lasting tensors for its inputs and outputs. The inputs' layouts choose the plan that runs.
class Network {
 public:
  Network(const Config& config = {}, const NetworkIO& io = {}) : spill_dir_(config.spill_dir), io_(io) {
    detail::require_cpu(config.device_type);
    detail::require(config.bare_model_cryption_name.empty(), "Holdall reads no encrypted model");
    detail::require(config.discrete_input_name.empty(), "Holdall takes each input as one tensor");
  }
  Network(const NetworkIO& io, const Config& config = {}) : Network(config, io) {}

  // Takes the `model` folder of an export.
  void load_model(const std::string& folder) {
    holdall_model* model;
    detail::check(holdall_load_model(folder.c_str(), &model));
    start({model, holdall_free_model});
  }

  void load_model(void*, size_t) { throw Error("an exported model is a folder; give load_model its path"); }

  std::shared_ptr<Tensor> get_input_tensor(size_t index) { return at(inputs_, index).second; }
  std::shared_ptr<Tensor> get_output_tensor(size_t index) { return at(outputs_, index).second; }
  std::string get_input_name(size_t index) const { return at(inputs_, index).first.name; }
  std::string get_output_name(size_t index) const { return at(outputs_, index).first.name; }
  std::vector<std::string> get_all_input_name() const { return names(inputs_); }
  std::vector<std::string> get_all_output_name() const { return names(outputs_); }
  LiteDeviceType get_device_type() const { return LITE_CPU; }
  int get_device_id() const { return 0; }

  std::shared_ptr<Tensor> get_io_tensor(const std::string& name, LiteTensorPhase phase = LITE_IO) {
    require_loaded();
    for (const Port& port : inputs_) {
      if (phase != LITE_OUTPUT && port.first.name == name) return port.second;
    }
    for (const Port& port : outputs_) {
      if (phase != LITE_INPUT && port.first.name == name) return port.second;
    }
    throw Error(absent(name));
  }

  Network& set_start_callback(const StartCallback& callback) { return on_start_ = callback, *this; }
  Network& set_finish_callback(const FinishCallback& callback) { return on_finish_ = callback, *this; }
  Network& set_async_callback(const AsyncCallback& callback) { return on_done_ = callback, *this; }

  void forward() {
    require_loaded();
    if (on_start_) on_start_(by_name(inputs_));
    const size_t plan = matching_plan(*model_, inputs_);
    shape_outputs(*holdall_plan_at(model_.get(), plan));
    std::vector<Tensor> copies(inputs_.size());
    std::vector<holdall_input> inputs;
    std::vector<holdall_output> outputs;
    for (const Port& port : inputs_) {
      Tensor& dense = port.second->is_continue_memory() ? *port.second : copies[inputs.size()];
      if (&dense != port.second.get()) dense.copy_from(*port.second);
      inputs.push_back({dense.get_memory_ptr(), dense.get_tensor_total_size_in_byte()});
    }
    for (const Port& port : outputs_) {
      outputs.push_back({port.second->get_memory_ptr(), port.second->get_tensor_total_size_in_byte()});
    }
    detail::check(holdall_run(network_.get(), plan, inputs.data(), inputs.size(), outputs.data(), outputs.size()));
    if (!on_done_) return;
    on_done_();
    wait();
  }

  void wait() {
    require_loaded();
    if (on_finish_) on_finish_(by_name(outputs_));
  }

 private:
  friend class Runtime;
  using Port = std::pair<IO, std::shared_ptr<Tensor>>;
  using Ports = std::vector<Port>;

  void require_loaded() const { detail::require(model_ != nullptr, "the network has no model; call load_model first"); }
  static std::string absent(const std::string& name) {
    return "the model has no such input or output as '" + name + "'";
  }

  void start(std::shared_ptr<holdall_model> model) {
    detail::require(model_ == nullptr, "the network has a model already; make another network");
    const holdall_plan& first = *holdall_plan_at(model.get(), 0);
    inputs_ = ports(first.inputs, first.input_count, io_.inputs);
    outputs_ = ports(first.outputs, first.output_count, io_.outputs);
    const holdall_plan& plan = *holdall_plan_at(model.get(), matching_plan(*model, inputs_, true));
    for (size_t index = 0; index < inputs_.size(); ++index) {
      inputs_[index].second->set_layout(detail::layout_of(plan.inputs[index]));
    }
    shape_outputs(plan);
    holdall_network* network;
    detail::check(holdall_new_network(model.get(), threads_, spill_dir_.c_str(), &network));
    network_.reset(network);
    model_ = std::move(model);
  }

  static Ports ports(const holdall_tensor* tensors, size_t count, const std::vector<IO>& configured) {
    Ports made;
    for (size_t index = 0; index < count; ++index)
      made.push_back({IO{tensors[index].name}, std::make_shared<Tensor>()});
    for (const IO& io : configured) {
      const auto port =
          std::find_if(made.begin(), made.end(), [&](const Port& each) { return each.first.name == io.name; });
      if (port == made.end()) throw Error(absent(io.name));
      port->first = io;
      port->second->set_layout(io.config_layout);
    }
    return made;
  }

  static size_t matching_plan(const holdall_model& model, const Ports& inputs, bool unset_matches = false) {
    std::string given, exported;
    for (size_t number = 0; number < holdall_plan_count(&model); ++number) {
      const holdall_tensor* wanted = holdall_plan_at(&model, number)->inputs;
      const bool matches =
          std::equal(inputs.begin(), inputs.end(), wanted, [&](const Port& port, const holdall_tensor& x) {
            return port.second->layout_ == detail::layout_of(x) || (unset_matches && port.second->layout_.ndim == 0);
          });
      if (matches) return number;
      exported += number ? ", or" : "";
      for (size_t index = 0; index < inputs.size(); ++index)
        exported += " " + detail::shown(detail::layout_of(wanted[index]));
    }
    for (const Port& port : inputs) given += " '" + port.first.name + "' " + detail::shown(port.second->layout_);
    throw Error("the inputs are" + given + ", but the plans are for" + exported +
                "; export the model with that --shape");
  }

  // Results must not go elsewhere in silence, while the caller looks for them in memory that it has lent.
  void shape_outputs(const holdall_plan& plan) {
    for (size_t index = 0; index < outputs_.size(); ++index) {
      Tensor& tensor = *outputs_[index].second;
      const Layout layout = detail::layout_of(plan.outputs[index]);
      if (!tensor.is_continue_memory() || (tensor.is_borrowed() && tensor.capacity_ < plan.outputs[index].bytes)) {
        throw Error("output '" + outputs_[index].first.name + "' needs memory for " + detail::shown(layout) +
                    ", with no gaps");
      }
      tensor.set_layout(layout);
    }
  }

  const Port& at(const Ports& ports, size_t index) const {
    require_loaded();
    if (index < ports.size()) return ports[index];
    throw Error("there is no tensor " + std::to_string(index) + ": there are " + std::to_string(ports.size()));
  }

  std::vector<std::string> names(const Ports& ports) const {
    require_loaded();
    std::vector<std::string> all;
    for (const Port& port : ports) all.push_back(port.first.name);
    return all;
  }

  static std::unordered_map<std::string, Port> by_name(const Ports& ports) {
    std::unordered_map<std::string, Port> named;
    for (const Port& port : ports) named.emplace(port.first.name, port);
    return named;
  }

  std::string spill_dir_;
  NetworkIO io_;
  size_t threads_ = 0;
  std::shared_ptr<holdall_model> model_;
  std::unique_ptr<holdall_network, void (*)(holdall_network*)> network_{nullptr, holdall_free_network};
  Ports inputs_, outputs_;
  StartCallback on_start_;
  FinishCallback on_finish_;
  AsyncCallback on_done_;
};

class Runtime {
 public:
  // Takes the place of loading `network`. Either of the two may be dropped first.
  static void shared_weight_with_network(std::shared_ptr<Network> network, std::shared_ptr<Network> source) {
    given(source).require_loaded();
    given(network).start(source->model_);
  }

  // The most that compute. There are never more than the model was exported for.
  static void set_cpu_threads_number(std::shared_ptr<Network> network, size_t threads) {
    detail::require(given(network).model_ == nullptr, "set the number of threads before the network is loaded");
    network->threads_ = threads;
  }

  static size_t get_cpu_threads_number(std::shared_ptr<Network> network) {
    return given(network).model_ ? holdall_thread_count(network->network_.get()) : network->threads_;
  }

  // A network always computes on the calling thread.
  static void set_cpu_inplace_mode(std::shared_ptr<Network>) {}
  static bool is_cpu_inplace_mode(std::shared_ptr<Network>) { return true; }

  static NetworkIO get_model_io_info(const std::string& folder, const Config& config = {}) {
    Network network(config);
    network.load_model(folder);
    const auto described = [](const Network::Ports& ports) {
      std::vector<IO> all;
      for (const auto& port : ports) all.push_back({port.first.name, true, LITE_IO_VALUE, port.second->get_layout()});
      return all;
    };
    return {described(network.inputs_), described(network.outputs_)};
  }

 private:
  static Network& given(const std::shared_ptr<Network>& network) {
    detail::require(network != nullptr, "the network is null");
    return *network;
  }
};

}  // namespace lite
