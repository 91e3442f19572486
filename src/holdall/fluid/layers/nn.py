"""The layers of neural networks. Images are [batch, channels, height, width]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.fluid.initializer import Constant, Normal
from holdall.fluid.layer_helper import LayerHelper, filled_variable
from holdall.fluid.param_attr import ParamAttr
from holdall.fluid.steps import STEP_SUFFIX
from holdall.fluid.variable import Variable, listed
from holdall.nn.initial import checked_sizes, shared_generator
from holdall.ops.windows import Pair, pair

__all__ = ["batch_norm", "conv2d", "dropout", "embedding", "fc", "pool2d"]


def _known_sizes(layer: str, x: Variable, axes: slice) -> tuple[int, ...]:
    if not isinstance(x, Variable):
        raise TypeError(f"{layer} takes a Variable, but got a {type(x).__name__}")
    if min(x._shape[axes], default=-1) < 0:
        raise InputError(f"{layer} cannot tell the shape of its weight from {x}; declare the sizes after the batch")
    return x._shape[axes]


@plain_settings
def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A fully connected layer on the axes from `num_flatten_dims` on. Several inputs get a weight each, and add up."""
    checked_sizes("fc", size=size)
    helper, inputs, attrs = LayerHelper("fc", name), listed(input), listed(param_attr) or [None]
    if not inputs or len(attrs) not in (1, len(inputs)):
        raise InputError(f"fc has {len(inputs)} input(s), but {len(attrs)} entries in param_attr")
    products = []
    for x, attr in zip(inputs, attrs * len(inputs), strict=False):
        features = math.prod(_known_sizes("fc", x, slice(num_flatten_dims, None)))
        weight = helper.parameter(attr, [features, size], x.dtype)
        products.append(helper.op("mul", {"X": x, "Y": weight}, x_num_col_dims=num_flatten_dims % len(x._shape)))
    total = products[0] if len(products) == 1 else helper.op("sum", {"X": products})
    return helper.activated(helper.with_bias(total, bias_attr, -1), act)


@plain_settings
def embedding(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Any = None,
    dtype: DTypeLike = "float32",
) -> Variable:
    """Rows of a table of the shape `size`, in place of the ids' last axis. The padding id gives zeros."""
    return _looked_up("lookup_table", input, size, padding_idx, param_attr, dtype)


@plain_settings
def appending_embedding(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Any = None,
    dtype: DTypeLike = "float32",
) -> Variable:
    """Rows of a table of the shape `size`, on a new axis after all the ids' axes. The padding id gives zeros."""
    return _looked_up("lookup_table_v2", input, size, padding_idx, param_attr, dtype)


def _looked_up(
    op_type: str, ids: Variable, size: Sequence[int], padding_idx: int | None, param_attr: Any, dtype: DTypeLike
) -> Variable:
    if len(size) != 2 or not -size[0] <= (padding_idx or 0) < size[0]:
        raise InputError(f"embedding needs [rows, width] and a padding_idx in range, but got {size}, {padding_idx}")
    helper = LayerHelper("embedding")
    inputs = {"Ids": ids, "W": helper.parameter(param_attr, size, dtype)}
    return helper.op(op_type, inputs, padding_idx=-1 if padding_idx is None else padding_idx % size[0])


def _padding(given: Pair | str) -> list[int] | str:
    return given if isinstance(given, str) else [*(given if isinstance(given, Sequence) else pair(given))]


@plain_settings
def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A convolution, with a filter of [num_filters, channels / groups, height, width]."""
    (channels,), kernel, groups = _known_sizes("conv2d", input, slice(1, 2)), pair(filter_size), groups or 1
    checked_sizes("conv2d", num_filters=num_filters, filter_size=min(kernel), channels=channels, groups=groups)
    helper, default = LayerHelper("conv2d", name), Normal(0.0, math.sqrt(2 / (math.prod(kernel) * channels)))
    weight = helper.parameter(param_attr, [num_filters, channels // groups, *kernel], input.dtype, default)
    attrs = {
        "strides": [*pair(stride)],
        "paddings": _padding(padding),
        "dilations": [*pair(dilation)],
        "groups": groups,
    }
    result = helper.op("conv2d", {"Input": input, "Filter": weight}, "Output", **attrs)
    return helper.activated(helper.with_bias(result, bias_attr, 1), act)


@plain_settings
def pool2d(
    input: Variable,
    pool_size: Pair = -1,
    pool_type: str = "max",
    pool_stride: Pair = 1,
    pool_padding: Pair | str = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
) -> Variable:
    """The largest entry or the mean of each window. `exclusive` leaves the padding out of a mean."""
    return LayerHelper("pool2d", name).op(
        "pool2d",
        {"X": input},
        pooling_type=pool_type,
        ksize=[*pair(pool_size)],
        strides=[*pair(pool_stride)],
        paddings=_padding(pool_padding),
        global_pooling=global_pooling,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
    )


@plain_settings
def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """Normalizes each channel. The moving mean and biased variance are parameters that do not train."""
    if data_layout not in ("NCHW", "NHWC"):
        raise InputError(f"batch_norm: data_layout is 'NCHW' or 'NHWC', not {data_layout!r}")
    shape = _known_sizes("batch_norm", input, slice(1, 2) if data_layout == "NCHW" else slice(-1, None))
    helper = LayerHelper("batch_norm", name)

    def statistic(name: str | None, start: float) -> Variable:
        attr = ParamAttr(name, Constant(start), trainable=False, do_model_average=do_model_average_for_mean_and_var)
        parameter = helper.parameter(attr, shape, input.dtype)
        parameter.stop_gradient = True
        return parameter

    scale = helper.parameter(param_attr, shape, input.dtype, Constant(1.0))
    bias = helper.parameter(bias_attr, shape, input.dtype, is_bias=True)
    mean, variance = statistic(moving_mean_name, 0.0), statistic(moving_variance_name, 1.0)
    saved = {"SavedMean": [helper.new_name()], "SavedVariance": [helper.new_name()]}
    attrs = {"momentum": momentum, "epsilon": epsilon, "data_layout": data_layout}
    result = helper.block._append_new(
        "batch_norm",
        {"X": input, "Scale": scale, "Bias": bias, "Mean": mean, "Variance": variance},
        {**attrs, "is_test": is_test, "use_global_stats": use_global_stats},
        {"Y": [helper.new_name()], "MeanOut": [mean.name], "VarianceOut": [variance.name], **saved},
    )[0]
    return helper.activated(result, act)


@plain_settings
def dropout(
    x: Variable,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """Zeroes entries at random, with a new mask at each run. By default it is the test that scales, by 1 - p."""
    helper = LayerHelper("dropout", name)
    if not seed:
        program_seed, made = helper.block.program.random_seed, sum(len(x.ops) for x in helper.block.program.blocks)
        seed = (program_seed << 20) + made if program_seed else int(shared_generator().integers(2**62))
    output = helper.new_name()
    step = filled_variable(output + STEP_SUFFIX, [1], "int64", 0)
    attrs = {"dropout_prob": dropout_prob, "is_test": is_test, "dropout_implementation": dropout_implementation}
    outputs = {"Out": [output], "StepOut": [step.name]}
    return helper.block._append_new("dropout", {"X": x, "Step": step}, {**attrs, "seed": seed % 2**62}, outputs)[0]
