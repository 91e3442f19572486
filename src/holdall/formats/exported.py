"""The folder that `export` writes: the runtime, and a model as native/library/model.cpp reads it."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from holdall import _native
from holdall.base.errors import HoldallError
from holdall.compiler.binding import DTYPE_NUMBERS
from holdall.compiler.lowered import Slot
from holdall.compiler.summary import PlanSummary
from holdall.io.folders import Content
from holdall.ir.encodings import stored_form
from holdall.ir.stacks import in_files
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import FileWeight, HeldWeight, Weight, Weights
from holdall.plan.problem import Home, aligned

MAGIC, VERSION = b"HOLDPLAN", 1
HEADER = struct.Struct("<8sqqQ")  # Those two, the file's size, and the checksum of the rest.
INPUT, OUTPUT, WEIGHT = range(3)
LIBRARY = "lib/libholdall.so"
RUNTIME_FILES = ("include/holdall.h", "include/holdall/lite.hpp", "include/holdall/lite/tensor.hpp", LIBRARY)


def isas() -> list[str]:
    """The instruction sets that an export may run with: the one in use, and those before it."""
    available = _native.available_isas()
    return available[: available.index(_native.current_isa()) + 1]


def exported_files(plans: Sequence[PlanSummary], weights: Weights, budget: int | None) -> dict[str, Content]:
    """The files of the folder, to be written in this order. `budget` is the most that a plan may hold."""
    file = _WeightsFile()
    described = b"".join(_plan_bytes(plan, weights, file) for plan in plans)
    settings = _text(_native.BUILD_ID) + _listed(map(_text, isas()))
    settings += _words(plans[0].origin.compiler.settings.workers, -1 if budget is None else budget)

    def plans_file() -> list[bytes]:
        body = settings + file.description() + _words(len(plans)) + described
        return [HEADER.pack(MAGIC, VERSION, HEADER.size + len(body), _native.checksum(body, 0)), body]

    model = {
        "model/weights": Content(file.nbytes, file.chunks),
        "model/plans": Content(sum(map(len, plans_file())), plans_file),  # By now the weights' checksum is known.
    }
    return {name: runtime_file(name) for name in RUNTIME_FILES} | model


def runtime_file(name: str) -> Content:
    """One of the files that were installed with the native module."""
    path = Path(_native.__file__).with_name("_runtime") / name
    try:
        return Content.of(path.read_bytes())
    except OSError as error:
        raise HoldallError(f"cannot read {str(path)!r}: {error.strerror}; install Holdall again, on Linux") from None


class _WeightsFile:
    """The bytes that runs read, each weight once and aligned, in the order in which they are asked for."""

    def __init__(self) -> None:
        self.nbytes, self._checksum = 0, 0
        self._indices: dict[Hashable, int] = {}
        self._weights: list[tuple[int, int, Sequence[Weight]]] = []  # An offset, a size, and the parts.

    def index_of(self, slot: Slot, weights: Weights) -> int:
        key, parts = _as_read(slot, weights)
        if key not in self._indices:
            self._indices[key] = len(self._weights)
            self._weights.append((self.nbytes, nbytes := sum(each.nbytes for each in parts), parts))
            self.nbytes += aligned(nbytes, _native.ALIGNMENT)
        return self._indices[key]

    def description(self) -> bytes:
        extents = _listed(_words(offset, nbytes) for offset, nbytes, _ in self._weights)
        return struct.pack("<qQ", self.nbytes, self._checksum) + extents

    def chunks(self) -> Iterator[bytes]:
        """Yields the file in whole huge pages, which the page cache then keeps and maps as such."""
        self._checksum, offset = 0, 0
        for chunk in _regrouped(self._padded(), 16 * _native.CHECKSUM_BLOCK_BYTES):
            self._checksum = (self._checksum + _native.checksum(chunk, offset)) % 2**64
            offset += len(chunk)
            yield chunk

    def _padded(self) -> Iterator[bytes | memoryview]:
        for _, nbytes, parts in self._weights:
            for part in parts:
                yield from part.chunks()
            yield bytes(-nbytes % _native.ALIGNMENT)


def _as_read(slot: Slot, weights: Weights) -> tuple[Hashable, Sequence[Weight]]:
    """The bytes that a run finds in a slot, after a key that is equal where those may be shared."""
    if slot.constant is not None:
        return slot.constant.tobytes(), [HeldWeight(slot.constant)]
    if slot.home == Home.STATE:
        return slot.name, [weights[slot.name]]
    if slot.bands and (found := in_files(weights[slot.name])):
        return slot.name, found.parts
    if isinstance(stored := stored_form(weights[slot.name]), FileWeight):  # As it lies, even transposed or in panels.
        return (stored.file, stored.offset, stored.nbytes), [FileWeight(stored.file, stored.offset, stored.type)]
    return slot.name, [stored]


def _regrouped(pieces: Iterable[bytes | memoryview], size: int) -> Iterator[bytes]:
    waiting = bytearray()
    for piece in pieces:
        waiting += piece
        while len(waiting) >= size:
            yield bytes(memoryview(waiting)[:size])
            del waiting[:size]
    yield bytes(waiting)


def _plan_bytes(plan: PlanSummary, weights: Weights, file: _WeightsFile) -> bytes:
    compiler, bindings, _, sized = plan.origin
    lowered, bound = compiler.lowered, compiler.bind(bindings)

    def tensors(types: Mapping[str, ValueType]) -> bytes:
        return _listed(
            _text(name) + _words(DTYPE_NUMBERS[each.dtype], each.rank, *map(bound.number, each.shape))
            for name, each in types.items()
        )

    def place(slot: Slot) -> bytes:
        if slot.home == Home.OUTPUT:
            return _words(OUTPUT, [*lowered.outputs].index(slot.name))
        if slot.home == Home.FEED:
            return _words(INPUT, [*lowered.inputs].index(slot.name))
        return _words(WEIGHT, file.index_of(slot, weights))

    checking = (pair for pair in enumerate(lowered.calls) if lowered.signatures[pair[1].signature].checks_data)
    return b"".join(
        [
            *map(_array, sized.words(bound)[:4]),
            _words(plan.peak_bytes, sized.on_demand_bytes),
            tensors(lowered.inputs),
            tensors(lowered.outputs),
            *(place(slot) + _listed(_words(each.nbytes) for each in slot.bands) for slot, _ in sized.encoded.externals),
            _listed(_words(index) + _text(call.name) for index, call in checking),
        ]
    )


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _array(words: Array) -> bytes:
    return _words(words.size) + np.asarray(words, "<i8").tobytes()


def _text(text: str) -> bytes:
    raw = text.encode(errors="replace")
    return _words(len(raw)) + raw + bytes(-len(raw) % 8)


def _listed(items: Iterable[bytes]) -> bytes:
    parts = list(items)
    return _words(len(parts)) + b"".join(parts)
