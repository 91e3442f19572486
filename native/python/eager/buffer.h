// The memory of eager tensors. Everything here is used with the GIL held.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>

namespace holdall::eager {

struct MemoryCounts {
  int64_t buffers = 0;  // Views are not counted.
  int64_t live_bytes = 0;
  int64_t peak_bytes = 0;
};

MemoryCounts& memory_counts();

// Aligned bytes from the heap, counted for as long as they are held.
class Allocation {
 public:
  Allocation() = default;
  explicit Allocation(size_t bytes);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(Allocation&& other) noexcept;
  ~Allocation();

  std::byte* data() const;

 private:
  void* start_ = nullptr;
  size_t bytes_ = 0;
};

// Memory of its own, a NumPy array's memory, or a view of either from some byte on. Memory of its own can be evicted;
// a view that is used meanwhile calls `keeper.restore()`, which has to refill it.
class Buffer {
 public:
  explicit Buffer(size_t bytes);
  explicit Buffer(nanobind::handle array);
  Buffer(nanobind::handle parent, int64_t offset, nanobind::object keeper);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  size_t bytes() const { return root_->bytes_; }
  int64_t offset() const { return offset_; }
  int64_t views() const { return views_; }
  bool resident() const { return root_->data_ != nullptr; }
  nanobind::object keeper() const { return keeper_.is_valid() ? keeper_ : nanobind::none(); }

  bool evict();  // False if the memory is in use.
  void refill(Buffer& donor);

 private:
  friend class Pin;

  Buffer* root_ = this;
  nanobind::object owner_;  // The array or the root.
  nanobind::object keeper_;
  Allocation allocation_;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
  int64_t offset_ = 0, views_ = 0, pins_ = 0;
};

// Makes a buffer resident, and keeps it alive and so.
class Pin {
 public:
  explicit Pin(nanobind::handle buffer);
  Pin(Pin&&) = default;
  ~Pin();

  std::byte* data() const { return buffer_->root_->data_ + buffer_->offset_; }

 private:
  nanobind::object held_;
  Buffer* buffer_;
};

}  // namespace holdall::eager
