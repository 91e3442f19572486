"""Measures of a model's predictions, gathered a batch at a time."""

from __future__ import annotations

import math
import sys
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from holdall.ir.types import INT64, Array
from holdall.ops.functional import IGNORED_LABEL
from holdall.system.ranks import Ranks

MOST_CONFUSED_CLASSES = 300  # The matrix grows with their square, and nobody reads a larger one.
CLASS_BYTES = 700  # For the figures of one class, as Python objects and then as JSON.
RANKED_BYTES = 96  # For a pair of numbers, with what ranking them takes.


def perplexity(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


def summed(counts: Array, ranks: Ranks) -> Array:
    """The sum of every rank's array."""
    if ranks.size == 1:
        return counts
    return np.asarray(ranks.gathered(*counts.flat).sum(0).reshape(counts.shape), counts.dtype)


def joined(numbers: Array, ranks: Ranks) -> Array:
    """Every rank's flat array, one after another."""
    if ranks.size == 1:
        return numbers
    lengths = ranks.gathered(len(numbers))[:, 0].astype(INT64)
    rows = ranks.gathered(*np.pad(numbers, (0, lengths.max() - len(numbers))))
    return np.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)]).astype(numbers.dtype)


def class_figures(true: Array, predicted: Array, right: Array, names: Sequence[str] | None) -> dict[str, Any]:
    """`macro_f1`, and in `by_class` each precision, recall and F1, from counts for each class.

    As in scikit-learn, only the classes that occur or are predicted take part, and 0 out of 0 is 0.
    """
    by_class, uses = {}, Counter(names or ())
    for number in np.flatnonzero(true + predicted).tolist():
        support, guessed, hit = int(true[number]), int(predicted[number]), int(right[number])
        name = names[number] if names else str(number)
        by_class[f"{name} ({number})" if uses[name] > 1 else name] = {
            "precision": hit / max(guessed, 1),
            "recall": hit / max(support, 1),
            "f1": 2 * hit / (support + guessed),
            "support": support,
        }
    return {"macro_f1": _macro_f1(true + predicted, right), "by_class": by_class}


def _macro_f1(met: Array, right: Array) -> float:
    return math.fsum(2 * right[met > 0] / met[met > 0]) / max(int(np.count_nonzero(met)), 1)


class ClassCounts:
    """Counts predicted against true classes, for the accuracy, the figures by class and the confusion matrix.

    Args:
        classes: None where their number is not fixed, as among an example's own choices. That has only an accuracy.
        has_positions: Whether an example has many labels. Very many classes are then a vocabulary, which is not listed.
    """

    def __init__(self, classes: int | None, names: Sequence[str] | None = None, has_positions: bool = False) -> None:
        self._names, self._is_fixed = names, classes is not None
        self._counts = np.zeros((3, classes or 1), INT64)  # True, predicted, and both.
        self._matrix = np.zeros((classes, classes), INT64) if classes and classes <= MOST_CONFUSED_CLASSES else None
        self._has_positions, self._is_listed = has_positions, self._matrix is not None or not has_positions

    def nbytes(self, examples: int) -> int:
        """The most that it holds for so many examples, with its figures as JSON."""
        classes, cells = self._counts.shape[1], 0 if self._matrix is None else self._matrix.size
        listed = classes * self._is_listed if self._has_positions else min(classes, 2 * examples)
        return 80 * classes + CLASS_BYTES * listed + 24 * cells

    def add(self, predicted: Array, labels: Array) -> None:
        counts = labels != IGNORED_LABEL
        predicted, labels = predicted[counts], labels[counts].astype(INT64)
        for total, classes in zip(self._counts, (labels, predicted, labels[labels == predicted]), strict=True):
            np.add.at(total, classes * self._is_fixed, 1)
        if self._matrix is not None:
            np.add.at(self._matrix, (labels, predicted), 1)

    def figures(self, ranks: Ranks) -> dict[str, Any]:
        true, predicted, right = summed(self._counts, ranks)
        figures = {"accuracy": int(right.sum()) / int(true.sum())}
        if self._is_fixed and self._is_listed:
            figures |= class_figures(true, predicted, right, self._names)
        elif self._is_fixed:
            figures["macro_f1"] = _macro_f1(true + predicted, right)
        if self._matrix is None:
            return figures
        names = {"classes": list(self._names)} if self._names else {}
        return figures | {"confusion": summed(self._matrix, ranks).tolist()} | names


class RankCorrelation:
    """Keeps one predicted and one true number for each example, for Spearman's correlation."""

    def __init__(self) -> None:
        self._pairs = array("f")

    def add(self, predicted: Array, labels: Array) -> None:
        self._pairs.frombytes(np.stack([predicted.reshape(-1), labels.reshape(-1)], 1).astype(np.float32).tobytes())

    def figures(self, ranks: Ranks) -> dict[str, Any]:
        """Where either side is constant there is no correlation, and so no figure."""
        pairs = joined(np.array(self._pairs), ranks)
        first, second = (places - places.mean() for places in map(_places, pairs.reshape(-1, 2).T))
        scale = math.sqrt(np.square(first).sum() * np.square(second).sum())
        return {"spearman": float((first * second).sum() / scale)} if scale else {}


def _places(numbers: Array) -> Array:
    """The place of each number in sorted order. Equal numbers share the mean of their places."""
    _, groups, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[groups])
