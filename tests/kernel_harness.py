"""Calls one native kernel with every array, scratch included, between guard bytes."""

import functools
import os
import struct
import subprocess

import numpy as np

from holdall import _native

GUARD_BYTES = 256
GUARD = 0xFF  # A NaN in either float type, so a stray read spoils the result too.
TEAMS = {workers: _native.Team(workers) for workers in (1, 2, 3)}
SERVER = os.environ.get("KERNEL_SERVER")  # A command that starts native/kernel_server.cpp, to run the calls instead.


def real(number):
    """A float as a kernel attribute."""
    return struct.unpack("q", struct.pack("d", number))[0]


class Guarded:
    """A copy of an array with the same strides, `skew` bytes off alignment, whose surroundings can be checked."""

    def __init__(self, array, skew=0):
        array = np.asarray(array)
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0) if array.size else 0
        span = sum(map(abs, reaches)) + array.itemsize if array.size else 0
        self.raw = np.full(span + 2 * GUARD_BYTES + 128, GUARD, np.uint8)
        start = GUARD_BYTES + -self.raw.ctypes.data % 64 + skew + before
        self.array = np.ndarray(array.shape, array.dtype, self.raw, start, array.strides)
        self.array[...] = array

    def take(self):
        """The array's contents, after asserting that nothing around or between its elements was written."""
        contents = self.array.copy()
        self.array.view(f"u{self.array.itemsize}")[...] = int.from_bytes([GUARD] * self.array.itemsize)
        assert (self.raw == GUARD).all(), "the kernel wrote outside an array"
        return contents


class KernelFault(Exception):
    """Holds the fault's kind, value and limit."""


def _call_here(kernel, read, written, attrs, workers, first, last):
    arrays = [each.array for each in read], [each.array for each in written]
    scratch = Guarded(np.full(_native.scratch_bytes(kernel, *arrays, attrs) * workers, GUARD, np.uint8))
    fault = _native.call(TEAMS[workers], kernel, *arrays, attrs, scratch.array, first, last)
    scratch.take()
    return fault


@functools.cache
def _server():
    return subprocess.Popen(SERVER.split(), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _call_server(kernel, read, written, attrs, workers, first, last):
    """Each array goes there and back with its guard bytes, and keeps its alignment."""
    starts, end, line = {}, 0, _native.ALIGNMENT
    for each in dict.fromkeys(read + written):
        starts[each] = end + (each.raw.ctypes.data - end) % line
        end = starts[each] + each.raw.size
    memory = np.zeros(end + -end % line, np.uint8)
    words = [kernel, workers, first, last, len(read), len(written), len(attrs), memory.size // line, *attrs]
    for each in read + written:
        array, unused = each.array, [0] * (_native.MAX_RANK - each.array.ndim)
        memory[starts[each] :][: each.raw.size] = each.raw
        words += [starts[each] + array.ctypes.data - each.raw.ctypes.data, _native.DTYPES.index(array.dtype.name)]
        words += [array.ndim, *array.shape, *unused, *(step // array.itemsize for step in array.strides), *unused]
    _server().stdin.write(np.array(words, np.int64).tobytes() + memory.tobytes())
    _server().stdin.flush()
    scratch_overrun, kind, *numbers = struct.unpack("4q", _server().stdout.read(32))
    _server().stdout.readinto(memory)
    assert not scratch_overrun, "the kernel wrote outside its scratch"
    for each, start in starts.items():
        each.raw[:] = memory[start:][: each.raw.size]
    return kind and (_native.Fault(kind), *numbers)


def run_kernel(name, inputs, outputs, attrs=(), *, workers=2, first=True, last=True, skew=0, aliases=None):
    """Returns the outputs. `outputs` give layout and first contents; `aliases` maps an output to the input it is."""
    aliases = aliases or {}
    kernel, attrs = _native.KERNELS.index(name), [int(attr) for attr in attrs]
    read = [Guarded(array, 0 if index in aliases.values() else skew) for index, array in enumerate(inputs)]
    written = [read[aliases[index]] if index in aliases else Guarded(array) for index, array in enumerate(outputs)]
    fault = (_call_server if SERVER else _call_here)(kernel, read, written, attrs, workers, first, last)
    for index, (each, original) in enumerate(zip(read, inputs, strict=True)):
        if index not in aliases.values():
            assert each.take().tobytes() == np.asarray(original).tobytes(), "the kernel changed an input"
    results = [each.take() for each in written]
    if fault:
        raise KernelFault(*fault)
    return results
