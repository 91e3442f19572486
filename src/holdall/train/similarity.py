"""The losses on the embeddings of texts that go together. Each text of an example is a row of the batch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from holdall import ops
from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.description.embedding import Embedder
from holdall.description.pipeline import normalized
from holdall.description.signature import CONTRASTIVE, LABELS, tokens_name
from holdall.ir.types import FLOAT32, INT64, Array, ValueType
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor
from holdall.runtime.feeds import Shapes
from holdall.train.judges import Judge, NumberJudge, Tensors
from holdall.train.losses import Loss
from holdall.train.retrieval import RetrievalJudge
from holdall.train.step import Target

SCALE = 20  # Of the similarities, as logits. It is that of sentence-transformers.
_RULED_OUT = -1e4


class PairObjective:
    """`cosine` or `contrastive`: sentence-transformers' CosineSimilarityLoss or MultipleNegativesRankingLoss."""

    def __init__(self, model: Model, loss: Loss) -> None:
        self._model, self._loss, self.name, self.embedder = model, loss, loss.name, Embedder(model)
        rows = model.graph.inputs[tokens_name(model.graph)].type.shape[0]
        is_contrastive = self.name == CONTRASTIVE
        shape = rows // loss.texts, loss.texts if is_contrastive else 1
        self._labels = ValueType(INT64 if is_contrastive else FLOAT32, shape)

    def vectors(self, outputs: Tensors, batch: Tensors) -> Tensor:
        """The embeddings at length 1, as [examples, texts, features]."""
        count, texts = batch[LABELS].shape
        vectors = normalized(self.embedder(outputs, batch))
        return vectors.reshape(count, texts if self.name == CONTRASTIVE else 2, vectors.shape[-1])

    def _cosines(self, outputs: Tensors, batch: Tensors) -> Tensor:
        # From the length of their sum, since unlike with strided slices the planner can then take a few at a time.
        return ops.sum(ops.square(ops.sum(self.vectors(outputs, batch), 1)), 1, keepdims=True) / 2 - 1

    def loss(self, outputs: Tensors, batch: Tensors) -> Tensor:
        if self.name == CONTRASTIVE:
            return ops.cross_entropy(*choices(self.vectors(outputs, batch), batch[LABELS]))
        return ops.mse_loss(self._cosines(outputs, batch), batch[LABELS])

    def judge(self) -> Judge:
        if self.name == CONTRASTIVE:
            return RetrievalJudge(self.vectors, choices, self._loss.texts, self._loss.scratch_dir)
        return NumberJudge(self._cosines, is_single=True)

    def targets(self, batch: Mapping[str, Array]) -> dict[str, Target]:
        return {LABELS: Target.expecting(LABELS, self._labels)}

    def completed(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        return {name: batch[name] for name in (*self._model.inputs, LABELS)}

    def completed_shapes(self, shapes: Shapes) -> Shapes:
        rows, texts = shapes[tokens_name(self._model.graph)][0], self._loss.texts
        if LABELS not in shapes and rows % texts:
            raise InputError(f"{self.name} takes two rows for each pair, but the batch has {rows}; give an even number")
        labels = shapes.get(LABELS, (rows // texts, texts if self.name == CONTRASTIVE else 1))
        return {name: tuple(shapes[name]) for name in self._model.inputs} | {LABELS: tuple(labels)}

    def stand_ins(self, shapes: Shapes) -> dict[str, Array]:
        return {}

    def terms(self, feed: Mapping[str, Array]) -> int:
        return int(np.count_nonzero(feed[LABELS][:, 0] != IGNORED_LABEL))


def choices(vectors: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's logits over the batch's other texts, and the place of its own positive among those.

    `texts` has a number for each, which equal ones share. A text is ruled out as a negative if it is the anchor itself,
    or if the batch has it as a positive of that anchor.
    """
    count, width, features = vectors.shape
    anchors, positives, candidates = texts[:, :1], texts[:, 1:2], texts[:, 1:].reshape(1, count * (width - 1))
    are_alike, is_positive = ops.equal(anchors, anchors.T), ops.equal(positives, candidates)
    is_known = are_alike.astype(FLOAT32) @ is_positive.astype(FLOAT32) > 0
    is_known = is_known | ops.equal(anchors, candidates) | ops.equal(candidates, IGNORED_LABEL)
    own = ops.arange(count) * (width - 1)
    is_ruled_out = is_known & ops.not_equal(own[:, None], ops.arange(candidates.shape[1]))
    logits = SCALE * (vectors[:, 0] @ vectors[:, 1:].reshape(candidates.shape[1], features).T)
    return ops.where(is_ruled_out, _RULED_OUT, logits), ops.where(texts[:, 0] < 0, IGNORED_LABEL, own)
