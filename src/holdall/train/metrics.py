"""Measures of a model's predictions, gathered a batch at a time."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from holdall.ir.types import INT64, Array
from holdall.ops.functional import IGNORED_LABEL

MOST_CONFUSED_CLASSES = 300  # The matrix grows with their square, and nobody reads a larger one.


def perplexity(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


class ClassCounts:
    """Counts predicted against true classes, for the accuracy, the F1 score and the confusion matrix."""

    def __init__(self, classes: int) -> None:
        self._true, self._predicted, self._right = np.zeros((3, classes), INT64)
        self._matrix = np.zeros((classes, classes), INT64) if classes <= MOST_CONFUSED_CLASSES else None
        self.nbytes = 80 * classes + (0 if self._matrix is None else 24 * classes**2)  # With its figures as JSON.

    def add(self, predicted: Array, labels: Array) -> None:
        counts = labels != IGNORED_LABEL
        predicted, labels = predicted[counts], labels[counts].astype(INT64)
        for total, classes in (
            (self._true, labels),
            (self._predicted, predicted),
            (self._right, labels[labels == predicted]),
        ):
            np.add.at(total, classes, 1)
        if self._matrix is not None:
            np.add.at(self._matrix, (labels, predicted), 1)

    def figures(self) -> dict[str, Any]:
        """The macro F1 is the mean over the classes that occur or are predicted, as in scikit-learn."""
        met = self._true + self._predicted
        figures: dict[str, Any] = {"accuracy": int(self._right.sum()) / int(self._true.sum())}
        figures["macro_f1"] = float(np.mean(2 * self._right[met > 0] / met[met > 0]))
        return figures if self._matrix is None else figures | {"confusion": self._matrix.tolist()}


class RankCorrelation:
    """Keeps one predicted and one true number for each example, for Spearman's correlation."""

    def __init__(self, count: int) -> None:
        self._pairs, self._count = np.empty((2, count), np.float32), 0
        self.nbytes = 96 * count  # With what ranking them takes.

    def add(self, predicted: Array, labels: Array) -> None:
        start, self._count = self._count, self._count + labels.size
        self._pairs[:, start : self._count] = predicted.reshape(-1), labels.reshape(-1)

    def figures(self) -> dict[str, Any]:
        """Where either side is constant there is no correlation, and so no figure."""
        first, second = (ranks - ranks.mean() for ranks in map(_ranks, self._pairs[:, : self._count]))
        scale = math.sqrt(np.square(first).sum() * np.square(second).sum())
        return {"spearman": float((first * second).sum() / scale)} if scale else {}


def _ranks(numbers: Array) -> Array:
    """The place of each number in sorted order. Equal numbers share the mean of their places."""
    _, groups, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[groups])
