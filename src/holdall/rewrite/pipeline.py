"""The passes that every graph goes through. They run on symbolic sizes, before any budget is looked at."""

from holdall.ir.graph import Graph
from holdall.rewrite.attention import fuse_attention
from holdall.rewrite.epilogues import fuse_epilogues
from holdall.rewrite.fusion import fuse_pointwise
from holdall.rewrite.norms import fuse_norms
from holdall.rewrite.simplify import simplify
from holdall.rewrite.unmerge import unmerge_leading_axes
from holdall.rewrite.weight_gradients import scatter_in_place, swap_transposed_products

PASSES = (
    unmerge_leading_axes,
    simplify,
    fuse_attention,  # Only this pass and the next two change the arithmetic.
    fuse_norms,
    scatter_in_place,
    swap_transposed_products,
    simplify,
    fuse_epilogues,
    fuse_pointwise,
)


def optimized(graph: Graph) -> Graph:
    """The same function under the same names, in fewer and larger kernels. It can be differentiated and run again."""
    for rewrite in PASSES:
        graph = rewrite(graph)
    return graph
