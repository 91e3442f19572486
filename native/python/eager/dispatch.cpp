#include "python/eager/dispatch.h"

#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <algorithm>
#include <utility>

namespace nb = nanobind;

namespace holdall::eager {
namespace {

constexpr const char* kFieldNames[] = {"source", "form", "type", "mark", "step"};

nb::tuple new_tuple(size_t size) {
  PyObject* tuple = PyTuple_New(static_cast<Py_ssize_t>(size));
  if (tuple == nullptr) throw nb::python_error();
  return nb::steal<nb::tuple>(tuple);
}

void fill(const nb::tuple& tuple, Py_ssize_t index, nb::handle item) {
  PyTuple_SET_ITEM(tuple.ptr(), index, item.inc_ref().ptr());
}

uint64_t mixed(uint64_t hash, nb::handle object) {
  return (hash + reinterpret_cast<uintptr_t>(object.ptr())) * 0x9e3779b97f4a7c15;
}

}  // namespace

TensorFields::TensorFields(nb::type_object type) : type_(std::move(type)) {
  for (size_t field = 0; field < offsets_.size(); ++field) {
    const nb::object descriptor = type_.attr(kFieldNames[field]);
    if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) throw nb::type_error("a tensor's fields must be slots");
    offsets_[field] = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
  }
}

PyObject*& TensorFields::slot(nb::handle tensor, Field field) const {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(tensor.ptr()) + offsets_[static_cast<int>(field)]);
}

nb::handle TensorFields::get(nb::handle tensor, Field field) const {
  if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())) || !slot(tensor, field)) {
    throw nb::type_error("a primitive takes tensors");
  }
  return slot(tensor, field);
}

nb::object TensorFields::make(nb::handle source, nb::handle form, nb::handle value_type) const {
  auto* type = reinterpret_cast<PyTypeObject*>(type_.ptr());
  nb::object tensor = nb::steal(type->tp_alloc(type, 0));
  if (!tensor.is_valid()) throw nb::python_error();
  const nb::tuple no_tapes;
  const nb::handle values[] = {source, form, value_type, no_tapes, Py_None};
  for (size_t field = 0; field < offsets_.size(); ++field) slot(tensor, Field(field)) = values[field].inc_ref().ptr();
  return tensor;
}

nb::object TensorFields::make(nb::handle buffer, nb::handle form) const {
  static const nb::handle type = PyUnicode_InternFromString("type");
  return make(buffer, form, nb::getattr(form, type));
}

nb::object TensorFields::untracked(nb::handle tensor) const {
  return make(get(tensor, Field::source), get(tensor, Field::form), get(tensor, Field::type));
}

nb::tuple TensorFields::on_tape(nb::handle tensors, nb::handle log) const {
  const Items items(tensors);
  const size_t count = items.size();
  const nb::tuple types = new_tuple(count), tracked = new_tuple(count), keys = new_tuple(count),
                  steps = new_tuple(count);
  Py_ssize_t index = 0;
  for (const nb::handle tensor : items) {
    const nb::handle mark = get(tensor, Field::mark);
    const int is_tracked = PySequence_Contains(mark.ptr(), log.ptr());
    if (is_tracked < 0) throw nb::python_error();
    fill(types, index, get(tensor, Field::type));
    fill(tracked, index, is_tracked ? Py_True : Py_False);
    fill(keys, index, is_tracked ? mark.ptr() : Py_None);
    fill(steps, index++, get(tensor, Field::step));
  }
  return nb::make_tuple(types, tracked, keys, steps);
}

nb::object Dispatcher::apply(nb::handle primitive, nb::handle tensors) {
  const Items items(tensors);
  uint64_t hash = mixed(0, primitive);
  for (const nb::handle tensor : items) hash = mixed(hash, fields_.get(tensor, Field::form));
  Choice& slot = recent_[hash >> (64 - kSlotBits)];
  bool is_known = slot.key.size() == 1 + items.size() && slot.key[0].is(primitive);
  size_t index = 0;
  for (const nb::handle tensor : items) is_known = is_known && slot.key[++index].is(fields_.get(tensor, Field::form));
  if (is_known) return nb::object(slot.routine)(tensors);

  Choice choice{{nb::borrow(primitive)}, {}};
  for (const nb::handle tensor : items) choice.key.push_back(nb::borrow(fields_.get(tensor, Field::form)));
  const nb::object routine = choice.routine = choose_(*nb::cast(choice.key));
  if (primitive.type().is(unkept_)) return routine(tensors);
  // A routine keeps one slot, or primitives that are made anew for each call would fill them all.
  Choice*& last = last_slots_[mixed(0, routine) >> (64 - kSlotBits)];
  // Freeing an old choice can run Python, which must find the slots whole.
  const Choice superseded = last != nullptr && last->routine.is(routine) ? std::exchange(*last, {}) : Choice{};
  std::swap(slot, choice);
  last = &slot;
  return routine(tensors);
}

void replay(const nb::list& steps, const nb::dict& held, nb::handle apply) {
  for (const nb::handle each : steps) {
    const auto step = nb::cast<nb::tuple>(each);
    nb::list inputs;
    for (const nb::handle number : Items(step[1])) inputs.append(held[number]);
    auto output = nb::cast<int64_t>(step[2]);
    for (const nb::handle result : Items(apply(step[0], inputs))) held[nb::int_(output++)] = result;
    for (const nb::handle number : Items(step[3])) nb::del(held[number]);
  }
}

}  // namespace holdall::eager
