"""Layers on sequences: variables of `lod_level` 1, whose rows are the steps of all sequences of a batch."""

from __future__ import annotations

from typing import Any

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.fluid.layer_helper import LayerHelper
from holdall.fluid.lod import lengths_name
from holdall.fluid.variable import Variable
from holdall.nn.initial import checked_sizes

__all__ = ["sequence_conv", "sequence_first_step", "sequence_last_step", "sequence_pool"]


def _with_lengths(layer: str, x: Variable) -> dict[str, Variable]:
    """The slots of an op on sequences. Their lengths are an input of the program from the first such op on."""
    if not isinstance(x, Variable):
        raise TypeError(f"{layer} takes a Variable, but got a {type(x).__name__}")
    if not x.lod_level:
        raise InputError(
            f"{layer} takes sequences, but {x} has none; declare the data that it comes from with lod_level=1"
        )
    block = x.block.program.global_block()
    lengths = block.create_var(lengths_name(x), shape=[-1], dtype="int64", stop_gradient=True, is_data=True)
    return {"X": x, "Length": lengths}


@plain_settings
def sequence_pool(input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0) -> Variable:
    """One row for each sequence, or `pad_value` for an empty one.

    `pool_type` is "average", "sum", "sqrt" (the sum over the root of the length), "max", "first" or "last".
    """
    inputs = _with_lengths("sequence_pool", input)
    return LayerHelper("sequence_pool").op("sequence_pool", inputs, pooltype=pool_type, pad_value=float(pad_value))


def sequence_first_step(input: Variable) -> Variable:
    """The first row of each sequence."""
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    """The last row of each sequence."""
    return sequence_pool(input, "last")


@plain_settings
def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A convolution along each sequence, with zeros beyond its ends and a filter of [filter_size * width, num_filters].

    A row's window starts `padding_start` rows from it, by default `-(filter_size // 2)`.
    """
    inputs = _with_lengths("sequence_conv", input)
    checked_sizes("sequence_conv", num_filters=num_filters, filter_size=filter_size)
    if filter_stride != 1:
        raise InputError(f"sequence_conv has a filter_stride of 1 only, as in Paddle, but got {filter_stride!r}")
    if len(input._shape) != 2 or input._shape[1] < 0:
        raise InputError(f"sequence_conv takes [rows, width] with a known width, but got {input}; reshape it")
    helper = LayerHelper("sequence_conv", name)
    inputs["Filter"] = helper.parameter(param_attr, [filter_size * input._shape[1], num_filters], input.dtype)
    start = -(filter_size // 2) if padding_start is None else padding_start
    result = helper.op("sequence_conv", inputs, contextStart=start, contextLength=filter_size)
    return helper.activated(helper.with_bias(result, bias_attr, 1), act)
