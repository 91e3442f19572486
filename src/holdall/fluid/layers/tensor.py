"""Layers that declare, fill or rearrange tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from holdall.base.settings import plain_settings
from holdall.fluid import unique_name
from holdall.fluid.framework import default_main_program
from holdall.fluid.layer_helper import LayerHelper, filled_variable
from holdall.fluid.param_attr import as_attr
from holdall.fluid.variable import LOD_TENSOR, Parameter, Variable
from holdall.ir.types import Array
from holdall.ops.tensor import checked_dtype

__all__ = [
    "assign",
    "cast",
    "concat",
    "create_global_var",
    "create_parameter",
    "data",
    "fill_constant",
    "reshape",
    "split",
    "sums",
    "transpose",
]


@plain_settings
def data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: DTypeLike = "float32",
    lod_level: int = 0,
    type: str = LOD_TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """Declares an input, whose feeds are not checked. A batch axis goes in front, unless a size is unknown.

    With `lod_level` 1 it takes sequences, and that axis counts the steps of them all.
    """
    is_whole = not append_batch_size or any(size is None or size < 0 for size in shape)
    block, sizes = default_main_program().global_block(), tuple(shape) if is_whole else (-1, *shape)
    return block.create_var(
        name, shape=sizes, dtype=dtype, lod_level=lod_level, type=type, stop_gradient=stop_gradient, is_data=True
    )


def checked_data(name: str, shape: Sequence[int | None], dtype: DTypeLike = "float32", lod_level: int = 0) -> Variable:
    """An input of exactly this shape and type, against which its feeds are checked."""
    variable = data(name, shape, False, dtype, lod_level)
    variable.need_check_feed = True
    return variable


@plain_settings
def create_parameter(
    shape: Sequence[int],
    dtype: DTypeLike,
    name: str | None = None,
    attr: Any = None,
    is_bias: bool = False,
    default_initializer: Any = None,
) -> Parameter:
    """A parameter that belongs to no layer."""
    attr = as_attr(attr)
    named = replace(attr, name=attr.name or name) if attr else False
    return LayerHelper("create_parameter", name).parameter(named, shape, dtype, default_initializer, is_bias)


@plain_settings
def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: DTypeLike,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    """A variable that starts as `value`: at startup if it is persistable, and otherwise at each run."""
    name = name or unique_name.generate("global_var")
    if persistable:
        return filled_variable(name, shape, dtype, value)
    return fill_constant(shape, dtype, value, out=default_main_program().global_block().create_var(name))


@plain_settings
def fill_constant(
    shape: Sequence[int], dtype: DTypeLike, value: float, force_cpu: bool = False, out: Variable | None = None
) -> Variable:
    """A tensor with one number everywhere."""
    attrs = {"shape": list(shape), "dtype": checked_dtype(dtype).name, "value": value}
    result = LayerHelper("fill_constant").op_into(out, "fill_constant", {}, **attrs)
    result.stop_gradient = True
    return result


def assign(input: Variable | Array, output: Variable | None = None) -> Variable:
    """A variable's value or an array, in a new variable or in `output`."""
    if isinstance(input, Variable):
        return LayerHelper("assign").op_into(output, "assign", {"X": input})
    return LayerHelper("assign").op_into(output, "assign_value", {}, values=np.asarray(input))


def cast(x: Variable, dtype: DTypeLike) -> Variable:
    """x with another element type."""
    return LayerHelper("cast").op("cast", {"X": x}, out_dtype=checked_dtype(dtype).name)


def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    """The sum of the tensors."""
    return LayerHelper("sum").op_into(out, "sum", {"X": input})


@plain_settings
def reshape(
    x: Variable,
    shape: Sequence[int],
    actual_shape: None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """Gives x another shape, in which a 0 copies the size of that axis and one size may be -1."""
    if actual_shape is not None:
        raise TypeError("reshape takes no actual_shape; give the sizes in shape, with 0 and -1 for those that vary")
    helper = LayerHelper("reshape2", name)
    return helper.activated(helper.op("reshape2", {"X": x}, shape=list(shape)), act)


@plain_settings
def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """x with its axes in the given order."""
    return LayerHelper("transpose", name).op("transpose2", {"X": x}, axis=list(perm))


@plain_settings
def concat(input: Sequence[Variable], axis: int = 0, name: str | None = None) -> Variable:
    """The tensors joined along an axis."""
    return LayerHelper("concat", name).op("concat", {"X": input}, axis=axis)


@plain_settings
def split(
    input: Variable, num_or_sections: int | Sequence[int], dim: int = -1, name: str | None = None
) -> list[Variable]:
    """Splits a tensor into so many equal parts, or into parts of the given sizes, of which one may be -1."""
    helper = LayerHelper("split", name)
    num, sections = (0, list(num_or_sections)) if isinstance(num_or_sections, Sequence) else (int(num_or_sections), [])
    names = [helper.new_name() for _ in sections or range(num)]
    return helper.block._append_new(
        "split", {"X": input}, {"axis": dim, "num": num, "sections": sections}, {"Out": names}
    )
