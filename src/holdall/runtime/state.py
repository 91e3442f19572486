"""The weights of one session, each in one place at a time: its source, our memory, or the spill file."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.base.errors import HoldallError, ModelError
from holdall.compiler.encoding import External
from holdall.ir.encodings import EncodedWeight, encoded, stored_form
from holdall.ir.graph import Graph
from holdall.ir.stacks import in_files
from holdall.ir.types import Array
from holdall.ir.weights import CHUNK_BYTES, FileWeight, OpenFile, Weight, Weights, ZeroWeight
from holdall.plan.problem import Home, aligned
from holdall.runtime.spill import SpillFile, bypass_cache
from holdall.system.forks import ForkAware, Lock

Place = Array | tuple[int, int] | _native.Stack


class Arrangement(NamedTuple):
    """Where a plan's weights and constants are. The places of feeds and outputs are `open`, for each run to give."""

    externals: Sequence[External]
    places: list[Place | None]
    open: list[int]


class InMemory(Weight):
    """A weight in our own memory, where runs change it."""

    def __init__(self, source: Weight) -> None:
        self.type, self.raw = source.type, _native.allocate(source.nbytes)
        if not isinstance(source, ZeroWeight):
            source.read_into(self.raw)

    @property
    def resident_bytes(self) -> int:
        return aligned(self.nbytes, mmap.PAGESIZE)

    def array(self) -> Array:
        return self.shaped(self.raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        target[:] = self.raw[start : start + len(target)]


class Spilled(Weight):
    """A weight in the spill file, where runs change it."""

    def __init__(self, source: Weight, file: SpillFile, offset: int, *, zeroed: bool) -> None:
        self.type, self.file, self.offset = source.type, file, offset
        if not (zeroed and isinstance(source, ZeroWeight)):
            for index, chunk in enumerate(source.chunks()):
                file.move(np.asarray(chunk), offset + index * CHUNK_BYTES, writes=True)

    def array(self) -> Array:
        return InMemory(self).array()

    def read_into(self, target: Array, start: int = 0) -> None:
        self.file.move(target, self.offset + start, writes=False)


class Snapshot(Weight):
    """A changing weight as it stood when it was asked for. It is copied only if it outlives the next change."""

    def __init__(self, state: State, name: str) -> None:
        self.type, self.name, self._lock = state.current[name].type, name, state.lock
        self._source: State | Weight = state

    def array(self) -> Array:
        return InMemory(self).array()

    def read_into(self, target: Array, start: int = 0) -> None:
        with self._lock:
            source = self._source
            (source.intact()[self.name] if isinstance(source, State) else source).read_into(target, start)

    def detach(self, copy: Weight) -> None:
        self._source = copy


class State(Mapping[str, Weight], ForkAware):
    """The weights of one session, which it moves to where each plan wants them. A lookup gives a snapshot.

    An encoded weight that changes is widened when it first moves, unless the graph takes and updates its bits. Then
    `current` has those, and all else sees the encoded weight.
    """

    def __init__(self, graph: Graph, store: Weights, folder: Path, disk: _native.Disk, direct_io: bool) -> None:
        self.lock = Lock()
        self._encodings = {
            name: weight.encoding
            for name in graph.updates
            if isinstance(weight := store[name], EncodedWeight)
            and graph.parameters[name].value.type == weight.stored.type
        }
        self.current = self._as_kept(store)
        self.folder, self.disk, self._direct_io = folder, disk, direct_io
        self.torn = False
        self.changing = set(graph.updates)
        self._snapshots: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()
        self._arrays: dict[str, Array] = {}  # Of the unchanging weights that are in memory.
        self.windows = _native.WindowCache()  # On the experts that runs have lately chosen.
        self._stacks: dict[str, _native.Stack] = {}
        self._direct_files: dict[OpenFile, OpenFile] = {}
        self._files_read: set[OpenFile] = set()  # Those that runs read, mapped or streamed.
        self._leave_file()
        ForkAware.__init__(self)

    def _leave_file(self) -> None:
        """Gives up the spill file. Weights in it stay readable, and move when a plan next wants them on disk."""
        self._has_forked = False
        self._file: SpillFile | None = None
        self._offsets: dict[str, int] = {}
        self._unwritten: set[str] = set()  # Those whose place in the file still holds zeros.
        self._temporaries = (0, 0)
        self._arranged: Arrangement | None = None  # None once a weight has moved.

    def before_fork(self) -> None:
        """Ends all writing to the spill file, so that both sides keep the weights as they stand now."""
        self._has_forked = True

    def after_fork_in_child(self) -> None:
        self._leave_file()

    def __getitem__(self, name: str) -> Weight:
        with self.lock:
            if name not in self.changing:
                return self.current[name]
            snapshot = self._snapshots.get(name) or self._snapshots.setdefault(name, Snapshot(self, name))
            return self._as_seen(name, snapshot)

    def _as_kept(self, weights: Weights) -> dict[str, Weight]:
        bits = {name: encoded(weights[name], x).stored for name, x in self._encodings.items() if name in weights}
        return {**weights, **bits}

    def _as_seen(self, name: str, kept: Weight) -> Weight:
        return EncodedWeight(kept, self._encodings[name]) if name in self._encodings else kept

    def seen_with(self, moved: Weights) -> dict[str, Weight]:
        """All the weights, were some of `current` elsewhere."""
        return {name: self._as_seen(name, moved.get(name, each)) for name, each in self.current.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self.current)

    def __len__(self) -> int:
        return len(self.current)

    def intact(self) -> dict[str, Weight]:
        if self.torn or (self.lock.abandoned and self.changing):
            raise HoldallError(
                "a step was cut off while it changed the weights, so they are lost; start from a saved model"
            )
        return self.current

    def detach_snapshots(self, *, spill: bool) -> None:
        """Copies the weights that snapshots show, before they change. With `spill`, the copies go to disk."""
        if not self.changing:
            return
        file = self._new_file() if spill and self._snapshots else None
        for name, snapshot in list(self._snapshots.items()):
            weight = self.current[name]
            if isinstance(weight, InMemory | Spilled):
                weight = Spilled(weight, file, file.reserve(weight.nbytes), zeroed=True) if file else InMemory(weight)
            snapshot.detach(weight)
            del self._snapshots[name]

    def assign(self, weights: Weights, *, spill: bool) -> None:
        """Gives new numbers to all the weights that change."""
        with self.lock:
            self.detach_snapshots(spill=spill)
            self.current.update(self._as_kept(weights))
            self.torn, self._arranged = False, None

    def restart(self, weights: Weights) -> None:
        """Gives new numbers to all the weights that change, which may have other sizes now."""
        with self.lock:
            self.assign(weights, spill=False)
            self._leave_file()

    def in_place(self) -> dict[str, Weight]:
        """The weights where they lie, for another session to read until this one next runs."""
        with self.lock:
            spilled = {name: weight for name, weight in self.intact().items() if isinstance(weight, Spilled)}
            files = {file: OpenFile(f"/dev/fd/{file.descriptor}") for file in {each.file for each in spilled.values()}}
            return self.seen_with({name: FileWeight(files[x.file], x.offset, x.type) for name, x in spilled.items()})

    def _new_file(self) -> SpillFile:
        return SpillFile(self.folder, self.disk, self._direct_io)

    def reserve(self, externals: Sequence[External], temporary_bytes: int) -> None:
        """Takes all the disk space that a plan needs, at once."""
        new = () if self.is_arranged(externals) else externals
        self._reserve([slot.name for slot, in_file in new if in_file and slot.home == Home.STATE], temporary_bytes)

    def is_arranged(self, externals: Sequence[External]) -> bool:
        """Whether the weights still lie where this plan last had them, so that a run need not look at each."""
        return self._arranged is not None and self._arranged.externals is externals and not self._has_forked

    def _reserve(self, spilled: Iterable[str], temporary_bytes: int) -> None:
        if self._has_forked:
            self._leave_file()
        sizes = {
            name: aligned(self.current[name].nbytes, _native.DISK_BLOCK_BYTES)
            for name in spilled
            if name not in self._offsets
        }
        growth = temporary_bytes if temporary_bytes > self._temporaries[1] else 0
        if sizes or growth:
            self._file = self._file or self._new_file()
            offset = self._file.reserve(sum(sizes.values()) + growth)
            for name, size in sizes.items():
                self._offsets[name], offset = offset, offset + size
            self._unwritten.update(sizes)
            if growth:
                self._temporaries = offset, growth

    def temporaries(self) -> Place:
        return (self._file.descriptor if self._file else -1), self._temporaries[0]

    def set_aside(self, externals: Sequence[External], *, spill: bool) -> None:
        """Takes out of memory the weights that a plan does not read."""
        read, self._arranged = {slot.name for slot, _ in externals if slot.home >= Home.HELD}, None
        self._arrays = {name: array for name, array in self._arrays.items() if name in read}
        idle = [name for name in sorted(self.changing - read) if spill and isinstance(self.current[name], InMemory)]
        self._reserve(idle, 0)
        for name in idle:
            self._in_file(name)

    def spill_all(self) -> None:
        """Moves to the spill file each changing weight that is in no file yet."""
        with self.lock:
            names = [x for x in sorted(self.changing) if not isinstance(self._stored(x), FileWeight | Spilled)]
            self._reserve(names, 0)
            for name in names:
                self._in_file(name)

    @property
    def own_bytes(self) -> int:
        """The bytes of the changing weights that are in memory. It may be asked during a run."""
        return sum(each.resident_bytes for each in list(self.current.values()) if isinstance(each, InMemory))

    @property
    def mapped_bytes(self) -> int:
        """The bytes of the weights that are mapped from their files. It may be asked during a run."""
        whole = sum(each.nbytes for each in map(self._stored, list(self._arrays)) if isinstance(each, FileWeight))
        return whole + self.windows.mapped_bytes

    def _stored(self, name: str) -> Weight:
        return stored_form(self.current[name])

    def arrange(self, externals: Sequence[External], *, resident: bool) -> Arrangement:
        """Moves the weights to where a plan wants them.

        What leaves memory goes first. With `resident`, mapped weights are read in now, as the plan has counted them.
        """
        self.require_unchanged_files()
        if self._arranged and self.is_arranged(externals):
            return self._arranged
        self._arranged = None
        weights = [
            (index, slot.name, in_file) for index, (slot, in_file) in enumerate(externals) if slot.home >= Home.HELD
        ]
        for _, name, in_file in weights:
            if in_file:
                self._arrays.pop(name, None)
        places = {
            index: self._on_demand(name) if externals[index].slot.is_on_demand else self._in_file(name)
            for index, name, in_file in weights
            if in_file
        }
        places |= {index: self._in_memory(name, resident) for index, name, in_file in weights if not in_file}
        known = [places.get(index, slot.constant) for index, (slot, _) in enumerate(externals)]
        self._arranged = Arrangement(externals, known, [index for index, each in enumerate(known) if each is None])
        return self._arranged

    def mapped(self, names: Iterable[str]) -> list[Array]:
        """Maps now those of the named weights that runs will read from a mapping of their file."""
        kept = [name for name in names if name not in self.changing and isinstance(self._stored(name), FileWeight)]
        return [self._in_memory(name, resident=False) for name in kept]

    def require_unchanged_files(self) -> None:
        """Raises if a model file has changed. Reading a mapping past its file's end would kill the process."""
        for file in self._files_read:
            file.require_unchanged()

    def _in_file(self, name: str) -> Place:
        weight, self._arranged = self.current[name], None
        if name in self.changing:
            assert self._file
            if not isinstance(weight, Spilled) or weight.file is not self._file:
                self.current[name] = Spilled(weight, self._file, self._offsets[name], zeroed=name in self._unwritten)
                self._unwritten.discard(name)
            return self._file.descriptor, self._offsets[name]
        weight = stored_form(weight)
        assert isinstance(weight, FileWeight)
        self._files_read.add(weight.file)
        return self._reader(weight.file).descriptor, weight.offset

    def _on_demand(self, name: str) -> Place:
        if isinstance(table := self._stored(name), FileWeight) and table.type.rank == 2:
            self._files_read.add(table.file)
            return table.file.descriptor, table.offset
        if name not in self._stacks:
            found = in_files(self.current[name])
            assert found
            self._files_read.update(each.file for each in found.parts)
            self._stacks[name] = self.windows.add(found.extents())
        return self._stacks[name]

    def _reader(self, file: OpenFile) -> OpenFile:
        """The file to stream from. Direct reads get their own descriptor, as others read without alignment."""
        link = f"/proc/self/fd/{file.descriptor}"
        if self._direct_io and file not in self._direct_files and os.path.exists(link):
            self._direct_files[file] = OpenFile(link)
            bypass_cache(self._direct_files[file].descriptor)
        return self._direct_files.get(file, file)

    def _in_memory(self, name: str, resident: bool) -> Array:
        weight = self.current[name]
        if name in self.changing:
            if not isinstance(weight, InMemory):
                weight = self.current[name] = InMemory(weight)
            return weight.raw
        if name not in self._arrays:
            weight = stored_form(weight)
            if isinstance(weight, FileWeight):
                self._arrays[name] = weight.mapped()
                self._files_read.add(weight.file)
                if resident and self._stacks:  # Else the system would read ahead into experts that nothing chose.
                    _native.expect_bytes(weight.file.descriptor, weight.offset, weight.nbytes)
            else:
                self._arrays[name] = weight.array().reshape(-1).view(np.uint8)
            if resident:
                self._arrays[name][:: mmap.PAGESIZE].max(initial=0)
        return self._arrays[name]

    def failure(self, code: int, descriptor: int) -> HoldallError:
        if self._file and descriptor == self._file.descriptor:
            return self._file.failure(code)
        path = next(x.path for x in self._files_read if descriptor in (x.descriptor, self._reader(x).descriptor))
        reason = os.strerror(code) if code > 0 else "it was cut short"
        return ModelError(f"cannot read weights from {path!r}: {reason}; restore the file and load it again")

    def release(self) -> None:
        """Drops the arrays of unchanging weights, which can be mapped or made again."""
        self._arrays.clear()
        self.windows.set_limit(0)
        self._arranged = None
