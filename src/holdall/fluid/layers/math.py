"""Layers with no parameters: pointwise functions, reductions and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from holdall.base.settings import plain_settings
from holdall.fluid.layer_helper import LayerHelper
from holdall.fluid.variable import Variable, listed

__all__ = [
    "abs",
    "clip",
    "cos_sim",
    "elementwise_add",
    "elementwise_div",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mul",
    "elementwise_sub",
    "exp",
    "log",
    "matmul",
    "mean",
    "mul",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "relu",
    "scale",
    "sigmoid",
    "sign",
    "softmax",
    "sqrt",
    "square",
    "tanh",
]
Layer = Callable[..., Variable]


def _named(layer: Layer, op_type: str) -> Layer:
    layer.__name__ = layer.__qualname__ = op_type
    return layer


def _unary(op_type: str) -> Layer:
    def layer(x: Variable, name: str | None = None) -> Variable:
        return LayerHelper(op_type, name).op(op_type, {"X": x})

    layer.__doc__ = f"`{op_type}` of each element."
    return _named(layer, op_type)


def _elementwise(op_type: str) -> Layer:
    def layer(x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None) -> Variable:
        """Combines x and y entry by entry. y, less its trailing 1s, lines up from `axis` on, or with -1 at the end."""
        helper = LayerHelper(op_type, name)
        return helper.activated(helper.op(op_type, {"X": x, "Y": y}, axis=axis), act)

    return _named(layer, op_type)


def _reduction(op_type: str) -> Layer:
    def layer(
        input: Variable, dim: int | Sequence[int] | None = None, keep_dim: bool = False, name: str | None = None
    ) -> Variable:
        """Reduces over the given axes, or over all, which gives the shape [1]."""
        axes = listed(dim)
        return LayerHelper(op_type, name).op(op_type, {"X": input}, dim=axes, keep_dim=keep_dim, reduce_all=not axes)

    return _named(layer, op_type)


abs, relu, tanh, sigmoid, square = map(_unary, ("abs", "relu", "tanh", "sigmoid", "square"))
sqrt, exp, log, sign = map(_unary, ("sqrt", "exp", "log", "sign"))
elementwise_add, elementwise_sub = _elementwise("elementwise_add"), _elementwise("elementwise_sub")
elementwise_mul, elementwise_div = _elementwise("elementwise_mul"), _elementwise("elementwise_div")
elementwise_max, elementwise_min = _elementwise("elementwise_max"), _elementwise("elementwise_min")
reduce_sum, reduce_mean = _reduction("reduce_sum"), _reduction("reduce_mean")
reduce_max, reduce_min = _reduction("reduce_max"), _reduction("reduce_min")


@plain_settings
def mean(x: Variable, name: str | None = None) -> Variable:
    """The mean of all elements, in the shape [1]."""
    return LayerHelper("mean", name).op("mean", {"X": x})


@plain_settings
def scale(
    x: Variable,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """x * scale + bias, or else (x + bias) * scale."""
    helper = LayerHelper("scale", name)
    attrs = {"scale": float(scale), "bias": float(bias), "bias_after_scale": bias_after_scale}
    return helper.activated(helper.op("scale", {"X": x}, **attrs), act)


@plain_settings
def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """x held between two bounds."""
    return LayerHelper("clip", name).op("clip", {"X": x}, min=float(min), max=float(max))


@plain_settings
def softmax(input: Variable, axis: int = -1, name: str | None = None, *, use_cudnn: bool = False) -> Variable:
    """exp(input), scaled to sum to 1 along an axis."""
    return LayerHelper("softmax", name).op("softmax", {"X": input}, axis=axis)


@plain_settings
def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """The matrix product over the last two axes, times `alpha`."""
    attrs = {"transpose_X": transpose_x, "transpose_Y": transpose_y, "alpha": float(alpha)}
    return LayerHelper("matmul", name).op("matmul", {"X": x, "Y": y}, **attrs)


@plain_settings
def mul(
    x: Variable, y: Variable, x_num_col_dims: int = 1, y_num_col_dims: int = 1, name: str | None = None
) -> Variable:
    """The product of x and y as matrices, whose rows are so many of their leading axes."""
    attrs = {"x_num_col_dims": x_num_col_dims, "y_num_col_dims": y_num_col_dims}
    return LayerHelper("mul", name).op("mul", {"X": x, "Y": y}, **attrs)


def cos_sim(X: Variable, Y: Variable) -> Variable:
    """The cosine between each row of X and that of Y, or Y's only row, in the shape [batch, 1]."""
    return LayerHelper("cos_sim").op("cos_sim", {"X": X, "Y": Y})
