"""What a loss needs from a batch, beside the model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from holdall import ops
from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.description import describe
from holdall.description.entities import mark_entities
from holdall.description.signature import LABELS, LOSS_WEIGHT, output_shapes, prediction_name, tokens_name
from holdall.ir.sizes import Dim, symbol_name
from holdall.ir.types import FLOAT32, FLOAT64, INT64, Array, DType, ValueType, show_shape
from holdall.models.names import MASK
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor, checked_dtype
from holdall.runtime.feeds import Shapes
from holdall.train.class_weights import WEIGHTED_LOSSES, total_weight
from holdall.train.judges import ClassJudge, Judge, NumberJudge, TextJudge
from holdall.train.losses import (
    ELEMENTWISE,
    NAMED_LOSSES,
    Loss,
    LossFunction,
    labels_from_tokens,
    labels_shape,
    labels_type,
    padded_on_the_right,
)
from holdall.train.similarity import PairObjective
from holdall.train.step import Target
from holdall.train.tag_judges import EntityJudge, LabelSetJudge, RelevanceJudge


class NamedObjective:
    """A loss that goes by a name, with the labels that it needs."""

    def __init__(self, model: Model, loss: str | Loss) -> None:
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        name, self._is_weighted, self._threshold = loss.name, loss.is_weighted, loss.threshold
        if not isinstance(name, str) or name not in NAMED_LOSSES:
            known = ", ".join(map(repr, NAMED_LOSSES))
            raise InputError(f"loss is {known} or a function of (outputs, batch), but got {name!r}")
        self._model, self.name = model, name
        self.class_weights = loss.class_weights if isinstance(loss, Loss) else None
        described = describe(model)
        self._class_axis = described.class_axis if name == "cross_entropy" else -1
        self._has_probabilities = name != "mse" and described.activation == ("sigmoid" if name == "bce" else "softmax")
        self._labels = labels_type(name, model.graph, self._class_axis)
        self._prediction = prediction_name(model.graph)
        self._tokens = tokens_name(model.graph) if name == "causal_lm" else None

    def judged(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """The prediction, with any classes last, and as logits: the loss would take a softmax of a softmax."""
        prediction = outputs[self._prediction]
        if self._has_probabilities:
            prediction = (
                _logarithm(prediction) - _logarithm(1 - prediction) if self.name == "bce" else _logarithm(prediction)
            )
        return ops.moveaxis(prediction, 1, -1) if self._class_axis == 1 else prediction

    def loss(self, outputs: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> Tensor:
        loss = self.mean_loss(outputs, batch[LABELS])
        if not self._is_weighted:
            return loss
        shown = ops.stop_gradient(loss)
        return shown + (loss - shown) * ops.reshape(batch[LOSS_WEIGHT], ()).astype(loss.dtype)

    def mean_loss(self, outputs: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        if self.class_weights is not None:
            return WEIGHTED_LOSSES[self.name](self.judged(outputs), labels, self.class_weights)
        return NAMED_LOSSES[self.name](self.judged(outputs), labels)

    def judge(self) -> Judge:
        """A new judge, for one evaluation."""
        if self._tokens:
            return TextJudge(self.judged)
        if self.name == "mse":
            is_single = all(size == 1 for size in self._labels.shape[1:])
            return NumberJudge(lambda outputs, _: self.judged(outputs), is_single)
        described = describe(self._model)
        count, names = described.class_count, described.class_names
        if self.name == "bce":
            is_for_examples = count is not None and self._labels.rank == 2
            judge = RelevanceJudge if count == 1 else LabelSetJudge
            return judge(self.judged, count or 0, names, self._threshold) if is_for_examples else Judge()
        if described.is_tagger and names and mark_entities(names):
            return EntityJudge(self.judged, names)
        return ClassJudge(self.judged, count, names, self._labels.rank > 1)

    def targets(self, batch: Mapping[str, Array]) -> dict[str, Target]:
        labels = {} if LABELS in self._model.inputs else {LABELS: Target.expecting(LABELS, self._labels)}
        return labels | ({LOSS_WEIGHT: Target(ValueType(FLOAT32, (1,)), (1,))} if self._is_weighted else {})

    def completed(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """The batch with the labels that the loss expects, and without a mask that only served to make them."""
        self._require_names(batch, needs_labels=self._tokens is None)
        labels = batch.get(LABELS)
        if labels is None:
            labels = labels_from_tokens(batch[str(self._tokens)], batch.get(MASK))
        if self.name == "bce" and (strays := labels[(labels < 0) | (labels > 1)]).size:
            raise InputError(f"bce needs labels from 0 to 1, but got {strays[0]:g}; correct the data, or use mse")
        feed = {name: batch[name] for name in self._model.inputs} | {LABELS: labels.reshape(self._fitted(labels.shape))}
        feed = padded_on_the_right(feed, batch[MASK]) if self._tokens and MASK in batch else feed
        return feed | ({LOSS_WEIGHT: batch.get(LOSS_WEIGHT, np.ones(1, FLOAT32))} if self._is_weighted else {})

    def completed_shapes(self, shapes: Shapes) -> Shapes:
        self._require_names(shapes, needs_labels=False)
        inputs = {name: tuple(shapes[name]) for name in self._model.inputs}
        weight = {LOSS_WEIGHT: (1,)} if self._is_weighted else {}
        if LABELS in shapes:
            return {**inputs, **weight, LABELS: self._fitted(tuple(shapes[LABELS]))}
        prediction = tuple(output_shapes(self._model, inputs)[self._prediction])
        return {**inputs, **weight, LABELS: labels_shape(self.name, self._class_axis, prediction)}

    def stand_ins(self, shapes: Shapes) -> dict[str, Array]:
        return {}

    def terms(self, feed: Mapping[str, Array]) -> float:
        """How many numbers the loss of a completed batch is the mean of, or their weight if the mean is over that."""
        if self.class_weights is not None and self.name == "cross_entropy":
            return total_weight(feed[LABELS], self.class_weights)
        labels = feed[LABELS][..., 1:] if self._tokens else feed[LABELS]
        return labels.size if self.name in ELEMENTWISE else int(np.count_nonzero(labels != IGNORED_LABEL))

    def _require_names(self, given: Collection[str], needs_labels: bool) -> None:
        needed = [*self._model.inputs, *([LABELS] if needs_labels else [])]
        allowed = {*needed, LABELS, *([MASK] if self._tokens else []), *[LOSS_WEIGHT] * self._is_weighted}
        if not set(needed) <= set(given) <= allowed:
            raise InputError(f"a batch for {self.name} holds {_listed(needed)}, but got {_listed(given)}")

    def _fitted(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of labels as the loss takes them. A column is as good as a list."""
        if len(shape) == self._labels.rank + 1 and shape[-1] == 1:
            return shape[:-1]
        if len(shape) == self._labels.rank - 1 and self._labels.shape[-1] == 1:
            return (*shape, 1)
        if len(shape) != self._labels.rank:
            way = (
                "give class numbers as integers, for cross_entropy"
                if self.name in ELEMENTWISE
                else "ask for a new head (--classes N, or classes=)"
            )
            raise InputError(
                f"{self.name} needs labels of {self._labels}, but got the shape {show_shape(shape)}"
                + f"; to predict one class for each example, {way}" * (len(shape) == 1)
            )
        return shape


class CustomObjective:
    """A loss that the user wrote, which may read any array of the batch."""

    def __init__(self, model: Model, loss: LossFunction) -> None:
        self._model, self.loss, self.name = model, loss, "custom"

    def judge(self) -> Judge:
        return Judge()

    def targets(self, batch: Mapping[str, Array]) -> dict[str, Target]:
        """The batch's other arrays. A size that one shares with an input, on the same axis, is assumed to follow it."""
        inputs = self._model.graph.inputs
        following: dict[tuple[int, int], Dim] = {}
        for name in filter(batch.__contains__, inputs):
            for axis, (size, declared) in enumerate(zip(batch[name].shape, inputs[name].type.shape, strict=False)):
                if symbol_name(declared):
                    following.setdefault((axis, size), declared)
        return {
            name: Target.expecting(
                name, ValueType(self._dtype(array), tuple(following.get(at, at[1]) for at in enumerate(array.shape)))
            )
            for name, array in batch.items()
            if name not in inputs
        }

    def completed(self, batch: Mapping[str, Array]) -> Mapping[str, Array]:
        return batch

    def completed_shapes(self, shapes: Shapes) -> Shapes:
        return shapes

    def stand_ins(self, shapes: Shapes) -> dict[str, Array]:
        """Empty arrays of these shapes. Until a step shows their type, labels with no axis of classes are integers."""
        rank = self._model.graph.outputs[prediction_name(self._model.graph)].type.rank
        return {
            name: np.broadcast_to(np.zeros((), INT64 if name == LABELS and len(shape) < rank else FLOAT32), shape)
            for name, shape in shapes.items()
        }

    def terms(self, feed: Mapping[str, Array]) -> int:
        """How many numbers the loss is the mean of, which is taken to be the examples."""
        return next((len(feed[name]) for name in self._model.inputs if name in feed and feed[name].ndim), 1)

    def _dtype(self, array: Array) -> DType:
        """The element type for an array of the batch. NumPy's default of float64 would widen the whole loss."""
        is_wide = any(y.dtype == FLOAT64 for y in self._model.outputs.values())
        return FLOAT32 if array.dtype.kind == "f" and not is_wide else checked_dtype(array.dtype)


Objective: TypeAlias = NamedObjective | PairObjective | CustomObjective


def _logarithm(probabilities: Tensor) -> Tensor:
    return ops.log(ops.maximum(probabilities, float(np.finfo(FLOAT32).tiny)))


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"
