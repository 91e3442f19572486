// The loops that every eager op and every entry of a tape pass through. Everything here is used with the GIL held.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <vector>

namespace holdall::eager {

// The items of a sequence, without the cost of an iterator.
class Items {
 public:
  explicit Items(nanobind::handle sequence) : tuple_(sequence) {}

  auto begin() const { return tuple_.begin(); }
  auto end() const { return tuple_.end(); }
  size_t size() const { return tuple_.size(); }

 private:
  nanobind::tuple tuple_;
};

enum class Field { source, form, type, mark, step };

// Reaches the slots of ops/tensor.py's Tensor directly.
class TensorFields {
 public:
  explicit TensorFields(nanobind::type_object type);

  nanobind::handle get(nanobind::handle tensor, Field field) const;

  // Does what Tensor(buffer, form) does, without a Python frame.
  nanobind::object make(nanobind::handle buffer, nanobind::handle form) const;

  // The same numbers, as a tensor that no tape knows.
  nanobind::object untracked(nanobind::handle tensor) const;

  // Four tuples, with for each tensor: its type, whether `log` tracks it, its key there or None, and its step.
  nanobind::tuple on_tape(nanobind::handle tensors, nanobind::handle log) const;

 private:
  PyObject*& slot(nanobind::handle tensor, Field field) const;
  nanobind::object make(nanobind::handle source, nanobind::handle form, nanobind::handle type) const;

  nanobind::type_object type_;
  std::array<Py_ssize_t, 5> offsets_;
};

// Runs `choose(primitive, *forms)(tensors)`. Recent choices are found again by the identity of those arguments, which
// is several times as fast as hashing a primitive. Those of the type `unkept` hold arrays, and are not remembered.
class Dispatcher {
 public:
  Dispatcher(TensorFields fields, nanobind::callable choose, nanobind::type_object unkept)
      : fields_(std::move(fields)), choose_(std::move(choose)), unkept_(std::move(unkept)) {}

  nanobind::object apply(nanobind::handle primitive, nanobind::handle tensors);

 private:
  struct Choice {
    std::vector<nanobind::object> key;
    nanobind::object routine;
  };
  static constexpr int kSlotBits = 10;

  TensorFields fields_;
  nanobind::callable choose_;
  nanobind::type_object unkept_;
  std::vector<Choice> recent_{1 << kSlotBits};
  std::array<Choice*, 1 << kSlotBits> last_slots_{};  // By routine.
};

// The loop of ops/replay.py. A step is (primitive, inputs, first output, spent), and values are known by number.
void replay(const nanobind::list& steps, const nanobind::dict& held, nanobind::handle apply);

}  // namespace holdall::eager
