"""Local rules that change no bit: common subexpressions, chains of views, identities and constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

from holdall import ops
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import product
from holdall.ir.types import ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import apply, at_once
from holdall.ops.pointwise import DIVIDE, SUBTRACT, WHERE, Cast, Pointwise
from holdall.ops.primitive import Primitive, broadcast_shapes
from holdall.ops.tensor import Tensor
from holdall.ops.views import Broadcast, Reshape, Transpose
from holdall.rewrite.matching import either_order, number, origin, rewritten, viewed

# Adding 0.0 is no identity: it turns -0.0 into 0.0.
_NEUTRAL = {"add": -0.0, "subtract": 0.0, "multiply": 1, "divide": 1, "logical_and": 1, "logical_or": 0}


def simplify(graph: Graph) -> Graph:
    builder = _Simplifier()
    return rewritten(graph, lambda node, copy: builder.apply(node.primitive, [*map(copy, node.inputs)]), builder)


class _Simplifier(GraphBuilder):
    """The rules are written in ops, which come back here, so what they make is simplified in its turn."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[Primitive, tuple[Value, ...]], list[Tensor]] = {}

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = tuple(map(self.value_of, inputs))
        if (known := self._known.get((primitive, values))) is not None:
            return known
        simpler = _simpler(primitive, values)
        results = super().apply(primitive, inputs) if simpler is None else [simpler]
        # Each use of a weight keeps its own transpose, so that each gradient can be made in the weight's layout.
        if not (isinstance(primitive, Transpose) and values[0].name in self.parameters):
            self._known[primitive, values] = results
        return results


def _simpler(primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    if not inputs:
        return None
    if not isinstance(primitive, Pointwise):
        return _joined_views(primitive, inputs[0])
    [result] = primitive.infer([x.type for x in inputs])
    for rule in (_folded, _identity, _before_broadcast):
        if (simpler := rule(primitive, inputs, result)) is not None:
            return ops.broadcast_to(simpler, result.shape)
    return None


def _joined_views(outer: Primitive, x: Value) -> Tensor | None:
    inner, sources = origin(x)
    match outer, inner:
        case Reshape(shape), Reshape():
            return ops.reshape(Tensor(sources[0]), shape)
        case Broadcast(shape), Broadcast():
            return ops.broadcast_to(Tensor(sources[0]), shape)
        case Transpose(second), Transpose(first):
            return ops.transpose(Tensor(sources[0]), [first[axis] for axis in second])
        case Reshape(shape) | Broadcast(shape), _ if shape == x.type.shape:
            return Tensor(x)
    return None


def _folded(primitive: Pointwise, inputs: tuple[Value, ...], result: ValueType) -> Tensor | None:
    """Runs the very kernel that the graph would have run."""
    numbers = [known for x in inputs if (known := number(x)) is not None]
    if len(numbers) < len(inputs):
        return None
    with at_once():
        folded = apply(primitive, *(ops.scalar(known, x.type.dtype) for known, x in zip(numbers, inputs, strict=True)))
    return ops.scalar(folded.array.item(), result.dtype)


def _identity(primitive: Pointwise, inputs: tuple[Value, ...], result: ValueType) -> Tensor | None:
    if isinstance(primitive, Cast) and inputs[0].type == result:
        return Tensor(inputs[0])
    if primitive == WHERE and (condition := number(inputs[0])) is not None:
        return Tensor(inputs[1 if condition else 2])
    if (neutral := _NEUTRAL.get(primitive.name)) is None:
        return None
    for x, other in either_order(inputs)[: 1 if primitive in (SUBTRACT, DIVIDE) else 2]:
        known = number(other)
        if known == neutral and (result.dtype.kind != "f" or math.copysign(1, known) == math.copysign(1, neutral)):
            return Tensor(x)
    return None


def _before_broadcast(primitive: Pointwise, inputs: tuple[Value, ...], result: ValueType) -> Tensor | None:
    """Works on the operands as they were before they were repeated."""
    compact = tuple(map(_unrepeated, inputs))
    if compact == inputs:
        return None
    shape = broadcast_shapes(primitive.name, [x.type.shape for x in compact])
    if shape != result.shape and product(shape) == product(result.shape):
        return None  # That would save nothing, and leave a view in the middle of a chain.
    return apply(primitive, *map(Tensor, compact))


def _unrepeated(value: Value) -> Value:
    if number(value) is not None:
        return viewed(value)
    primitive, sources = origin(value)
    return sources[0] if isinstance(primitive, Broadcast) else value
