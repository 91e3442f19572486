"""The gradient of a branch is a branch, and that of a loop two loops. Both run the forward work again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress

from holdall import ops
from holdall.autodiff import pulled_back
from holdall.control.primitives import Cond, Control, Loop
from holdall.control.tracing import Inner, branched, looped
from holdall.ir.graph import Graph
from holdall.ir.primitive import Backward, Gradients
from holdall.ir.types import INT64
from holdall.ops.interpreter import apply
from holdall.ops.substitution import replayed
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape


def gradients_of(primitive: Control, back: Backward) -> Gradients:
    if isinstance(primitive, Loop):
        return [None, *_through_loop(primitive.graphs[0], primitive.carried, back)]
    if not isinstance(primitive, Cond):
        return []
    (condition, *operands), wanted = back.inputs, back.wanted[1:]

    def backward(graph: Graph, inner: Inner, _: list[Tensor]) -> list[Tensor]:
        return _pulled(inner, graph, operands, back.grads, wanted)

    return [None, *_spread(branched(condition, [partial(backward, graph) for graph in primitive.graphs]), wanted)]


def _spread(parts: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    remaining = iter(parts)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _pulled(
    inner: Inner, graph: Graph, operands: Sequence[Tensor], grads: Gradients, wanted: Sequence[bool]
) -> list[Tensor]:
    """Runs the graph, and gives the gradient of each wanted operand from those of its outputs."""
    sources = [apply(Reshape(x.shape), x) for x in operands]  # An operand that comes twice gets each part once.
    first = len(inner.nodes)
    results = zip(replayed(graph, sources, {}).values(), grads, strict=True)
    nodes = inner.nodes[first:]
    seeds = [(y, ops.reshape(grad, y.shape)) for y, grad in results if grad is not None]
    sources = [*compress(sources, wanted)]
    with ops.name_scope("gradients"):
        parts = zip(sources, pulled_back(nodes, seeds, sources), strict=True)
    return [ops.zeros_like(x) if part is None else ops.reshape(part, x.shape) for x, part in parts]


def _through_loop(body: Graph, count: int, back: Backward) -> Gradients:
    """One loop notes the values that each turn started from, and another goes back through the turns."""
    start, initial, fixed = back.inputs[0], back.inputs[1 : 1 + count], back.inputs[1 + count :]
    floats = [x.dtype.kind == "f" for x in initial]
    wanted = [*floats, *back.wanted[1 + count :]]

    def noting(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        going, *results = replayed(body, [*carried, *fixed], {}).values()
        return [going, *results[:count], going, *carried]

    marks, *history = looped(start, noting, initial)[count:]

    def going_back(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        turn, flowing, totals = carried[0] - 1, carried[1 : 1 + sum(floats)], carried[1 + sum(floats) :]
        of_pieces = [None if grad is None else ops.take(grad, turn, 0) for grad in back.grads[count:]]
        operands = [*(ops.take(each, turn, 0) for each in history), *fixed]
        parts = _pulled(inner, body, operands, [None, *_spread(flowing, floats), *of_pieces], wanted)
        return [turn > 0, turn, *parts[: len(flowing)], *map(ops.add, totals, parts[len(flowing) :])]

    turns = ops.scalar(marks.shape[0], INT64)
    totals = [*compress([*back.grads_or_zeros[:count], *map(ops.zeros_like, fixed)], wanted)]
    return _spread(looped(turns > 0, going_back, [turns, *totals])[1:], wanted)
