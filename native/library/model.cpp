#include "library/model.h"

#include <sched.h>

#include <cstring>
#include <numeric>

#include "library/error.h"
#include "plan/verify.h"
#include "runtime/checksum.h"
#include "runtime/isa.h"
#include "runtime/pages.h"
#include "runtime/team.h"

namespace holdall {
namespace {

constexpr char kMagic[] = "HOLDPLAN";
constexpr int64_t kVersion = 1;
constexpr int kMostWorkers = 1024, kMostCheckingWorkers = 8;

struct Header {
  char magic[8];
  int64_t version;
  int64_t bytes;      // Of the whole file.
  uint64_t checksum;  // Of what follows the header.
};

[[noreturn]] void refuse(const std::string& path, const std::string& problem) {
  throw Error(HOLDALL_BAD_MODEL, quoted(path) + " " + problem);
}

void require_size(const ModelFile& file, int64_t bytes) {
  if (file.size() == bytes) return;
  refuse(file.path(), "has " + std::to_string(file.size()) + " bytes in place of " + std::to_string(bytes) +
                          "; copy the whole exported folder again");
}

void require_checksum(const ModelFile& file, uint64_t found, uint64_t expected) {
  if (found != expected)
    refuse(file.path(), "is damaged, or from another export; copy the whole exported folder again");
}

std::vector<int64_t> checked_words(const ModelFile& file) {
  Header header{};
  if (file.size() >= int64_t(sizeof header)) file.read(std::as_writable_bytes(std::span(&header, 1)), 0);
  if (std::memcmp(header.magic, kMagic, sizeof header.magic) != 0) {
    refuse(file.path(), "is damaged, or was not written by `holdall export`");
  }
  if (header.version != kVersion) {
    refuse(file.path(), "has format " + std::to_string(header.version) + ", but this library reads " +
                            std::to_string(kVersion) + "; use the libholdall.so that was exported with it");
  }
  require_size(file, header.bytes);
  std::vector<int64_t> words((header.bytes - sizeof header) / sizeof(int64_t));
  file.read(std::as_writable_bytes(std::span(words)), sizeof header);
  require_checksum(file, checksum(std::as_bytes(std::span(words)), 0), header.checksum);
  return words;
}

std::string read_text(Reader& reader) {
  const int64_t bytes = reader.next();
  return {reinterpret_cast<const char*>(reader.take((bytes + 7) / 8).data()), size_t(bytes)};
}

Words read_words(Reader& reader) { return reader.take(reader.next()); }

// The plans have scratch for each instruction set that they list. The best comes last.
const Isa& read_isa(Reader& reader, const std::string& path) {
  const std::vector<std::string> available = available_isas();
  std::string name, best;
  for (int64_t left = reader.next(); left > 0; --left) {
    name = read_text(reader);
    if (std::ranges::count(available, name)) best = name;
  }
  if (best.empty()) refuse(path, "was planned for " + name + ", but this is " + available.back() + "; export it here");
  return isa_named(best);
}

}  // namespace

// The plans are opened first, so that a wrong folder is named for them.
Model::Model(const std::string& folder) : Model(ModelFile(folder + "/plans"), folder) {}

Model::Model(const ModelFile& plans, const std::string& folder) : weights_(folder + "/weights") {
  const std::vector<int64_t> words = checked_words(plans);
  try {
    Reader reader(words);
    read(reader, plans.path());
  } catch (const std::logic_error& error) {
    refuse(plans.path(), std::string("fails verification: ") + error.what() + "; export the model again");
  }
}

void Model::read(Reader& reader, const std::string& path) {
  if (read_text(reader) != kBuildId) {
    refuse(path, "is for another build of Holdall; use the libholdall.so that was exported with it");
  }
  const Isa& isa = read_isa(reader, path);
  workers_ = static_cast<int>(reader.next(1, kMostWorkers + 1));
  const int64_t budget = reader.next(kNone);
  budget_bytes_ = budget == kNone ? SIZE_MAX : budget;
  const int64_t weight_bytes = reader.next();
  const uint64_t weight_checksum = reader.take(1)[0];
  for (int64_t left = reader.next(); left > 0; --left) {
    const int64_t offset = reader.next(0, weight_bytes + 1);
    extents_.push_back({offset, reader.next(0, weight_bytes - offset + 1)});
  }
  mapped_.resize(extents_.size());
  for (int64_t left = reader.next(1); left > 0; --left) read_plan(reader, isa);
  if (!reader.done()) throw PlanBug("words follow the last plan");
  check_weights(weight_bytes, weight_checksum);
}

void Model::read_plan(Reader& reader, const Isa& isa) {
  const Words calls = read_words(reader), steps = read_words(reader), buffers = read_words(reader);
  plans_.push_back({Program(calls, steps, buffers, read_words(reader), workers_, isa), {}, {}, {}, {}, {}});
  Plan& plan = plans_.back();
  const std::vector<Space>& spaces = plan.program.spaces;
  if (spaces.size() < kFirstPlacedSpace || spaces[kArenaSpace].is_file || !spaces[kSpillSpace].is_file) {
    throw PlanBug("the first spaces are not the arena and the spill file");
  }
  verify(plan.program);
  const size_t arena_bytes = spaces[kArenaSpace].bytes, peak_bytes = reader.next(arena_bytes);
  plan.on_demand_bytes = reader.next();
  plan.inputs = read_tensors(reader);
  plan.outputs = read_tensors(reader);
  plan.view = {plan.inputs.size(),  plan.inputs.data(), plan.outputs.size(),
               plan.outputs.data(), arena_bytes,        peak_bytes};
  for (const Space& space : std::span(spaces).subspan(kFirstPlacedSpace)) {
    plan.places.push_back(read_place(reader, plan, space));
  }
  for (int64_t left = reader.next(); left > 0; --left) {
    const int64_t call = reader.next();
    plan.checking_calls[call] = read_text(reader);
  }
}

std::vector<holdall_tensor> Model::read_tensors(Reader& reader) {
  std::vector<holdall_tensor> tensors;
  for (int64_t left = reader.next(); left > 0; --left) {
    const std::string& name = names_.emplace_back(read_text(reader));
    const int64_t dtype = reader.next(0, std::ssize(kDTypeNames));
    std::vector<int64_t>& shape = shapes_.emplace_back(reader.next(0, kMaxRank + 1));
    size_t bytes = item_bytes(static_cast<DType>(dtype));
    for (int64_t& size : shape) {
      size = reader.next();
      if (__builtin_mul_overflow(bytes, size, &bytes)) throw PlanBug("a size overflows");
    }
    tensors.push_back({name.c_str(), static_cast<holdall_dtype>(dtype), shape.size(), shape.data(), bytes});
  }
  return tensors;
}

// The verifier has taken each space at its word, so its place must be as large, and as writable.
Place Model::read_place(Reader& reader, const Plan& plan, const Space& space) const {
  const auto kind = static_cast<Place::Kind>(reader.next(0, Place::weight + 1));
  const auto& tensors = kind == Place::input ? plan.inputs : plan.outputs;
  const size_t index = reader.next(0, kind == Place::weight ? std::ssize(extents_) : std::ssize(tensors));
  const size_t bytes = kind == Place::weight ? extents_[index].bytes : tensors[index].bytes;
  const bool fits = space.is_file ? kind == Place::weight && !space.writable : kind != Place::input || !space.writable;
  if (!fits || size_t(space.bytes) != bytes) throw PlanBug("a space does not match its place");
  Place place{kind, index};
  for (int64_t left = reader.next(0, 3); left > 0; --left) place.bands.push_back(reader.next(1));
  const int64_t expert_bytes = std::reduce(place.bands.begin(), place.bands.end());
  if (expert_bytes > 0 && bytes % expert_bytes != 0) throw PlanBug("a stack is not whole experts");
  return place;
}

// Under a budget it reads through small buffers. With none it spares the copy, and reads a mapping.
void Model::check_weights(int64_t bytes, uint64_t expected) const {
  require_size(weights_, bytes);
  Team team(std::min(workers(0), kMostCheckingWorkers));
  const Pages buffers(team.workers() * kChecksumBlockBytes);
  const Pages whole(weights_.descriptor(), 0, budget_bytes_ == SIZE_MAX ? bytes : 0);
  const Team::Session session(team, nullptr);
  team.set_scratch(buffers.data(), kChecksumBlockBytes);
  std::atomic<uint64_t> total = 0;
  std::atomic<int> error = 0;
  team.for_each((bytes + kHugePageBytes - 1) / kHugePageBytes, [&](int64_t index, Worker worker) {
    const int64_t begin = index * kHugePageBytes, end = std::min<int64_t>(begin + kHugePageBytes, bytes);
    if (whole.size() > 0 && whole.page_in(begin, end - begin)) {
      total += checksum({whole.data() + begin, whole.data() + end}, begin);
      return;
    }
    for (int64_t offset = begin; offset < end; offset += kChecksumBlockBytes) {
      const std::span block(worker.scratch, std::min(kChecksumBlockBytes, end - offset));
      if (const int code = weights_.try_read(block, offset)) error = code;
      total += checksum(block, offset);
    }
  });
  if (error != 0) weights_.fail(error);
  require_checksum(weights_, total, expected);
}

int Model::workers(size_t wanted) const {
  cpu_set_t cores;
  if (wanted == 0) wanted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : workers_;
  return static_cast<int>(std::min<size_t>(wanted, workers_));
}

std::shared_ptr<const Pages> Model::mapped(size_t weight) const {
  const std::lock_guard lock(mapping_);
  std::shared_ptr<const Pages> pages = mapped_[weight].lock();
  if (pages == nullptr) {
    mapped_[weight] = pages =
        std::make_shared<Pages>(weights_.descriptor(), extents_[weight].offset, extents_[weight].bytes);
  }
  return pages;
}

}  // namespace holdall
