"""Runs each weight's update as soon as its gradient is made, so that gradients need not wait for each other."""

from __future__ import annotations

from collections.abc import Sequence

from holdall.ir.graph import Graph, Node, Value, ancestors
from holdall.ops.pointwise import SwapIn
from holdall.rewrite.config import DEFAULT_TARGET_SCOPE
from holdall.rewrite.matching import is_recomputed, missing_ancestors


def with_early_updates(graph: Graph) -> Sequence[Node]:
    """The graph's nodes, with those that only lead from a gradient to a new weight moved up behind that gradient.

    The planner moves the call that writes a weight by itself. An update of several calls would stay where the graph has
    it, after the whole backward pass, because its first call frees nothing.
    """
    backward = [node for node in graph.nodes if f"/{DEFAULT_TARGET_SCOPE}" in f"/{node.name}"]
    if not backward:
        return graph.nodes
    placed = [node for node in graph.nodes if isinstance(node.primitive, SwapIn) or is_recomputed(node)]
    fixed = ancestors([*graph.outputs.values(), *(y for node in backward + placed for y in node.outputs)])
    waits_for: dict[Node | None, int] = {}  # The position of the last fixed node that each needs.
    for position, node in enumerate(graph.nodes):
        needed = (waits_for.get(x.node, -1) for x in node.inputs)
        waits_for[node] = position if node in fixed else max(needed, default=-1)
    due: dict[int, list[Node]] = {}
    for value in graph.updates.values():
        if value.node and value.node not in fixed:
            due.setdefault(waits_for[value.node], []).append(value.node)
    order: dict[Node, None] = {}

    def is_missing(value: Value) -> bool:
        return value.node is not None and value.node not in order

    for position, node in enumerate(graph.nodes):
        order.setdefault(node)
        for last in due.get(position, ()):
            for each in missing_ancestors(last, is_missing):
                order[each] = None
            order.setdefault(last)
    return list(order)
