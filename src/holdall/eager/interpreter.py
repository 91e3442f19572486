"""The interpreter that runs each primitive's kernel at once."""

from collections.abc import Sequence

import numpy as np

from holdall import _native
from holdall.ir.layout import Layout
from holdall.ir.types import Array
from holdall.ops.creation import Constant
from holdall.ops.faults import fault_error
from holdall.ops.interpreter import result_types
from holdall.ops.primitive import Primitive, View
from holdall.ops.tensor import Tensor, Variable

_team = _native.Team(1)


def _layout(array: Array) -> Layout:
    strides = (
        0 if size == 1 else stride // array.itemsize for size, stride in zip(array.shape, array.strides, strict=True)
    )
    return Layout(array.dtype, array.shape, tuple(strides))


def _seen(array: Array, layout: Layout) -> Array:
    """`layout` counts from the array's first element."""
    shifted = np.lib.stride_tricks.as_strided(array, (2,), (layout.offset * array.itemsize,))[1:]
    return np.lib.stride_tricks.as_strided(shifted, layout.shape, [step * array.itemsize for step in layout.strides])


class EagerInterpreter:
    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        types = result_types(primitive, [tensor.type for tensor in inputs])
        if isinstance(primitive, Constant):
            return [Tensor(primitive.array)]
        arrays = [tensor.array for tensor in inputs]
        arrays = [x if primitive.accepts(index, _layout(x)) else x.copy() for index, x in enumerate(arrays)]
        layouts = [_layout(array) for array in arrays]
        if isinstance(primitive, View):
            return [Tensor(_seen(arrays[0], layout)) for layout in primitive.view(layouts[0])]
        placed = primitive.place(layouts, types)
        results = [_seen(np.empty(each.shape, each.dtype), each) for each in placed]
        call = primitive.call(layouts, placed)
        kernel = _native.KERNELS.index(call.kernel)
        operands = list(map(_seen, arrays, call.inputs)), list(map(_seen, results, call.outputs))
        attrs = list(map(int, call.attrs))
        scratch = _native.allocate(_native.scratch_bytes(kernel, *operands, attrs))
        if fault := _native.call(_team, kernel, *operands, attrs, scratch):
            raise fault_error(primitive.name, *fault)
        return [Tensor(result) for result in results]

    def read(self, variable: Variable) -> Tensor:
        return variable.held

    def assign(self, variable: Variable, value: Tensor) -> None:
        variable.held = value
