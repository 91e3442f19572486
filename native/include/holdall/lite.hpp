// MegEngine Lite's C++ names, over holdall.h. It is C++14. A failure throws lite::Error.
//
// One thread uses a network and its tensors at a time. `forward` computes on the calling thread and its helpers, and
// returns when the outputs are written.
#pragma once

#include <functional>
#include <unordered_map>
#include <utility>

#include "lite/tensor.hpp"

// Lite's programs count on its headers for these, and compile to nothing without the macro.
#include <cstdio>
#include <iterator>
#ifndef LITE_BUILD_WITH_MGE
#define LITE_BUILD_WITH_MGE 1
#endif

enum LiteTensorPhase { LITE_IO, LITE_INPUT, LITE_OUTPUT };
enum LiteIOType { LITE_IO_VALUE, LITE_IO_SHAPE };

#pragma push_macro("DEBUG")
#undef DEBUG
enum class LiteLogLevel { DEBUG, INFO, WARN, ERROR };
#pragma pop_macro("DEBUG")

namespace lite {

// The library prints nothing at any level.
inline void set_log_level(LiteLogLevel) {}

inline void set_loader_lib_path(const std::string&) { throw Error("Holdall has no loaders for other runtimes"); }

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
    has_news_ = false;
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
    has_news_ = true;
    if (!on_done_) return;
    on_done_();
    wait();
  }

  void wait() {
    require_loaded();
    if (std::exchange(has_news_, false) && on_finish_) on_finish_(by_name(outputs_));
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
  bool has_news_ = false;  // A run has ended, and the finish callback has not been told.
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
