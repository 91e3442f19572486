"""A graph with its weights, planned for each set of shapes and run inside one budget."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from holdall import _native
from holdall.base.errors import BudgetError, InputError
from holdall.base.recent import Recent
from holdall.base.units import MIB, Budget
from holdall.compiler.compiler import CACHED_PLANS, Compiler, Executable, NewCompiler, Settings
from holdall.compiler.summary import PlanSummary
from holdall.ir.graph import Graph
from holdall.ir.types import Array, ValueType, show_shapes
from holdall.ir.weights import Weights
from holdall.ops.faults import fault_error
from holdall.ops.products import Bilinear
from holdall.ops.views import Transpose
from holdall.plan.problem import Home
from holdall.rewrite.passes import optimized
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes, bindings_of, checked_shapes, converted
from holdall.runtime.options import Options
from holdall.runtime.sharing import Share
from holdall.runtime.spill import default_folder, new_disk, wants_direct_io
from holdall.runtime.state import Place, State
from holdall.system.forks import ForkAware
from holdall.system.threads import new_team

if TYPE_CHECKING:
    from holdall.runtime.profiler import Profiler
    from holdall.runtime.staging import Room, Staged, StagedRuns

MAPPED_OUTPUT_BYTES = 256 << 10
FEW_PLANS = 4  # A training step, an evaluation, and a last batch for each.
# What planning leaves in the process. For each kernel call, a full cache takes 13 KiB and searches leave up to 20.
PLANNING_BYTES, PLANNING_BYTES_PER_CALL = 3 * MIB, 32 << 10
PLANNING_SHARE = 8  # It is given at most this part of the budget, or of what resident weights leave of that.


class Session(ForkAware):
    """Plans and runs one graph with its weights, inside a budget. Calls from several threads run one at a time.

    Once it has met more than a few sets of shapes, its plans leave some of the budget for the cache that holds them.

    Args:
        graph_for: Gives a graph for shapes that break `graph`'s assumptions.
        like: A session of the same graph and store, whose compiled form this one shares.
        arena: An arena to share with other sessions.
        new_compiler: Makes the compiler of the graph, or of each of its stages.
        direct_io: Bypasses the page cache, whatever the environment says.
    """

    def __init__(
        self,
        graph: Graph,
        store: Weights,
        options: Options,
        graph_for: Callable[[Shapes], Graph] | None = None,
        *,
        like: Session | None = None,
        arena: Arena | None = None,
        new_compiler: NewCompiler = Compiler,
        direct_io: bool = False,
    ) -> None:
        self._budget, direct_io = options.budget_bytes(), direct_io or wants_direct_io()
        self._settings = Settings(
            options.thread_count(), bool(options.spill), bool(options.optimize), direct_io, options.rewriter
        )
        self._new_compiler = new_compiler
        self.spill_folder = default_folder() if options.spill_dir is None else Path(os.path.abspath(options.spill_dir))
        self.disk_wait_seconds = 0.0  # Of the last run.
        self.last_plan: Callable[[], PlanSummary] | None = None  # What the last run in stages came to.
        self.reworded: Callable[[BudgetError], BudgetError] = lambda same: same  # For one in the middle of a run.
        self.profiler: Profiler | None = None
        self.counts_plans = True  # False where whoever sets the budget has measured them already.
        self._planning_bytes = 0
        self._graph_for, self._rebuildable = graph_for, graph if graph.rebuild else None
        self._emptied: tuple[tuple[str, ...], Compiler | Staged] | None = None
        self._team = new_team(self._settings.workers)
        disk = new_disk(self._settings.direct_io, self._budget if isinstance(self._budget, int) else 0)
        self._state: State | None = State(graph, store, self.spill_folder, disk, self._settings.direct_io)
        self._lock = self._state.lock
        first_phase = partial(self._compiled, graph, self._state.current)
        if like and like._settings._replace(workers=self._settings.workers) == self._settings:
            self._compiler: Compiler | Staged = like._compiler.with_settings(self._settings)
        elif (
            self._budget is None
            and self._settings.workers > 1
            and (mapped := self._state.mapped(_product_weights(graph)))
        ):
            # The other cores are idle meanwhile, and faults on these pages would be a fifth of the first run.
            self._compiler = _native.while_paging_in(mapped, first_phase)
        else:
            self._compiler = first_phase()
        self._executables: Recent[tuple[tuple[int, ...], ...], Executable | StagedRuns] = Recent(CACHED_PLANS)
        self._arena = arena or Arena()
        self._share: Share | None = None
        if options.is_auto:
            self._share = Share(self._state, self._arena, self.threads, self.spills, options.rewriter)
        super().__init__()

    def _compiled(self, graph: Graph, store: Weights) -> Compiler | Staged:
        if not graph.is_staged:
            graph = optimized(graph, self._settings.rewriter)
            return self._new_compiler(graph, store, self._settings, ())
        from holdall.runtime.staging import Staged

        return Staged(graph, store, self._settings, self._new_compiler)

    def after_fork_in_child(self) -> None:
        self._team = new_team(self._settings.workers)

    @property
    def weights(self) -> State:
        """Each weight as it stands when it is looked up. Later runs do not change what a lookup gave."""
        if self._state is None:
            raise InputError("this has been closed; compile the model again")
        return self._state

    @property
    def threads(self) -> int:
        return self._settings.workers

    @property
    def spills(self) -> bool:
        return self._settings.spill

    @property
    def is_staged(self) -> bool:
        return not isinstance(self._compiler, Compiler)

    @property
    def call_count(self) -> int:
        """The kernel calls that a plan orders, or 0 for a graph in stages."""
        return len(self._compiler.lowered.calls) if isinstance(self._compiler, Compiler) else 0

    @property
    def inputs(self) -> Mapping[str, ValueType]:
        return self._compiler.inputs

    @property
    def budget(self) -> Budget:
        return self._budget

    @budget.setter
    def budget(self, budget: Budget) -> None:
        self._stop_sharing()
        with self._lock:
            self._budget, self._planning_bytes = budget, 0
            self._executables.clear()

    def release_budget(self) -> Budget:
        """Gives up the arena, mapped weights and threads, so that another session can run in the budget returned."""
        with self._lock:
            self._arena.free()
            self.weights.release()
            self._team = new_team(self._settings.workers)
        if self._share:
            self._share.admit(partial(self._plans_inside, None))
        return self._budget

    def plan(self, shapes: Mapping[str, Any]) -> PlanSummary:
        checked = checked_shapes(shapes, self._compiler.inputs)
        with self._locked(checked):
            return self._executable(checked).plan

    def locked(self, feed: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Keeps other threads out, for a caller that changes the weights around a run on this feed."""
        if self._share is None:
            return self._lock
        return self._locked({name: array.shape for name, array in converted(feed, self._compiler.inputs).items()})

    def _locked(self, shapes: Shapes) -> contextlib.AbstractContextManager[None]:
        if self._share is None:
            return self._lock
        return self._share.locked(tuple(shapes.values()), partial(self._plans_inside, shapes))

    def _plans_inside(self, shapes: Shapes | None, budget: int) -> dict[Hashable, PlanSummary | None]:
        """Takes a new share of the process's memory, and plans these shapes. With none, it claims the whole share."""
        if budget != self._budget:
            self._budget, self._planning_bytes = budget, 0
            for key, each in list(self._executables.items()):
                if not isinstance(each, Executable) or each.plan.peak_bytes > budget:
                    del self._executables[key]
        if shapes is None:
            return {None: None}
        self._executable(shapes)
        return {key: each.plan if isinstance(each, Executable) else None for key, each in self._executables.items()}

    def _stop_sharing(self) -> None:
        if self._share:
            self._share.leave()
        self._share = None

    def output_shapes(self, shapes: Mapping[str, Any]) -> Shapes:
        """The outputs' shapes that are known before a run: all, or for a run in stages none."""
        executable = self._straight(shapes)
        return executable.output_shapes if executable else {}

    def reserve(self, shapes: Mapping[str, Any]) -> None:
        """Takes the disk space that runs at these shapes need, or raises SpillError. A stage takes its own."""
        if executable := self._straight(shapes):
            with self._lock:
                self.weights.reserve(executable.externals, executable.temporary_spill_bytes)

    def _straight(self, shapes: Mapping[str, Any]) -> Executable | None:
        checked = checked_shapes(shapes, self._compiler.inputs)
        with self._locked(checked):
            executable = self._executable(checked)
            return executable if isinstance(executable, Executable) else None

    def _executable(self, shapes: Shapes) -> Executable | StagedRuns:
        key = tuple(shapes.values())
        if key not in self._executables:
            compiler, bindings = self._compiler, bindings_of(shapes, self._compiler.inputs)
            if self._rebuildable and (empty := tuple(name for name, size in bindings.items() if size == 0)):
                compiler = self._for_empty(self._rebuildable, empty)
                bindings = bindings if compiler is self._compiler else {name: n for name, n in bindings.items() if n}
            if not compiler.accepts(bindings):
                if self._graph_for is None:
                    raise InputError(f"this graph was built for other sizes than {show_shapes(shapes)}")
                compiler, bindings = self._compiled(self._graph_for(shapes), self.weights.current), {}
            self._executables[key] = self._new_executable(compiler, bindings)
        return self._executables.use(key)

    def _new_executable(self, compiler: Compiler | Staged, bindings: Mapping[str, int]) -> Executable | StagedRuns:
        if isinstance(self._budget, int) and isinstance(compiler, Compiler) and self.counts_plans:
            if len(self._executables) >= FEW_PLANS and not self._planning_bytes:
                self._make_room(self._budget, len(compiler.lowered.calls))
            if self._planning_bytes:
                with contextlib.suppress(BudgetError):  # Nothing is refused for the sake of that room.
                    return compiler.executable(bindings, self._budget - self._planning_bytes)
        return compiler.executable(bindings, self._budget)

    def _make_room(self, budget: int, calls: int) -> None:
        """Sets bytes aside for planning, and forgets the plans that would take them."""
        plans = {key: each.plan for key, each in self._executables.items() if isinstance(each, Executable)}
        weight_bytes = max((plan.weight_bytes for plan in plans.values()), default=0)
        spare_bytes = budget - weight_bytes if budget >= weight_bytes else budget
        self._planning_bytes = min(PLANNING_BYTES + PLANNING_BYTES_PER_CALL * calls, spare_bytes // PLANNING_SHARE)
        for key, plan in plans.items():
            if plan.peak_bytes > budget - self._planning_bytes:
                del self._executables[key]

    def _for_empty(self, graph: Graph, names: tuple[str, ...]) -> Compiler | Staged:
        """Compiles with the named sizes at 0. The rest stay symbolic, so one import serves every prompt."""
        if self._emptied is None or self._emptied[0] != names:
            try:
                self._emptied = names, self._compiled(graph.rebuilt(dict.fromkeys(names, 0)), self.weights.current)
            except InputError:
                self._emptied = names, self._compiler
        return self._emptied[1]

    def run(self, feed: Mapping[str, Any], into: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Runs the graph and returns its outputs. Its updates are applied all together, or not at all.

        An output is written straight to its array in `into`, if that fits it and overlaps no other.
        """
        arrays = converted(feed, self._compiler.inputs)
        shapes = {name: array.shape for name, array in arrays.items()}
        with self._locked(shapes), self._arena.lock:
            state = self.weights
            state.intact()
            executable = self._executable(shapes)
            self.disk_wait_seconds = 0.0
            if not isinstance(executable, Executable):
                try:
                    outputs, self.last_plan = executable.run(arrays, into or {}, state.current, self._run_stage)
                except BudgetError as error:
                    raise self.reworded(error) from None
                return outputs
            spare_bytes = None
            if self._budget is not None:  # A larger arena is kept only within a peak that some plan has announced.
                plans = (each.plan for each in self._executables.values() if isinstance(each, Executable))
                spare_bytes = max(plan.peak_bytes for plan in plans) - executable.plan.peak_bytes
                if not state.is_arranged(executable.externals):
                    state.set_aside(executable.externals, spill=False)
            return self._launch(executable, arrays, into or {}, spare_bytes)

    def _run_stage(
        self, executable: Executable | None, feed: Mapping[str, Array], into: Mapping[str, Array], room: Room
    ) -> dict[str, Array]:
        if not room.keeps_weights:
            self.weights.set_aside(executable.externals if executable else (), spill=self._settings.spill)
        if executable is None:
            self._arena.take(0, room.spare_bytes)
            return {}
        return self._launch(executable, feed, into, room.spare_bytes)

    def _launch(
        self, executable: Executable, feed: Mapping[str, Array], into: Mapping[str, Array], spare_bytes: int | None
    ) -> dict[str, Array]:
        """Moves to a plan's arena and weights, never holding more than that plan or the one before, and runs it."""
        state, budgeted, needed = self.weights, self._budget is not None, executable.plan.arena_bytes
        state.reserve(executable.externals, executable.temporary_spill_bytes)
        state.detach_snapshots(spill=budgeted and self._settings.spill)
        state.windows.set_limit(executable.on_demand_bytes)
        arena = self._arena.take(needed, None if spare_bytes is None else needed + spare_bytes)
        arranged = state.arrange(executable.externals, resident=budgeted)
        outputs = _output_arrays(executable, into, feed, budgeted)
        own = arranged.places.copy()
        for index in arranged.open:
            slot = executable.externals[index].slot
            own[index] = (outputs if slot.home == Home.OUTPUT else feed)[slot.name]
        places = cast("list[Place]", [arena, state.temporaries(), *own])

        outcome = self.profiler.outcome_for(executable.plan, self.is_staged) if self.profiler else _native.Outcome()
        on_main_thread = threading.current_thread() is threading.main_thread()
        try:
            executable.program.run(places, self._team, state.disk, on_main_thread, outcome)
        finally:
            state.torn = outcome.committed and not outcome.finished
            self.disk_wait_seconds += outcome.wait_seconds
        state.require_unchanged_files()
        if outcome.fault:
            raise fault_error(executable.lowered.calls[outcome.call].name, *outcome.fault)
        if not outcome.finished:
            raise state.failure(*outcome.disk_error)
        return outputs

    def on_each_thread(self, callback: Callable[[int], object]) -> None:
        """Calls `callback` on each thread of a run, with that thread's number. The caller's is 0."""
        with self._lock:
            self._team.on_each_thread(callback)

    def free_arena(self) -> None:
        """Releases the arena; the next run allocates it again."""
        self._arena.free()

    def close(self) -> None:
        """Frees the arena and the spill file. Weights that were looked up stay readable."""
        self._stop_sharing()
        with self._lock:
            if self._state is not None:
                self._state.release()
            self._state, self._team = None, new_team(1)
            self._arena.free()
            self._executables.clear()


def _product_weights(graph: Graph) -> list[str]:
    """The weights that a product reads whole, in the order of their use. Of a table, a run may read only a row."""
    rights = (node.inputs[1] for node in graph.nodes if isinstance(node.primitive, Bilinear))
    values = (x.node.inputs[0] if x.node and isinstance(x.node.primitive, Transpose) else x for x in rights)
    return [x.name for x in values if x.node is None and x.name in graph.parameters]


def _output_arrays(
    executable: Executable, offered: Mapping[str, Array], feed: Mapping[str, Array], budgeted: bool
) -> dict[str, Array]:
    outputs: dict[str, Array] = {}
    for name, shape in executable.output_shapes.items():
        dtype, array = executable.lowered.outputs[name].dtype, offered.get(name)
        if (
            array is None
            or (array.dtype, array.shape) != (dtype, shape)
            or not array.flags.carray
            or any(np.may_share_memory(array, other) for other in (*feed.values(), *outputs.values()))
        ):
            # The heap would keep a freed output's pages, beside a budget that is then spent on something else.
            nbytes = math.prod(shape) * dtype.itemsize
            is_mapped = budgeted and nbytes >= MAPPED_OUTPUT_BYTES
            array = _native.allocate(nbytes).view(dtype).reshape(shape) if is_mapped else np.empty(shape, dtype)
        outputs[name] = array
    return outputs
