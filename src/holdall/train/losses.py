"""The losses that go by a name, and the labels that each needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np

from holdall import ops
from holdall.decoders import MASK as MASK
from holdall.errors import InputError
from holdall.ir.graph import Graph
from holdall.ir.sizes import typical
from holdall.ir.types import INT64, Array, ValueType
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.indexing import Take
from holdall.ops.primitive import same_shape
from holdall.ops.tensor import Tensor

LossFunction: TypeAlias = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Tensor]
T = TypeVar("T")

LABELS, LOGITS = "labels", "logits"


def _preferred(name: str, candidates: Mapping[str, T], missing: str) -> str:
    if not candidates:
        raise InputError(missing)
    return name if name in candidates else next(iter(candidates))


def prediction_name(graph: Graph) -> str:
    """The output that a named loss judges: `logits`, or else the first that holds floats."""
    floats = {name: y for name, y in graph.outputs.items() if y.type.dtype.kind == "f"}
    return _preferred(LOGITS, floats, "the model has no float output to put a loss on")


def tokens_name(graph: Graph) -> str:
    """The input that a language model continues: `input_ids`, or else the first that holds integers."""
    integers = {name: x for name, x in graph.inputs.items() if x.type.dtype.kind in "iu" and name != MASK}
    return _preferred(
        "input_ids", integers, "causal_lm needs a model with an input of token numbers; pick another loss"
    )


def scores_its_vocabulary(graph: Graph) -> bool:
    """Whether the prediction has a number for each row of an embedding, at each position."""
    shape = graph.outputs[prediction_name(graph)].type.shape
    tables = (node.inputs[0].type for node in graph.nodes if isinstance(node.primitive, Take))
    return len(shape) == 3 and any(table.rank == 2 and table.shape[0] == shape[2] for table in tables)


def class_axis(graph: Graph) -> int:
    """The last, unless the prediction is a picture or a volume whose channels come first, as in segmentation."""
    shape = graph.outputs[prediction_name(graph)].type.shape
    if len(shape) < 4 or not isinstance(shape[1], int):
        return -1
    if not isinstance(shape[-1], int):
        return 1
    pictures = (x.type.shape for x in graph.inputs.values() if x.type.rank == len(shape))
    return 1 if any(typical(x[1]) < typical(x[-1]) and x[-1] * shape[-2] == x[-2] * shape[-1] for x in pictures) else -1


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels move, because a slice of the logits would need a second array of their size for its gradient."""
    after_the_end = ops.full((*labels.shape[:-1], 1), IGNORED_LABEL, labels.dtype)
    return ops.cross_entropy(logits, ops.concatenate([labels[..., 1:], after_the_end], -1))


def _squared_error(prediction: Tensor, labels: Tensor) -> Tensor:
    if not same_shape(prediction.shape, labels.shape):  # Broadcasting would compare each example with every other.
        raise InputError(f"mse: an output of {prediction.type} needs labels of that shape, but got {labels.type}")
    return ops.mse_loss(prediction, labels)


NAMED_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": ops.cross_entropy,
    "causal_lm": _next_token_loss,
    "mse": _squared_error,
}


def labels_shape(loss: str, graph: Graph, prediction: tuple[T, ...]) -> tuple[T, ...]:
    if loss == "mse":
        return prediction
    return prediction[:1] + prediction[2:] if loss == "cross_entropy" and class_axis(graph) == 1 else prediction[:-1]


def labels_type(loss: str, graph: Graph) -> ValueType:
    name = prediction_name(graph)
    prediction = graph.outputs[name].type
    if loss == "mse":
        return prediction
    if prediction.rank < (3 if loss == "causal_lm" else 1):
        axes = "batch, positions, classes" if loss == "causal_lm" else "..., classes"
        raise InputError(f"{loss} needs an output of [{axes}], but {name!r} is {prediction}; pick another loss")
    return ValueType(INT64, labels_shape(loss, graph, prediction.shape))


def labels_from_tokens(tokens: Array, mask: Array | None) -> Array:
    """Each token is its own label, except padding."""
    if mask is None:
        return tokens
    if mask.shape != tokens.shape:
        raise InputError(f"{MASK} has the shape {mask.shape} but the tokens have {tokens.shape}; give {LABELS} too")
    return np.where(mask == 0, np.int64(IGNORED_LABEL), tokens)
