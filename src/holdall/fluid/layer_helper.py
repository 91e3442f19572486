"""What layers share: naming, making parameters, and appending ops to the default programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.fluid import unique_name
from holdall.fluid.framework import declared_in, default_main_program, default_startup_program
from holdall.fluid.initializer import Constant, Xavier
from holdall.fluid.param_attr import as_attr
from holdall.fluid.variable import Parameter, Variable
from holdall.ops.tensor import checked_dtype


class LayerHelper:
    """One call of a layer, such as `fc_0`."""

    def __init__(self, layer_type: str, name: str | None = None) -> None:
        self.name = name or unique_name.generate(layer_type)
        self.block = default_main_program().current_block()

    def new_name(self) -> str:
        return self.block._free_name(f"{self.name}.tmp")

    def op(self, op_type: str, inputs: Mapping[str, Any], slot: str = "Out", /, **attrs: Any) -> Variable:
        return self.block._append_new(op_type, inputs, attrs, {slot: [self.new_name()]})[0]

    def op_into(self, out: Variable | None, op_type: str, inputs: Mapping[str, Any], /, **attrs: Any) -> Variable:
        if out is None:
            return self.op(op_type, inputs, **attrs)
        self.block.append_op(op_type, inputs, {"Out": out}, attrs)
        return out

    def parameter(
        self, given: Any, shape: Sequence[int], dtype: DTypeLike, default: Any = None, is_bias: bool = False
    ) -> Parameter:
        attr, dtype = as_attr(given), checked_dtype(dtype)
        if attr is None:
            raise InputError(f"{self.name} cannot do without this parameter, so its attribute cannot be False")
        name = attr.name or self.block._free_name(f"{self.name}.{'b' if is_bias else 'w'}")
        new = Parameter(
            self.block.program.global_block(),
            name,
            tuple(shape),
            dtype,
            initializer=attr.initializer or default or (Constant() if is_bias or dtype.kind != "f" else Xavier()),
            trainable=attr.trainable,
            optimize_attr={"learning_rate": attr.learning_rate},
            regularizer=attr.regularizer,
            gradient_clip_attr=attr.gradient_clip,
            do_model_average=attr.do_model_average,
        )
        parameter = persistent(new)
        assert isinstance(parameter, Parameter)
        return parameter

    def with_bias(self, x: Variable, bias_attr: Any, axis: int) -> Variable:
        if bias_attr is False:
            return x
        bias = self.parameter(bias_attr, [x._shape[axis]], x.dtype, is_bias=True)
        return self.op("elementwise_add", {"X": x, "Y": bias}, axis=axis)

    def activated(self, x: Variable, act: str | None) -> Variable:
        return x if act is None else self.op(act, {"X": x})


def persistent(new: Variable) -> Variable:
    """Declares a variable in its block and in the startup program, where a name's first initializer wins."""
    startup = default_startup_program().global_block()
    is_first = not startup.has_var(new.name)
    variable = new.block._declare(new)
    twin = declared_in(startup, variable)
    if is_first:
        new.initializer(twin, startup)
    return variable


def filled_variable(name: str, shape: Sequence[int], dtype: DTypeLike, value: float) -> Variable:
    """A persistable variable of the default programs that starts as one number."""
    block, dtype = default_main_program().global_block(), checked_dtype(dtype)
    return persistent(
        Variable(block, name, tuple(shape), dtype, persistable=True, stop_gradient=True, initializer=Constant(value))
    )
