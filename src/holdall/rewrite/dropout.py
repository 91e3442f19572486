"""Taking the dropout out of a graph."""

from __future__ import annotations

from holdall.ir.graph import Graph, Node
from holdall.ops.attention import Attention
from holdall.ops.pointwise import LESS_EQUAL, MULTIPLY, UNIFORM, WHERE
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier, operands, rewritten, viewed


def without_dropout(graph: Graph) -> Graph:
    """The graph with x in place of each dropout, which is where(p <= uniform, x * scale, 0) or inside attention."""

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        if isinstance(node.primitive, Attention) and node.primitive.dropout:
            return node.primitive.without_dropout(*map(copy, node.inputs))
        match operands(node.outputs[0], WHERE):
            case (kept, scaled_up, _) if (compared := operands(kept, LESS_EQUAL)) and (
                x := operands(scaled_up, MULTIPLY)
            ):
                return [copy(x[0])] if operands(viewed(compared[1]), UNIFORM) else None
        return None

    return rewritten(graph, rule).pruned()
