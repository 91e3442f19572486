"""Computes only the rows that are read, where a small slice is all that is taken from a value.

A classifier that reads one token needs its last layer for that token alone. The slice moves up past each node that
treats the positions of that axis independently, and no kernel's bits depend on how many of those there are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from holdall.ir.graph import Graph, Node, Value
from holdall.ir.layout import replaced
from holdall.ir.sizes import product, typical
from holdall.ops.attention import Attention
from holdall.ops.cache import CachedAttention
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.normalization import Normalize, Softmax
from holdall.ops.pointwise import Copy, Mapped
from holdall.ops.products import Matmul
from holdall.ops.rotary import Rotate
from holdall.ops.slicing import Slice
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape, Transpose
from holdall.rewrite.matching import Copier, rewritten

_QUERIES = 2


def narrow(graph: Graph) -> Graph:
    narrowed = _narrowed_nodes(graph)
    if not narrowed:
        return graph

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        if node not in narrowed:
            return [copy(node.inputs[0])] if node.inputs and node.inputs[0].node in narrowed else None
        cut, input_cuts = narrowed[node]
        inputs = [
            copy(x) if own is None or x.node in narrowed else apply(own, copy(x))
            for x, own in zip(node.inputs, input_cuts, strict=True)
        ]
        if isinstance(node.primitive, Reshape):
            return apply_all(Reshape(replaced(node.primitive.shape, cut.axis, cut.count)), *inputs)
        return apply_all(node.primitive, *inputs)

    return rewritten(graph, rule)


def _narrowed_nodes(graph: Graph) -> dict[Node, tuple[Slice, list[Slice | None]]]:
    """Each node whose readers all take one slice: that slice, and what it needs of each input. None is the whole."""
    needs: defaultdict[Value, set[Slice | None]] = defaultdict(set, {value: {None} for value in graph.results})
    narrowed = {}
    for node in reversed(graph.nodes):
        cuts = {cut for y in node.outputs for cut in needs.pop(y, ())}
        input_cuts = [_small_slice(node)] * len(node.inputs)
        if len(cuts) == 1 and (cut := cuts.pop()) and (axes := _input_axes(node, cut.axis)):
            input_cuts = [None if axis is None else replace(cut, axis=axis) for axis in axes]
            narrowed[node] = cut, input_cuts
        for x, own in zip(node.inputs, input_cuts, strict=True):
            needs[x].add(own)
    return narrowed


def _small_slice(node: Node) -> Slice | None:
    """The node's slice, if it takes at most half. More would save little, and cost a copy before each product."""
    cut = node.primitive
    if isinstance(cut, Slice) and 0 < 2 * typical(cut.count) <= typical(node.inputs[0].type.shape[cut.axis]):
        return cut
    return None


def _input_axes(node: Node, axis: int) -> Sequence[int | None]:
    """For each input, the axis that runs along this one of the results. Empty if the node mixes its positions."""
    shape, count = node.outputs[0].type.shape, len(node.inputs)
    match node.primitive:
        case Mapped() if not isinstance(node.primitive, Copy):
            aligned = [(x.type.shape, axis - len(shape) + x.type.rank) for x in node.inputs]
            return [own if own >= 0 and sizes[own] != 1 else None for sizes, own in aligned]
        case Matmul(batch=batch, rows=rows) if axis < batch + rows:
            return [None if index == 1 and axis >= batch else axis for index in range(count)]
        case Attention() if axis == _QUERIES:
            return [axis, None, None, *[axis] * (count - 3)]
        case CachedAttention() if axis == _QUERIES:
            return [axis, *[None] * (count - 3), axis, axis]
        case Rotate() if axis == _QUERIES:
            return [axis, *(None if x.type.shape[1] == 1 else 1 for x in node.inputs[1:])]
        case Normalize() | Softmax() if axis < len(shape) - 1:
            return [axis]
        case Transpose(axes=axes):
            return [axes[axis]]
        case Reshape():
            sizes, before = node.inputs[0].type.shape, product(shape[:axis])
            return [own for own, size in enumerate(sizes) if size == shape[axis] and product(sizes[:own]) == before][:1]
    return ()
