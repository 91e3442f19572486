"""A model's outputs as people want them: a class with its probability, a number, or an embedding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from holdall.data.classes import class_names
from holdall.errors import InputError
from holdall.formats.companions import CONFIG
from holdall.ir.types import FLOAT32, Array
from holdall.model import Model
from holdall.runtime.feeds import Shapes
from holdall.train.losses import prediction_name
from holdall.train.objectives import output_shapes
from holdall.train.padding import paddings

EMBEDDINGS = "embeddings"
_COPIES = 4
_LEAST_NORM = 1e-12


class Embedder:
    """Pools a vector for each token into one for each example, and perhaps gives that a length of 1."""

    def __init__(self, model: Model, pool: str | None, normalize: bool) -> None:
        self._model, self._output, self._normalize = model, prediction_name(model.graph), normalize
        declared = model.outputs[self._output]
        if len(declared.shape) != 3 and (pool or len(declared.shape) != 2):
            way_out = "leave out --pool" if len(declared.shape) == 2 else "leave out --pool and --normalize"
            raise InputError(f"{self._output!r} is {declared}, which is no vector for each token; {way_out}")
        self._pool = (pool or "mean") if len(declared.shape) == 3 else None
        self._paddings = paddings(model)

    def nbytes(self, shapes: Shapes) -> int:
        """What it holds for inputs of these shapes, beside the outputs."""
        shape = output_shapes(self._model, shapes)[self._output]
        return _COPIES * shape[0] * (shape[1] + shape[-1]) * FLOAT32.itemsize

    def __call__(self, outputs: Mapping[str, Array], feed: Mapping[str, Array]) -> dict[str, Array]:
        vectors = outputs[self._output]
        if self._pool == "cls":
            vectors = vectors[:, 0]
        elif self._pool == "mean":
            masks = (feed[name] != number for name, number in self._paddings if feed[name].shape == vectors.shape[:2])
            mask = next(masks, np.ones(vectors.shape[:2], bool))[:, :, None]
            vectors = vectors.sum(1, FLOAT32, where=mask) / np.maximum(mask.sum(1, FLOAT32), 1)
        if self._normalize:
            vectors = vectors / np.maximum(np.sqrt(np.square(vectors).sum(1, keepdims=True)), _LEAST_NORM)
        return {EMBEDDINGS: vectors}


class Describer:
    """Gives the fields of each example's row in a table of results."""

    def __init__(self, model: Model, embeds: bool) -> None:
        self._output, self._embeds = EMBEDDINGS if embeds else prediction_name(model.graph), embeds
        if not embeds and len((declared := model.outputs[self._output]).shape) not in (1, 2):
            raise InputError(
                f"{self._output!r} is {declared}, which is no score for each class; "
                "give --pool for embeddings, or save the numbers with --output FILE.npz"
            )
        self._names = None if embeds else class_names(model)
        self._problem = model._metadata.settings(CONFIG).get("problem_type")

    def __call__(self, results: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
        for numbers in map(np.atleast_1d, results[self._output]):
            if self._embeds:
                yield {"embedding": _exact(numbers)}
            elif len(numbers) == 1:
                yield {"value": _exact(numbers)[0]}
            else:
                best = int(numbers.argmax())
                yield {"label": self._names[best] if self._names else best, "score": self._probability(numbers, best)}

    def _probability(self, scores: Array, best: int) -> float:
        wide = scores.astype(float)
        if wide.min() >= 0 and abs(wide.sum() - 1) < 1e-5:  # The model ends in a softmax of its own.
            return round(float(wide[best]), 6)
        rivals = np.array([0, wide[best]]) if self._problem == "multi_label_classification" else wide
        return round(float(np.exp(wide[best] - np.logaddexp.reduce(rivals))), 6)


def _exact(numbers: Array) -> list[float]:
    """With the fewest digits that give the same numbers back."""
    return [float(str(number)) for number in numbers]
