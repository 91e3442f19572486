"""The passes that every graph goes through. They run on symbolic sizes, before any budget is looked at."""

from holdall.ir.graph import Graph, Node
from holdall.ops.tensor import Tensor
from holdall.rewrite.attention import fuse_attention
from holdall.rewrite.epilogues import fuse_epilogues
from holdall.rewrite.fusion import fuse_pointwise
from holdall.rewrite.matching import Copier, rewritten
from holdall.rewrite.norms import fuse_norm
from holdall.rewrite.simplify import simplify
from holdall.rewrite.unmerge import unmerge_leading_axes
from holdall.rewrite.weight_gradients import scatter_in_place, swap_transposed_product

PATTERNS = (fuse_attention, fuse_norm, scatter_in_place, swap_transposed_product)


def replace_patterns(graph: Graph) -> Graph:
    """The only pass that changes the arithmetic. Each pattern is tried at each node."""
    uses = graph.use_counts()

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        return next(filter(None, (pattern(node, copy, uses) for pattern in PATTERNS)), None)

    return rewritten(graph, rule)


PASSES = (unmerge_leading_axes, simplify, replace_patterns, simplify, fuse_epilogues, fuse_pointwise)


def optimized(graph: Graph) -> Graph:
    """The same function under the same names, in fewer and larger kernels. It can be differentiated and run again."""
    for rewrite in PASSES:
        graph = rewrite(graph)
    return graph
