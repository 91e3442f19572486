#include "library/network.h"

#include <set>

#include "library/error.h"
#include "runtime/pages.h"

namespace holdall {
namespace {

constexpr int64_t kDirtyLimitBytes = 16 << 20;

template <class Array>
void require_arrays(std::span<const Array> arrays, std::span<const holdall_tensor> tensors, const std::string& what) {
  if (arrays.size() != tensors.size()) {
    throw Error(HOLDALL_BAD_ARGUMENT, "the model has " + std::to_string(tensors.size()) + " " + what + "s, but got " +
                                          std::to_string(arrays.size()));
  }
  for (size_t index = 0; index < arrays.size(); ++index) {
    const auto [data, bytes] = arrays[index];
    const holdall_tensor& tensor = tensors[index];
    const auto refuse = [&](const std::string& problem) {
      throw Error(HOLDALL_BAD_ARGUMENT, what + " " + quoted(tensor.name) + " " + problem);
    };
    const int64_t item = item_bytes(static_cast<DType>(tensor.dtype));
    if (bytes != tensor.bytes)
      refuse("takes " + std::to_string(tensor.bytes) + " bytes, but got " + std::to_string(bytes));
    if (data == nullptr && bytes != 0) refuse("is null");
    if (reinterpret_cast<uintptr_t>(data) % item != 0) refuse("is not aligned to " + std::to_string(item) + " bytes");
  }
}

void require_apart(std::span<const holdall_input> inputs, std::span<const holdall_output> outputs, const Plan& plan) {
  for (size_t index = 0; index < outputs.size(); ++index) {
    const auto overlaps = [&own = outputs[index]](const auto& other) {
      const auto start = reinterpret_cast<uintptr_t>(own.data), other_start = reinterpret_cast<uintptr_t>(other.data);
      return std::max(start, other_start) < std::min(start + own.bytes, other_start + other.bytes);
    };
    if (std::ranges::any_of(inputs, overlaps) || std::ranges::any_of(outputs.first(index), overlaps)) {
      throw Error(HOLDALL_BAD_ARGUMENT, "output " + quoted(plan.outputs[index].name) + " overlaps another array");
    }
  }
}

}  // namespace

Network::Network(std::shared_ptr<const Model> model, size_t threads, std::string spill_folder)
    : model_(std::move(model)),
      spill_folder_(std::move(spill_folder)),
      team_(model_->workers(threads)),
      disk_(false, kDirtyLimitBytes) {}

void Network::run(size_t index, std::span<const holdall_input> inputs, std::span<const holdall_output> outputs) {
  if (index >= model_->plans().size()) {
    throw Error(HOLDALL_BAD_ARGUMENT, "there is no plan " + std::to_string(index) + ": the model has " +
                                          std::to_string(model_->plans().size()) + ", numbered from 0");
  }
  const Plan& plan = model_->plans()[index];
  require_arrays(inputs, plan.inputs, "input");
  require_arrays(outputs, plan.outputs, "output");
  require_apart(inputs, outputs, plan);

  const std::lock_guard lock(turn_);
  if (is_torn_) throw Error(HOLDALL_DISK_ERROR, "a run failed while it changed the weights; make a new network");
  model_->weights().require_unchanged();
  if (arranged_ != &plan) arrange(plan);
  if (const int64_t bytes = plan.program.spaces[kSpillSpace].bytes) {
    if (!spill_ || !spill_->serves(bytes)) spill_.emplace(spill_folder_, bytes);
    locations_[kSpillSpace].descriptor = spill_->descriptor();
  }
  for (size_t number = 0; number < plan.places.size(); ++number) {
    const auto& [kind, tensor, bands] = plan.places[number];
    if (kind == Place::weight) continue;
    const void* data = kind == Place::input ? inputs[tensor].data : outputs[tensor].data;
    locations_[kFirstPlacedSpace + number].address = static_cast<std::byte*>(const_cast<void*>(data));
  }

  Outcome outcome;
  execute(plan.program, locations_, team_, disk_, nullptr, outcome);
  is_torn_ = !changing_.empty() && outcome.committed && !outcome.finished;
  model_->weights().require_unchanged();
  if (!outcome.finished) report(plan, outcome);
}

// What leaves memory goes first, so that the network never holds more than this plan or the one before.
void Network::arrange(const Plan& plan) {
  arranged_ = nullptr;
  const auto spaces = std::span(plan.program.spaces).subspan(kFirstPlacedSpace);
  std::set<size_t> resident;
  for (size_t number = 0; number < spaces.size(); ++number) {
    if (plan.places[number].kind == Place::weight && !spaces[number].is_file)
      resident.insert(plan.places[number].index);
  }
  std::erase_if(mapped_, [&](const auto& each) { return !resident.contains(each.first); });
  windows_.set_limit(plan.on_demand_bytes);
  const size_t needed = plan.view.arena_bytes, beside = plan.view.peak_bytes - needed;
  if (!arena_ || arena_->size() < needed || beside + arena_->size() > model_->budget_bytes()) arena_.emplace(needed);

  locations_.assign(plan.program.spaces.size(), {});
  locations_[kArenaSpace].address = arena_->data();
  for (size_t number = 0; number < spaces.size(); ++number) {
    const auto& [kind, weight, bands] = plan.places[number];
    if (kind != Place::weight) continue;
    Location& location = locations_[kFirstPlacedSpace + number];
    if (spaces[number].is_file) {
      location = {nullptr, model_->weights().descriptor(), model_->extent(weight).offset};
      if (!bands.empty()) location.stack = stack(plan.places[number]);
    } else {
      if (plan.on_demand_bytes > 0 && !spaces[number].writable && !mapped_.contains(weight)) {
        const auto [offset, bytes] = model_->extent(weight);
        expect_bytes(model_->weights().descriptor(), offset, bytes);  // And not the experts that lie around it.
      }
      location.address =
          spaces[number].writable ? changing(weight) : (mapped_[weight] = model_->mapped(weight))->data();
    }
  }
  arranged_ = &plan;
}

WindowCache::Stack* Network::stack(const Place& place) {
  if (!stacks_.contains(place.index)) {
    const auto [offset, bytes] = model_->extent(place.index);
    std::vector<FilePart> parts;
    for (int64_t done = 0; done < bytes; done += parts.back().bytes) {
      parts.push_back({model_->weights().descriptor(), offset + done, place.bands[parts.size() % place.bands.size()]});
    }
    stacks_[place.index] = &windows_.add(parts);
  }
  return stacks_[place.index];
}

std::byte* Network::changing(size_t weight) {
  const auto [offset, bytes] = model_->extent(weight);
  const auto [copy, is_new] = changing_.try_emplace(weight, bytes);
  if (const int code = is_new ? model_->weights().try_read({copy->second.data(), size_t(bytes)}, offset) : 0) {
    changing_.erase(copy);
    model_->weights().fail(code);
  }
  return copy->second.data();
}

void Network::report(const Plan& plan, const Outcome& outcome) const {
  const auto [kind, value, limit] = outcome.fault;
  if (kind == FaultKind::none) {
    const auto [code, descriptor] = outcome.disk_error;
    if (spill_ && descriptor == spill_->descriptor()) spill_->fail(reason(code));
    model_->weights().fail(code);
  }
  const auto name = plan.checking_calls.find(outcome.call);
  const std::string where = name == plan.checking_calls.end() ? "" : " at " + quoted(name->second);
  if (kind == FaultKind::not_finite) throw Error(HOLDALL_BAD_INPUT, "a value is not finite" + where);
  throw Error(HOLDALL_BAD_INPUT, (kind == FaultKind::label_out_of_range ? "label " : "index ") + std::to_string(value) +
                                     " is out of range" + where + ", which takes 0 to " + std::to_string(limit - 1) +
                                     "; check the inputs' values");
}

}  // namespace holdall
