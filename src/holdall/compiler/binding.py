"""A lowered graph at given sizes. The numbers are patched into flat arrays, and no graph is built."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate, chain

import numpy as np

from holdall import _native
from holdall.base.errors import InputError
from holdall.compiler.lowered import Lowered, Signature
from holdall.ir.sizes import Dim, Size, evaluate
from holdall.ir.types import Array
from holdall.plan.costs import task_seconds
from holdall.plan.problem import Home, Storage, Task
from holdall.plan.tile.geometry import NO_LABEL, Geometry, Operand

ADDRESSABLE_BYTES = 1 << 47
DTYPE_NUMBERS = {np.dtype(name): number for number, name in enumerate(_native.DTYPES)}


class Template:
    """Integers, of which some are symbolic sizes."""

    def __init__(self, words: Iterator[Dim]) -> None:
        fixed, places, choices = array("q"), array("q"), array("q")
        self._sizes: dict[Size, int] = {}
        for word in words:
            if isinstance(word, Size):
                places.append(len(fixed))
                choices.append(self._sizes.setdefault(word, len(self._sizes)))
                fixed.append(0)
            else:
                fixed.append(word)
        self._fixed, self._places, self._choices = (np.array(each, np.int64) for each in (fixed, places, choices))

    def filled(self, bindings: Mapping[str, int]) -> Array:
        words = self._fixed.copy()
        words[self._places] = np.array([evaluate(size, bindings) for size in self._sizes], np.int64)[self._choices]
        return words


def _signature_words(signature: Signature) -> tuple[list[Dim], list[int]]:
    """A call as `read_reference` in native/runtime/program.cpp reads it, and the places that its slots go in."""
    reads, places = signature.input_count, []
    words = [_native.KERNELS.index(signature.kernel), signature.period, signature.checks_data]
    words += len(signature.attrs), *signature.attrs, len(signature.overwrites)
    for write, read in signature.overwrites:
        words += reads + write, read
    words += reads, len(signature.layouts) - reads
    for layout, labels in zip(signature.layouts, signature.labels, strict=True):
        places.append(len(words))
        words += 0, layout.offset, DTYPE_NUMBERS[layout.dtype], layout.rank
        words += chain.from_iterable(zip(layout.shape, layout.strides, labels, strict=True))
    return words, places


class CallTemplate:
    """The words of all calls. Those of a signature are made once, however many layers repeat it."""

    def __init__(self, lowered: Lowered) -> None:
        described = [*map(_signature_words, lowered.signatures)]
        self._distinct = Template(chain.from_iterable(words for words, _ in described))
        ends = [0, *accumulate(len(words) for words, _ in described)]
        self._spans = [slice(ends[call.signature], ends[call.signature + 1]) for call in lowered.calls]
        places, start = array("q"), 0
        for call in lowered.calls:
            words, inner = described[call.signature]
            places.extend(start + place for place in inner)
            start += len(words)
        self._places = np.array(places, np.int64)
        self._slots = np.fromiter((slot.index for call in lowered.calls for slot in call.slots), np.int64)

    def filled(self, bindings: Mapping[str, int]) -> Array:
        distinct = self._distinct.filled(bindings)
        words = np.concatenate([distinct[:0], *(distinct[span] for span in self._spans)])
        words[self._places] = self._slots
        return words


class Templates:
    """What `Bound` fills in, prepared once for a graph."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        signatures = lowered.signatures
        try:
            self.calls = CallTemplate(lowered)
            self.sizes = Template(slot.nbytes for slot in lowered.slots)
            self.flops = Template(signatures[call.signature].flops for call in lowered.calls)
        except OverflowError:
            raise InputError("a tensor of this graph, or the work on it, is too large to count in 64 bits") from None


class Bound:
    """A lowered graph at given sizes. `sizes` has an entry for each slot; `scratch` and `flops`, for each call."""

    def __init__(self, templates: Templates, bindings: Mapping[str, int], workers: int, growing: bool = False) -> None:
        self._growing = growing
        self.lowered, self.bindings, self.workers = templates.lowered, bindings, workers
        try:
            self.sizes = templates.sizes.filled(bindings)
            if self.sizes.sum(dtype=float) > ADDRESSABLE_BYTES:
                raise OverflowError
            self.calls, self.flops = templates.calls.filled(bindings), templates.flops.filled(bindings)
        except OverflowError:
            raise InputError(
                f"the sizes {dict(bindings)} make tensors too large to address; use smaller ones"
            ) from None
        self.scratch = np.array(_native.scratch_sizes(self.calls), np.int64) * workers

    def number(self, size: Dim) -> int:
        return evaluate(size, self.bindings)

    @cached_property
    def _geometries(self) -> list[Geometry]:
        return [self._geometry(signature) for signature in self.lowered.signatures]

    def _geometry(self, signature: Signature) -> Geometry:
        operands = []
        varies = self._growing and any(
            isinstance(x, Size) for each in signature.layouts for x in each.shape + each.strides
        )
        for layout, labels in zip(signature.layouts, signature.labels, strict=True):
            shape = tuple(map(self.number, layout.shape))
            strides = tuple(
                0 if size == 1 else self.number(step) for size, step in zip(shape, layout.strides, strict=True)
            )
            uncut = (NO_LABEL,) * layout.rank
            operands.append(
                Operand(layout.dtype.itemsize, self.number(layout.offset), shape, strides, uncut if varies else labels)
            )
        return Geometry(tuple(operands), signature.input_count, self.number(signature.period))

    def geometry(self, task: Task) -> Geometry:
        return self._geometries[self.lowered.calls[task.call].signature]

    def tasks(self) -> list[Task]:
        """The calls as the planner's tasks, in the graph's order."""
        storages: list[Storage] = []
        for slot, size in zip(self.lowered.slots, self.sizes.tolist(), strict=True):
            replaces = storages[slot.replaces.index] if slot.replaces else None
            home = Home.FEED if slot.is_on_demand else slot.home  # No plan moves or counts such a weight.
            storages.append(Storage(slot.name, slot.index, size, home, replaces, slot.swapped))
        touched = [sum(operand.touched_bytes for operand in geometry.operands) for geometry in self._geometries]
        scratch, flops, tasks = self.scratch.tolist(), self.flops.tolist(), []
        for index, call in enumerate(self.lowered.calls):
            signature = self.lowered.signatures[call.signature]
            operands = tuple(storages[slot.index] for slot in call.slots)
            reads, writes = operands[: signature.input_count], operands[signature.input_count :]
            seconds = task_seconds(flops[index], touched[call.signature])
            traits = signature.overwrites, signature.checks_data, call.is_recomputed, signature.repeatable
            tasks.append(Task(index, reads, writes, scratch[index], seconds, *traits))
        return tasks
