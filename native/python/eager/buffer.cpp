#include "python/eager/buffer.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <utility>

#include "runtime/call.h"

namespace nb = nanobind;

namespace holdall::eager {
namespace {

MemoryCounts counts;

void count_in(size_t bytes) {
  counts.live_bytes += static_cast<int64_t>(bytes);
  counts.peak_bytes = std::max(counts.peak_bytes, counts.live_bytes);
}

void count_out(size_t bytes) { counts.live_bytes -= static_cast<int64_t>(bytes); }

}  // namespace

MemoryCounts& memory_counts() { return counts; }

// Aligning by hand keeps malloc's fast path for small sizes, which aligned_alloc does not have.
Allocation::Allocation(size_t bytes)
    : start_(bytes > PTRDIFF_MAX ? nullptr : std::malloc(bytes + kAlignment - 1)), bytes_(bytes) {
  if (start_ == nullptr) throw std::bad_alloc();
  count_in(bytes_);
}

Allocation& Allocation::operator=(Allocation&& other) noexcept {
  std::swap(start_, other.start_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Allocation::~Allocation() {
  std::free(start_);
  count_out(bytes_);
}

std::byte* Allocation::data() const {
  return static_cast<std::byte*>(start_) + -reinterpret_cast<uintptr_t>(start_) % kAlignment;
}

Buffer::Buffer(size_t bytes) : allocation_(bytes), data_(allocation_.data()), bytes_(bytes) { ++counts.buffers; }

Buffer::Buffer(nb::handle array) : owner_(nb::borrow(array)) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  data_ = static_cast<std::byte*>(view.buf);
  if (view.len != 0) {
    bytes_ = view.itemsize;
    for (int axis = 0; axis < view.ndim; ++axis) bytes_ += (view.shape[axis] - 1) * std::abs(view.strides[axis]);
  }
  PyBuffer_Release(&view);
  count_in(bytes_);
  ++counts.buffers;
}

Buffer::Buffer(nb::handle parent, int64_t offset, nb::object keeper) {
  Buffer& seen = nb::cast<Buffer&>(parent);
  root_ = seen.root_;
  owner_ = root_ == &seen ? nb::borrow(parent) : seen.owner_;
  keeper_ = keeper.is_none() ? seen.keeper_ : std::move(keeper);
  offset_ = seen.offset_ + offset;
  ++root_->views_;
}

Buffer::~Buffer() {
  if (root_ != this) {
    --root_->views_;
    return;
  }
  if (owner_.is_valid()) count_out(bytes_);
  --counts.buffers;
}

bool Buffer::evict() {
  if (owner_.is_valid() || pins_ != 0) return false;
  allocation_ = Allocation();
  data_ = nullptr;
  return true;
}

void Buffer::refill(Buffer& donor) {
  if (owner_.is_valid() || resident() || donor.owner_.is_valid() || donor.pins_ != 0 || donor.bytes_ != bytes_) {
    throw std::invalid_argument("only an evicted buffer can be refilled, from an unused one of its size");
  }
  allocation_ = std::move(donor.allocation_);
  std::swap(data_, donor.data_);
}

Pin::Pin(nb::handle buffer) : held_(nb::borrow(buffer)), buffer_(&nb::cast<Buffer&>(buffer)) {
  while (!buffer_->resident()) buffer_->keeper().attr("restore")();
  ++buffer_->root_->pins_;
}

Pin::~Pin() {
  if (held_.is_valid()) --buffer_->root_->pins_;
}

}  // namespace holdall::eager
