"""Judges embeddings by a search: each anchor of the data is looked up among all its positives and negatives."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from holdall import ops
from holdall.data.examples import Origin
from holdall.description.signature import LABELS
from holdall.io.spool import Spool
from holdall.ir.types import FLOAT32, INT64, Array
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor
from holdall.system.ranks import Ranks
from holdall.train.judges import LOSSES, SCORES, Arrays, Judge, Tensors, Verdict
from holdall.train.metrics import summed

DEPTH = 10
_MEASURES = ("accuracy_at_1", f"recall_at_{DEPTH}", f"mrr_at_{DEPTH}", f"ndcg_at_{DEPTH}")
_TRIPLETS, _VECTORS, _RIVALS = "triplet_accuracy", "vectors", "rivals"
_BLOCK_BYTES, _MOST_ROWS = 1 << 19, 256  # Of the vectors that are compared at a time, on each side.
_TEXT_BYTES = 64  # For a text's number, with what sorting those takes.
_GAINS = 1 / np.log2(np.arange(DEPTH) + 2)


class RetrievalJudge(Judge):
    """Has the measures of sentence-transformers' InformationRetrievalEvaluator and TripletEvaluator.

    The vectors wait on disk. Equal texts count once, and an anchor is not looked up against itself.

    Args:
        texts: How many an example usually has.
    """

    def __init__(
        self,
        vectors: Callable[[Tensors, Tensors], Tensor],
        choices: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        texts: int,
        folder: str | None,
    ) -> None:
        self._vectors, self._choices, self._width, self._folder = vectors, choices, texts, folder
        self.metrics = _MEASURES + (_TRIPLETS,) * (texts > 2)
        self._spool: Spool | None = None
        self._texts, self._features, self._beaten = array("q"), 0, np.zeros(2, INT64)

    def nbytes(self, examples: int) -> int:
        return _TEXT_BYTES * self._width * examples + 8 * _BLOCK_BYTES

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        vectors = self._vectors(outputs, batch)
        logits, own = self._choices(vectors, batch[LABELS])
        picked = ops.sum(ops.where(ops.equal(own[:, None], ops.arange(logits.shape[1])), logits, 0), 1, keepdims=True)
        return {
            _VECTORS: vectors,
            SCORES: ops.sum(vectors[:, :1] * vectors[:, 1:], 2),
            _RIVALS: ops.sum(logits > picked, 1),
            LOSSES: ops.cross_entropy(logits, own, reduction="none"),
        }

    def add(self, results: Arrays, feed: Arrays) -> None:
        count = int(np.count_nonzero(feed[LABELS][:, 0] != IGNORED_LABEL))
        vectors, scores = results[_VECTORS][:count], results[SCORES][:count]
        self._spool = self._spool or Spool("the embeddings", self._folder)
        self._spool.append_array(vectors.astype(FLOAT32, copy=False))
        self._texts.frombytes(feed[LABELS][:count].tobytes())
        _, self._width, self._features = vectors.shape
        if self._width > 2:
            self._beaten += (scores[:, 0] > scores[:, 1:].max(1)).sum(), count

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        *totals, queries = summed(self._searched(), ranks).tolist()
        beaten, triplets = summed(self._beaten, ranks).tolist()
        figures = {name: total / queries for name, total in zip(_MEASURES, totals, strict=True)}
        return figures | ({_TRIPLETS: beaten / triplets} if triplets else {})

    def _searched(self) -> Array:
        """The sum of each measure over the different anchors, and then their number."""
        texts, totals = np.frombuffer(self._texts, INT64).reshape(-1, self._width), np.zeros(len(_MEASURES) + 1)
        queries, query_rows = np.unique(texts[:, 0], return_index=True)
        documents, places = np.unique(texts[:, 1:], return_index=True)
        document_places = places + places // (self._width - 1) + 1
        # Each match is one number, so that all can be looked up at once.
        matches = np.unique(queries.searchsorted(texts[:, 0]) * len(documents) + documents.searchsorted(texts[:, 1]))
        wanted = np.bincount(matches // max(len(documents), 1))
        step = min(max(_BLOCK_BYTES // max(FLOAT32.itemsize * self._features, 1), 1), _MOST_ROWS)
        for start in range(0, len(queries), step):
            numbers = np.arange(start, min(start + step, len(queries)))
            vectors, keys = self._read(query_rows[numbers] * self._width), numbers[:, None] * len(documents)
            best, found = np.full((len(numbers), DEPTH), -np.inf, FLOAT32), np.full((len(numbers), DEPTH), -1)
            for first in range(0, len(documents), step):
                others = np.arange(first, min(first + step, len(documents)))
                # Not a matrix product, whose library would take threads and memory of its own.
                scores = np.einsum("qf,df->qd", vectors, self._read(document_places[others]))
                is_itself = queries[numbers, None] == documents[others]
                is_itself[is_itself] = ~_holds(matches, (keys + others)[is_itself])
                scores = np.hstack([best, np.where(is_itself, -np.inf, scores)])
                order = np.argsort(-scores, 1, kind="stable")[:, :DEPTH]
                best, found = (np.take_along_axis(x, order, 1) for x in (scores, np.hstack([found, keys + others])))
            totals += _measured(_holds(matches, found), wanted[numbers])
        return totals

    def _read(self, places: Array) -> Array:
        assert self._spool
        size = self._features * FLOAT32.itemsize
        raw = b"".join([self._spool.read(place * size, size) for place in places.tolist()])
        return np.frombuffer(raw, FLOAT32).reshape(len(places), -1)

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        columns = (results[name].tolist() for name in (LOSSES, SCORES, _RIVALS))
        for loss, (own, *negatives), rivals in zip(*columns, strict=True):
            fields = {"similarity": round(own, 6)}
            if negatives:
                fields["negative_similarity"] = round(max(negatives), 6)
            yield Verdict(loss, fields | {"rank_in_batch": rivals + 1}, rivals == 0)


def _holds(ordered: Array, numbers: Array) -> Array:
    return np.asarray(ordered[ordered.searchsorted(numbers).clip(max=len(ordered) - 1)] == numbers)


def _measured(hits: Array, wanted: Array) -> list[float]:
    """The measures' sums and the count of queries, given which of each one's results match, and how many could."""
    reciprocal_ranks = hits.any(1) / (hits.argmax(1) + 1)
    gains = (hits * _GAINS).sum(1) / _GAINS.cumsum()[np.minimum(wanted, DEPTH) - 1]
    return [hits[:, 0].sum(), (hits.sum(1) / wanted).sum(), reciprocal_ranks.sum(), gains.sum(), len(hits)]
