"""Turns a wide sum into a running total, so that each term can die as soon as it is made."""

from __future__ import annotations

from dataclasses import replace

from holdall.ir.graph import ACCUMULATE, Graph, Node, Value
from holdall.ops.builder import GraphBuilder
from holdall.ops.pointwise import AddN
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier, is_recomputed, rewritten


def accumulated(graph: Graph) -> Graph:
    """Splits each `add_n` into additions, in the order given. The last keeps the sum's name."""
    builder = GraphBuilder()

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        if not isinstance(node.primitive, AddN) or is_recomputed(node):
            return None
        total, *terms = map(copy, node.inputs)
        for index, term in enumerate(terms[:-1], 1):
            with builder.named(f"{node.name}/tmp_var_accum_{index}", frozenset({ACCUMULATE})):
                total = total + term
        with builder.named(node.name, node.hints | {ACCUMULATE}):
            return [total + terms[-1]]

    return _hoisted(rewritten(graph, rule, builder))


def _hoisted(graph: Graph) -> Graph:
    """Moves each of those additions to just after the later of its operands."""
    ready: dict[Value, int] = {}
    places: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes):
        places[node] = max(ready.get(x, -1) for x in node.inputs) if ACCUMULATE in node.hints else position
        ready.update(dict.fromkeys(node.outputs, places[node]))
    return replace(graph, nodes=tuple(sorted(graph.nodes, key=places.__getitem__)))
