// The functions of holdall.h. Every exception ends here, as a status.
#include <pthread.h>

#include <cstdio>

#include "library/error.h"
#include "library/network.h"
#include "runtime/exchange.h"

struct holdall_model {
  std::shared_ptr<const holdall::Model> shared;
};

struct holdall_network : holdall::Network {
  using Network::Network;
};

namespace holdall {
namespace {

static_assert(HOLDALL_INT64 == int(DType::i64) && HOLDALL_BOOL == int(DType::boolean));

thread_local char last_error[1024];

holdall_status failed(holdall_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

// Cancelling a thread unwinds its stack, which must neither be caught nor leave a team's helpers at work.
class Uncancelled {
 public:
  Uncancelled() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  ~Uncancelled() { pthread_setcancelstate(before_, &before_); }

 private:
  int before_;
};

template <class Action>
holdall_status guarded(const Action& action) noexcept {
  const Uncancelled uncancelled;
  try {
    action();
    return HOLDALL_OK;
  } catch (const Error& error) {
    return failed(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return failed(HOLDALL_NO_MEMORY, "the system has run out of memory; export the model with a smaller --budget");
  } catch (const std::exception& error) {
    return failed(HOLDALL_INTERNAL_ERROR, error.what());
  }
}

void require_given(const void* pointer, const char* name) {
  if (pointer == nullptr) throw Error(HOLDALL_BAD_ARGUMENT, std::string("the argument ") + quoted(name) + " is null");
}

}  // namespace

const Kernel all_reduce_kernel{[](const Call&) -> size_t { throw PlanBug("a call needs other ranks"); }, nullptr};

}  // namespace holdall

using holdall::guarded, holdall::require_given;

const char* holdall_last_error() { return holdall::last_error; }

holdall_status holdall_load_model(const char* folder, holdall_model** model) {
  return guarded([&] {
    require_given(model, "model");
    *model = nullptr;
    require_given(folder, "folder");
    *model = new holdall_model{std::make_shared<holdall::Model>(folder)};
  });
}

void holdall_free_model(holdall_model* model) {
  guarded([&] { delete model; });
}

size_t holdall_plan_count(const holdall_model* model) { return model ? model->shared->plans().size() : 0; }

const holdall_plan* holdall_plan_at(const holdall_model* model, size_t index) {
  return index < holdall_plan_count(model) ? &model->shared->plans()[index].view : nullptr;
}

holdall_status holdall_new_network(const holdall_model* model, size_t threads, const char* spill_dir,
                                   holdall_network** network) {
  return guarded([&] {
    require_given(network, "network");
    *network = nullptr;
    require_given(model, "model");
    *network = new holdall_network(model->shared, threads, spill_dir ? spill_dir : "");
  });
}

void holdall_free_network(holdall_network* network) {
  guarded([&] { delete network; });
}

size_t holdall_thread_count(const holdall_network* network) { return network ? network->workers() : 0; }

holdall_status holdall_run(holdall_network* network, size_t plan, const holdall_input* inputs, size_t input_count,
                           const holdall_output* outputs, size_t output_count) {
  return guarded([&] {
    require_given(network, "network");
    if (input_count != 0) require_given(inputs, "inputs");
    if (output_count != 0) require_given(outputs, "outputs");
    network->run(plan, {inputs, input_count}, {outputs, output_count});
  });
}
