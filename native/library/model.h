// An exported model, checked and verified. `holdall/formats/exported.py` writes its files.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "holdall.h"
#include "library/files.h"
#include "runtime/program.h"

namespace holdall {

constexpr size_t kArenaSpace = 0, kSpillSpace = 1, kFirstPlacedSpace = 2;

// What one of a program's further spaces is.
struct Place {
  enum Kind { input, output, weight } kind;
  size_t index;
  std::vector<int64_t> bands{};  // Of a stack that is read on demand: the bytes of each band of an expert.
};

struct Plan {
  Program program;
  std::vector<Place> places;
  std::vector<holdall_tensor> inputs, outputs;
  std::map<int64_t, std::string> checking_calls;  // The names of the calls that may refuse data.
  holdall_plan view;
  int64_t on_demand_bytes = 0;  // The room for the experts that runs have lately chosen.
};

// A weight's bytes in the file.
struct Extent {
  int64_t offset, bytes;
};

class Model {
 public:
  explicit Model(const std::string& folder);

  const std::deque<Plan>& plans() const { return plans_; }
  const ModelFile& weights() const { return weights_; }
  Extent extent(size_t weight) const { return extents_[weight]; }

  // The most that a plan may hold.
  size_t budget_bytes() const { return budget_bytes_; }

  // How many threads to use where at most `wanted` are asked for, or with 0, one for each core.
  int workers(size_t wanted) const;

  // A weight is mapped once for all who hold it at the same time, so that its pages count once.
  std::shared_ptr<const Pages> mapped(size_t weight) const;

 private:
  Model(const ModelFile& plans, const std::string& folder);

  void read(Reader& reader, const std::string& path);
  void read_plan(Reader& reader, const Isa& isa);
  std::vector<holdall_tensor> read_tensors(Reader& reader);
  Place read_place(Reader& reader, const Plan& plan, const Space& space) const;
  void check_weights(int64_t bytes, uint64_t expected) const;

  const ModelFile weights_;
  int workers_;
  size_t budget_bytes_;
  std::vector<Extent> extents_;
  std::deque<Plan> plans_;
  std::deque<std::string> names_;  // Tensors point into these two.
  std::deque<std::vector<int64_t>> shapes_;
  mutable std::mutex mapping_;
  mutable std::vector<std::weak_ptr<const Pages>> mapped_;
};

}  // namespace holdall
