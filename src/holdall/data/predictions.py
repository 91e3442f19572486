"""A model's outputs as people want them: a class with its probability, a tag for each token, a number, an embedding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import Origin
from holdall.data.tags.predictions import TaggedText
from holdall.description import Kind, describe
from holdall.description.embedding import EMBEDDINGS
from holdall.description.entities import mark_entities
from holdall.description.signature import THRESHOLD, output_shapes, prediction_name
from holdall.ir.types import Array
from holdall.runtime.feeds import Shapes

ERROR = "error"
_CELLS_FOR_EACH_TOKEN = 6  # Its spelling, tag and score, and its share of an entity.


class Describer:
    """Gives the fields of each example's row in a table of results.

    Args:
        threshold: The probability over which a multi-label model gives a label.
    """

    def __init__(self, model: Model, embeds: bool, threshold: float = THRESHOLD) -> None:
        self._model, self._embeds, described = model, embeds, describe(model)
        self._output = EMBEDDINGS if embeds else prediction_name(model.graph)
        rank = 2 if embeds else len(model.outputs[self._output].shape)
        self._tags = rank == 3 and described.kind == Kind.TAGS
        if rank not in (1, 2) and not self._tags:
            raise InputError(
                f"{self._output!r} is {model.outputs[self._output]}, which is no score for each class; "
                "give --pool for embeddings, or save the numbers with --output FILE.npz"
            )
        self._names, self._is_multi_label = described.class_names, described.is_multi_label
        self._has_probabilities = described.activation is not None
        self._activation = described.reranker_activation or ""
        self._threshold, self._marks_entities = threshold, mark_entities(self._names or ())
        self._text, self._has_failed = TaggedText(), False  # Of the windows so far.

    def cells(self, shapes: Shapes, embedding_width: int | None) -> int:
        """About how many numbers and words a row has, for inputs of these shapes."""
        if self._embeds or not (self._tags or self._is_multi_label):
            return embedding_width or 0
        shape = output_shapes(self._model, shapes)[self._output]
        return _CELLS_FOR_EACH_TOKEN * shape[-2] if self._tags else 2 * shape[-1]

    def __call__(
        self, results: Mapping[str, Array], origins: Iterable[Origin]
    ) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Each example's origin and fields. Where its output is not finite, those are empty but for an `error`."""
        for numbers, origin in zip(map(np.atleast_1d, results[self._output]), origins, strict=False):
            are_scores = not self._embeds and numbers.shape[-1] > 1  # A class may be ruled out by a score of -inf.
            self._has_failed |= not np.isfinite(numbers.max(-1) if are_scores else numbers).all()
            fields = self._fields(np.zeros_like(numbers) if self._has_failed else numbers, origin)
            if origin.words is not None:
                self._text.add(origin, fields)
                if origin.goes_on:
                    continue
                fields, self._text = self._text.fields(origin.caption, self._marks_entities), TaggedText()
            if self._has_failed:
                empty = {key: [None] * len(numbers) if self._embeds else None for key in fields}
                fields, self._has_failed = empty | {ERROR: "the model's output is not finite"}, False
            yield origin, fields

    def _fields(self, numbers: Array, origin: Origin) -> dict[str, Any]:
        if self._embeds:
            return {"embedding": _exact(numbers)}
        if not self._tags and len(numbers) == 1:
            return {"value": _exact(numbers)[0]} | self._relevance(numbers)
        if not self._tags:
            return self._over_threshold(numbers) if self._is_multi_label else self._best(numbers)
        is_text = origin.tokens or origin.words is not None
        places = [at for at, token in enumerate(origin.tokens) if token is not None] if is_text else None
        best = [self._best(each) for each in (numbers if places is None else numbers[places])]
        tags = {"labels": [each["label"] for each in best], "scores": [each["score"] for each in best]}
        return tags if places is None else {"tokens": [origin.tokens[at] for at in places], **tags}

    def _relevance(self, logit: Array) -> dict[str, float]:
        """A reranker's score, which is what sentence-transformers' CrossEncoder predicts."""
        scores = {"Identity": logit, "Sigmoid": np.exp(-np.logaddexp(0, -logit))}
        return {"score": _exact(scores[self._activation])[0]} if self._activation in scores else {}

    def _over_threshold(self, numbers: Array) -> dict[str, Any]:
        """The likeliest label, and then all that are over the threshold, from the likeliest down."""
        wide = numbers.astype(float)
        scores = wide if self._has_probabilities else np.exp(-np.logaddexp(0, -wide))
        order = np.argsort(-wide, kind="stable")
        given = order[scores[order] > self._threshold].tolist()
        best = {"label": self._name(int(order[0])), "score": round(float(scores[order[0]]), 6)}
        return best | {"labels": [*map(self._name, given)], "scores": scores[given].round(6).tolist()}

    def _name(self, number: int) -> str | int:
        return self._names[number] if self._names else number

    def _best(self, scores: Array) -> dict[str, Any]:
        best, wide = int(scores.argmax()), scores.astype(float)
        if self._has_probabilities or (wide.min() >= 0 and abs(wide.sum() - 1) < 1e-5):  # A softmax may be spelt out.
            probability = wide[best]
        else:
            rivals = np.array([0, wide[best]]) if self._is_multi_label else wide
            probability = np.exp(wide[best] - np.logaddexp.reduce(rivals))
        return {"label": self._name(best), "score": round(float(probability), 6)}


def _exact(numbers: Array) -> list[float]:
    """The numbers as floats with the fewest digits that give them back."""
    return [float(str(number)) for number in numbers]
