"""A model's graph run op by op on tensors, so that tapes and captures see inside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.stages import Course, Stage
from holdall.control.walk import Sizes, Walk
from holdall.ir import sizes
from holdall.ir.encodings import EncodedWeight, stored_form
from holdall.ir.graph import Graph
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import Weights
from holdall.ops.builder import capturing
from holdall.ops.storage import borrowed
from holdall.ops.substitution import bound, replayed
from holdall.ops.tensor import Tensor, as_tensor
from holdall.rewrite.bits import taking_bits


def checked_feed(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Tensor]:
    """A model's inputs by name, from tensors in their order or one dictionary, and from keywords."""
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
    """Runs a graph in the current interpreter. `rebuild` gives another for shapes that it does not cover."""
    bindings = _bindings(graph, feed)
    if bindings is None:
        graph, bindings = rebuild({name: tensor.shape for name, tensor in feed.items()}), {}
    if graph.is_staged and not capturing():
        return _EagerWalk(store).results(Course(graph), [*feed.values()], bindings)
    # An encoded weight is widened for its readers only, so that the model is never float32 all at once.
    weights = {name: store[name] for name in graph.parameters}
    graph = taking_bits(graph, {name: x.encoding for name, x in weights.items() if isinstance(x, EncodedWeight)})
    stored = (Tensor(*borrowed(stored_form(each).array())) for each in weights.values())
    return replayed(graph, [*feed.values(), *stored], bindings)


class _EagerWalk(Walk[Tensor]):
    def __init__(self, store: Weights) -> None:
        self._store = store

    def weight(self, name: str) -> Tensor:
        return Tensor(*borrowed(self._store[name].array()))

    def computed(self, stage: Stage, operands: Sequence[Tensor], sizes: Sizes) -> dict[str, Tensor]:
        return replayed(stage.graph, operands, sizes)

    def numbers(self, item: Tensor) -> Array:
        return item.array

    def stacked(self, pieces: Sequence[Tensor], whole: ValueType) -> Tensor:
        return ops.stack(pieces) if pieces else ops.zeros(whole.shape, whole.dtype)


def _bindings(graph: Graph, feed: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """The size that each name stands for, which in a capture may be symbolic too; None if the graph does not fit."""
    if any(feed[name].ndim != value.type.rank for name, value in graph.inputs.items()):
        return None
    pairs = [pair for name, x in graph.inputs.items() for pair in zip(x.type.shape, feed[name].shape, strict=True)]
    bindings: dict[str, Any] = {name: given for size, given in pairs if (name := sizes.symbol_name(size))}
    fits = 0 not in bindings.values() and all(sizes.must_equal(bound(size, bindings), given) for size, given in pairs)
    checked = (each for each in graph.assumptions if not sizes.is_measured(each.difference))
    return bindings if fits and all(bound(each, bindings).holds({}) for each in checked) else None
