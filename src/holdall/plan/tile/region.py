"""Grows one loop from a task that is too large: which later tasks can follow its axis, and where it pays best to stop.

A loop divides an axis into equal `units`, and each iteration covers a `piece` of them. In `relu(x @ w) @ v`, cut along
the rows of `x`, the hidden layer is made and used up inside the loop, so only a tile of it ever exists. Each later task
is offered to the region in order, and meets one of three ends:

- It joins, if it reads a member's result or a stream of the loop, and can cut that storage as the members do.
- It is bypassed, if it needs nothing from the loop. A later member that reads its result may still pull it in.
- It is deferred until after the loop, if it needs a finished sum, a deferred result, or a cut that does not agree.

After each join, running totals price a loop of the members so far. The best of those prefixes wins, since a loop may
first get worse and then better: a result takes memory whole until its last reader has joined.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from holdall.plan.costs import HANDOVER_SECONDS, DiskCosts
from holdall.plan.problem import Block, Home, Loop, Storage, Task, replaced_by
from holdall.plan.tile.geometry import Axis, Geometry

PATIENCE = 48  # Tasks in a row that may fail to join: enough to step over a side branch, yet no scan of the graph.
LONGEST_PULL = 4  # The bypassed tasks in a row that one member may bring along.
ROUND_PIECE = 64  # Kernels run best on pieces that are a multiple of this.


@dataclass(frozen=True)
class Rules:
    """The limits within which loops are made."""

    limit: int  # The bytes that one task or loop may hold.
    large: int  # A temporary above this size is worth never holding whole.
    counts: Callable[[Storage], bool]  # Whether a storage counts against the limit when it is whole.
    streams: Callable[[Storage], bool]  # Whether it may stay on disk, and pass through a tile.
    geometry: Callable[[Task], Geometry]
    readers: Mapping[Storage, int]
    disk: DiskCosts
    thrifty: bool  # Memory is short elsewhere too, so pieces are no larger than pays.
    nests: bool = False  # Inner loops will stream what this one cannot cut.


class Proposal(NamedTuple):
    """A loop that could be made, with its price."""

    members: list[tuple[Task, Axis]]
    units: int
    piece: int
    slots: int  # Tiles for each stream: with 2, the disk fills one while the kernels use the other.
    need: int  # In bytes.
    saving: float  # Seconds of transfers avoided, less what the iterations add.


def joined(units: int, quantum: int, axis: Axis) -> tuple[int, int]:
    """The units of a loop once it also runs along `axis`, and the multiple of them that a piece must be."""
    common = math.gcd(units, axis.extent)
    own, other = quantum // math.gcd(quantum, units // common), axis.quantum
    return common, math.lcm(own, other // math.gcd(other, axis.extent // common))


class Region:
    """A loop that is being grown: its members so far, and the running totals from which it is priced."""

    def __init__(self, rules: Rules, seed: Task, axis: Axis) -> None:
        self.rules = rules
        self.units, self.quantum = axis.extent, axis.quantum
        self.members: list[tuple[Task, Axis]] = []
        self.made: dict[Storage, int] = {}  # Written piece by piece, with this span.
        self.given: dict[Storage, int] = {}  # Read from outside, always with this span, or else 0.
        self.unread: Counter[Storage] = Counter()  # How many readers of each that is made have yet to join.
        self.deferred: set[Storage] = set()  # Not whole until the loop ends, or read by a task that waits for that.
        self.bypassed: dict[Storage, Task] = {}  # Written by a task that does not depend on the loop.
        self.read_by_bypassed: list[Storage] = []
        self.in_place: set[Storage] = set()  # Without a loop it would take an input's memory, so a tile saves none.
        self.commits = self.checks_pending = False  # No weight may change before every check of the data has passed.
        # These count storages at their whole size. A tile takes `piece / units` of that.
        self.given_bytes = self.scratch = 0  # Held whole: inputs and sums, and the kernels' working space.
        self.kept_bytes = 0  # Results that are held whole for a reader that has not joined.
        self.streamed_bytes = self.panelled_streams = 0
        self.tile_bytes = self.tile_peak = 0  # Temporaries alive at the end of the body, and at its fullest.
        self.saving = self.iteration_seconds = self.stream_seconds = 0.0
        self.handover_seconds = 0.0  # A task pays this in whichever loop it is, so it bears only on the piece.
        self._add(seed, axis)

    def best(self, following: Iterable[Block]) -> Proposal | None:
        """Grows over the `following` tasks, and returns the best loop that it met on the way."""
        best, count, idle = self._proposal(), len(self.members), 0
        for task in following:
            if isinstance(task, Loop) or idle == PATIENCE:
                break
            if not self._offer(task):
                idle += 1
                continue
            if self.given_bytes + self.tile_peak * self.quantum // self.units > self.rules.limit:
                break  # Even the smallest piece is too large, and further members only add to these.
            proposal, idle = self._proposal(), 0
            if best is None or (proposal and is_better(proposal, best, self.rules.limit)):
                best, count = proposal, len(self.members)
        return best and best._replace(members=self.members[:count])

    def grown_to(self, count: int, following: Iterable[Block]) -> Proposal | None:
        """Grows until it has `count` members, and returns that loop."""
        idle = 0
        for task in following:
            if len(self.members) >= count or isinstance(task, Loop) or idle == PATIENCE:
                break
            idle = 0 if self._offer(task) else idle + 1
        proposal = self._proposal()
        return proposal and proposal._replace(members=self.members)

    def _offer(self, task: Task) -> bool:
        """Adds a task and returns True, or else records it as deferred or bypassed."""
        olds = replaced_by(task)
        dependent = not self.made.keys().isdisjoint(task.reads)
        waits = not self.deferred.isdisjoint(task.reads)
        blocked = (waits and any(each in self.deferred and each.home != Home.STATE for each in task.reads)) or bool(
            olds and (self.checks_pending or not self.deferred.isdisjoint(olds))
        )
        if not blocked and (dependent or not self.given.keys().isdisjoint(task.reads)):
            for axis in self.rules.geometry(task).axes:
                if (dependent or self._shares_stream(task, axis)) and self._agrees(task, axis):
                    self._pull([task], axis, *joined(self.units, self.quantum, axis))
                    self._add(task, axis)
                    return True
        if blocked or dependent or olds:
            self.deferred.update(task.writes, (each for each in task.reads if each.home == Home.STATE))
            self.checks_pending |= task.checks_data
        else:
            self.bypassed.update(dict.fromkeys(task.writes, task))
            self.read_by_bypassed += task.reads
        return False

    def _shares_stream(self, task: Task, axis: Axis) -> bool:
        pairs = zip(task.reads, axis.span_bytes, strict=False)
        return any(span and self.given.get(each) == span and self.rules.streams(each) for each, span in pairs)

    def _agrees(self, task: Task, axis: Axis) -> bool:
        """Whether the task, cut along `axis`, takes the same pieces as the members and leaves two or more."""
        units, quantum = joined(self.units, self.quantum, axis)
        reads = zip(task.reads, axis.span_bytes, strict=False)
        if quantum >= units or any(self.made.get(each, span) != span for each, span in reads):
            return False
        writes = zip(task.writes, axis.span_bytes[len(task.reads) :], strict=True)
        return all(not new.replaces or (span and self.given.get(new.replaces, span) == span) for new, span in writes)

    def _pull(self, chain: list[Task], axis: Axis, units: int, quantum: int) -> tuple[int, int]:
        """Takes in the bypassed tasks that make a large input, so that it too is made piece by piece.

        `chain` has the tasks that wait to join, of which the last is cut along `axis`. It takes and returns the units
        and quantum that the loop will have with them.
        """
        for storage, span in zip(chain[-1].reads, axis.span_bytes, strict=False):
            maker = self.bypassed.get(storage)
            if maker is None or not span or storage.size <= self.rules.large or not self._may_precede(maker, chain):
                continue
            for own in self.rules.geometry(maker).axes:
                fewer, coarser = joined(units, quantum, own)
                if own.span_bytes[len(maker.reads) + maker.writes.index(storage)] == span and coarser < fewer:
                    for each in maker.writes:
                        del self.bypassed[each]
                    for each in maker.reads:
                        self.read_by_bypassed.remove(each)
                    units, quantum = self._pull([*chain, maker], own, fewer, coarser)
                    self._add(maker, own)
                    break
        return units, quantum

    def _may_precede(self, maker: Task, chain: list[Task]) -> bool:
        """Whether a bypassed task can move into the loop: nothing has used its results whole, and no weight changes."""
        used = any(each in self.read_by_bypassed or each in self.given for each in maker.writes)
        reads = sum(task.reads.count(each) for task in chain for each in maker.writes)
        return not (used or self.commits or replaced_by(chain[0])) and reads == 1 and len(chain) <= LONGEST_PULL

    def _add(self, task: Task, axis: Axis) -> None:
        rules = self.rules
        self.members.append((task, axis))
        self.units, self.quantum = joined(self.units, self.quantum, axis)
        self.scratch = max(self.scratch, task.scratch)
        self.checks_pending |= task.checks_data
        self.commits |= bool(replaced_by(task))
        self.iteration_seconds += axis.iteration_seconds
        for write, read in task.overwrites:
            old = task.reads[read]
            if (
                old.home == Home.TEMPORARY
                and old not in self.made
                and rules.readers[old] == 1
                and not rules.streams(old)
            ):
                self.in_place.add(task.writes[write])

        for storage, span in zip(task.reads, axis.span_bytes, strict=False):
            if storage not in self.made:
                self._read_from_outside(storage, span if span and storage.size % span == 0 else 0)
            elif rules.streams(storage):
                self.saving += rules.disk.of(storage.size, writes=False)
        before = self.tile_bytes
        for storage, span in zip(task.writes, axis.span_bytes[len(task.reads) :], strict=True):
            if not span:  # A sum.
                self.deferred.add(storage)
                self._account(storage, 0, writes=True, sign=1)
            else:
                self.made[storage], self.unread[storage] = span, rules.readers.get(storage, 0)
                self._account(storage, span, writes=True, sign=1)
                self.tile_bytes += storage.size * (storage.home == Home.TEMPORARY)
        peak = self.tile_bytes
        for storage in (*task.reads, *task.writes):
            if storage in self.made and storage.home == Home.TEMPORARY:
                self.unread[storage] -= storage in task.reads
                if self.unread[storage] == 0:
                    self._vanish(storage)
        self.tile_peak = max(self.tile_peak, max(before, self.tile_bytes) if task.overwrites else peak)

    def _read_from_outside(self, storage: Storage, span: int) -> None:
        if storage not in self.given:
            self._account(storage, span, writes=False, sign=1)
            self.given[storage] = span
            return
        if self.given[storage] not in (0, span):
            self._account(storage, self.given[storage], writes=False, sign=-1)
            self._account(storage, 0, writes=False, sign=1)
            self.given[storage] = 0
        if self.rules.streams(storage):
            self.saving += self.rules.disk.of(storage.size, writes=False)

    def _vanish(self, storage: Storage) -> None:
        """Accounts for a temporary whose readers have all joined, so that only a tile of it exists."""
        self._account(storage, self.made[storage], writes=True, sign=-1)
        self.tile_bytes -= storage.size
        if storage.size > self.rules.large and storage not in self.in_place:
            self.saving += storage.size * (self.rules.disk.read + self.rules.disk.write)

    def _account(self, storage: Storage, span: int, *, writes: bool, sign: int) -> None:
        """Adds or takes back a storage that crosses the loop's edge."""
        rules, size = self.rules, storage.size * sign
        shares_place = storage.replaces in self.given
        if not rules.streams(storage) or not (span or rules.nests):
            if rules.counts(storage) and not shares_place:
                if writes and span:
                    self.kept_bytes += size
                else:
                    self.given_bytes += size
        elif span:
            self.streamed_bytes += size * (not shares_place)
            self.stream_seconds += rules.disk.of(size, writes=writes, runs=0)
            in_panels = storage.home == Home.TEMPORARY and storage.size > rules.limit  # As it is never whole.
            self.panelled_streams += sign * (in_panels and span < storage.size)
            self.iteration_seconds += (sign if in_panels else size // span) * rules.disk.run
            self.handover_seconds += sign * HANDOVER_SECONDS
        else:
            self.iteration_seconds += size * (rules.disk.read + rules.disk.write * writes)

    def _proposal(self) -> Proposal | None:
        """Chooses the piece for a loop of the members so far, and prices that loop.

        Each iteration has a fixed cost, and each unit of a piece has one too: the first and last transfers overlap
        nothing, and where memory is short a tile's bytes push out others that must be read again. The sum,
        `units / piece * fixed_seconds + piece * unit_seconds`, is least at the square root below.
        """
        rules, units, quantum = self.rules, self.units, self.quantum
        if quantum >= units:
            return None
        whole_bytes = self.given_bytes + self.kept_bytes + self.scratch
        room = (rules.limit // 2 if rules.nests else rules.limit) - whole_bytes  # Inner loops get the other half.
        if (self.streamed_bytes + self.tile_peak) * quantum > room * units:
            room = whole_bytes // 8  # Nothing fits. Tiles below an eighth of the rest would cost time and save little.
        slots = 2 if (2 * self.streamed_bytes + self.tile_peak) * quantum <= room * units else 1
        unit_bytes = max(slots * self.streamed_bytes + self.tile_peak, 1) / units
        unit_seconds = self.stream_seconds / units + unit_bytes * rules.disk.read * rules.thrifty
        fixed_seconds = self.iteration_seconds + self.handover_seconds
        most = min(room / unit_bytes, math.sqrt(units * fixed_seconds / (unit_seconds or 1e-30)), units - 1)
        # Rounding down is for pieces of two steps or more, which lose less than a third by it.
        step = math.lcm(quantum, ROUND_PIECE) if most >= 2 * math.lcm(quantum, ROUND_PIECE) else quantum
        if self.panelled_streams and most > step:
            step <<= int(math.log2(most / step))  # A panel must divide every loop's piece: powers of two keep it wide.
        iterations = math.ceil(units / max(most // step * step, step))
        piece = math.ceil(units / iterations / step) * step  # The smallest that needs no more iterations.
        exposed = self.stream_seconds / (iterations if slots == 2 else 1)
        saving = self.saving - (iterations - 1) * self.iteration_seconds - exposed
        return Proposal([], units, piece, slots, whole_bytes + math.ceil(piece * unit_bytes), saving)


def is_better(new: Proposal, old: Proposal, limit: int) -> bool:
    """Whether `new` wins: of two that fit, the one that saves more time, and otherwise the smaller."""
    return (-max(new.need, limit), new.saving) > (-max(old.need, limit), old.saving)
