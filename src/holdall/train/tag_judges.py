"""The judges of examples that have several labels, and of the entities in a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from holdall.data.examples import Origin
from holdall.description.entities import Entity, entities_in, is_outside, parsed
from holdall.description.signature import LABELS
from holdall.ir.types import INT64, Array
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor
from holdall.system.ranks import Ranks
from holdall.train.judges import PREDICTED, Arrays, ClassJudge, Judge, Tensors, Verdict
from holdall.train.metrics import CLASS_BYTES, RANKED_BYTES, RankCorrelation, class_figures, summed


def _pooled_figures(counts: Array, f1: str) -> dict[str, float]:
    """The precision, the recall and, under the name `f1`, their harmonic mean, over all classes' counts together."""
    true, predicted, right = counts.sum(1).tolist()
    return {
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
        f1: 2 * right / max(true + predicted, 1),
    }


class LabelSetJudge(Judge):
    """Judges a yes or no for each class. An example is right if all of them are."""

    metrics: tuple[str, ...] = ("accuracy", "precision", "recall", "micro_f1", "macro_f1")

    def __init__(
        self, logits: Callable[[Tensors], Tensor], classes: int, names: Sequence[str] | None, threshold: float
    ) -> None:
        self._logits, self._names, self._threshold = logits, names or [*map(str, range(classes))], threshold
        self._counts, self._examples = np.zeros((3, classes), INT64), np.zeros(2, INT64)

    def nbytes(self, examples: int) -> int:
        return (self._counts.itemsize * 3 + CLASS_BYTES) * len(self._names)

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        return {PREDICTED: self._logits(outputs)}

    def _decided(self, results: Arrays, feed: Arrays) -> tuple[Array, Array, Array]:
        """Which classes each example has, which it is given, and with what probability."""
        scores = np.exp(-np.logaddexp(0, -results[PREDICTED].astype(float)))
        return feed[LABELS] >= 0.5, scores > self._threshold, scores

    def add(self, results: Arrays, feed: Arrays) -> None:
        true, predicted, _ = self._decided(results, feed)
        self._counts += true.sum(0), predicted.sum(0), (true & predicted).sum(0)
        self._examples += (true == predicted).all(1).sum(), len(true)

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        counts, (right, examples) = summed(self._counts, ranks), summed(self._examples, ranks).tolist()
        figures = class_figures(counts[0], counts[1], counts[2], self._names)
        # For sets of labels, scikit-learn also counts a class that neither occurs nor is predicted.
        figures["macro_f1"] *= len(figures["by_class"]) / len(self._names)
        return {"accuracy": right / examples, **_pooled_figures(counts, "micro_f1"), **figures}

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        logits = results[PREDICTED].astype(float)
        losses = (np.logaddexp(0, logits) - logits * feed[LABELS]).mean(1).tolist()
        for loss, true, predicted, scores in zip(losses, *self._decided(results, feed), strict=True):
            likeliest = np.argsort(-scores, kind="stable")
            given = likeliest[predicted[likeliest]].tolist()
            fields = {
                "label": [self._names[number] for number in np.flatnonzero(true).tolist()],
                "prediction": [self._names[number] for number in given],
                "scores": scores[given].round(6).tolist(),
            }
            yield Verdict(loss, fields, bool((true == predicted).all()))


class RelevanceJudge(LabelSetJudge):
    """Judges a single yes or no, and the order of its scores too, which is what a reranker is for."""

    metrics = ("spearman", "accuracy", "precision", "recall", "f1", "macro_f1")

    @cached_property
    def _pairs(self) -> RankCorrelation:
        return RankCorrelation()

    def nbytes(self, examples: int) -> int:
        return super().nbytes(examples) + RANKED_BYTES * examples

    def add(self, results: Arrays, feed: Arrays) -> None:
        super().add(results, feed)
        self._pairs.add(results[PREDICTED], feed[LABELS])

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        yes, (right, examples) = summed(self._counts, ranks), summed(self._examples, ranks).tolist()
        true, predicted, both = yes[:, 0].tolist()
        counts = np.array([[examples - true, true], [examples - predicted, predicted], [right - both, both]])
        names = ["no", "yes"]
        return {
            **self._pairs.figures(ranks),
            "accuracy": right / examples,
            **_pooled_figures(yes, "f1"),
            **class_figures(counts[0], counts[1], counts[2], names),
            "confusion": [[right - both, predicted - both], [true - both, both]],
            "classes": names,
        }

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        sides = zip(feed[LABELS].flat, self._decided(results, feed)[2].flat, strict=True)
        for verdict, (label, score) in zip(super().verdicts(results, feed, origins), sides, strict=True):
            yield verdict._replace(fields={"label": float(str(label)), "prediction": round(float(score), 6)})


class EntityJudge(ClassJudge):
    """Judges whole entities, as seqeval does: one is right if its type and both its ends are.

    The accuracy and the confusion matrix are still those of the words' tags.
    """

    def __init__(self, logits: Callable[[Tensors], Tensor], names: Sequence[str]) -> None:
        super().__init__(logits, len(names), names, has_positions=True)
        self.metrics = ("accuracy", "precision", "recall", "f1", "macro_f1")
        types = sorted({parsed(name)[1] for name in names if not is_outside(name)})
        self._tags, self._types = names, {name: number for number, name in enumerate(types)}
        self._entities = np.zeros((3, len(types)), INT64)  # True, predicted, and both.

    def add(self, results: Arrays, feed: Arrays) -> None:
        super().add(results, feed)
        for labels, classes in zip(feed[LABELS], results[PREDICTED], strict=True):
            true, predicted = (self._found(each[labels != IGNORED_LABEL]) for each in (labels, classes))
            for counts, entities in zip(self._entities, (true, predicted, true & predicted), strict=True):
                for entity in entities:
                    counts[self._types[entity.type]] += 1

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        for origin, verdict in zip(origins, super().verdicts(results, feed, origins), strict=False):
            true, predicted = (set(entities_in(verdict.fields[key])) for key in ("label", "prediction"))
            summary = {"missed": _spelt(true - predicted, origin), "wrongly found": _spelt(predicted - true, origin)}
            yield verdict._replace(summary=summary)

    def _found(self, classes: Array) -> set[Entity]:
        return set(entities_in(self._tags[number] for number in classes.tolist()))

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        counts = summed(self._entities, ranks)
        by_type = class_figures(counts[0], counts[1], counts[2], [*self._types])
        return _pooled_figures(counts, "f1") | super().figures(loss, ranks) | by_type


def _spelt(entities: set[Entity], origin: Origin) -> list[str]:
    """Each entity by its words, or by its place if the example has none, with its type."""
    return [
        f"{' '.join(filter(None, origin.tokens[start:stop])) or f'word {start + 1}'} ({kind})"
        for kind, start, stop in sorted(entities, key=lambda each: each.start)
    ]
