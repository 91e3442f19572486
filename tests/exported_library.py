"""holdall.h through ctypes, so that tests can run exported folders without compiling a program for each."""

import ctypes
import functools
import os
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from holdall import _native

BAD_ARGUMENT, BAD_MODEL, BAD_INPUT, NO_MEMORY, DISK_ERROR = range(1, 6)
DTYPES = [*("float32", "float64"), *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "bool"]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("bytes", c_size_t),
    )


class Plan(ctypes.Structure):
    _fields_ = (
        ("input_count", c_size_t),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_size_t),
        ("outputs", POINTER(Tensor)),
        ("arena_bytes", c_size_t),
        ("peak_bytes", c_size_t),
    )


class Memory(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class Failure(Exception):
    def __init__(self, status):
        super().__init__(library().holdall_last_error().decode())
        self.status = status


@functools.cache
def library():
    loaded = ctypes.CDLL(Path(_native.__file__).with_name("_runtime") / "lib" / "libholdall.so")
    loaded.holdall_last_error.restype, loaded.holdall_plan_at.restype = c_char_p, POINTER(Plan)
    return loaded


def check(status):
    if status:
        raise Failure(status)


class Network:
    """A model with one network."""

    def __init__(self, folder, threads=0, spill_dir=None):
        self.model, self.handle, spill_dir = c_void_p(), c_void_p(), spill_dir and os.fsencode(spill_dir)
        self._library = library()
        check(library().holdall_load_model(os.fsencode(Path(folder, "model")), byref(self.model)))
        check(library().holdall_new_network(self.model, c_size_t(threads), spill_dir, byref(self.handle)))

    def __del__(self):
        self._library.holdall_free_model(self.model)
        self._library.holdall_free_network(self.handle)

    def plan(self, number):
        return library().holdall_plan_at(self.model, c_size_t(number)).contents

    def __call__(self, feed, number=0):
        plan = self.plan(number)
        inputs = [np.asarray(feed[x.name.decode()], DTYPES[x.dtype], "C") for x in plan.inputs[: plan.input_count]]
        outputs = {
            x.name.decode(): np.empty(x.shape[: x.rank], DTYPES[x.dtype]) for x in plan.outputs[: plan.output_count]
        }
        self.run(number, inputs, outputs.values())
        return outputs

    def run(self, number, inputs, outputs):
        arrays = [(Memory * len(part))(*((x.ctypes.data, x.nbytes) for x in part)) for part in (inputs, outputs)]
        counted = (argument for each in arrays for argument in (each, c_size_t(len(each))))
        check(library().holdall_run(self.handle, c_size_t(number), *counted))


def compiled(source, folder, *flags):
    """Builds a C++ program against an exported folder, and returns its path."""
    program = Path(folder).with_name(Path(source).stem)
    command = [os.environ.get("CXX", "c++"), "-std=c++14", "-Wall", "-Wextra", "-Werror", "-pthread", *flags, source]
    command += [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lholdall", "-o", program]
    subprocess.run(command, check=True)
    return program
