"""Moves a bias, a residual and a relu into the product that they follow, while its tile is still in registers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from holdall import _native, ops
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.layout import Layout
from holdall.ir.primitive import real
from holdall.ops.creation import Scalar
from holdall.ops.fused import Fused
from holdall.ops.interpreter import apply_all
from holdall.ops.pointwise import ADD, LESS, RELU, WHERE
from holdall.ops.products import Bilinear, Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Conv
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
        pairs = [*either_order(node.inputs)] if node.primitive == ADD else [(node.inputs[0], None)]
        for product, addend in sorted(pairs, key=lambda pair: not _is_low_rank(copy(pair[0]).value)):
            maker = copy(product).value.node
            if maker is None or is_recomputed(maker):
                continue
            primitive, inputs = maker.primitive, maker.inputs
            if not isinstance(primitive, Bilinear) or primitive.relu or not primitive.max_addends or uses[product] > 1:
                continue
            primitive = replace(primitive, origins=origins(maker) + origins(node))
            if addend is None:
                return apply_all(replace(primitive, relu=True), *map(Tensor, inputs))
            if isinstance(primitive, Matmul):
                primitive = replace(primitive, is_low_rank=_is_low_rank(maker.outputs[0]))
            if (
                len(inputs) < 2 + primitive.max_addends
                and product.type.shape == shape
                and (is_ready(addend, product) or _is_low_rank(maker.outputs[0]))
                and primitive.accepts(len(inputs), Layout.dense(addend.type).broadcast_to(shape))
            ):
                return apply_all(primitive, *map(Tensor, inputs), ops.broadcast_to(copy(addend), shape))
        return None

    return rewritten(graph, rule)


def _is_low_rank(value: Value) -> bool:
    """Whether a product of few terms makes the value, as in an adapter.

    Its factors cost nothing to keep, so it can wait for the other term of a sum, and then be added to that in place.
    """
    if not (value.node and isinstance(product := value.node.primitive, Matmul) and product.terms == 1):
        return False
    terms, columns = value.node.inputs[0].type.shape[-1], value.node.inputs[1].type.shape[-1]
    return isinstance(terms, int) and isinstance(columns, int) and terms <= min(columns // 16, _native.SUM_BLOCK)


def fuse_clips(graph: Graph) -> Graph:
    """Moves into a convolution a chain that only clips its result between zero and a number, as ReLU6 does."""
    uses, clipped = graph.use_counts(), {}
    for node in graph.nodes:
        match node.primitive, node.inputs:
            case Fused() as chain, [Value(node=Node(primitive=Conv(relu=False) as conv) as maker) as x] if uses[x] == 1:
                if (ceiling := _ceiling(chain)) is not None and not is_recomputed(maker):
                    members = (*origins(maker), origins(node)[-1])
                    clipped[node] = replace(conv, relu=True, ceiling=ceiling, origins=members), maker.inputs

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        return apply_all(clipped[node][0], *map(copy, clipped[node][1])) if node in clipped else None

    return rewritten(graph, rule) if clipped else graph


def _ceiling(chain: Fused) -> float | None:
    """The `c` of a chain of one input that is `clip(x, 0, c)`."""
    terms: list[Any] = ["x"]
    for step in chain.steps:
        arguments = [terms[number] for number in step.arguments]
        terms.append(step.primitive if isinstance(step.primitive, Scalar) else (step.primitive, *arguments))
    match [terms[number] for number in chain.results]:
        case [(_, _, Scalar(number=float(ceiling)) as top, _) as result] if ceiling < math.inf:
            zero = Scalar(0.0, top.dtype, real(0.0))
            rectified = WHERE, (LESS, "x", zero), zero, "x"
            return ceiling if result == (WHERE, (LESS, top, rectified), top, rectified) else None
    return None
