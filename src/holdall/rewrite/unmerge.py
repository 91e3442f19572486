"""Undoes the merging of leading axes, as in reshape[batch*sequence, features] -> product -> reshape back.

Sums are cut into blocks at examples and tiles follow the batch, so the batch must stay an axis of its own. The
merging reshape sinks past each node that treats rows alike, until it meets the reshape that cancels it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from holdall import _native, ops
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.primitive import Primitive
from holdall.ir.sizes import Shape, product
from holdall.ops.interpreter import apply_all
from holdall.ops.normalization import Normalize, Softmax, SoftmaxStats
from holdall.ops.pointwise import Mapped
from holdall.ops.products import Matmul
from holdall.ops.reductions import Reduce
from holdall.ops.slicing import Concatenate, Slice, Split
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape, Transpose
from holdall.rewrite.matching import Copier, origin, rewritten, update_chains


def unmerge_leading_axes(graph: Graph) -> Graph:
    if not any(_merged_sizes(node.outputs[0]) for node in graph.nodes):
        return graph
    updating = update_chains(graph)  # They keep the parameter's shape.

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        sharing = [] if node in updating else _sharing_first_axis(node)
        factors = next(filter(None, (_merged_sizes(copy(node.inputs[index]).value) for index in sharing)), None)
        if not factors or max(x.type.rank for x in node.inputs + node.outputs) + len(factors) > _native.MAX_RANK:
            return None
        inputs = list(map(copy, node.inputs))
        for index in sharing:
            inputs[index] = ops.reshape(inputs[index], factors + inputs[index].shape[1:])
        results = apply_all(_widened(node.primitive, len(factors) - 1), *inputs)
        return [ops.reshape(new, old.type.shape) for new, old in zip(results, node.outputs, strict=True)]

    return rewritten(graph, rule)


def _merged_sizes(value: Value) -> Shape:
    """The sizes that a reshape merged into the value's first axis, if it did."""
    primitive, sources = origin(value)
    if isinstance(primitive, Reshape) and value.type.rank:
        before = sources[0].type.shape
        for count in range(1, len(before) + 1):
            if product(before[:count]) == value.type.shape[0]:
                return before[:count] if count > 1 else ()
    return ()


def _sharing_first_axis(node: Node) -> Sequence[int]:
    """The inputs whose first axis is that of the results, where the node treats all its positions alike."""
    rank, every = node.outputs[0].type.rank, range(len(node.inputs))
    match node.primitive:
        case Mapped() if rank:
            return [index for index, x in enumerate(node.inputs) if x.type.rank == rank and x.type.shape[0] != 1]
        case Matmul(batch=batch, rows=rows) if batch or rows:
            return [index for index in every if batch or index != 1]
        case Softmax() | Normalize() if rank > 1:
            return every
        case SoftmaxStats() if rank:
            return (0, 1)
        case Transpose(axes=axes) if axes[0] == 0:
            return every
        case Reduce(axes=axes) if 0 not in axes:
            return every
        case Slice(axis=axis) | Split(axis=axis) | Concatenate(axis=axis) if axis:
            return every
    return ()


def _widened(primitive: Primitive, extra: int) -> Primitive:
    """The primitive for operands whose first axis has become `extra` more."""
    match primitive:
        case Matmul(batch=0):
            return replace(primitive, rows=primitive.rows + extra)
        case Matmul():
            return replace(primitive, batch=primitive.batch + extra)
        case Transpose(axes=axes):
            return Transpose((*range(extra), *(axis + extra for axis in axes)))
        case Reduce(axes=axes):
            return replace(primitive, axes=tuple(axis + extra for axis in axes))
        case Slice() | Split() | Concatenate():
            return replace(primitive, axis=primitive.axis + extra)
    return primitive
