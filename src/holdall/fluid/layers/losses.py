"""Losses and accuracy. Labels are int64, with a last axis of size 1."""

from __future__ import annotations

from holdall.base.settings import plain_settings
from holdall.fluid.layer_helper import LayerHelper
from holdall.fluid.variable import Variable
from holdall.ops.functional import IGNORED_LABEL

__all__ = ["accuracy", "cross_entropy", "softmax_with_cross_entropy", "square_error_cost"]


def square_error_cost(input: Variable, label: Variable) -> Variable:
    """(input - label)^2, for each element."""
    helper = LayerHelper("square_error_cost")
    return helper.op("square", {"X": helper.op("elementwise_sub", {"X": input, "Y": label})})


@plain_settings
def cross_entropy(
    input: Variable, label: Variable, soft_label: bool = False, ignore_index: int = IGNORED_LABEL
) -> Variable:
    """The cross-entropy of each row of probabilities."""
    attrs = {"soft_label": soft_label, "ignore_index": ignore_index}
    return LayerHelper("cross_entropy").op("cross_entropy", {"X": input, "Label": label}, "Y", **attrs)


@plain_settings
def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = IGNORED_LABEL,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Variable | tuple[Variable, Variable]:
    """The cross-entropy of each row of logits."""
    helper = LayerHelper("softmax_with_cross_entropy")
    softmax_name = helper.new_name()
    loss, softmax = helper.block._append_new(
        "softmax_with_cross_entropy",
        {"Logits": logits, "Label": label},
        {"soft_label": soft_label, "ignore_index": ignore_index, "axis": axis},
        {"Loss": [helper.new_name()], "Softmax": [softmax_name]},
    )
    return (loss, softmax) if return_softmax else loss


@plain_settings
def accuracy(input: Variable, label: Variable, k: int = 1) -> Variable:
    """The share of rows whose label is among their k highest scores, in the shape [1]."""
    result = LayerHelper("accuracy").op("accuracy", {"X": input, "Label": label}, "Accuracy", k=k)
    result.stop_gradient = True
    return result
