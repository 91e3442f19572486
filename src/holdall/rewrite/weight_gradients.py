"""Makes a weight's gradient in the weight's own layout, and in one buffer."""

from __future__ import annotations

from collections import Counter

from holdall.ir.graph import Node, Value
from holdall.ops.indexing import ScatterAdd
from holdall.ops.interpreter import apply_all
from holdall.ops.pointwise import ADD
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Transpose
from holdall.rewrite.matching import Copier, either_order, number, operands, origin


def swap_transposed_product(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    """Turns (a @ b).T into b.T @ a.T."""
    if not isinstance(node.primitive, Transpose) or uses[node.inputs[0]] > 1:
        return None
    match origin(node.inputs[0]):
        case Matmul(batch=batch, rows=rows, terms=terms, relu=False) as matmul, (a, b):
            cut, rank = batch + rows, node.inputs[0].type.rank
            if node.primitive.axes == (*range(batch), *range(cut, rank), *range(batch, cut)):
                factors = matmul.swapped(copy(b), terms), matmul.swapped(copy(a), rows)
                return apply_all(Matmul(batch, rank - cut, terms), *factors)
    return None


def scatter_in_place(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    """Adds rows straight to a table, where a tied embedding's gradient adds them to zeros first."""
    for table, scattered in either_order(operands(node.outputs[0], ADD)):
        match operands(scattered, ScatterAdd()):
            case (zeros, *rest) if number(zeros) == 0 and uses[scattered] == 1 and table.type == zeros.type:
                return apply_all(ScatterAdd(), copy(table), *map(copy, rest))
    return None
