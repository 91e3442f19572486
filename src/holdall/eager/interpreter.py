"""The interpreter that runs each primitive's kernel at once."""

from collections.abc import Sequence

import numpy as np

from holdall.eager.dispatch import routine
from holdall.ops.creation import Constant, Scalar
from holdall.ops.primitive import Primitive
from holdall.ops.storage import borrowed
from holdall.ops.tensor import Tensor, Variable


class EagerInterpreter:
    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        if len(inputs) == 2:  # Spelt out, because a comprehension costs a fifth of a small op.
            return routine(primitive, inputs[0].form, inputs[1].form)(inputs)
        if len(inputs) == 1:
            return routine(primitive, inputs[0].form)(inputs)
        if inputs:
            return routine(primitive, *[x.form for x in inputs])(inputs)
        # Numbers vary without end, so they stay out of the cache.
        if isinstance(primitive, Scalar):
            return [Tensor(*borrowed(np.array(primitive.number, primitive.dtype)))]
        if isinstance(primitive, Constant):
            return [Tensor(*borrowed(primitive.array))]
        return routine(primitive)(inputs)

    def read(self, variable: Variable) -> Tensor:
        return variable.held.untracked()

    def assign(self, variable: Variable, value: Tensor) -> None:
        variable.held = value if value.form else Tensor(*borrowed(value.array))
