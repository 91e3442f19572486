"""Weights that make each class count as much in a loss, however few examples it has."""

from __future__ import annotations

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.data.examples import Examples
from holdall.data.strata import label_blocks
from holdall.description.signature import LABELS
from holdall.ir.types import FLOAT32, INT64, Array
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor, as_tensor
from holdall.train.losses import binary_cross_entropy

CLASS_WEIGHTS = ("balanced",)
_MOST_CLASSES = 1_000_000  # A larger label is out of range, which is refused before step 1.


def balanced_weights(examples: Examples) -> Array:
    """The "balanced" weights of scikit-learn: the labels' number, over that of the classes times the class's own.

    For cross_entropy there is one for each class up to the last that occurs. For bce, each label is a choice of its
    own, and there are two rows: for no and for yes.
    """
    labels = examples.types(1)[0].get(LABELS)
    if labels is None or examples.loss not in WEIGHTED_LOSSES:
        raise InputError(f"--class-weights is for classes, but the loss is {examples.loss}; leave it out")
    counts: Array
    if examples.loss == "bce":
        width = int(labels.shape[-1])
        counts = np.zeros((2, width))
        for block in label_blocks(examples):
            yes = block.reshape(-1, width).sum(0, float)
            counts += block.size // width - yes, yes
    else:
        counts = np.zeros(1)
        for block in label_blocks(examples):
            found = np.bincount(block[(block >= 0) & (block < _MOST_CLASSES)].astype(INT64), minlength=len(counts))
            counts = found + np.pad(counts, (0, len(found) - len(counts)))
    even = counts.sum(0) / np.maximum(np.count_nonzero(counts, axis=0), 1)
    return np.asarray(np.divide(even, counts, out=np.ones_like(counts), where=counts > 0), FLOAT32)


def weighted_cross_entropy(logits: Tensor, labels: Tensor, weights: Array) -> Tensor:
    """PyTorch's `cross_entropy(weight=)`, whose mean is over the labels' weights and not over their number."""
    own = ops.take(as_tensor(weights), ops.clip(labels, 0, len(weights) - 1), 0).astype(logits.dtype)
    own = ops.where(ops.not_equal(labels, IGNORED_LABEL), own, 0)
    total = ops.sum(own)
    return ops.sum(own * ops.cross_entropy(logits, labels, reduction="none")) / ops.where(total > 0, total, 1)


def total_weight(labels: Array, weights: Array) -> float:
    """What `weighted_cross_entropy` divides by."""
    return float(weights.take(labels[labels != IGNORED_LABEL], mode="clip").sum(dtype=float))


def weighted_binary_cross_entropy(logits: Tensor, labels: Tensor, weights: Array) -> Tensor:
    """PyTorch's `binary_cross_entropy_with_logits(weight=)`, with each label's weight for no or for yes."""
    no, yes = (as_tensor(each).astype(labels.dtype) for each in weights)
    return binary_cross_entropy(logits, labels, labels * yes + (1 - labels) * no)


WEIGHTED_LOSSES = {"cross_entropy": weighted_cross_entropy, "bce": weighted_binary_cross_entropy}
