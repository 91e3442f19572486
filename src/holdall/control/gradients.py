"""What the gradients of branches and loops share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from holdall import ops
from holdall.autodiff import pulled_back
from holdall.control.tracing import Inner
from holdall.ir.graph import Graph
from holdall.ir.primitive import Gradients
from holdall.ops.interpreter import apply
from holdall.ops.substitution import replayed
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape


def spread(parts: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    """The parts at the wanted positions, with None at the others."""
    remaining = iter(parts)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def operand_gradients(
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
