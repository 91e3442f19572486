"""Common groups of layers."""

from collections.abc import Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.fluid.layers.nn import batch_norm, conv2d, dropout, pool2d
from holdall.fluid.layers.sequence import sequence_conv, sequence_pool
from holdall.fluid.variable import Variable
from holdall.ops.windows import Pair

__all__ = ["img_conv_group", "sequence_conv_pool", "simple_img_conv_pool"]


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    pool_size: Pair,
    pool_stride: Pair,
    pool_padding: Pair = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Pair = 1,
    conv_padding: Pair = 0,
    conv_dilation: Pair = 1,
    conv_groups: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    """A convolution, its activation, and a pool."""
    window = conv_stride, conv_padding, conv_dilation
    features = conv2d(input, num_filters, filter_size, *window, conv_groups, param_attr, bias_attr, act=act)
    return pool2d(features, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: Pair,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: Any = None,
    conv_with_batchnorm: bool | Sequence[bool] = False,
    conv_batchnorm_drop_rate: float | Sequence[float] = 0.0,
    pool_stride: Pair = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """Convolutions, each with its activation or with batch norm, activation and dropout, and then a pool.

    The padding, the filter's size and attribute, batch norm and its dropout are one for all, or a list of one for each.
    """
    if not isinstance(conv_num_filter, list | tuple):
        raise InputError(f"conv_num_filter is a list with a number for each convolution, but got {conv_num_filter!r}")
    given = conv_filter_size, conv_padding, param_attr, conv_with_batchnorm, conv_batchnorm_drop_rate
    columns = [each if isinstance(each, list | tuple) else [each] * len(conv_num_filter) for each in given]
    if odd := [each for each in columns if len(each) != len(conv_num_filter)]:
        raise InputError(f"img_conv_group has {len(conv_num_filter)} convolution(s), but the list {odd[0]} for them")
    x = input
    for filters, size, padding, attr, is_normalized, drop_rate in zip(conv_num_filter, *columns, strict=True):
        x = conv2d(x, filters, size, padding=padding, param_attr=attr, act=None if is_normalized else conv_act)
        if is_normalized:
            x = batch_norm(x, conv_act)
            x = dropout(x, drop_rate) if drop_rate else x
    return pool2d(x, pool_size, pool_type, pool_stride)


def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: Any = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Any = None,
) -> Variable:
    """A convolution along each sequence, its activation, and a pool to one row for each."""
    features = sequence_conv(input, num_filters, filter_size, param_attr=param_attr, bias_attr=bias_attr, act=act)
    return sequence_pool(features, pool_type)
