"""Works out nodes that read only constants, with the very kernels that the graph would have run."""

from __future__ import annotations

from holdall import ops
from holdall.ir.graph import Value
from holdall.ir.layout import Layout
from holdall.ir.primitive import Primitive, View
from holdall.ir.types import ValueType
from holdall.ops.creation import Constant, Scalar, literal
from holdall.ops.interpreter import apply, apply_all, at_once
from holdall.ops.pointwise import Pointwise, SwapIn, SwapOut
from holdall.ops.tensor import Tensor
from holdall.rewrite.matching import number, origin, viewed

LARGEST_FOLDED_BYTES = 256 << 10  # A constant stays in memory for good, and outside any budget.


def folded(primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    if isinstance(primitive, View | SwapOut | SwapIn) or primitive.checks_data or not all(map(_is_known, inputs)):
        return None
    result, *others = primitive.infer([x.type for x in inputs])
    numbers = [known for x in inputs if (known := number(x)) is not None]
    if isinstance(primitive, Pointwise) and len(numbers) == len(inputs):
        with at_once():
            each = apply(primitive, *map(ops.scalar, numbers, (x.type.dtype for x in inputs)))
        return ops.broadcast_to(ops.scalar(each.array.item(), result.dtype), result.shape)
    if others or not all(map(_is_small, (result, *(x.type for x in inputs)))):
        return None
    with at_once():
        operands = [tensor for x in inputs if (tensor := _evaluated(x)) is not None]
        if len(operands) < len(inputs):
            return None
        whole = apply(primitive, *operands)
    return literal(whole.array.copy())


def _is_known(value: Value) -> bool:
    return isinstance(origin(viewed(value))[0], Constant) or number(value) is not None


def _is_small(value_type: ValueType) -> bool:
    return isinstance(value_type.nbytes, int) and 0 < value_type.nbytes <= LARGEST_FOLDED_BYTES


def _evaluated(value: Value) -> Tensor | None:
    """A known value, unless a view on the way to it has symbolic sizes."""
    views = []
    while value.node and value.node.inputs:
        views.append((value.node, value.node.outputs.index(value)))
        value = value.node.inputs[0]
    source, _ = origin(value)
    assert isinstance(source, Constant | Scalar)
    tensor = ops.constant(source.array) if isinstance(source, Constant) else apply(source)
    for node, index in reversed(views):
        assert isinstance(node.primitive, View)
        layouts = node.primitive.view(Layout.dense(tensor.type))
        if not all(isinstance(size, int) for layout in layouts for size in (*layout.shape, layout.offset)):
            return None
        tensor = apply_all(node.primitive, tensor)[index]
    return tensor
