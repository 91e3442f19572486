"""The memory pass: what each level recomputes, accumulates and swaps. It changes no bit."""

from __future__ import annotations

from holdall.ir.graph import RECOMPUTE, SWAP, Graph
from holdall.ops.pointwise import AddN
from holdall.rewrite.accumulation import accumulated
from holdall.rewrite.config import DEFAULT_TARGET_SCOPE, MemOptType, RewriterConfig
from holdall.rewrite.fusion import fuse, unfused
from holdall.rewrite.matching import origins
from holdall.rewrite.recomputation import recomputed
from holdall.rewrite.swapping import swapped

_RECOMPUTES_CHEAP = (MemOptType.RECOMPUTATION_HEURISTICS, MemOptType.HEURISTICS)
_RECOMPUTES_HINTED = (MemOptType.MANUAL, *_RECOMPUTES_CHEAP)
_ACCUMULATES = (MemOptType.DEFAULT_MEM_OPT, MemOptType.SCHEDULING_HEURISTICS, MemOptType.HEURISTICS)
_SWAPS_IDLE = (MemOptType.SWAPPING_HEURISTICS, MemOptType.HEURISTICS)
_SWAPS_HINTED = (MemOptType.DEFAULT_MEM_OPT, MemOptType.MANUAL, *_SWAPS_IDLE)


def optimize_memory(graph: Graph, config: RewriterConfig) -> Graph:
    """Runs the parts that the level asks for. Hints belong to single ops, so fused nodes come apart meanwhile."""
    level = config.memory_optimization
    hints = {hint for node in graph.nodes for origin in origins(node) for hint in origin.hints}
    recomputes = level in _RECOMPUTES_CHEAP or (level in _RECOMPUTES_HINTED and RECOMPUTE in hints)
    swaps_hinted = level in _SWAPS_HINTED and SWAP in hints
    result = plain = graph
    if recomputes or swaps_hinted:
        result = plain = unfused(graph)
    if recomputes:
        scope = config.memory_optimizer_target_node_name_scope or DEFAULT_TARGET_SCOPE
        result = recomputed(result, scope, cheap=level in _RECOMPUTES_CHEAP)
    if level in _ACCUMULATES and any(isinstance(node.primitive, AddN) for node in result.nodes):
        result = accumulated(result)
    if swaps_hinted or level in _SWAPS_IDLE:
        result = swapped(result, idle=level in _SWAPS_IDLE)
    if result is plain:
        return graph
    return result if plain is graph else fuse(result)
