// The layouts, tensors and errors of holdall/lite.hpp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "../../holdall.h"

enum LiteBackend { LITE_DEFAULT };
enum LiteDeviceType { LITE_CPU, LITE_CUDA, LITE_ATLAS = 3, LITE_NPU, LITE_CAMBRICON, LITE_DEVICE_DEFAULT = 7 };

// Lite lacks the last three.
enum LiteDataType {
  LITE_FLOAT,
  LITE_HALF,
  LITE_INT,
  LITE_INT16,
  LITE_INT8,
  LITE_UINT8,
  LITE_UINT,
  LITE_UINT16,
  LITE_INT64,
  LITE_UINT64,
  LITE_DOUBLE,
  LITE_BOOL
};

namespace lite {

struct Error : std::runtime_error {
  explicit Error(const std::string& message, holdall_status code = HOLDALL_BAD_ARGUMENT)
      : std::runtime_error(message), status(code) {}

  holdall_status status;
};

// With no dimensions it is unset, so a model's scalar has the shape {1}.
struct Layout {
  static constexpr uint32_t MAXDIM = 7;

  size_t shapes[MAXDIM] = {};
  size_t ndim = 0;
  LiteDataType data_type = LITE_FLOAT;

  size_t get_elem_size() const {
    const size_t bytes[] = {4, 2, 4, 2, 1, 1, 4, 2, 8, 8, 8, 1};
    return bytes[data_type];
  }

  bool operator==(const Layout& other) const {
    return data_type == other.data_type && std::equal(shapes, shapes + ndim, other.shapes, other.shapes + other.ndim);
  }
};

namespace detail {

inline void require(bool condition, const char* problem) {
  if (!condition) throw Error(problem);
}

inline void check(holdall_status status) {
  if (status != HOLDALL_OK) throw Error(holdall_last_error(), status);
}

inline void require_cpu(LiteDeviceType device) {
  require(device == LITE_CPU || device == LITE_DEVICE_DEFAULT, "Holdall has no device but LITE_CPU");
}

inline size_t bytes_of(const Layout& layout) {
  require(layout.ndim <= Layout::MAXDIM, "a layout has at most 7 dimensions");
  size_t bytes = layout.ndim == 0 ? 0 : layout.get_elem_size();
  for (size_t axis = 0; axis < layout.ndim; ++axis) {
    require(!__builtin_mul_overflow(bytes, layout.shapes[axis], &bytes), "the layout is too large to address");
  }
  return bytes;
}

inline Layout layout_of(const holdall_tensor& tensor) {
  const LiteDataType types[] = {LITE_FLOAT, LITE_DOUBLE, LITE_INT8, LITE_INT16,  LITE_INT, LITE_INT64,
                                LITE_UINT8, LITE_UINT16, LITE_UINT, LITE_UINT64, LITE_BOOL};
  require(tensor.rank <= Layout::MAXDIM, "the model has a tensor of more than 7 dimensions; run it through holdall.h");
  Layout layout{{1}, std::max<size_t>(tensor.rank, 1), types[tensor.dtype]};
  std::copy_n(tensor.shape, tensor.rank, layout.shapes);
  return layout;
}

inline std::string shown(const Layout& layout) {
  const char* types[] = {"float32", "float16", "int32", "int16",  "int8",    "uint8",
                         "uint32",  "uint16",  "int64", "uint64", "float64", "bool"};
  std::string text = std::string(types[layout.data_type]) + "[";
  for (size_t axis = 0; axis < layout.ndim; ++axis) text += (axis ? "," : "") + std::to_string(layout.shapes[axis]);
  return text + "]";
}

}  // namespace detail

// An array. It takes memory, filled with zeros, when it first needs some.
class Tensor {
 public:
  Tensor(LiteDeviceType device = LITE_CPU, bool = false) : Tensor(device, Layout{}) {}
  Tensor(LiteDeviceType device, const Layout& layout, bool = false) {
    detail::require_cpu(device);
    set_layout(layout);
  }
  Tensor(int, LiteDeviceType device, const Layout& layout = {}, bool = false) : Tensor(device, layout) {}
  Tensor(LiteBackend, LiteDeviceType device = LITE_CPU, int = 0, const Layout& layout = {}, bool = false)
      : Tensor(device, layout) {}

  LiteDeviceType get_device_type() const { return LITE_CPU; }
  int get_device_id() const { return 0; }
  Layout get_layout() const { return layout_; }
  size_t get_tensor_total_size_in_byte() const { return detail::bytes_of(layout_); }
  bool is_continue_memory() const { return strides_.empty(); }

  // The memory stays if it is large enough.
  void set_layout(const Layout& layout) {
    const size_t bytes = detail::bytes_of(layout);
    if (layout == layout_) return;
    if (bytes > capacity_ || !is_continue_memory()) point_at(nullptr, 0);
    layout_ = layout;
  }

  void* get_memory_ptr() const {
    detail::require(layout_.ndim != 0, "the tensor has no layout; call set_layout first");
    if (memory_ != nullptr) return memory_.get();
    const size_t bytes = get_tensor_total_size_in_byte();
    void* zeros = std::calloc(std::max<size_t>(bytes, 1), 1);
    if (zeros == nullptr) throw Error("there is no memory for " + detail::shown(layout_), HOLDALL_NO_MEMORY);
    memory_.reset(zeros, std::free);
    capacity_ = bytes;
    return zeros;
  }

  void* get_memory_ptr(const std::vector<size_t>& index) const {
    detail::require(index.size() <= layout_.ndim, "the index has more dimensions than the tensor");
    char* at = static_cast<char*>(get_memory_ptr());
    for (size_t axis = 0; axis < index.size(); ++axis) {
      detail::require(index[axis] < layout_.shapes[axis], "the index is outside the tensor");
      at += index[axis] * stride(axis);
    }
    return at;
  }

  // Borrows the caller's memory, which must outlive its use.
  void reset(void* data, size_t bytes) {
    detail::require(layout_.ndim != 0, "the tensor has no layout; give reset one");
    detail::require(data != nullptr && bytes >= get_tensor_total_size_in_byte(),
                    "the memory is too small for the tensor");
    point_at(std::shared_ptr<void>(std::shared_ptr<void>(), data), bytes);
  }

  void reset(void* data, const Layout& layout) {
    set_layout(layout);
    reset(data, get_tensor_total_size_in_byte());
  }

  // One size may be -1, for what is left.
  void reshape(const std::vector<int>& shape) {
    detail::require(layout_.ndim != 0 && is_continue_memory(), "reshape needs a layout, and memory with no gaps");
    detail::require(!shape.empty() && shape.size() <= Layout::MAXDIM, "a shape has 1 to 7 sizes");
    Layout layout{{}, shape.size(), layout_.data_type};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      detail::require(shape[axis] > 0 || shape[axis] == -1, "a size is above 0, or -1");
      layout.shapes[axis] = static_cast<size_t>(std::abs(shape[axis]));
    }
    const size_t bytes = get_tensor_total_size_in_byte();
    detail::require(std::count(shape.begin(), shape.end(), -1) <= 1, "only one size may be -1");
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == -1) layout.shapes[axis] = bytes / detail::bytes_of(layout);
    }
    detail::require(detail::bytes_of(layout) == bytes, "reshape must keep the number of elements");
    layout_ = layout;
  }

  // A view of a part of the leading axes.
  std::shared_ptr<Tensor> slice(const std::vector<size_t>& start, const std::vector<size_t>& end,
                                const std::vector<size_t>& step = {}) {
    detail::require(end.size() == start.size() && (step.empty() || step.size() == start.size()),
                    "a slice's start, end and step have one length");
    void* first = get_memory_ptr(start);
    const auto part = std::make_shared<Tensor>(LITE_CPU, layout_);
    std::vector<size_t> strides;
    for (size_t axis = 0; axis < layout_.ndim; ++axis) {
      const size_t every = axis < step.size() ? step[axis] : 1;
      strides.push_back(stride(axis) * every);
      if (axis >= start.size()) continue;
      detail::require(every != 0 && start[axis] < end[axis] && end[axis] <= layout_.shapes[axis],
                      "the slice is empty, or outside the tensor");
      part->layout_.shapes[axis] = (end[axis] - start[axis] - 1) / every + 1;
    }
    part->point_at(std::shared_ptr<void>(memory_, first), part->get_tensor_total_size_in_byte());
    for (size_t axis = 0; axis < layout_.ndim && part->is_continue_memory(); ++axis) {
      if (part->layout_.shapes[axis] > 1 && strides[axis] != part->stride(axis)) part->strides_ = strides;
    }
    return part;
  }

  void fill_zero() {
    each_run(*this, [](void* to, const void*, size_t bytes) { std::memset(to, 0, bytes); });
  }

  // A tensor with no gaps takes the source's layout.
  void copy_from(const Tensor& source) {
    source.get_memory_ptr();
    if (is_continue_memory()) set_layout(source.layout_);
    detail::require(layout_ == source.layout_, "a slice is copied to from a tensor of its own layout");
    each_run(source, [](void* to, const void* from, size_t bytes) { std::memmove(to, from, bytes); });
  }

  void share_memory_with(const Tensor& source) {
    source.get_memory_ptr();
    *this = source;
  }

 private:
  friend class Network;

  void point_at(std::shared_ptr<void> memory, size_t bytes) {
    memory_ = std::move(memory);
    capacity_ = bytes;
    strides_.clear();
  }

  bool is_borrowed() const { return memory_ != nullptr && memory_.use_count() == 0; }

  size_t stride(size_t axis) const {
    if (!is_continue_memory()) return strides_[axis];
    size_t bytes = layout_.get_elem_size();
    while (++axis < layout_.ndim) bytes *= layout_.shapes[axis];
    return bytes;
  }

  // Visits the same elements of two tensors of one layout: all at once, or where there are gaps one by one.
  template <class Visit>
  void each_run(const Tensor& other, const Visit& visit) {
    const size_t bytes = get_tensor_total_size_in_byte(), item = layout_.get_elem_size();
    if (is_continue_memory() && other.is_continue_memory())
      return visit(get_memory_ptr(), other.get_memory_ptr(), bytes);
    std::vector<size_t> index(layout_.ndim);
    for (size_t done = 0; done < bytes; done += item) {
      visit(get_memory_ptr(index), other.get_memory_ptr(index), item);
      for (size_t axis = index.size(); axis-- > 0 && ++index[axis] == layout_.shapes[axis];) index[axis] = 0;
    }
  }

  Layout layout_;
  mutable std::shared_ptr<void> memory_;
  mutable size_t capacity_ = 0;
  std::vector<size_t> strides_;  // In bytes. Only a slice with gaps has them.
};

}  // namespace lite
