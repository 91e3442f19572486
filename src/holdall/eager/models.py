"""A model's graph run op by op on tensors, so that tapes and captures see inside it."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from holdall.eager import nests
from holdall.errors import InputError
from holdall.ir import sizes
from holdall.ir.graph import Graph
from holdall.ir.sizes import Size
from holdall.ir.weights import Weights
from holdall.ops.builder import GraphBuilder, capturing
from holdall.ops.interpreter import Layer, current, hints, scope
from holdall.ops.primitive import Primitive
from holdall.ops.replay import Replay
from holdall.ops.storage import borrowed
from holdall.ops.tensor import Tensor, as_tensor


def checked_feed(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Tensor]:
    """From tensors in the order of the inputs, or one dictionary of them, and others by name."""
    given = {**args[0]} if len(args) == 1 and isinstance(args[0], Mapping) else dict(enumerate(args))
    names: dict[object, str] = dict(enumerate(graph.inputs))
    values = {names.get(key, key): value for key, value in [*given.items(), *named.items()]}
    if values.keys() != graph.inputs.keys() or len(values) != len(given) + len(named):
        raise InputError(f"the model takes the inputs {list(graph.inputs)}, but got {[*given, *named]}")
    feed = {}
    for name, value in graph.inputs.items():
        tensor = as_tensor(values[name])
        if tensor.dtype.kind == "f" and value.type.dtype.kind != "f":
            raise InputError(f"input {name!r} must be {value.type}, but got {tensor.type}")
        feed[name] = tensor.astype(value.type.dtype)
    return feed


def call_graph(
    graph: Graph, store: Weights, feed: Mapping[str, Tensor], rebuild: Callable[[Any], Graph]
) -> dict[str, Tensor]:
    """`rebuild` takes shapes that the graph does not cover, and gives one that does."""
    bindings = _bindings(graph, feed)
    if bindings is None:
        graph, bindings = rebuild({name: tensor.shape for name, tensor in feed.items()}), {}
    sources = [*graph.inputs.values(), *(each.value for each in graph.parameters.values())]
    tensors = [*feed.values(), *(Tensor(*borrowed(store[name].array())) for name in graph.parameters)]
    replay = Replay(graph, sources, lambda attribute: _bound(attribute, bindings))
    builder = capturing()
    replay.run(held := dict(enumerate(tensors)), builder and _Naming(builder, graph))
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


def _bindings(graph: Graph, feed: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """The size that each name stands for, which in a capture may be symbolic too; None if the graph does not fit."""
    if any(feed[name].ndim != value.type.rank for name, value in graph.inputs.items()):
        return None
    pairs = [pair for name, x in graph.inputs.items() for pair in zip(x.type.shape, feed[name].shape, strict=True)]
    bindings: dict[str, Any] = {name: given for size, given in pairs if (name := sizes.symbol_name(size))}
    fits = 0 not in bindings.values() and all(sizes.must_equal(_bound(size, bindings), given) for size, given in pairs)
    return bindings if fits and all(_bound(each, bindings).holds({}) for each in graph.assumptions) else None


def _bound(attribute: Any, bindings: Mapping[str, int]) -> Any:
    """A primitive, or any part of one, with the names in its sizes replaced."""
    if isinstance(attribute, Size):
        return sizes.evaluate(attribute, bindings)
    if isinstance(attribute, tuple):
        items = [_bound(each, bindings) for each in attribute]
        return nests.like(attribute, items) if any(map(operator.is_not, items, attribute)) else attribute
    if dataclasses.is_dataclass(attribute) and not isinstance(attribute, type):
        fields = {field.name: getattr(attribute, field.name) for field in dataclasses.fields(attribute)}
        changed = {name: new for name, old in fields.items() if (new := _bound(old, bindings)) is not old}
        return dataclasses.replace(attribute, **changed) if changed else attribute
    return attribute
