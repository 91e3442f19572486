// Each part of the extension module adds its own names.
#pragma once

#include <nanobind/nanobind.h>

namespace holdall {

void bind_eager(nanobind::module_& module);
void bind_exchange(nanobind::module_& module);
void bind_kernels(nanobind::module_& module);
void bind_memory(nanobind::module_& module);
void bind_packer(nanobind::module_& module);
void bind_programs(nanobind::module_& module);
void bind_quantizer(nanobind::module_& module);

// Raises an exception that was caught while the GIL had to be given back.
[[noreturn]] inline void raise_again(nanobind::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nanobind::python_error();
}

}  // namespace holdall
