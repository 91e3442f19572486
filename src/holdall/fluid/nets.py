"""Common groups of layers."""

from typing import Any

from holdall.fluid.layers.nn import conv2d, pool2d
from holdall.fluid.variable import Variable
from holdall.ops.windows import Pair

__all__ = ["simple_img_conv_pool"]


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
