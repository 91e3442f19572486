"""The names of a model's classes, which its config.json holds as `id2label`."""

from __future__ import annotations

from holdall.formats.companions import CONFIG
from holdall.model import Model
from holdall.train.losses import prediction_name


def score_count(model: Model, axis: int = -1) -> int | None:
    """The size of the model's prediction on an axis, if that is a number."""
    if not any(each.dtype.kind == "f" for each in model.outputs.values()):
        return None
    shape = model.outputs[prediction_name(model.graph)].shape
    return size if shape and isinstance(size := shape[axis], int) else None


def class_names(model: Model) -> tuple[str, ...] | None:
    """None unless there is one for each score."""
    names, count = model._metadata.settings(CONFIG).get("id2label"), score_count(model)
    if not isinstance(names, dict) or len(names) != count or set(names) != set(map(str, range(len(names)))):
        return None
    return tuple(str(names[str(number)]) for number in range(len(names)))
