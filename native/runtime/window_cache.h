// Windows that stay open after their call: the experts that runs have lately chosen, mapped where they lie.
#pragma once

#include <atomic>
#include <deque>
#include <span>
#include <vector>

#include "runtime/disk.h"

namespace holdall {

struct FilePart {
  int64_t descriptor, offset, bytes;
};

// What is mapped never takes more than the limit, but for the one expert that a call cannot do without.
//
// Room is made in the stack that has the largest share of its parts mapped, by closing the one that it used longest
// ago. One order for all would keep nothing useful once a pass over the layers needs a little more than the limit.
class WindowCache {
 public:
  // A weight whose parts lie anywhere in any files.
  class Stack {
   public:
    Stack(WindowCache& cache, std::span<const FilePart> parts);

    int64_t size() const { return std::ssize(parts_); }
    const FilePart& extent(int64_t part) const { return parts_[part].extent; }

    // How many groups of so many parts can be open at once, which is at least 1.
    int64_t room_for(int64_t parts) const;

    // Starts to read a part from the disk, and nothing around it.
    void expect(int64_t part) const;

    // Gives the address of each part, which holds until the cache next opens any.
    DiskError open(std::span<const int64_t> parts, std::byte** addresses);

   private:
    friend WindowCache;

    struct Part {
      FilePart extent;
      std::byte* start = nullptr;
      uint64_t last_use = 0;
    };

    Part* oldest();
    void close(Part& part);

    WindowCache& cache_;
    std::vector<Part> parts_;
    int64_t largest_bytes_ = 1, open_count_ = 0;
  };

  WindowCache() = default;
  WindowCache(const WindowCache&) = delete;
  ~WindowCache() { set_limit(0); }

  Stack& add(std::span<const FilePart> parts) { return stacks_.emplace_back(*this, parts); }
  void set_limit(int64_t bytes);

  // It may be asked during a run.
  int64_t mapped_bytes() const { return mapped_bytes_; }

 private:
  void make_room(int64_t bytes);

  std::deque<Stack> stacks_;
  std::atomic<int64_t> mapped_bytes_{0};
  int64_t limit_ = 0, open_count_ = 0;
  uint64_t now_ = 0;  // The parts whose last use is this are in use.
};

}  // namespace holdall
