#include "runtime/window_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "runtime/pages.h"

namespace holdall {
namespace {

constexpr int64_t kMostWindows = 1 << 15;  // Linux allows a process twice as many mappings.

int64_t lead_of(const FilePart& extent) { return extent.offset % page_bytes(); }

int64_t window_bytes(const FilePart& extent) {
  const int64_t page = page_bytes();
  return (lead_of(extent) + extent.bytes + page - 1) / page * page;
}

}  // namespace

WindowCache::Stack::Stack(WindowCache& cache, std::span<const FilePart> parts) : cache_(cache) {
  parts_.reserve(parts.size());
  for (const FilePart& extent : parts) {
    parts_.push_back({extent});
    largest_bytes_ = std::max(largest_bytes_, window_bytes(extent));
  }
}

int64_t WindowCache::Stack::room_for(int64_t parts) const {
  return std::max<int64_t>(cache_.limit_ / (parts * largest_bytes_), 1);
}

void WindowCache::Stack::expect(int64_t part) const {
  const auto [descriptor, offset, bytes] = extent(part);
  if (parts_[part].start == nullptr) expect_bytes(static_cast<int>(descriptor), offset, bytes);
}

DiskError WindowCache::Stack::open(std::span<const int64_t> parts, std::byte** addresses) {
  ++cache_.now_;
  for (const int64_t index : parts) parts_[index].last_use = cache_.now_;
  for (const int64_t index : parts) {
    Part& part = parts_[index];
    const int64_t lead = lead_of(part.extent), length = window_bytes(part.extent);
    if (part.start == nullptr) {
      cache_.make_room(length);
      const int descriptor = static_cast<int>(part.extent.descriptor);
      void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, part.extent.offset - lead);
      if (start == MAP_FAILED) return {errno, descriptor};
      part.start = static_cast<std::byte*>(start);
      cache_.mapped_bytes_ += length, ++cache_.open_count_, ++open_count_;
    }
    *addresses++ = part.start + lead;
  }
  return {};
}

// Null unless it has an open part that is not in use.
WindowCache::Stack::Part* WindowCache::Stack::oldest() {
  Part* found = nullptr;
  for (Part& part : parts_) {
    if (part.start != nullptr && part.last_use < (found ? found->last_use : cache_.now_)) found = &part;
  }
  return found;
}

void WindowCache::Stack::close(Part& part) {
  const int64_t length = window_bytes(part.extent);
  munmap(part.start, length);
  part.start = nullptr;
  cache_.mapped_bytes_ -= length, --cache_.open_count_, --open_count_;
}

void WindowCache::set_limit(int64_t bytes) {
  limit_ = bytes;
  ++now_;
  make_room(0);
}

void WindowCache::make_room(int64_t bytes) {
  while (mapped_bytes_ + bytes > limit_ || open_count_ >= kMostWindows) {
    Stack* fullest = nullptr;
    Stack::Part* oldest = nullptr;
    for (Stack& stack : stacks_) {
      if (fullest && stack.open_count_ * fullest->size() <= fullest->open_count_ * stack.size()) continue;
      if (Stack::Part* part = stack.open_count_ > 0 ? stack.oldest() : nullptr) fullest = &stack, oldest = part;
    }
    if (fullest == nullptr) return;
    fullest->close(*oldest);
  }
}

}  // namespace holdall
