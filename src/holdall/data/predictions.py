"""A model's outputs as people want them: a class with its probability, a tag for each token, a number, an embedding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import Origin
from holdall.description import Kind, describe
from holdall.description.embedding import EMBEDDINGS
from holdall.description.signature import output_shapes, prediction_name
from holdall.ir.types import Array
from holdall.runtime.feeds import Shapes

ERROR = "error"


class Describer:
    """Gives the fields of each example's row in a table of results."""

    def __init__(self, model: Model, embeds: bool) -> None:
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

    def cells(self, shapes: Shapes, embedding_width: int | None) -> int:
        """About how many numbers and words a row has, for inputs of these shapes."""
        return 3 * output_shapes(self._model, shapes)[self._output][1] if self._tags else embedding_width or 0

    def __call__(
        self, results: Mapping[str, Array], origins: Iterable[Origin]
    ) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Each example's origin and fields. Where its output is not finite, those are empty but for an `error`."""
        for numbers, origin in zip(map(np.atleast_1d, results[self._output]), origins, strict=False):
            are_scores = not self._embeds and numbers.shape[-1] > 1  # A class may be ruled out by a score of -inf.
            if np.isfinite(numbers.max(-1) if are_scores else numbers).all():
                yield origin, self._fields(numbers, origin)
            else:
                keys = self._fields(np.zeros_like(numbers), origin)
                empty = {key: [None] * len(numbers) if self._embeds else None for key in keys}
                yield origin, empty | {ERROR: "the model's output is not finite"}

    def _fields(self, numbers: Array, origin: Origin) -> dict[str, Any]:
        if self._embeds:
            return {"embedding": _exact(numbers)}
        if not self._tags:
            return {"value": _exact(numbers)[0]} if len(numbers) == 1 else self._best(numbers)
        places = [at for at, token in enumerate(origin.tokens) if token is not None] if origin.tokens else None
        best = [self._best(each) for each in (numbers if places is None else numbers[places])]
        tags = {"labels": [each["label"] for each in best], "scores": [each["score"] for each in best]}
        return tags if places is None else {"tokens": [origin.tokens[at] for at in places], **tags}

    def _best(self, scores: Array) -> dict[str, Any]:
        best, wide = int(scores.argmax()), scores.astype(float)
        if self._has_probabilities or (wide.min() >= 0 and abs(wide.sum() - 1) < 1e-5):  # A softmax may be spelt out.
            probability = wide[best]
        else:
            rivals = np.array([0, wide[best]]) if self._is_multi_label else wide
            probability = np.exp(wide[best] - np.logaddexp.reduce(rivals))
        return {"label": self._names[best] if self._names else best, "score": round(float(probability), 6)}


def _exact(numbers: Array) -> list[float]:
    """The numbers as floats with the fewest digits that give them back."""
    return [float(str(number)) for number in numbers]
