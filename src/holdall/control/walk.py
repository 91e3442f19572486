"""Takes a run through the stages of a graph. How values are held, and a straight graph is run, is left open."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from holdall.base.errors import InputError
from holdall.control.branches import Cond
from holdall.control.loops import Loop
from holdall.control.primitives import Measure, Unbuilt
from holdall.control.stages import Course, Stage
from holdall.ir.graph import Node, Value
from holdall.ir.sizes import Shape, evaluate, names_in, symbol_name, typical
from holdall.ir.types import FLOAT64, INT64, Array, ValueType

Sizes: TypeAlias = dict[str, int]


class Typed(Protocol):
    @property
    def type(self) -> ValueType: ...


Item = TypeVar("Item", bound=Typed)


class _Misfit(NamedTuple):
    """Why a course is not for these sizes. Without `names`, any of them may be at fault."""

    reason: str
    names: Collection[str] = ()


class Walk(ABC, Generic[Item]):
    """One run through a graph's stages. A subclass says how values are held and how a straight graph runs."""

    @abstractmethod
    def weight(self, name: str) -> Item: ...

    @abstractmethod
    def computed(self, stage: Stage, operands: Sequence[Item], sizes: Sizes) -> dict[str, Item]:
        """The outputs of a stage's graph."""

    @abstractmethod
    def numbers(self, item: Item) -> Array: ...

    @abstractmethod
    def stacked(self, pieces: Sequence[Item], whole: ValueType) -> Item: ...

    def results(self, course: Course, operands: Sequence[Item], sizes: Sizes) -> dict[str, Item]:
        """The graph's outputs. If sizes break what it assumed, the run starts again on one built for them."""
        sizes = dict(sizes)
        while isinstance(outcome := self._attempt(course, operands, sizes), _Misfit):
            course = course.rebuilt(outcome.names, sizes, outcome.reason)
        return outcome

    def _attempt(self, course: Course, operands: Sequence[Item], sizes: Sizes) -> dict[str, Item] | _Misfit:
        graph, made = course.graph, dict[str, Item]()
        if len(operands) != len(graph.inputs):
            raise InputError("for these sizes, a branch or loop needs values that it does not for others")
        held: dict[Value, Item] = dict(zip(graph.inputs.values(), operands, strict=True))
        held.update((each.value, self.weight(name)) for name, each in graph.parameters.items())
        for stage in course.stages:
            if broken := [each for each in stage.assumptions if not each.holds(sizes)]:
                names = names_in(*(each.difference for each in broken))
                found = ", ".join(f"{name} is {sizes[name]}" for name in sorted(names_in(broken[0].difference)))
                return _Misfit(f"this graph was built for sizes where {broken[0]}, but {found or 'they differ'}", names)
            if stage.graph.outputs:
                made = self.computed(stage, [held[value] for value in stage.graph.inputs.values()], sizes)
            if stage.control:
                held.update((value, made.pop(key)) for key, value in stage.graph.outputs.items())
                _drop(held, stage.spent[0])
                if misfit := self._control(stage, stage.control, held, sizes):
                    return misfit
                _drop(held, stage.spent[1])
        return {name: made[name] if name in made else held[value] for name, value in graph.outputs.items()}

    def _control(self, stage: Stage, node: Node, held: dict[Value, Item], sizes: Sizes) -> _Misfit | None:
        primitive, inner, inputs = node.primitive, stage.inner, [held[value] for value in stage.operands]
        if isinstance(primitive, Unbuilt):
            return _Misfit(primitive.reason)
        if isinstance(primitive, Measure):
            entries = self.numbers(inputs[0]).reshape(-1)
            entries = entries.astype(FLOAT64).view(INT64) if entries.dtype.kind == "f" else entries
            sizes.update(zip(map(str, primitive.measures), map(int, entries), strict=True))
            results = inputs
        elif isinstance(primitive, Loop):
            results = self.repeated(primitive, inner[0], inputs, sizes)
        else:
            assert isinstance(primitive, Cond)
            results = self.chosen(primitive, inner, inputs, sizes)
        held.update(zip(node.outputs, results, strict=True))
        if _bind(node.outputs, results, primitive.measures, sizes):
            return None
        return _Misfit(f"the results of {node.name!r} have other shapes than the graph was built for")

    def chosen(self, cond: Cond, branches: Sequence[Course], inputs: Sequence[Item], sizes: Sizes) -> list[Item]:
        return [*self.results(branches[0 if self.numbers(inputs[0]) else 1], inputs[1:], sizes).values()]

    def repeated(self, loop: Loop, body: Course, inputs: Sequence[Item], sizes: Sizes) -> list[Item]:
        going, carried, fixed = inputs[0], inputs[1 : 1 + loop.carried], inputs[1 + loop.carried :]
        columns: list[list[Item]] = [[] for _ in loop.results[loop.carried :]]
        while self.numbers(going):
            going, *carried = self.iteration(body, carried, fixed, sizes)
            for column in reversed(columns):
                column.append(carried.pop())
        stacks = [self._stack(columns.pop(0), each, sizes) for each in loop.results[loop.carried :]]
        return [*carried, *stacks]

    def iteration(self, body: Course, carried: Sequence[Item], fixed: Sequence[Item], sizes: Sizes) -> list[Item]:
        values, sizes = [*body.graph.inputs.values()][: len(carried)], dict(sizes)
        changing = tuple(size for x in values for size in x.type.shape if (n := symbol_name(size)) and n not in sizes)
        if not _bind(values, carried, changing, sizes):
            raise InputError("for these sizes, a loop's values change shape where for others they do not")
        return [*self.results(body, [*carried, *fixed], sizes).values()]

    def _stack(self, pieces: Sequence[Item], declared: ValueType, sizes: Sizes) -> Item:
        """The pieces of all iterations as one value. If none ran, a size that only one could tell is 0."""
        if len(types := {piece.type for piece in pieces}) > 1:
            raise InputError(f"a loop stacks pieces of one shape, but got {' and '.join(map(str, [*types][:2]))}")
        unknown = dict.fromkeys(names_in(*declared.shape), 0)
        shape = types.pop().shape if types else [evaluate(size, unknown | sizes) for size in declared.shape[1:]]
        return self.stacked(pieces, ValueType(declared.dtype, (len(pieces), *shape)))


def _drop(held: dict[Value, Item], values: Iterable[Value]) -> None:
    for value in values:
        del held[value]


def _bind(values: Sequence[Value], items: Sequence[Typed], new: Shape, sizes: Sizes) -> bool:
    """Takes the `new` sizes from the items' shapes, and says whether all the others are as declared."""
    pairs = [pair for x, y in zip(values, items, strict=True) for pair in zip(x.type.shape, y.type.shape, strict=False)]
    sizes.update((str(size), typical(found)) for size, found in pairs if size in new)
    ranks_agree = all(x.type.rank == y.type.rank for x, y in zip(values, items, strict=True))
    return ranks_agree and all(evaluate(size, sizes) == found for size, found in pairs)
