"""Finds RMS and layer norms that are spelt out in primitives."""

from __future__ import annotations

import math
from collections import Counter

from holdall import ops
from holdall.ir.graph import Node, Value
from holdall.ir.sizes import product
from holdall.ops.normalization import normalize
from holdall.ops.pointwise import ADD, DIVIDE, MULTIPLY, POWER, SQRT, SUBTRACT
from holdall.ops.reductions import Reduce
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier, either_order, number, operands, origin, scaled


def fuse_norm(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    for x, spread in _over_a_root(node.outputs[0], uses):
        for variance, small in either_order(operands(spread, ADD)):
            eps, (squares, axes) = number(small), _as_mean(variance)
            if eps is not None and squares and _is_square(squares, x) and x.type == node.outputs[0].type:
                source = _before_centering(x, axes)
                return [_normalized(copy(source or x), axes, eps, centered=source is not None)]
    return None


def _over_a_root(value: Value, uses: Counter[Value]) -> list[tuple[Value, Value]]:
    """Each way to read the value as `x / sqrt(spread)`, where nothing else needs the root."""

    def radicands(root: Value) -> tuple[Value, ...]:
        return operands(root, SQRT) if uses[root] == 1 else ()

    if quotient := operands(value, DIVIDE):
        return [(quotient[0], spread) for spread in radicands(quotient[1])]
    readings = []
    for x, factor in either_order(operands(value, MULTIPLY)):
        if uses[factor] > 1:
            continue
        if (inverse := operands(factor, DIVIDE)) and number(inverse[0]) == 1:
            readings += [(x, spread) for spread in radicands(inverse[1])]
        if (power := operands(factor, POWER)) and number(power[1]) == -0.5:
            readings.append((x, power[0]))
    return readings


def _as_mean(value: Value) -> tuple[Value | None, tuple[int, ...]]:
    """What the value is the mean of, and over which axes."""
    total, factor = scaled(value) or (value, 1.0)
    match origin(total):
        case Reduce(kind="sum", axes=axes), (x,):
            count = product(x.type.shape[axis] for axis in axes)
            if isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-7):
                return x, axes
    return None, ()


def _is_square(value: Value, x: Value) -> bool:
    power = operands(value, POWER)
    return operands(value, MULTIPLY) == (x, x) or (power[:1] == (x,) and number(power[1]) == 2)


def _before_centering(value: Value, axes: tuple[int, ...]) -> Value | None:
    """The `x` of a value that is `x` less its mean over these axes."""
    pair = operands(value, SUBTRACT)
    return pair[0] if pair and _as_mean(pair[1]) == (pair[0], axes) and pair[0].type == value.type else None


def _normalized(x: Tensor, axes: tuple[int, ...], eps: float, centered: bool) -> Tensor:
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    result = normalize(ops.transpose(x, order), len(axes), eps, centered)[0]
    return ops.transpose(result, [order.index(axis) for axis in range(x.ndim)])
