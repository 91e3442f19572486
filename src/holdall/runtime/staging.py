"""Runs a graph in stages. Each is planned when it is reached, in what the carried values leave of the budget."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from holdall.base.errors import BudgetError, InputError
from holdall.base.recent import Recent
from holdall.base.units import Budget, format_size
from holdall.compiler.compiler import CACHED_PLANS, Compiler, Executable, NewCompiler, Settings
from holdall.compiler.summary import PlanSummary
from holdall.control.branches import Cond
from holdall.control.loops import Loop
from holdall.control.stages import Course, Stage
from holdall.control.walk import Sizes, Walk
from holdall.ir.encodings import stored_form
from holdall.ir.graph import Graph
from holdall.ir.sizes import evaluate, is_measured, typical
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import FileWeight, Weights
from holdall.ops.builder import GraphBuilder
from holdall.ops.storage import numbers
from holdall.ops.substitution import bound, replayed
from holdall.ops.tensor import Tensor
from holdall.plan.problem import Home, aligned
from holdall.rewrite.passes import optimized

_ADDED_UP = ("flops", "recomputed_flops", "read_bytes", "written_bytes")
_LARGEST = ("arena_bytes", "max_live_bytes", "spill_bytes")


class Room(NamedTuple):
    """Whether weights that a stage does not read may stay in memory, and by how much the arena may be too large."""

    keeps_weights: bool
    spare_bytes: int | None


# Runs a stage on arrays by input name, writing to those offered for its outputs. With no stage, it only makes room.
Launch: TypeAlias = Callable[[Executable | None, Mapping[str, Array], Mapping[str, Array], Room], dict[str, Array]]


class _CompiledStage:
    """One stage, for one choice of which of its inputs are weights."""

    def __init__(self, staged: Staged, stage: Stage, weights: Sequence[str | None]) -> None:
        self._staged, self._stage, self._weights = staged, stage, weights
        self._compiler = self._compile({})
        self._plans: Recent[tuple[object, ...], Executable] = Recent(CACHED_PLANS)
        slots = (slot for call in self._compiler.lowered.calls for slot in call.slots)
        self.idle = staged.idle_bytes({slot.name for slot in slots if slot.home >= Home.HELD})

    def _compile(self, sizes: Sizes) -> Compiler:
        return self._staged.compiler(_straight(self._stage, self._weights, sizes))

    def executable(self, sizes: Sizes, room: Budget) -> Executable:
        key = isinstance(room, int) or room, *sizes.items()
        plan = self._plans.get(key)
        if plan is None or (isinstance(room, int) and not _suits(plan.plan, room)):
            compiler, bindings = self._compiler, dict(sizes)
            if not all(each.holds(sizes) for each in compiler.lowered.assumptions):
                compiler = self._compile(sizes)
            roomy = None
            if plan and isinstance(room, int) and plan.plan.peak_bytes > room:
                with contextlib.suppress(
                    BudgetError
                ):  # What a loop stacks would else bring a search at each iteration.
                    roomy = compiler.executable(bindings, room * 3 // 4)
            self._plans[key] = roomy or compiler.executable(bindings, room)
        return self._plans.use(key)


def _suits(plan: PlanSummary, room: int) -> bool:
    """Whether a plan fits the room, and was not made for so much less that another could be faster."""
    made_for = plan.origin.budget
    is_cramped = isinstance(made_for, int) and room > 2 * made_for
    return plan.peak_bytes <= room and not is_cramped


def _straight(stage: Stage, weights: Sequence[str | None], sizes: Sizes) -> Graph:
    builder = GraphBuilder()
    sources: dict[tuple[str | None, str], Tensor] = {}
    operands = []
    for (key, value), weight in zip(stage.graph.inputs.items(), weights, strict=True):
        if (source := (weight, "" if weight else key)) not in sources:
            declared = bound(value.type, sizes)
            sources[source] = builder.parameter(weight, declared, False) if weight else builder.input(key, declared)
        operands.append(sources[source])
    with builder.active():
        outputs = replayed(stage.graph, operands, sizes)
    builder.updates = {name: outputs.pop(key) for name, key in stage.updates.items()}
    return builder.finish(outputs)


class Staged:
    """Compiles a graph that has branches or loops, one stage at a time. It stands in for a `Compiler`."""

    def __init__(self, graph: Graph, weights: Weights, settings: Settings, new_compiler: NewCompiler) -> None:
        self._new_compiler = new_compiler
        self.graph, self.course, self.settings = graph, Course(graph), settings
        self.weights = {name: weights[name] for name in graph.parameters}
        self.inputs = {name: value.type for name, value in graph.inputs.items()}
        self._assumptions = [x for x in graph.assumptions if not is_measured(x.difference)]
        self._compiled: weakref.WeakKeyDictionary[Stage, dict[object, _CompiledStage]] = weakref.WeakKeyDictionary()

    def with_settings(self, settings: Settings) -> Staged:
        return Staged(self.graph, self.weights, settings, self._new_compiler)

    def accepts(self, bindings: Mapping[str, int]) -> bool:
        return all(bindings.values()) and all(each.holds(bindings) for each in self._assumptions)

    def executable(self, bindings: Mapping[str, int], budget: Budget) -> StagedRuns:
        return StagedRuns(self, dict(bindings), budget)

    def compiler(self, graph: Graph) -> Compiler:
        graph = optimized(graph, self.settings.rewriter)
        return self._new_compiler(graph, self.weights, self.settings, self.graph.updates.keys())

    def compiled(self, stage: Stage, weights: tuple[str | None, ...]) -> _CompiledStage:
        forms = self._compiled.setdefault(stage, {})
        if weights not in forms:  # Nothing in it may keep its key, or this object, alive.
            forms[weights] = _CompiledStage(weakref.proxy(self), weakref.proxy(stage), weights)
        return forms[weights]

    def idle_bytes(self, used: Collection[str] = ()) -> tuple[int, int]:
        """The bytes of the weights that are not `used`: those that must stay in memory, and those that can go."""
        totals = [0, 0]
        for name, weight in self.weights.items():
            if name in self.graph.updates and name not in used:
                totals[self.settings.spill] += aligned(weight.nbytes, mmap.PAGESIZE)
            elif name not in used:
                totals[isinstance(stored_form(weight), FileWeight)] += stored_form(weight).nbytes
        return totals[0], totals[1]


class StagedRuns:
    """The runs of a staged graph on inputs of one set of shapes."""

    def __init__(self, staged: Staged, sizes: Sizes, budget: Budget) -> None:
        self.staged, self.sizes, self.budget = staged, sizes, budget

    @cached_property
    def plan(self) -> PlanSummary:
        """A forecast up to the first measured size, with each branch and one iteration of each loop."""
        forecast = _Forecast(self)
        with contextlib.suppress(_SizesUnknown):
            forecast.outputs({name: _Item(bound(each, self.sizes)) for name, each in self.staged.inputs.items()})
        if forecast.minimum_bytes:
            raise self.refusal(forecast.minimum_bytes)
        return forecast.figures.plan()

    def run(
        self, feed: Mapping[str, Array], into: Mapping[str, Array], weights: Weights, launch: Launch
    ) -> tuple[dict[str, Array], Callable[[], PlanSummary]]:
        """Runs the stages. Returns the outputs, and a function that gives the figures of those that ran."""
        run = _Run(self, into, weights, launch)
        try:
            outputs = run.outputs({name: _Item(ValueType(x.dtype, x.shape), x) for name, x in feed.items()})
        except BudgetError as error:
            minimum = error.minimum_bytes
        else:
            return {name: run.numbers(item) for name, item in outputs.items()}, run.figures.plan
        with contextlib.suppress(InputError):
            minimum = max(minimum, StagedRuns(self.staged, self.sizes, "min").plan.peak_bytes)
        raise self.refusal(minimum)

    def refusal(self, minimum: int) -> BudgetError:
        assert isinstance(self.budget, int)
        return BudgetError(
            f"the budget is {format_size(self.budget)}, but a stage of this run takes {format_size(minimum)} "
            f"({minimum} bytes), and one whose sizes depend on data may take more; raise the budget, or use less input",
            minimum,
        )


class _Item:
    """An array, the name of a weight, or only a type. One that the run made counts in `live` while it lives."""

    __slots__ = ("__weakref__", "is_own", "source", "type")

    def __init__(self, value_type: ValueType, source: Array | str | None = None, live: _LiveItems | None = None):
        self.type, self.source, self.is_own = value_type, source, live is not None
        if live:
            live.add(self)


class _LiveItems:
    """The bytes of the items that live. No Python code runs when one goes, since a Ctrl-C there would be lost."""

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[_Item], int] = {}
        self._gone: list[weakref.ref[_Item]] = []
        self._total = 0

    def add(self, item: _Item) -> None:
        self._sizes[weakref.ref(item, self._gone.append)] = size = typical(item.type.nbytes)
        self._total += size

    def held_bytes(self) -> int:
        while self._gone:
            self._total -= self._sizes.pop(self._gone.pop())
        return self._total


class _StageTotals:
    """Adds up the figures of the stages of one run."""

    def __init__(self, staged: Staged) -> None:
        self.peak_bytes = self._plain_bytes = 0
        self._staged = staged
        self._added = dict.fromkeys(_ADDED_UP, 0)
        self._most = dict.fromkeys(_LARGEST, 0)
        self._largest: PlanSummary | None = None

    def add(self, plan: PlanSummary, other_bytes: int) -> None:
        self._plain_bytes = max(self._plain_bytes, plan.plain_bytes + other_bytes)
        self._added = {key: total + getattr(plan, key) for key, total in self._added.items()}
        self._most = {key: max(most, getattr(plan, key)) for key, most in self._most.items()}
        if self._largest is None or plan.peak_bytes > self._largest.peak_bytes:
            self._largest = plan

    def plan(self) -> PlanSummary:
        """The figures of the whole run, with the buffers of its largest stage."""
        largest = self._largest or self._staged.compiler(Graph({}, {}, (), {})).executable({}, None).plan
        figures: dict[str, Any] = {**self._added, **self._most}
        figures["weight_bytes"] = sum(stored_form(weight).nbytes for weight in self._staged.weights.values())
        return replace(
            largest, largest_stage=largest, peak_bytes=self.peak_bytes, plain_bytes=self._plain_bytes, **figures
        )


class _Budgeted(Walk[_Item]):
    """Keeps the account of what is held, and finds each stage a plan that fits beside it."""

    def __init__(self, runs: StagedRuns) -> None:
        self.staged, self.sizes, self.budget = runs.staged, runs.sizes, runs.budget
        self.live = _LiveItems()
        self.figures = _StageTotals(runs.staged)

    def weight(self, name: str) -> _Item:
        return _Item(self.staged.weights[name].type, name)

    def outputs(self, feed: Mapping[str, _Item]) -> dict[str, _Item]:
        """Walks the graph. Each output is the caller's own: not an input, a weight, or another output."""
        results = self.results(self.staged.course, [feed[name] for name in self.staged.inputs], self.sizes)
        outputs: dict[str, _Item] = {}
        for name in self.staged.graph.outputs:
            item = results.pop(name)
            outputs[name] = item if item.is_own and item not in outputs.values() else self.stacked([item], item.type)
        return outputs

    def fitted(self, stage: Stage, operands: Sequence[_Item], sizes: Sizes) -> tuple[Executable, Room]:
        compiled = self.staged.compiled(stage, tuple(x.source if isinstance(x.source, str) else None for x in operands))
        budget, beside = self.budget, self.live.held_bytes() + compiled.idle[0]
        try:
            executable = compiled.executable(sizes, max(budget - beside, 0) if isinstance(budget, int) else budget)
        except BudgetError as error:
            raise BudgetError("", beside + error.minimum_bytes) from None
        room = self.room(executable.plan.peak_bytes, compiled.idle)
        self.figures.add(executable.plan, beside + compiled.idle[1])
        return executable, room

    def room(self, nbytes: int, idle: tuple[int, int]) -> Room:
        """The room that is left beside `nbytes` more. It raises BudgetError if they do not fit."""
        budget, needed = self.budget, self.live.held_bytes() + idle[0] + nbytes
        if isinstance(budget, int) and needed > budget:
            raise BudgetError("", needed)
        keeps_weights = budget is None or (budget != "min" and needed + idle[1] <= budget)
        peak_bytes = needed + idle[1] * keeps_weights
        self.figures.peak_bytes = max(self.figures.peak_bytes, peak_bytes)
        # A larger arena is kept only within the peak so far.
        return Room(keeps_weights, None if budget is None else self.figures.peak_bytes - peak_bytes)


class _Run(_Budgeted):
    def __init__(self, runs: StagedRuns, into: Mapping[str, Array], weights: Weights, launch: Launch) -> None:
        super().__init__(runs)
        self._into, self._weights, self._launch = into, weights, launch

    def computed(self, stage: Stage, operands: Sequence[_Item], sizes: Sizes) -> dict[str, _Item]:
        executable, room = self.fitted(stage, operands, sizes)
        sources = zip(stage.graph.inputs, (item.source for item in operands), strict=True)
        feed = {key: source for key, source in sources if isinstance(source, np.ndarray)}
        outputs = self._launch(executable, feed, self._into if stage is self.staged.course.stages[-1] else {}, room)
        return {key: _Item(ValueType(x.dtype, x.shape), x, self.live) for key, x in outputs.items()}

    def numbers(self, item: _Item) -> Array:
        assert item.source is not None
        return self._weights[item.source].array() if isinstance(item.source, str) else item.source

    def stacked(self, pieces: Sequence[_Item], whole: ValueType) -> _Item:
        self._launch(None, {}, {}, self.room(typical(whole.nbytes), self.staged.idle_bytes()))
        array = np.empty(numbers(whole.shape), whole.dtype)
        for row, piece in zip(array.reshape(len(pieces), -1) if array.size else (), pieces, strict=False):
            if isinstance(piece.source, str):
                self._weights[piece.source].read_into(row.view(np.uint8))
            else:
                row[:] = self.numbers(piece).reshape(-1)
        return _Item(whole, array, self.live)


class _SizesUnknown(Exception):
    """Ends a forecast at the point from which sizes depend on data."""


class _Forecast(_Budgeted):
    """Plans without running. It goes past a stage that does not fit, to find the budget that would do for all."""

    minimum_bytes = 0

    def computed(self, stage: Stage, operands: Sequence[_Item], sizes: Sizes) -> dict[str, _Item]:
        try:
            self.fitted(stage, operands, sizes)
        except BudgetError as error:
            self.minimum_bytes = max(self.minimum_bytes, error.minimum_bytes)
        outputs = {key: y for key, y in stage.graph.outputs.items() if key not in stage.updates.values()}
        return {key: self._made(y.type, sizes) for key, y in outputs.items()}

    def _made(self, declared: ValueType, sizes: Sizes) -> _Item:
        return _Item(ValueType(declared.dtype, tuple(evaluate(n, sizes) for n in declared.shape)), None, self.live)

    def numbers(self, item: _Item) -> Array:
        raise _SizesUnknown

    def stacked(self, pieces: Sequence[_Item], whole: ValueType) -> _Item:
        try:
            self.room(typical(whole.nbytes), self.staged.idle_bytes())
        except BudgetError as error:
            self.minimum_bytes = max(self.minimum_bytes, error.minimum_bytes)
        return self._made(whole, {})

    def chosen(self, cond: Cond, branches: Sequence[Course], inputs: Sequence[_Item], sizes: Sizes) -> list[_Item]:
        for branch in branches:
            with contextlib.suppress(
                InputError, _SizesUnknown
            ):  # A branch need not fit sizes for which it is not taken.
                self.results(branch, inputs[1:], sizes)
        if cond.measures:
            raise _SizesUnknown
        return [self._made(each, sizes) for each in cond.results]

    def repeated(self, loop: Loop, body: Course, inputs: Sequence[_Item], sizes: Sizes) -> list[_Item]:
        """Plans two iterations, since a later one holds what the one before made, and the first values too."""
        carried, fixed = inputs[1 : 1 + loop.carried], inputs[1 + loop.carried :]
        stacks = () if loop.measures else loop.results[loop.carried :]
        pieces = [self._made(each, sizes) for each in stacks]
        with contextlib.suppress(InputError, _SizesUnknown):
            self.iteration(body, carried, fixed, sizes)
            before = [self._made(item.type, {}) for item in inputs[: 1 + loop.carried]]
            self.iteration(body, before[1:], fixed, sizes)
        if loop.measures:
            raise _SizesUnknown
        return [
            *(self._made(x, sizes) for x in loop.results[: loop.carried]),
            *(self.stacked((), x.type) for x in pieces),
        ]
