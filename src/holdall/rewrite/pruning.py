"""Drops what no result needs."""

from __future__ import annotations

from dataclasses import replace

from holdall.ir.graph import Graph, Node, Value
from holdall.ops.views import StopGradient
from holdall.rewrite.matching import rewritten


def prune(graph: Graph) -> Graph:
    if idle := _idle_stops(graph):
        return rewritten(graph, lambda node, copy: [copy(node.inputs[0])] if node in idle else None)
    return replace(graph.pruned(), parameters=graph.parameters)


def _idle_stops(graph: Graph) -> set[Node]:
    """Each `stop_gradient` that has done its work, in a graph that trains, or that has nothing to stop."""
    stops = {node for node in graph.nodes if isinstance(node.primitive, StopGradient)}
    if not stops or any(graph.parameters[name].trainable for name in graph.updates):
        return stops
    sources = [*graph.inputs.values(), *(each.value for each in graph.parameters.values())]
    varying = {value for value in sources if value.type.dtype.kind == "f"}
    for node in graph.nodes:
        if node not in stops and not varying.isdisjoint(node.inputs):
            varying.update(value for value in node.outputs if value.type.dtype.kind == "f")
    return {node for node in stops if node.inputs[0] not in varying}


def dead_ends(graph: Graph) -> dict[str, Value]:
    """A value of each node that nothing reads."""
    uses = graph.use_counts()
    unread = (node for node in graph.nodes if not any(uses[value] for value in node.outputs))
    return {f"unread {node.name}": node.outputs[0] for node in unread}
