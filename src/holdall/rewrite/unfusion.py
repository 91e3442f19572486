"""Takes fused nodes apart again, into nodes with the names and hints that they had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from holdall.ir.graph import Graph, Origin
from holdall.ir.primitive import Primitive
from holdall.ops.builder import GraphBuilder
from holdall.ops.fused import Fused
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import ADD, RELU, clip
from holdall.ops.products import Bilinear
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Conv
from holdall.rewrite.matching import rewritten


def unfused(graph: Graph) -> Graph:
    """The graph with every fused node taken apart, or the graph itself if it has none."""
    if not any(node.primitive.origins for node in graph.nodes):
        return graph
    builder = GraphBuilder()
    return rewritten(graph, lambda node, copy: taken_apart(builder, node.primitive, [*map(copy, node.inputs)]), builder)


def taken_apart(builder: GraphBuilder, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Applies the ops of a fused primitive one by one, in the active builder. None for any other primitive."""
    origins = iter(primitive.origins)

    def step(part: Primitive, *operands: Tensor) -> Tensor:
        with builder.named(*next(origins, Origin(part.name, frozenset()))):
            return apply(part, *operands)

    match primitive, inputs:
        case Conv(ceiling=float(ceiling)) as conv, _:
            plain = replace(conv.unclipped, origins=conv.origins[:-1])
            [total] = taken_apart(builder, plain, inputs) or [step(replace(plain, origins=()), *inputs)]
            with builder.named(*conv.origins[-1]):
                return [clip(total, 0, ceiling)]
        case Bilinear(relu=relu), [a, b, *addends] if relu or addends:
            total = step(replace(primitive, relu=False, origins=()), a, b)
            for addend in addends:
                total = step(ADD, total, addend)
            return [step(RELU, total) if relu else total]
        case Fused(steps, results), _:
            values = list(inputs)
            for each in steps:
                values.append(step(each.primitive, *(values[number] for number in each.arguments)))
            return [values[number] for number in results]
    return None
