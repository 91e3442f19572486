"""The losses that go by a name, and the labels that each needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.description.signature import LABELS, PAIRED, THRESHOLD, prediction_name
from holdall.ir.graph import Graph
from holdall.ir.primitive import same_shape
from holdall.ir.types import INT64, Array, ValueType
from holdall.models.names import MASK
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor

LossFunction: TypeAlias = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Tensor]
T = TypeVar("T")
DPO_BETA = 0.1


class Loss(NamedTuple):
    """A loss that goes by a name, with its settings."""

    name: str
    is_weighted: bool = False  # A batch may have a weight, which scales its gradients but not the loss that is shown.
    beta: float = DPO_BETA
    class_weights: Array | None = None  # As `balanced_weights` gives them.
    threshold: float = THRESHOLD  # For the measures of bce.
    texts: int = 2  # How many an example has, for a loss that compares their embeddings.
    scratch_dir: str | None = None  # For what its measures keep on disk.


def next_labels(labels: Tensor) -> Tensor:
    """At each position, the label of the next one."""
    after_the_end = ops.full((*labels.shape[:-1], 1), IGNORED_LABEL, labels.dtype)
    return ops.concatenate([labels[..., 1:], after_the_end], -1)


def next_token_loss(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """The labels move, because a slice of the logits would need a second array of their size for its gradient."""
    return ops.cross_entropy(logits, next_labels(labels), reduction=reduction)


def _require_alike(loss: str, prediction: Tensor, labels: Tensor) -> None:
    if not same_shape(prediction.shape, labels.shape):  # Broadcasting would compare each example with every other.
        raise InputError(f"{loss}: an output of {prediction.type} needs labels of that shape, but got {labels.type}")


def _squared_error(prediction: Tensor, labels: Tensor) -> Tensor:
    _require_alike("mse", prediction, labels)
    return ops.mse_loss(prediction, labels)


def binary_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean cross-entropy of each logit's sigmoid and a label from 0 to 1. No exponential can overflow."""
    _require_alike("bce", logits, labels)
    is_positive = logits > 0  # One choice for both terms, so that the gradient is right at 0 too.
    linear = logits * ops.where(is_positive, 1 - labels, -labels)
    losses = linear + ops.log(1 + ops.exp(ops.where(is_positive, -logits, logits)))
    return ops.mean(losses if weights is None else losses * weights)


NAMED_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": ops.cross_entropy,
    "causal_lm": next_token_loss,
    "mse": _squared_error,
    "bce": binary_cross_entropy,
}
ELEMENTWISE = ("mse", "bce")  # The losses whose labels are floats, one for each number of the prediction.
EVALUATED_LOSSES = (*NAMED_LOSSES, *PAIRED)
JOB_LOSSES = (*EVALUATED_LOSSES, "dpo")


def labels_shape(loss: str, class_axis: int, prediction: tuple[T, ...]) -> tuple[T, ...]:
    if loss in ELEMENTWISE:
        return prediction
    return prediction[:1] + prediction[2:] if class_axis == 1 else prediction[:-1]


def labels_type(loss: str, graph: Graph, class_axis: int) -> ValueType:
    name = prediction_name(graph)
    prediction = graph.outputs[name].type
    if loss in ELEMENTWISE:
        return prediction
    if prediction.rank < (3 if loss == "causal_lm" else 1):
        axes = "batch, positions, classes" if loss == "causal_lm" else "..., classes"
        raise InputError(f"{loss} needs an output of [{axes}], but {name!r} is {prediction}; pick another loss")
    return ValueType(INT64, labels_shape(loss, class_axis, prediction.shape))


def labels_from_tokens(tokens: Array, mask: Array | None) -> Array:
    """The labels of a language model's batch: each token itself, and none for padding."""
    if mask is None:
        return tokens
    if mask.shape != tokens.shape:
        raise InputError(f"{MASK} has the shape {mask.shape} but the tokens have {tokens.shape}; give {LABELS} too")
    return np.where(mask == 0, np.int64(IGNORED_LABEL), tokens)


def padded_on_the_right(feed: Mapping[str, Array], mask: Array) -> dict[str, Array]:
    """A language model's batch with any padding moved from before each text to after it.

    Otherwise a text's first token would be predicted from padding, and its positions would not count from 0.
    """
    if mask.ndim != 2 or not mask.size or not (starts := (mask != 0).argmax(1)).any():
        return dict(feed)
    order = (np.arange(mask.shape[1]) + starts[:, None]) % mask.shape[1]
    moved = {name: np.take_along_axis(x, order, 1) if x.shape == mask.shape else x for name, x in feed.items()}
    if moved[LABELS].shape == mask.shape:
        moved[LABELS] = np.where(np.take_along_axis(mask, order, 1) == 0, np.int64(IGNORED_LABEL), moved[LABELS])
    return moved
