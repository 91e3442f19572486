// Runs a model's plans with an arena and threads of its own.
#pragma once

#include <optional>

#include "library/model.h"
#include "runtime/execute.h"

namespace holdall {

class Network {
 public:
  Network(std::shared_ptr<const Model> model, size_t threads, std::string spill_folder);

  int workers() const { return team_.workers(); }
  void run(size_t index, std::span<const holdall_input> inputs, std::span<const holdall_output> outputs);

 private:
  void arrange(const Plan& plan);
  std::byte* changing(size_t weight);
  WindowCache::Stack* stack(const Place& place);
  [[noreturn]] void report(const Plan& plan, const Outcome& outcome) const;

  const std::shared_ptr<const Model> model_;
  const std::string spill_folder_;
  std::mutex turn_;
  Team team_;
  Disk disk_;
  std::optional<Pages> arena_;
  std::optional<SpillFile> spill_;
  std::map<size_t, std::shared_ptr<const Pages>> mapped_;
  WindowCache windows_;
  std::map<size_t, WindowCache::Stack*> stacks_;
  std::map<size_t, Pages> changing_;  // Its own copies of the weights that runs update.
  bool is_torn_ = false;              // A run failed while it updated those.
  const Plan* arranged_ = nullptr;
  std::vector<Location> locations_;
};

}  // namespace holdall
