"""What each pass does to a graph's nodes and bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from holdall.ir.graph import Graph
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.liveness import Liveness
from holdall.rewrite.passes import passes_of, run_pass


class Effect(NamedTuple):
    """A graph as a pass left it: the bytes of all its values, and of those that are live together in its own order."""

    name: str
    nodes: int
    value_bytes: int
    live_bytes: int

    @classmethod
    def of(cls, name: str, graph: Graph, bindings: Mapping[str, int]) -> Effect:
        liveness = Liveness(graph, bindings)
        return cls(name, len(graph.nodes), sum(liveness.sizes.values()), int(liveness.live_bytes().max()))


def effects(graph: Graph, bindings: Mapping[str, int], *, memory: bool = True) -> Iterator[Effect]:
    """The effect of each default pass. Rule sets that share a walk are told apart by adding one at a time."""
    config = RewriterConfig()
    for names in passes_of(config, memory=memory):
        before = graph
        for count, name in enumerate(names, 1):
            graph = run_pass(names[:count], config, before)
            yield Effect.of(name, graph, bindings)
