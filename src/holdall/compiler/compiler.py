"""The two phases of compiling: once for a graph, and once for each set of sizes."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.base.errors import BudgetError
from holdall.base.units import format_size
from holdall.compiler.binding import Bound, Templates
from holdall.compiler.encoding import Encoded, External, Words
from holdall.compiler.lowering import Lowered, lower
from holdall.compiler.outline import Outline
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ir.weights import Weights
from holdall.plan.costs import CACHED_DISK, DIRECT_DISK
from holdall.plan.pack import QUICK_EFFORT, pack, pack_in_pools
from holdall.plan.problem import Home, Storage, aligned
from holdall.plan.residency import pinned_bytes
from holdall.plan.schedule import Place, columns
from holdall.plan.scheduler import Found
from holdall.plan.unbudgeted import unbudgeted
from holdall.rewrite.config import RewriterConfig
from holdall.runtime.options import Budget
from holdall.runtime.summary import Plan, PlannedBuffer, Source
from holdall.runtime.uses import NOTABLE_SHARE

CACHED_PLANS = 16
# The direct path's one chunk of memory, with its margins.
DIRECT_IO_BYTES = _native.DISK_CHUNK_BYTES + 3 * _native.DISK_BLOCK_BYTES


class Settings(NamedTuple):
    workers: int
    spill: bool
    optimize: bool
    direct_io: bool
    rewriter: RewriterConfig | None
    apart: frozenset[str]
    pools_by_type: bool
    gaps: bool
    growing: bool = False  # A plan is to serve smaller sizes too.


class Executable(NamedTuple):
    """A verified program, and the slots that must be given a place to run it."""

    program: _native.Program
    externals: list[External]
    output_shapes: dict[str, tuple[int, ...]]
    lowered: Lowered
    plan: Plan
    temporary_spill_bytes: int


class Sized(NamedTuple):
    """A schedule with its sizes and offsets. `fixed_bytes` are held outside the arena."""

    encoded: Encoded
    names: list[str]
    arena_rows: Array
    lifetimes: Array
    rows: Array
    arena_bytes: int
    max_live_bytes: int
    fixed_bytes: int
    spill_bytes: int
    read_bytes: int
    written_bytes: int
    outline: Outline
    has_gaps: bool = False

    @property
    def peak_bytes(self) -> int:
        return self.fixed_bytes + self.arena_bytes

    def laid_out(self, bound: Bound) -> Bound:
        return (self.has_gaps and bound.with_gaps) or bound

    def words(self, bound: Bound) -> Words:
        return self.encoded.words(self.laid_out(bound), self.rows, self.arena_bytes, self.spill_bytes)

    def tenants(self) -> list[list[str]]:
        """For each of `buffers`, the values that are written to it, in order."""
        return [self.encoded.tenants.get(row, []) for row in self.arena_rows.tolist() if self.rows[row, 2]]

    def buffers(self) -> list[PlannedBuffer]:
        numbers = np.column_stack([self.lifetimes.T, self.rows[self.arena_rows][:, [2, 1]]]).tolist()
        return [PlannedBuffer(name, *row) for name, row in zip(self.names, numbers, strict=True) if row[2]]


def _sized(found: Found, lowered: Lowered, extra_bytes: int = 0) -> Sized:
    schedule, residency = found
    arena, encoded = schedule.at(Place.ARENA), Encoded(schedule, lowered)
    return Sized(
        encoded,
        [buffer.owner.name if isinstance(buffer.owner, Storage) else "scratch" for buffer in arena],
        np.array([buffer.index for buffer in arena], np.int64),
        columns(arena)[:2],
        encoded.rows,
        schedule.arena_bytes,
        schedule.max_live_bytes,
        residency.fixed_bytes + extra_bytes,
        schedule.spill_bytes,
        residency.read_bytes,
        residency.written_bytes,
        Outline(schedule, residency.seconds),
    )


class Compiler:
    """Of a graph that the passes have run on."""

    def __init__(self, graph: Graph, weights: Weights, settings: Settings, changing: Collection[str] = ()) -> None:
        self.settings, swaps = settings, settings.spill and settings.optimize
        self.lowered = lower(graph, weights, swaps, changing)
        self.inputs = self.lowered.inputs
        self.lowered.set_apart(settings.apart)
        self._templates = Templates(self.lowered)
        self._disk = DIRECT_DISK if settings.direct_io else CACHED_DISK
        slots = self.lowered.slots
        self._homes = np.array([-1 if slot.replaces else slot.home.value for slot in slots], np.int64)
        self._is_original = np.array([not call.is_recomputed for call in self.lowered.calls], bool)

        # Order and aliasing are chosen at typical sizes. They are right for any.
        found = unbudgeted(self.bind({}).tasks(), self._disk, settings.optimize)
        self._free = _sized(found, self.lowered)
        owners = [buffer.owner for buffer in found.schedule.buffers]
        self._size_index = np.array(
            [x.value if isinstance(x, Storage) else len(slots) + x.call for x in owners], np.int64
        )
        self._pinned_weight_bytes = sum(pinned_bytes(each) for each in found.residency.pinned if each.home >= Home.HELD)
        self._smallest: tuple[Mapping[str, int], Sized] | None = None

    def with_settings(self, settings: Settings) -> Compiler:
        """One that may be used by another thread. It shares this one's first phase, which `settings` do not change."""
        other = copy.copy(self)
        other.settings, other._smallest = settings, None
        return other

    def accepts(self, bindings: Mapping[str, int]) -> bool:
        return all(bindings.values()) and all(each.holds(bindings) for each in self.lowered.assumptions)

    def bind(self, bindings: Mapping[str, int]) -> Bound:
        return Bound(self._templates, bindings, self.settings.workers, self.settings.growing)

    def _bytes_at(self, bound: Bound, *homes: Home) -> int:
        # Given an enum, NumPy runs Python code to probe it, and swallows a Ctrl-C that lands there.
        return int(sum(bound.sizes[self._homes == home.value].sum() for home in homes))

    def _unbudgeted(self, bound: Bound, effort: int) -> Sized:
        if self._free.spill_bytes:  # The graph swaps, and when its transfers run depends on the sizes.
            found = unbudgeted(bound.tasks(), self._disk, optimize=True, effort=effort)
            return _sized(found, self.lowered, DIRECT_IO_BYTES * self.settings.direct_io)
        free, rows = self._free, self._free.rows.copy()
        rows[:, 2] = np.concatenate([bound.sizes, bound.scratch])[self._size_index]
        sizes = _aligned(rows[free.arena_rows, 2])
        packing = pack(free.lifetimes[0], free.lifetimes[1], sizes, effort=effort)
        offsets, arena_bytes = packing.offsets, packing.arena_bytes
        if self.settings.pools_by_type or not self.settings.optimize:
            offsets, arena_bytes = pack_in_pools(free.lifetimes[0], free.lifetimes[1], sizes, self._pools())
        rows[free.arena_rows, 1] = offsets
        fixed_bytes = self._pinned_weight_bytes + self._bytes_at(bound, Home.OUTPUT)
        return free._replace(
            rows=rows, arena_bytes=arena_bytes, max_live_bytes=packing.max_live_bytes, fixed_bytes=fixed_bytes
        )

    def _pools(self) -> list[Hashable]:
        """For each buffer of the arena, a key that those which may share its memory have too. Scratch has None."""
        keys = {slot.index: slot.type if self.settings.optimize else slot for slot in self.lowered.slots}
        return [*map(keys.get, self._size_index[self._free.arena_rows].tolist())]

    def _plain_bytes(self, bound: Bound) -> int:
        arena_bytes = _aligned(bound.sizes[self._homes == Home.TEMPORARY.value]).sum() + bound.scratch.max(initial=0)
        return self._pinned_weight_bytes + self._bytes_at(bound, Home.OUTPUT) + int(arena_bytes)

    def _with_gaps(self, bound: Bound, budget: Budget) -> Sized | None:
        """The unbudgeted plan with gaps, if it fits the budget and is still no larger than the plain plan."""
        if budget == "min" or not self.settings.gaps or bound.with_gaps is None:
            return None
        sized = self._unbudgeted(bound.with_gaps, effort=0)._replace(has_gaps=True)
        fits = budget is None or sized.peak_bytes <= budget
        return sized if fits and sized.peak_bytes <= self._plain_bytes(bound) else None

    def sized(self, bound: Bound, budget: Budget) -> Sized:
        """The fastest plan within the budget, or else that of `min`."""
        if roomy := self._with_gaps(bound, budget):
            return roomy
        free = self._unbudgeted(bound, effort=0)
        if budget is None or (budget != "min" and free.peak_bytes <= budget) or not self.settings.optimize:
            return free
        if budget != "min" and free.fixed_bytes + free.max_live_bytes <= budget:
            free = self._unbudgeted(bound, QUICK_EFFORT)
            if free.peak_bytes <= budget:
                return free
        from holdall.compiler.search import Search

        extra = DIRECT_IO_BYTES * self.settings.direct_io
        search = Search(bound.tasks(), bound.geometry, self._disk, self.settings.spill)
        if budget != "min" and (found := search.fastest(budget - extra)):
            return _sized(found, self.lowered, extra)
        if self._smallest is None or self._smallest[0] != bound.bindings:
            self._smallest = bound.bindings, _sized(search.smallest(), self.lowered, extra)
        return min(free, self._smallest[1], key=lambda each: each.peak_bytes)

    def executable(self, bindings: Mapping[str, int], budget: Budget) -> Executable:
        started = time.perf_counter()
        bound = self.bind(bindings)
        sized = self.sized(bound, budget)
        if isinstance(budget, int) and sized.peak_bytes > budget:
            raise self._refusal(budget, sized)
        program = _native.Program(*sized.words(bound))
        externals = sized.encoded.externals
        mapped = [slot for slot, in_file in externals if slot.home == Home.FILE and not in_file]
        spilled = [slot for slot, in_file in externals if slot.home == Home.STATE and in_file]
        recomputed_flops = int(bound.flops[sized.encoded.recomputed].sum())
        plan = Plan(
            peak_bytes=sized.peak_bytes,
            arena_bytes=sized.arena_bytes,
            max_live_bytes=sized.max_live_bytes,
            plain_bytes=self._plain_bytes(bound),
            weight_bytes=self._bytes_at(bound, Home.HELD, Home.FILE, Home.STATE),
            shared_bytes=sum(bound.number(slot.nbytes) for slot in mapped),
            spill_bytes=sized.spill_bytes
            + sum(aligned(bound.number(x.nbytes), _native.DISK_BLOCK_BYTES) for x in spilled),
            flops=int(bound.flops[self._is_original].sum()) + recomputed_flops,
            recomputed_flops=recomputed_flops,
            read_bytes=sized.read_bytes,
            written_bytes=sized.written_bytes,
            plan_seconds=time.perf_counter() - started,
            _list_buffers=sized.buffers,
            _source=Source(self, bindings, budget, sized),
        )
        shapes = {name: tuple(map(bound.number, each.shape)) for name, each in self.lowered.outputs.items()}
        return Executable(program, externals, shapes, self.lowered, plan, sized.spill_bytes)

    def _refusal(self, budget: int, least: Sized) -> BudgetError:
        minimum, workers = least.peak_bytes, self.settings.workers
        scratch_bytes = max((each.size for each in least.buffers() if each.name == "scratch"), default=0)
        thread_bytes = scratch_bytes - scratch_bytes // workers
        ways = ["raise the budget to that", "use smaller inputs"]
        ways += [f"use fewer than {workers} threads"] * (thread_bytes >= NOTABLE_SHARE * minimum)
        ways += ["allow spilling"] * (not self.settings.spill)
        ways += ["leave out optimize=False"] * (not self.settings.optimize)
        error = BudgetError(
            f"the budget is {format_size(budget)}, and no plan was found that fits; that of budget='min' takes "
            f"{format_size(minimum)} ({minimum} bytes); {', or '.join(ways)}",
            minimum,
        )
        error._thread_bytes = thread_bytes
        return error


def _aligned(sizes: Array) -> Array:
    return np.asarray(sizes + -sizes % _native.ALIGNMENT)
