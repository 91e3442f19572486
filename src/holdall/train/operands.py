"""Finding where a batch's own numbers meet a trainable weight.

That weight's gradient is a product with them, so it is NaN if one of them is infinite, even where a later tanh keeps
the loss finite. A step can check them before it changes anything. Checking every gradient instead would mean holding
all gradients at once.
"""

from __future__ import annotations

from holdall.ir.graph import Graph, Value
from holdall.ops.pointwise import MULTIPLY
from holdall.ops.products import Bilinear
from holdall.rewrite.matching import either_order, viewed


def first_operands(graph: Graph) -> dict[Value, list[str]]:
    """What the first layers make of the float inputs and multiply by trainable weights, with those weights' names."""
    weights = {each.value: name for name, each in graph.parameters.items() if each.trainable}
    inputs = {value for value in graph.inputs.values() if value.type.dtype.kind == "f"}
    fed = set(inputs)
    found: dict[Value, list[str]] = {}
    for node in graph.nodes:
        if fed.isdisjoint(node.inputs):
            continue
        is_layer = isinstance(node.primitive, Bilinear)
        if is_layer or node.primitive == MULTIPLY:
            for operand, weight in either_order(node.inputs[:2]):
                if viewed(weight) in weights and (operand in fed if is_layer else viewed(operand) in inputs):
                    found.setdefault(viewed(operand), []).append(weights[viewed(weight)])
        if not is_layer:
            fed.update(node.outputs)
    return found
