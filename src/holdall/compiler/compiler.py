"""The two phases of compiling: once for a graph, and once for each set of sizes."""

from __future__ import annotations

import copy
import mmap
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from holdall import _native
from holdall.base.errors import BudgetError
from holdall.base.units import Budget, format_size
from holdall.base.uses import NOTABLE_SHARE
from holdall.compiler.binding import Bound, Templates
from holdall.compiler.encoding import External
from holdall.compiler.lowered import Lowered, Slot
from holdall.compiler.lowering import lower
from holdall.compiler.sized import SizedSchedule, sized_schedule
from holdall.compiler.summary import Origin, PlanSummary
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ir.weights import Weights
from holdall.plan.costs import CACHED_DISK, DIRECT_DISK
from holdall.plan.pack import QUICK_EFFORT, pack, pack_in_pools
from holdall.plan.problem import Home, Storage, aligned
from holdall.plan.residency import pinned_bytes
from holdall.plan.unbudgeted import unbudgeted
from holdall.rewrite.config import RewriterConfig

CACHED_PLANS = 16
# The direct path's one chunk of memory, with its margins.
DIRECT_IO_BYTES = _native.DISK_CHUNK_BYTES + 3 * _native.DISK_BLOCK_BYTES


class Settings(NamedTuple):
    """The options that decide what is compiled, but for the budget."""

    workers: int
    spill: bool
    optimize: bool
    direct_io: bool
    rewriter: RewriterConfig | None
    growing: bool = False  # A plan is to serve smaller sizes too.


class Executable(NamedTuple):
    """A verified program, and the slots that must be given a place to run it."""

    program: _native.Program
    externals: list[External]
    output_shapes: dict[str, tuple[int, ...]]
    lowered: Lowered
    plan: PlanSummary
    temporary_spill_bytes: int
    on_demand_bytes: int


class Compiler:
    """Compiles an optimized graph into a verified program for each set of input shapes."""

    def __init__(self, graph: Graph, weights: Weights, settings: Settings, changing: Collection[str] = ()) -> None:
        self.settings, swaps = settings, settings.spill and settings.optimize
        self.lowered = lower(graph, weights, swaps, changing)
        self.inputs = self.lowered.inputs
        self._prepare(self.lowered)
        self._templates = Templates(self.lowered)
        self._disk = DIRECT_DISK if settings.direct_io else CACHED_DISK
        slots = self.lowered.slots
        self._homes = np.array([-1 if slot.replaces else slot.home.value for slot in slots], np.int64)
        self._is_original = np.array([not call.is_recomputed for call in self.lowered.calls], bool)

        # Order and aliasing are chosen at typical sizes. They are right for any.
        solution = unbudgeted(self.bind({}).tasks(), self._disk, settings.optimize)
        self._free = sized_schedule(solution, self.lowered)
        owners = [buffer.owner for buffer in solution.schedule.buffers]
        self._size_index = np.array(
            [x.value if isinstance(x, Storage) else len(slots) + x.call for x in owners], np.int64
        )
        pinned = [each for each in solution.residency.pinned if each.home >= Home.HELD]
        self._symbolic_weights = [each for each in pinned if not isinstance(slots[each.value].nbytes, int)]
        self._fixed_weight_bytes = sum(map(pinned_bytes, {*pinned}.difference(self._symbolic_weights)))
        self._smallest: tuple[Mapping[str, int], SizedSchedule] | None = None

    def with_settings(self, settings: Settings) -> Compiler:
        """A copy for another thread. It shares this one's first phase, which `settings` must not change."""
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

    def _held_bytes(self, bound: Bound) -> int:
        """What the outputs and all weights take. A key-value cache is a weight whose size is bound too."""
        sized = (replace(each, size=int(bound.sizes[each.value])) for each in self._symbolic_weights)
        return self._fixed_weight_bytes + sum(map(pinned_bytes, sized)) + self._bytes_at(bound, Home.OUTPUT)

    def _unbudgeted(self, bound: Bound, effort: int) -> SizedSchedule:
        if self._free.spill_bytes:  # The graph swaps, and when its transfers run depends on the sizes.
            solution = unbudgeted(bound.tasks(), self._disk, optimize=True, effort=effort)
            return sized_schedule(solution, self.lowered, DIRECT_IO_BYTES * self.settings.direct_io)
        free, rows = self._free, self._free.rows.copy()
        rows[:, 2] = np.concatenate([bound.sizes, bound.scratch])[self._size_index]
        sizes = _aligned(rows[free.arena_rows, 2])
        packing = pack(free.lifetimes[0], free.lifetimes[1], sizes, effort=effort)
        offsets, arena_bytes = packing.offsets, packing.arena_bytes
        if (pools := self._pools()) is not None:
            keys = [*map(pools.get, self._size_index[free.arena_rows].tolist())]  # All scratch has the key None.
            offsets, arena_bytes = pack_in_pools(free.lifetimes[0], free.lifetimes[1], sizes, keys)
        rows[free.arena_rows, 1] = offsets
        fixed_bytes = self._held_bytes(bound)
        return free._replace(
            rows=rows, arena_bytes=arena_bytes, max_live_bytes=packing.max_live_bytes, fixed_bytes=fixed_bytes
        )

    def _prepare(self, lowered: Lowered) -> None:
        """Lets a subclass edit the lowered graph before anything is planned."""

    def _pools(self) -> dict[int, Hashable] | None:
        """A key for each slot's index, where only slots with equal keys may share memory. None if any may."""
        return None if self.settings.optimize else {slot.index: slot for slot in self.lowered.slots}

    def _plain_bytes(self, bound: Bound) -> int:
        arena_bytes = _aligned(bound.sizes[self._homes == Home.TEMPORARY.value]).sum() + bound.scratch.max(initial=0)
        on_demand_bytes = sum(bound.number(slot.nbytes) for slot in self.lowered.slots if slot.is_on_demand)
        return self._held_bytes(bound) + on_demand_bytes + int(arena_bytes)

    def sized(self, bound: Bound, budget: Budget) -> SizedSchedule:
        """The fastest plan within the budget, or else that of `min`.

        Experts that are read on demand need room for one, and get all that the plan leaves.
        """
        windows = [(bound.number(x.type.shape[0]), _window_bytes(x)) for x in self.lowered.slots if x.bands]
        least, most = max((each for _, each in windows), default=0), sum(count * each for count, each in windows)
        if isinstance(budget, int):
            plan = self._scheduled(bound, max(budget - least, 0))
            room = min(max(budget - plan.peak_bytes, least), most)
        else:
            plan, room = self._scheduled(bound, budget), least if budget == "min" else most
        return plan._replace(fixed_bytes=plan.fixed_bytes + room, on_demand_bytes=room)

    def _scheduled(self, bound: Bound, budget: Budget) -> SizedSchedule:
        free = self._unbudgeted(bound, effort=0)
        if budget is None or (budget != "min" and free.peak_bytes <= budget) or not self.settings.optimize:
            return free
        if budget != "min" and free.fixed_bytes + free.max_live_bytes <= budget:
            free = self._unbudgeted(bound, QUICK_EFFORT)
            if free.peak_bytes <= budget:
                return free
        from holdall.plan.search import Search

        extra = DIRECT_IO_BYTES * self.settings.direct_io
        search = Search(bound.tasks(), bound.geometry, self._disk, self.settings.spill)
        if budget != "min" and (solution := search.fastest(budget - extra)):
            return sized_schedule(solution, self.lowered, extra)
        if self._smallest is None or self._smallest[0] != bound.bindings:
            self._smallest = bound.bindings, sized_schedule(search.smallest(), self.lowered, extra)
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
        recomputed_flops = sized.recomputed_flops(bound)
        plan = PlanSummary(
            peak_bytes=sized.peak_bytes,
            arena_bytes=sized.arena_bytes,
            max_live_bytes=sized.max_live_bytes,
            plain_bytes=self._plain_bytes(bound),
            weight_bytes=self._bytes_at(bound, Home.HELD, Home.FILE, Home.STATE),
            shared_bytes=sum(bound.number(slot.nbytes) for slot in mapped) + sized.on_demand_bytes,
            spill_bytes=sized.spill_bytes
            + sum(aligned(bound.number(x.nbytes), _native.DISK_BLOCK_BYTES) for x in spilled),
            flops=int(bound.flops[self._is_original].sum()) + recomputed_flops,
            recomputed_flops=recomputed_flops,
            read_bytes=sized.read_bytes,
            written_bytes=sized.written_bytes,
            plan_seconds=time.perf_counter() - started,
            origin=Origin(self, bindings, budget, sized),
        )
        shapes = {name: tuple(map(bound.number, each.shape)) for name, each in self.lowered.outputs.items()}
        return Executable(program, externals, shapes, self.lowered, plan, sized.spill_bytes, sized.on_demand_bytes)

    def _refusal(self, budget: int, least: SizedSchedule) -> BudgetError:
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


# Takes the arguments of `Compiler`. Another front end can give a session a subclass in this way.
NewCompiler: TypeAlias = Callable[[Graph, Weights, Settings, Collection[str]], Compiler]


def _window_bytes(stack: Slot) -> int:
    """The most that mapping one expert takes. Each band may start and end anywhere in a page."""
    return sum(each.nbytes + 2 * mmap.PAGESIZE for each in stack.bands)


def _aligned(sizes: Array) -> Array:
    return np.asarray(sizes + -sizes % _native.ALIGNMENT)
