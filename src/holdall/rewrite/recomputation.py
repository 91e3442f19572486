"""Gives the targets, which are the backward pass, their own copies of values that are hinted or cheap to make."""

from __future__ import annotations

from collections.abc import Iterable

from holdall.ir.graph import RECOMPUTE, RECOMPUTED, Graph, Node, Value
from holdall.ir.primitive import View
from holdall.ir.sizes import product
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Constant
from holdall.ops.interpreter import apply_all
from holdall.ops.pointwise import SwapIn, SwapOut
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier, is_recomputed, missing_ancestors, rewritten

CHEAP_OPS = frozenset(
    {
        *("add", "add_n", "subtract", "multiply", "divide", "fmod", "negative", "sqrt", "cast"),
        *("relu", "sigmoid", "normalize"),
        *("where", "less", "less_equal", "iota", "uniform"),  # What leaky_relu, clip and dropout are made of.
    }
)


def recomputed(graph: Graph, target_scope: str, cheap: bool) -> Graph:
    """Puts each copy just before the first target that needs it. With none to make, it returns the graph itself."""
    targets = {node for node in graph.nodes if f"/{target_scope}" in f"/{node.name}" and not is_recomputed(node)}
    eligible = _eligible(graph, targets, cheap)
    if not any(x.node in eligible for node in targets for x in node.inputs):
        return graph
    builder, again = GraphBuilder(), dict[Value, Tensor]()

    def late(values: Iterable[Value], copy: Copier) -> list[Tensor]:
        return [again[x] if x in again else copy(x) for x in values]

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        if node not in targets:
            return None
        for each in missing_ancestors(node, lambda x: x.node in eligible and x not in again):
            with builder.named(RECOMPUTED + each.name):
                again.update(zip(each.outputs, apply_all(each.primitive, *late(each.inputs, copy)), strict=True))
        return apply_all(node.primitive, *late(node.inputs, copy))

    return rewritten(graph, rule, builder)


def _eligible(graph: Graph, targets: set[Node], cheap: bool) -> set[Node]:
    """The nodes that may be copied. A view follows its source. Results stay in memory anyway; constants take none."""
    results, eligible, constant = set(graph.results), set[Node](), set[Node]()
    for node in graph.nodes:
        primitive, makers = node.primitive, [x.node for x in node.inputs]
        is_view = isinstance(primitive, View)
        if constant.issuperset(makers) and (is_view or product(node.outputs[0].type.shape) == 1):
            constant.add(node)
            continue
        is_wanted = makers[0] in eligible if is_view else RECOMPUTE in node.hints or (cheap and node.op in CHEAP_OPS)
        is_free = not isinstance(primitive, Constant | SwapOut | SwapIn) and results.isdisjoint(node.outputs)
        if is_wanted and is_free and targets.isdisjoint([node, *makers]) and not is_recomputed(node):
            eligible.add(node)
    return eligible
