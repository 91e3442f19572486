// The parts of files that one call reads or changes where they lie. They are mapped only while it runs.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <vector>

#include "runtime/pages.h"

namespace holdall {

class Windows {
 public:
  Windows() = default;
  Windows(const Windows&) = delete;
  ~Windows() { close(); }

  // The address of the byte at `offset`, or null with `errno` set. A page becomes resident only if it is touched.
  std::byte* open(int descriptor, int64_t offset, int64_t bytes, bool writes) {
    const size_t lead = offset % page_bytes(), length = lead + bytes;
    void* start = mmap(nullptr, length, PROT_READ | (writes ? PROT_WRITE : 0), MAP_SHARED, descriptor, offset - lead);
    if (start == MAP_FAILED) return nullptr;
    open_.push_back({start, length});
    // Where memory is short, the system then drops these pages before those that stay mapped.
    madvise(start, length, writes ? MADV_RANDOM : MADV_SEQUENTIAL);
#if defined(MADV_HUGEPAGE)
    // What comes from the disk then comes in large pieces, which are also far cheaper to map the next time.
    if (!writes) madvise(start, length, MADV_HUGEPAGE);
#endif
    return static_cast<std::byte*>(start) + lead;
  }

  void close() {
    for (const auto [start, length] : open_) munmap(start, length);
    open_.clear();
  }

 private:
  struct Mapping {
    void* start;
    size_t length;
  };

  std::vector<Mapping> open_;
};

}  // namespace holdall
