"""The way into the passes. They are imported late, since a graph from a .hold file may need none."""

from __future__ import annotations

from dataclasses import replace

from holdall.base.errors import InputError
from holdall.ir.graph import Graph
from holdall.rewrite.config import RewriterConfig, checked_config


def optimize_graph(config: RewriterConfig, graph: Graph) -> Graph:
    """A new graph with the same inputs, weights, outputs and updates. `model.with_graph` runs and saves it."""
    config = checked_config(config)
    if not isinstance(graph, Graph):
        raise InputError(f"optimize_graph takes a graph, such as model.graph, but got a {type(graph).__name__}")
    return replace(optimized(graph, config))


def optimized(graph: Graph, config: RewriterConfig | None = None, *, memory: bool = True) -> Graph:
    """It can be differentiated and rewritten again. A graph that still lacks its gradient wants no `memory` pass."""
    if graph.is_staged:  # Each stage is rewritten by itself, when it is compiled.
        return graph
    from holdall.rewrite.passes import run_passes

    return run_passes(graph, config or RewriterConfig(), memory=memory)
