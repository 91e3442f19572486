"""Runs each weight's update as soon as its gradient is made, so that gradients need not wait for each other."""

from __future__ import annotations

from collections.abc import Sequence

from holdall.ir.graph import Graph, Node, ancestors
from holdall.ops.pointwise import SwapIn
from holdall.rewrite.config import DEFAULT_TARGET_SCOPE
from holdall.rewrite.matching import is_recomputed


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
    # No weight changes until the data has passed every check.
    checks = (at for at, node in enumerate(graph.nodes) if node.primitive.checks_data and not is_recomputed(node))
    earliest = max(checks, default=0)
    waits_for: dict[Node | None, int] = {}  # The position of the last fixed node that each needs.
    for position, node in enumerate(graph.nodes):
        needed = (waits_for.get(x.node, 0) for x in node.inputs)
        waits_for[node] = position if node in fixed else max(needed, default=0)
    due = {value.node: max(waits_for[value.node], earliest) for value in graph.updates.values() if value.node}
    places: dict[Node, tuple[int, int]] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        places[node] = min(due.get(node, position), position) if node not in fixed else position, position
        for x in node.inputs:  # What an update needs goes no later than it does.
            if x.node:
                due[x.node] = min(due.get(x.node, position), places[node][0])
    return sorted(graph.nodes, key=places.__getitem__)
