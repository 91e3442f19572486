"""Algebra on pointwise nodes: identities that keep the bits, and others that hold only for real numbers."""

from __future__ import annotations

import math

from holdall import ops
from holdall.ir.graph import Value
from holdall.ir.primitive import Primitive, broadcast_shapes
from holdall.ir.sizes import Shape, product
from holdall.ops.indexing import Take
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import ADD, DIVIDE, EXP, LOG, LOGICAL_NOT, MULTIPLY, NEGATIVE, SUBTRACT, WHERE, Pointwise
from holdall.ops.tensor import Tensor
from holdall.ops.views import Broadcast
from holdall.rewrite.matching import either_order, number, operands, origin, viewed

# Adding 0.0 is no identity: it turns -0.0 into 0.0.
_NEUTRAL = {"add": -0.0, "subtract": 0.0, "multiply": 1, "divide": 1, "logical_and": 1, "logical_or": 0}


def identical(primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    """A simpler form of a node's result with the same bits, if there is one."""
    if isinstance(primitive, Take):
        return _taken_once(primitive, *inputs)
    if not isinstance(primitive, Pointwise):
        return None
    simpler = _identity(primitive, inputs)
    return _full_size(_before_broadcast(primitive, inputs) if simpler is None else simpler, primitive, inputs)


def approximated(primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    """A simpler form that rounds differently, or loses an infinity, a NaN or the sign of a zero."""
    return _full_size(_real_identity(primitive, inputs), primitive, inputs)


def _shape(primitive: Primitive, inputs: tuple[Value, ...]) -> Shape:
    return broadcast_shapes(primitive.name, [x.type.shape for x in inputs])


def _full_size(simpler: Tensor | None, primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    return None if simpler is None else ops.broadcast_to(simpler, _shape(primitive, inputs))


def _identity(primitive: Pointwise, inputs: tuple[Value, ...]) -> Tensor | None:
    if primitive == WHERE and (condition := number(inputs[0])) is not None:
        return Tensor(inputs[1 if condition else 2])
    if primitive in (NEGATIVE, LOGICAL_NOT) and (inner := operands(inputs[0], primitive)):
        return Tensor(inner[0])
    if (neutral := _NEUTRAL.get(primitive.name)) is None:
        return None
    for x, other in either_order(inputs)[: 1 if primitive in (SUBTRACT, DIVIDE) else 2]:
        known = number(other)
        if known == neutral and (x.type.dtype.kind != "f" or math.copysign(1, known) == math.copysign(1, neutral)):
            return Tensor(x)
    return None


def _before_broadcast(primitive: Pointwise, inputs: tuple[Value, ...]) -> Tensor | None:
    """Works on the operands as they were before they were repeated."""
    compact = tuple(map(_unrepeated, inputs))
    if compact == inputs:
        return None
    small, full = _shape(primitive, compact), _shape(primitive, inputs)
    if small != full and product(small) == product(full):
        return None  # That would save nothing, and leave a view in the middle of a chain.
    return apply(primitive, *map(Tensor, compact))


def _taken_once(take: Take, table: Value, indices: Value, rows: Value) -> Tensor | None:
    """Looks repeated indices up once. A table of floats stays, since its gradient would be added in another order."""
    if table.type.dtype.kind == "f" or not isinstance(origin(indices)[0], Broadcast):
        return None
    taken = apply(take, *map(Tensor, (table, origin(indices)[1][0], rows)))
    return ops.broadcast_to(taken, indices.type.shape + table.type.shape[1:])


def _unrepeated(value: Value) -> Value:
    if number(value) is not None:
        return viewed(value)
    primitive, sources = origin(value)
    return sources[0] if isinstance(primitive, Broadcast) else value


def _real_identity(primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    dtype = inputs[0].type.dtype
    if primitive == SUBTRACT and inputs[0] is inputs[1]:
        return ops.scalar(0, dtype)
    if primitive == LOG and (exponent := operands(inputs[0], EXP)):
        return Tensor(exponent[0])
    if primitive == DIVIDE and dtype.kind == "f" and number(inputs[1]):
        return Tensor(inputs[0]) * (1 / Tensor(viewed(inputs[1]))) if number(inputs[0]) is None else None
    for x, other in either_order(inputs) if primitive in (ADD, MULTIPLY) else ():
        if number(other) == 0:
            return Tensor(x) if primitive == ADD else ops.scalar(0, dtype)
        for inner, constant in either_order(operands(x, primitive)) if number(other) else ():
            if number(constant) and number(inner) is None:
                return apply(primitive, Tensor(inner), apply(primitive, Tensor(constant), Tensor(other)))
    return None
