"""What a plan holds in memory: each buffer's kind and layer, where its bytes come from, and where they go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from holdall.compiler.lowered import Slot
from holdall.compiler.outline import SCRATCH
from holdall.ir.types import show_shape
from holdall.plan.problem import Home, Storage, aligned
from holdall.plan.residency import pinned_bytes
from holdall.report.attribution import NO_LAYER, Phase
from holdall.report.steps import PlanSteps

OUTSIDE = -1  # The offset of what is not in the arena.


class Kind(StrEnum):
    WEIGHTS = "weights"
    STATE = "optimizer state"
    ACTIVATIONS = "activations"
    GRADIENTS = "gradients"
    SCRATCH = "scratch"


class Holding(NamedTuple):
    """Bytes that hold one kind of thing during the steps `[lower, upper)`."""

    name: str
    kind: Kind
    layer: str
    type: str
    fate: str
    lower: int
    upper: int
    size: int
    offset: int


class Contents:
    """Everything that a plan holds in memory, as `holdings`."""

    def __init__(self, steps: PlanSteps) -> None:
        self._steps, self._sized, self._slots = steps, steps.sized, steps.lowered.slots
        self._sizes = steps.bound.sizes.tolist()
        self._kinds: dict[Slot, Kind] = {}
        self._layers: dict[Slot, str] = {}
        self._classify()
        self._writes = self._sized.outline.writes(steps.lowered)
        in_order = sorted(chain.from_iterable(self._writes.values()), key=lambda write: write.position)
        self._last_made = {slot: position for position, slot in in_order}
        self.holdings = [*self._outside(), *self._inside()]
        self.peak_position = int(steps.held_bytes().argmax()) if steps.calls else 0

    def at_peak(self) -> list[Holding]:
        return [each for each in self.holdings if each.lower <= self.peak_position < each.upper]

    def peak_by_kind(self) -> Counter[Kind]:
        sizes = Counter[Kind]()
        for each in self.at_peak():
            sizes[each.kind] += each.size
        return sizes

    def plain_by_kind(self) -> Counter[Kind]:
        """The bytes of each kind in the plain plan, where all values are alive at once."""
        sizes = Counter({Kind.SCRATCH: int(self._steps.bound.scratch.max(initial=0))})
        for slot, kind in self._kinds.items():
            if slot.home != Home.FEED and not slot.replaces:
                sizes[kind] += self._whole_bytes(slot)
        return sizes

    def _whole_bytes(self, slot: Slot) -> int:
        return pinned_bytes(Storage(slot.name, slot.index, self._sizes[slot.index], slot.home))

    def _classify(self) -> None:
        """Gives each slot a kind and a layer, by the first call that touches it."""
        layers, phases, weights = self._steps.attribution
        for call, layer, phase in zip(self._steps.lowered.calls, layers, phases, strict=True):
            for slot in (slot for slot in call.slots if slot not in self._kinds):
                if slot.home >= Home.HELD:
                    kind = Kind.WEIGHTS if (slot.replaces or slot) in weights else Kind.STATE
                else:
                    kind = Kind.GRADIENTS if phase in (Phase.BACKWARD, Phase.UPDATE) else Kind.ACTIVATIONS
                self._kinds[slot], self._layers[slot] = kind, layer

    def _holding(self, slot: Slot, fate: str, lower: int, upper: int, size: int, offset: int) -> Holding:
        shape = show_shape(tuple(map(self._steps.bound.number, slot.type.shape)))
        kind, layer = self._kinds.get(slot, Kind.WEIGHTS), self._layers.get(slot, NO_LAYER)
        return Holding(slot.name, kind, layer, f"{slot.type.dtype}{shape}", fate, lower, upper, size, offset)

    def _outside(self) -> Iterator[Holding]:
        fates = {Home.OUTPUT: "handed to the caller", Home.FILE: "mapped from the model file for the whole run"}
        for slot, in_file in self._sized.encoded.externals:
            if not in_file and slot.home != Home.FEED:
                fate = fates.get(slot.home, "in memory for the whole run")
                yield self._holding(slot, fate, 0, len(self._steps.calls), self._whole_bytes(slot), OUTSIDE)
        if size := self._sized.on_demand_bytes:
            name, fate = "the experts last used", "mapped from the model file when chosen, and kept while there is room"
            yield Holding(name, Kind.WEIGHTS, NO_LAYER, "", fate, 0, len(self._steps.calls), size, OUTSIDE)

    def _inside(self) -> Iterator[Holding]:
        sized = self._sized
        places = zip(sized.arena_rows.tolist(), sized.lifetimes.T.tolist(), sized.rows[sized.arena_rows], strict=True)
        for buffer, (lower, upper), row in places:
            _, offset, size = row.tolist()
            if size and sized.outline.slots[buffer] == SCRATCH:
                call = self._steps.calls[lower]
                fate = f"working space of one {call.op} call"
                yield Holding(f"scratch of {call.name}", Kind.SCRATCH, call.layer, "", fate, lower, upper, size, offset)
            elif size:
                yield from self._holdings_of(buffer, lower, upper, size, offset)

    def _holdings_of(self, buffer: int, lower: int, upper: int, size: int, offset: int) -> Iterator[Holding]:
        """Yields a holding for each kind of value that is written to the buffer in place."""
        slot, writes = self._slots[self._sized.outline.slots[buffer]], self._writes.get(buffer, [])
        origin = self._origin(buffer, slot, lower)
        pieces = "" if aligned(size) == aligned(self._sizes[slot.index]) else "a piece at a time: "
        for position, written in writes:
            if self._kinds[written] != self._kinds.get(slot) and position > lower:
                fate = f"{pieces}{origin}, then overwritten in place by {written.name}"
                yield self._holding(slot, fate, lower, position, size, offset)
                slot, lower, origin = written, position, "computed in place"
        last = writes[-1].slot if writes else slot
        if self._sized.outline.stored[buffer]:
            end = "written to the spill file"
        else:
            end = "dropped, to be recomputed" if self._last_made.get(last, 0) >= upper else "freed"
        yield self._holding(slot, f"{pieces}{origin}, then {end}", lower, upper, size, offset)

    def _origin(self, buffer: int, slot: Slot, lower: int) -> str:
        if self._sized.outline.loaded[buffer]:
            return "read from the model file" if slot.home == Home.FILE else "read from the spill file"
        position = next((write.position for write in self._writes.get(buffer, [])), lower)
        return "recomputed" if self._sized.outline.recomputed[position] else "computed"
