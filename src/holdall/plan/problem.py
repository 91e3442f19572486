"""What the planner works on: storages, and the tasks and loops that use them, in an order that can run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from holdall import _native
from holdall.ir.types import Array


class Home(IntEnum):
    """Where a storage's bytes belong when the planner has not put them anywhere."""

    TEMPORARY = 0  # Nowhere.
    FEED = 1  # An input or a constant. It is not ours, so the budget leaves it out.
    OUTPUT = 2  # An array that is handed to the caller.
    HELD = 3  # A weight that exists only in memory.
    FILE = 4  # A weight that can be read again from its file.
    STATE = 5  # A weight that the run changes. It stays in memory or in the spill file.
    CARRIED = 6  # A temporary that enters or leaves a loop over micro-batches. It stays whole, in the arena.


@dataclass(eq=False, slots=True)
class Storage:
    """Bytes that are written once. A recomputed copy or a tile has the `value` of the original."""

    name: str
    value: int
    size: int
    home: Home = Home.TEMPORARY
    replaces: Storage | None = None  # The weight that this is the new value of. Nothing reads a new value.
    swapped: bool = False  # It goes to the spill file once it is written, whatever the budget.

    def copy(self, size: int) -> Storage:
        return Storage(self.name, self.value, size)


class Cut(NamedTuple):
    """The dimension of an operand that a loop runs along (or -1), and the row length if its storage is a tile."""

    axis: int
    span: int


@dataclass(eq=False, slots=True)
class Task:
    """One kernel call. `overwrites` pairs a write with a read that it may replace in memory."""

    call: int
    reads: tuple[Storage, ...]
    writes: tuple[Storage, ...]
    scratch: int
    seconds: float
    overwrites: tuple[tuple[int, int], ...] = ()
    checks_data: bool = False
    recomputed: bool = False
    repeatable: bool = True
    cuts: tuple[tuple[Cut, ...], ...] = ()  # For each loop around it, one for each operand.

    loads: ClassVar[tuple[Storage, ...]] = ()
    stores: ClassVar[tuple[Storage, ...]] = ()

    def on(self, reads: tuple[Storage, ...], writes: tuple[Storage, ...]) -> Task:
        """A copy with other operands. A search makes very many, and `dataclasses.replace` takes five times as long."""
        traits = self.overwrites, self.checks_data, self.recomputed, self.repeatable, self.cuts
        return Task(self.call, reads, writes, self.scratch, self.seconds, *traits)


class Stream(NamedTuple):
    """A tile that each iteration fills from a storage on disk, or writes to it, or both."""

    tile: Storage
    whole: Storage
    span_bytes: int
    loads: bool
    stores: bool


@dataclass(eq=False, slots=True)
class Loop:
    """Runs `body` on `piece` of an axis's `units` at a time.

    `reads` and `writes` are in memory for the whole loop, and `loads` and `stores` are on disk. Those in `steady`
    are cut alike wherever the body uses them. `seconds` is for all iterations, and leaves the disk out.
    """

    units: int
    piece: int
    slots: int
    body: list[Block]
    streams: list[Stream]
    reads: tuple[Storage, ...]
    writes: tuple[Storage, ...]
    loads: tuple[Storage, ...]
    stores: tuple[Storage, ...]
    steady: frozenset[Storage]
    seconds: float

    @property
    def iterations(self) -> int:
        return -(-self.units // self.piece)

    @property
    def checks_data(self) -> bool:
        return any(block.checks_data for block in self.body)


Block: TypeAlias = Task | Loop


class Repeat(NamedTuple):
    """The blocks `[start, end)` of a list run once for each micro-batch: a `piece` of the batch's `units`."""

    start: int
    end: int
    units: int
    piece: int

    @property
    def iterations(self) -> int:
        return self.units // self.piece


def run_counts(repeats: Iterable[Repeat], length: int) -> Array:
    """How often each of so many blocks runs."""
    counts = np.ones(length, np.int64)
    for repeat in repeats:
        counts[repeat.start : repeat.end] = repeat.iterations
    return counts


def aligned(size: int, alignment: int = _native.ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def live_bytes(spans: Iterable[Sequence[int]], length: int) -> Array:
    """The summed sizes of the `(lower, upper, size)` that cover each position, and the one after the last."""
    changes = [0] * (length + 1)
    for lower, upper, size in spans:
        changes[lower] += size
        changes[upper] -= size
    return np.cumsum(changes)


def inputs_of(block: Block) -> tuple[Storage, ...]:
    return block.reads + block.loads


def outputs_of(block: Block) -> tuple[Storage, ...]:
    return block.writes + block.stores


def replaced_by(block: Block) -> list[Storage]:
    """The weights that a block changes. A block that changes any is a commit."""
    return [storage.replaces for storage in outputs_of(block) if storage.replaces]


def tasks_in(blocks: Iterable[Block]) -> Iterator[Task]:
    for block in blocks:
        if isinstance(block, Loop):
            yield from tasks_in(block.body)
        else:
            yield block


def streams_in(blocks: Iterable[Block], repeats: int = 1) -> Iterator[tuple[Stream, Loop, int]]:
    """Each stream, its loop, and how many times that loop runs."""
    for block in blocks:
        if isinstance(block, Loop):
            yield from ((stream, block, repeats) for stream in block.streams)
            yield from streams_in(block.body, repeats * block.iterations)


def reading(block: Block, substitutes: Mapping[Storage, Storage]) -> Block:
    """The block with other storages in place of some that it reads."""

    def swapped(storages: Collection[Storage]) -> tuple[Storage, ...]:
        return tuple(map(substitutes.get, storages, storages))

    if substitutes.keys().isdisjoint(inputs_of(block)):
        return block
    if isinstance(block, Task):
        return block.on(swapped(block.reads), block.writes)
    return replace(
        block,
        body=[reading(each, substitutes) for each in block.body],
        streams=[stream._replace(whole=substitutes.get(stream.whole, stream.whole)) for stream in block.streams],
        reads=swapped(block.reads),
        loads=swapped(block.loads),
        steady=frozenset(swapped(block.steady)),
    )
