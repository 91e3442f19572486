"""Substitutes numbers or other sizes for the named sizes in primitives and graphs, and replays graphs with them."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from holdall.ir.graph import Graph
from holdall.ir.primitive import Primitive
from holdall.ir.sizes import MEASURED, Dim, Size, names_in, substituted, symbol
from holdall.ops.builder import GraphBuilder, capturing
from holdall.ops.interpreter import Layer, current, hints, scope
from holdall.ops.replay import Replay
from holdall.ops.tensor import Tensor

_serials = itertools.count()


def new_name() -> str:
    """A new name for a measured size. No other in this process has it, or starts with it and a colon."""
    return f"{MEASURED}{next(_serials)}"


def bound(attribute: Any, bindings: Mapping[str, Dim]) -> Any:
    """A primitive, or any part of one, with the names in its sizes replaced."""
    if not bindings:
        return attribute
    if isinstance(attribute, Size):
        return substituted(attribute, bindings)
    if isinstance(attribute, Graph):
        return _bound_graph(attribute, bindings)
    if isinstance(attribute, tuple):
        items = [bound(each, bindings) for each in attribute]
        return getattr(attribute, "_make", tuple)(items) if any(map(operator.is_not, items, attribute)) else attribute
    if dataclasses.is_dataclass(attribute) and not isinstance(attribute, type):
        fields = {field.name: getattr(attribute, field.name) for field in dataclasses.fields(attribute)}
        changed = {name: new for name, old in fields.items() if (new := bound(old, bindings)) is not old}
        return dataclasses.replace(attribute, **changed) if changed else attribute
    return attribute


def _bound_graph(graph: Graph, bindings: Mapping[str, Dim]) -> Graph:
    """A branch or body with sizes replaced. An assumption that is now false stays, to refuse a run that comes there."""
    decided = (each for each in bound(graph.assumptions, bindings) if isinstance(each.difference, int))
    builder = GraphBuilder(each for each in decided if not each.holds({}))
    with builder.active():
        inputs = [builder.input(name, bound(value.type, bindings)) for name, value in graph.inputs.items()]
        return builder.finish(replayed(graph, inputs, bindings))


def replayed(graph: Graph, sources: Sequence[Tensor], bindings: Mapping[str, Dim]) -> dict[str, Tensor]:
    """A graph's outputs, made by the current interpreter from tensors for the inputs and then the parameters.

    What the graph measures gets new names, since another replay may measure other numbers.
    """
    measured = names_in(*(size for node in graph.nodes for size in node.primitive.measures))
    bindings = {**bindings, **{name: symbol(new_name()) for name in sorted(measured)}}
    values = [*graph.inputs.values(), *(each.value for each in graph.parameters.values())]
    replay, builder = Replay(graph, values, lambda attribute: bound(attribute, bindings)), capturing()
    replay.run(held := dict(enumerate(sources)), builder and _Naming(builder, graph))
    return {name: held[number] for name, number in zip(graph.outputs, replay.results, strict=True)}


class _Naming(Layer):
    """Gives a graph's nodes their own names and hints as they are replayed into a capture."""

    def __init__(self, builder: GraphBuilder, graph: Graph) -> None:
        super().__init__(current())
        self._builder, self._nodes = builder, iter(graph.nodes)

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        node = next(self._nodes)
        with self._builder.named(scope() + node.name, hints() | node.hints):
            return self.inner.apply(primitive, inputs)
