"""The only pass that changes the arithmetic: it replaces patterns of nodes by better ones."""

from holdall.ir.graph import RECOMPUTED, Graph, Node
from holdall.ops.tensor import Tensor
from holdall.rewrite.attention import fuse_attention
from holdall.rewrite.decoding import read_codes
from holdall.rewrite.matching import Copier, is_recomputed, rewritten
from holdall.rewrite.norms import fuse_norm
from holdall.rewrite.weight_gradients import scatter_in_place, swap_transposed_product

PATTERNS = (read_codes, fuse_attention, fuse_norm, scatter_in_place, swap_transposed_product)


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
