"""Moves a bias, a residual and a relu into the product that they follow, while its tile is still in registers."""

from __future__ import annotations

from dataclasses import replace

from holdall import ops
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.layout import Layout
from holdall.ops.interpreter import apply_all
from holdall.ops.pointwise import ADD, RELU
from holdall.ops.products import Bilinear
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import Copier, either_order, is_recomputed, origins, rewritten, viewed


def fuse_epilogues(graph: Graph) -> Graph:
    uses = graph.use_counts()
    made_at = {value: position for position, node in enumerate(graph.nodes) for value in node.outputs}

    def is_ready(addend: Value, product: Value) -> bool:
        """A product that waited for a large addend would keep its factors alive meanwhile."""
        return addend.type != product.type or made_at.get(viewed(addend), -1) < made_at[product]

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        if node.primitive not in (ADD, RELU) or is_recomputed(node):
            return None
        shape = node.outputs[0].type.shape
        for product, addend in either_order(node.inputs) if node.primitive == ADD else [(node.inputs[0], None)]:
            maker = copy(product).value.node
            if maker is None or is_recomputed(maker):
                continue
            primitive, inputs = maker.primitive, maker.inputs
            if not isinstance(primitive, Bilinear) or primitive.relu or not primitive.max_addends or uses[product] > 1:
                continue
            primitive = replace(primitive, origins=origins(maker) + origins(node))
            if addend is None:
                return apply_all(replace(primitive, relu=True), *map(Tensor, inputs))
            if (
                len(inputs) < 2 + primitive.max_addends
                and product.type.shape == shape
                and is_ready(addend, product)
                and primitive.accepts(len(inputs), Layout.dense(addend.type).broadcast_to(shape))
            ):
                return apply_all(primitive, *map(Tensor, inputs), ops.broadcast_to(copy(addend), shape))
        return None

    return rewritten(graph, rule)
