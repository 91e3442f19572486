"""Replaces patterns of nodes by better ones, which may round differently. The two for weights' gradients are here."""

from collections import Counter

from holdall.ir.graph import RECOMPUTED, Graph, Node, Value
from holdall.ops.indexing import ScatterAdd
from holdall.ops.interpreter import apply_all
from holdall.ops.pointwise import ADD
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Transpose
from holdall.rewrite.attention import find_spans, fuse_attention
from holdall.rewrite.decoding import read_codes
from holdall.rewrite.matching import Copier, either_order, is_recomputed, number, operands, origin, rewritten
from holdall.rewrite.norms import fuse_norm


def swap_transposed_product(node: Node, copy: Copier, uses: Counter[Value]) -> list[Tensor] | None:
    """Turns (a @ b).T into b.T @ a.T, so that a weight's gradient is made in the weight's own layout."""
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


PATTERNS = (read_codes, fuse_attention, find_spans, fuse_norm, scatter_in_place, swap_transposed_product)


def replace_patterns(graph: Graph) -> Graph:
    """Tries each pattern at each node. A recomputed node stays, and so does its original, to keep them equal."""
    uses = graph.use_counts()
    copied = {node.name.removeprefix(RECOMPUTED) for node in graph.nodes if is_recomputed(node)}
    uses.update(value for node in graph.nodes if node.name in copied for value in node.outputs)

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        if node.name.removeprefix(RECOMPUTED) in copied:
            return None
        for pattern in PATTERNS:
            if results := pattern(node, copy, uses):
                return results
        return None

    return rewritten(graph, rule)
