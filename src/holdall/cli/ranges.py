"""Checks labels and token numbers before step 1, so that a bad one does not end a run hours later."""

from holdall.data.batches import Batches
from holdall.data.classes import score_count
from holdall.data.tokens import table_rows
from holdall.errors import InputError
from holdall.model import Model
from holdall.ops.functional import IGNORED_LABEL
from holdall.train.losses import LABELS, class_axis


def _allowed(model: Model, loss: str | None) -> dict[str, range]:
    """The numbers that each array may hold, as far as the graph shows them. The kernels check the rest."""
    allowed = {name: range(-rows, rows) for name, rows in table_rows(model.graph).items()}
    axis = class_axis(model.graph) if loss == "cross_entropy" else -1
    if loss != "mse" and (classes := score_count(model, axis)) is not None:
        allowed[LABELS] = range(classes)
    return allowed


def require_in_range(model: Model, batches: Batches, steps: int) -> None:
    loss = batches.examples.loss
    for name, allowed in _allowed(model, loss).items():
        for step in range(min(steps, batches.per_epoch)):
            if (found := batches.examples.unchecked(name, batches.all_rows(step))) is None:
                break
            rows, numbers = found
            wrong = (numbers < allowed.start) | (numbers >= allowed.stop)
            if name == LABELS:
                wrong &= numbers != IGNORED_LABEL
            if wrong.any():
                first = tuple(axis[0] for axis in wrong.nonzero())
                kind, counted = ("label", "classes") if name == LABELS else ("index", "rows in the model's table")
                raise InputError(
                    f"{kind} {numbers[first]} is out of range in example {rows[first[0]]} of {name!r}: "
                    f"there are {allowed.stop} {counted}, numbered from 0; correct the data"
                    + ", or give --classes for a new head"
                    * (name == LABELS and loss == "cross_entropy" and class_axis(model.graph) == -1)
                )
