"""The branch: its primitive, its gradient, and how one is recorded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from holdall.base.errors import InputError
from holdall.control.primitives import Control
from holdall.control.tracing import (
    Closure,
    Inner,
    Site,
    Tracer,
    as_condition,
    common_type,
    custom_gradient_refusal,
    operand_gradients,
    spread,
)
from holdall.ir.graph import Graph
from holdall.ir.primitive import Backward, Gradients
from holdall.ops.tensor import Tensor


class Cond(Control):
    """Runs its first graph on the operands if the condition, which is the first input, holds, and else its second."""

    def gradient(self, back: Backward) -> Gradients:
        """Another branch on the same condition, which runs the forward work again."""
        self.require_gradient()
        (condition, *operands), wanted = back.inputs, back.wanted[1:]

        def backward(graph: Graph, inner: Inner, _: list[Tensor]) -> list[Tensor]:
            return operand_gradients(inner, graph, operands, back.grads, wanted)

        return [None, *spread(branched(condition, [partial(backward, graph) for graph in self.graphs]), wanted)]


def branched(condition: Tensor, tracers: Sequence[Tracer], site: Site | None = None) -> list[Tensor]:
    """The results of the first tracer where the condition holds, and else of the second."""
    closure, condition = Closure(site), as_condition(condition)
    builders = [Inner(closure, trace, (), closure.site.numbers or {}) for trace in tracers]
    count, other_count = (len(builder.results) for builder in builders)
    if count != other_count:
        raise InputError(f"one branch gives {count} results and the other {other_count}; they must agree")
    graphs, own_sizes = [builder.graph(count) for builder in builders], builders[0].own_sizes | builders[1].own_sizes
    types = [
        common_type([value.type for value in values], closure.site, f"result {index}", own_sizes)
        for index, values in enumerate(zip(*(graph.outputs.values() for graph in graphs), strict=True))
    ]
    cond = Cond(tuple(types), closure.site.sizes_in(types), tuple(graphs), custom_gradient_refusal(*builders))
    return closure.applied(cond, [condition], count)
