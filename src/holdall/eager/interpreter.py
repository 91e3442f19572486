"""The interpreter that runs each primitive's kernel at once."""

import functools

import numpy as np

from holdall import _native
from holdall.eager.dispatch import Routine, routine
from holdall.ir.layout import Layout
from holdall.ir.primitive import Primitive
from holdall.ir.types import DType
from holdall.ops.creation import Constant, Scalar
from holdall.ops.storage import Form, borrowed, form_of, guard
from holdall.ops.tensor import FIELDS, Tensor, Variable


@functools.cache
def _number_form(dtype: DType) -> Form:
    return form_of(Layout(dtype, (), ()))


def _routine_for(primitive: Primitive, *forms: Form | None) -> Routine:
    """A primitive's routine. Constants vary without end, so they stay out of the cache of routines."""
    if isinstance(primitive, Scalar):
        number = np.array(primitive.number, primitive.dtype).tobytes()
        return _native.Literal(number, guard, FIELDS, _number_form(primitive.dtype)).run
    if isinstance(primitive, Constant):
        return lambda inputs: [Tensor(*borrowed(primitive.array))]
    return routine(primitive, *forms)


class EagerInterpreter:
    def __init__(self) -> None:
        self.apply = _native.Dispatcher(FIELDS, _routine_for, Constant).apply

    def read(self, variable: Variable) -> Tensor:
        return variable.held.untracked()

    def assign(self, variable: Variable, value: Tensor) -> None:
        variable.held = value if value.form else Tensor(*borrowed(value.array))
