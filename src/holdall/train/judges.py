"""How each kind of task is judged: its measures over all examples, and its verdict on each.

An objective makes a new judge for each evaluation. `holdall eval`, `--keep-best` and the report know a task only
through it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from holdall import ops
from holdall.data.examples import Origin
from holdall.description.signature import LABELS
from holdall.ir.types import Array
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor
from holdall.system.ranks import Ranks
from holdall.train.losses import next_token_loss
from holdall.train.metrics import RANKED_BYTES, ClassCounts, RankCorrelation, perplexity

Tensors: TypeAlias = Mapping[str, Tensor]
Arrays: TypeAlias = Mapping[str, Array]
PREDICTED, SCORES, LOSSES = "predicted", "scores", "losses"


class Verdict(NamedTuple):
    """What a model made of one example."""

    loss: float
    fields: dict[str, Any]  # Plain values for its row, such as `label`, `prediction` and `score`, always the same.
    is_right: bool | None = None  # None where a prediction can only be nearer or further.
    summary: dict[str, Any] | None = None  # What the report shows, if the fields would be hard to read there.


class Judge:
    """Gathers the measures of one evaluation. This base class has none but the loss, which its caller gathers."""

    # The figures that are one number, each of which can choose the best weights. More is better, but for perplexity.
    metrics: tuple[str, ...] = ()

    def nbytes(self, examples: int) -> int:
        """The most that it holds for so many examples, with its figures as JSON."""
        return 0

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        """Adds what the other methods read to the graph, beside the loss. It should be far smaller than logits."""
        return {}

    def add(self, results: Arrays, feed: Arrays) -> None:
        """Counts a completed batch. Examples that only fill it up have ignored labels."""

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        """The measures over every rank's batches. `by_class`, and `confusion` with `classes`, are shown as tables."""
        return {}

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        """A verdict on each example of a batch in turn. The caller stops after as many as there are `origins`."""
        return iter(())


class ClassJudge(Judge):
    """Judges one class for each example, or for each of its positions or pixels."""

    def __init__(
        self, logits: Callable[[Tensors], Tensor], classes: int | None, names: Sequence[str] | None, has_positions: bool
    ) -> None:
        self._logits, self._names, self._has_positions = logits, names, has_positions
        self._counts = ClassCounts(classes, names, has_positions)
        self.metrics = ("accuracy", "macro_f1") if classes else ("accuracy",)

    def nbytes(self, examples: int) -> int:
        return self._counts.nbytes(examples)

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        logits = self._logits(outputs)
        classes, losses = ops.argmax(logits, -1), ops.cross_entropy(logits, batch[LABELS], reduction="none")
        if self._has_positions:
            return {PREDICTED: classes, LOSSES: summed_by_example(losses)}
        score = ops.exp(-ops.cross_entropy(logits, classes, reduction="none"))
        return {PREDICTED: classes, LOSSES: losses, SCORES: score}

    def add(self, results: Arrays, feed: Arrays) -> None:
        self._counts.add(results[PREDICTED], feed[LABELS])

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        return self._counts.figures(ranks)

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        for row, (labels, predicted) in enumerate(zip(feed[LABELS], results[PREDICTED], strict=True)):
            counts = labels != IGNORED_LABEL
            terms, right = int(counts.sum()), int((labels == predicted).sum())
            if not self._has_positions:
                label, score = self._name(labels) if terms else None, round(float(results[SCORES][row]), 6)
                fields = {"label": label, "prediction": self._name(predicted), "score": score}
            elif labels.ndim == 1:
                sides = {"label": labels[counts], "prediction": predicted[counts]}
                fields = {key: [*map(self._name, numbers)] for key, numbers in sides.items()}
                if row < len(origins) and (words := origins[row].tokens):
                    fields = {"tokens": list(words), **fields}
            else:
                fields = {"accuracy": right / terms if terms else None}
            yield Verdict(float(results[LOSSES][row]) / max(terms, 1), fields, right == terms if terms else None)

    def _name(self, number: Any) -> Any:
        return self._names[int(number)] if self._names else int(number)


class NumberJudge(Judge):
    """Judges numbers by their squared error, and where an example has one, by their order too."""

    def __init__(self, prediction: Callable[[Tensors, Tensors], Tensor], is_single: bool) -> None:
        self._prediction, self._pairs = prediction, RankCorrelation() if is_single else None
        self.metrics = ("spearman",) * is_single

    def nbytes(self, examples: int) -> int:
        return RANKED_BYTES * examples if self._pairs else 0

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        prediction = self._prediction(outputs, batch)
        losses = {LOSSES: summed_by_example(ops.mse_loss(prediction, batch[LABELS], reduction="none"))}
        return losses | ({PREDICTED: prediction} if self._pairs else {})

    def add(self, results: Arrays, feed: Arrays) -> None:
        if self._pairs:
            self._pairs.add(results[PREDICTED], feed[LABELS])

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        return self._pairs.figures(ranks) if self._pairs else {}

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        for row, labels in enumerate(feed[LABELS]):
            sides = {"label": labels, "prediction": results[PREDICTED][row]} if self._pairs else {}
            fields = {key: float(str(np.ravel(number)[0])) for key, number in sides.items()}
            yield Verdict(float(results[LOSSES][row]) / labels.size, fields)


class TextJudge(Judge):
    """Judges a language model by how well it predicts each next token."""

    metrics = ("perplexity",)

    def __init__(self, logits: Callable[[Tensors], Tensor]) -> None:
        self._logits = logits

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        return {LOSSES: summed_by_example(next_token_loss(self._logits(outputs), batch[LABELS], "none"))}

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        return {"perplexity": perplexity(loss)}

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        for total, labels in zip(results[LOSSES], feed[LABELS], strict=True):
            terms = int(np.count_nonzero(labels[..., 1:] != IGNORED_LABEL))
            yield Verdict(float(total) / max(terms, 1), {"scored_labels": terms})


def summed_by_example(losses: Tensor) -> Tensor:
    """Sums over every axis but the first."""
    return ops.sum(losses, tuple(range(1, losses.ndim))) if losses.ndim > 1 else losses
