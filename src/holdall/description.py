"""What a model is: the one place that every job asks."""

from __future__ import annotations

from typing import NamedTuple

from holdall.data.classes import class_names, score_count
from holdall.model import Model
from holdall.train.losses import prediction_name, scores_its_vocabulary


class Description(NamedTuple):
    is_language_model: bool  # It scores its vocabulary at each position.
    example_scores: int | None  # How many scores it gives a whole example.
    class_names: tuple[str, ...] | None
    text_columns: tuple[str, ...]  # Those of the table that it was tuned on.


def describe(model: Model) -> Description:
    is_flat = len(model.outputs[prediction_name(model.graph)].shape) == 2
    return Description(
        scores_its_vocabulary(model.graph), score_count(model) if is_flat else None, class_names(model), ()
    )
