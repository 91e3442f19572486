"""An interpreter that works out small tensors during import, so that shape arithmetic leaves no nodes behind.

A known tensor holds its array. If some entries are symbolic sizes, the array has Python objects in it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.tracing import Inner
from holdall.formats.onnx.measuring import Measurer, needs_run
from holdall.formats.onnx.node_limit import NodeCounter
from holdall.ir import sizes
from holdall.ir.graph import Value
from holdall.ir.layout import Layout
from holdall.ir.primitive import Primitive, View
from holdall.ir.sizes import Dim, Size, at_least, is_measured, typical
from holdall.ir.types import INT64, Array, DType, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Scalar, literal
from holdall.ops.indexing import Take
from holdall.ops.interpreter import apply_all, at_once, current, result_types, using
from holdall.ops.pointwise import Cast, Function
from holdall.ops.reductions import Reduce
from holdall.ops.slicing import Concatenate
from holdall.ops.substitution import bound
from holdall.ops.tensor import Tensor, Variable

SMALL = 1024  # The most elements in a tensor that is worked out, or kept as a literal.
_LONGEST_SIZE = 400  # In characters. Squaring a sum again and again would take all memory.
_OPERANDS_PER_NODE, _LETTERS_PER_NODE = 4, 256  # So many of either take about as much as a node.


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise InputError("an integer is divided by 0")
    a_sign, b_sign = (1 if at_least(each, 0) else -1 for each in (a, b))
    return a * a_sign // (b * b_sign) * a_sign * b_sign


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "negative": operator.neg,
    "abs": lambda a: sizes.larger(a, -a),
    "relu": lambda a: sizes.larger(a, 0),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncated_quotient,
    "fmod": lambda a, b: a - _truncated_quotient(a, b) * b,
    "maximum": sizes.larger,
    "minimum": sizes.smaller,
    "equal": sizes.is_equal,
    "less": lambda a, b: not at_least(a, b),
    "less_equal": lambda a, b: at_least(b, a),
    "where": lambda condition, a, b: a if condition else b,
}


def known(entries: Array | Sequence[Dim], dtype: DType = INT64) -> Tensor:
    """A tensor with these entries, which may be symbolic."""
    array = entries if isinstance(entries, np.ndarray) else np.array(entries, object)
    if array.dtype != object or not any(isinstance(entry, Size) for entry in array.flat):
        array = _wrapped(array).astype(dtype) if array.dtype == object and dtype.kind in "iu" else array.astype(dtype)
    tensor = Tensor(array)
    tensor.type = ValueType(dtype, array.shape)
    return tensor


def _wrapped(integers: Array) -> Array:
    return np.array([int(entry) % 2**64 for entry in integers.flat], np.uint64).reshape(integers.shape)


def is_known(tensor: Tensor) -> bool:
    return not isinstance(tensor.source, Value)


def depends_on_data(tensor: Tensor) -> bool:
    """Whether a tensor would be unknown even if the inputs' sizes were numbers."""
    return not is_known(tensor) and needs_run(tensor.value)


def with_numbers(tensor: Tensor, numbers: Mapping[str, int]) -> Tensor:
    """A known tensor, with numbers for some of the names in it."""
    if tensor.array.dtype != object:
        return tensor
    return known(
        np.array([bound(x, numbers) for x in tensor.array.flat], object).reshape(tensor.array.shape), tensor.dtype
    )


def _viewed(array: Array, layout: Layout) -> Array:
    positions = np.array(layout.offset)
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        positions = positions[..., None] + np.arange(typical(size)) * typical(stride)
    return np.reshape(array.take(positions.reshape(-1)), positions.shape)


def _on_sizes(primitive: Primitive, inputs: Sequence[Tensor]) -> Any:
    """The only result of a primitive on symbolic entries, or None if it has to wait for the run."""
    arrays = [tensor.array.astype(object) for tensor in inputs]
    match primitive:
        case Scalar(number):
            return number
        case Cast(dtype) if dtype.itemsize >= 4:  # Sizes are exact as floats too, which is how Range often gets them.
            return arrays[0]
        case Concatenate(axis):
            return np.concatenate(arrays, axis)
        case Take() if inputs[1].array.dtype != object:
            return arrays[0].take(inputs[1].array, 0)
        case Reduce("sum", axes) if inputs[0].dtype.kind == "i":
            return arrays[0].sum(axes, keepdims=True)
        case Function("less" | "less_equal") if any(is_measured(entry) for array in arrays for entry in array.flat):
            return None  # As often false as true, so it is no use to assume either.
        case Function(op) if op in _ON_SIZES and inputs[-1].dtype.kind == "i":
            if any(len(str(entry)) > _LONGEST_SIZE for array in arrays for entry in array.flat):
                raise InputError("its symbolic sizes grow without bound")
            return np.frompyfunc(_ON_SIZES[op], len(arrays), 1)(*arrays)
    return None


def _worked_out(primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    types = result_types(primitive, [tensor.type for tensor in inputs])
    if not all(map(_is_small, types)):
        return None
    if isinstance(primitive, View):
        layouts = primitive.view(Layout.dense(inputs[0].type))
        if not all(isinstance(layout.offset, int) for layout in layouts):
            return None
        return [known(_viewed(inputs[0].array, layout), layout.dtype) for layout in layouts]
    if isinstance(primitive, Scalar | Concatenate) or any(tensor.array.dtype == object for tensor in inputs):
        result = _on_sizes(primitive, inputs)
        return None if result is None else [known(np.asarray(result, object), types[0].dtype)]
    with at_once():
        return [known(result.array, result.dtype) for result in apply_all(primitive, *inputs)]


class Folder:
    """Works out the primitives whose operands are known, and passes the others to `builder`."""

    def __init__(self, builder: GraphBuilder, numbers: Mapping[str, int], counter: NodeCounter) -> None:
        self.builder, self.measurer, self.counter = builder, Measurer(numbers), counter
        self.shared: dict[Hashable, Tensor] = {}  # For operators that must not do the same work twice.
        self._placed: dict[int, tuple[Tensor, Tensor]] = {}

    def inside(self, inner: Inner) -> Folder:
        """Makes the folder of a branch or a body. One that is built again, for a run, counts its nodes from 0."""
        is_rebuilt = inner.numbers != self.measurer.numbers
        return Folder(inner, inner.numbers, NodeCounter(self.counter.path) if is_rebuilt else self.counter)

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = self._applied(primitive, inputs)
        operands, letters = [*inputs, *results], len(self.builder.label.name) if self.builder.label else 0
        symbolic = sum(x.array.size - 1 for x in operands if is_known(x) and x.array.dtype == object and x.array.size)
        self.counter.add(
            1 + (len(operands) + symbolic) // _OPERANDS_PER_NODE + len(results) * letters // _LETTERS_PER_NODE
        )
        return results

    def _applied(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        if all(map(is_known, inputs)) and not primitive.ends_stage and (results := _worked_out(primitive, inputs)):
            return results
        placed = [self.placed(tensor) for tensor in inputs]
        with using(self.builder):
            return self.builder.apply(primitive, placed)

    def placed(self, tensor: Tensor) -> Tensor:
        """The tensor as a value of the graph."""
        if is_known(tensor) and id(tensor) not in self._placed:
            reader = self.builder.label.name if self.builder.label else "output"
            first = len(self.builder.nodes)
            with using(self.builder), self.builder.named(f"{reader}/constant"):
                self._placed[id(tensor)] = tensor, _as_nodes(tensor.array, tensor.dtype)
            self.counter.add(len(self.builder.nodes) - first)
        return self._placed[id(tensor)][1] if is_known(tensor) else tensor

    def read(self, variable: Variable) -> Tensor:
        return self.builder.read(variable)

    def assign(self, variable: Variable, value: Tensor) -> None:
        self.builder.assign(variable, self.placed(value))


def folder() -> Folder:
    """The `Folder` of the graph that is being imported."""
    interpreter = current()
    assert isinstance(interpreter, Folder)
    return interpreter


def _is_small(value_type: ValueType) -> bool:
    fixed = [size for size in value_type.shape if isinstance(size, int)]
    return len(fixed) == value_type.rank and math.prod(filter(None, fixed)) <= SMALL


def _as_nodes(array: Array, dtype: DType) -> Tensor:
    if array.dtype == object:
        if len(set(array.flat)) == 1:
            return ops.broadcast_to(ops.scalar(array.flat[0], dtype), array.shape)
        return ops.reshape(ops.stack([ops.scalar(entry, dtype) for entry in array.flat]), array.shape)
    if array.size > 1 and array.tobytes() == array.flat[0].tobytes() * array.size:
        return ops.broadcast_to(ops.scalar(array.flat[0].item(), dtype), array.shape)
    return literal(array)
