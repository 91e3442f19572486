"""Checks labels and token numbers before step 1, so that a bad one does not end a run hours later."""

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.batches import Batches
from holdall.description import describe
from holdall.description.lookups import index_limits
from holdall.description.signature import LABELS
from holdall.models.names import MASK
from holdall.ops.functional import IGNORED_LABEL
from holdall.train.losses import ELEMENTWISE


def _allowed(model: Model, loss: str | None) -> dict[str, range]:
    """The numbers that each array may hold, as far as the graph shows them. The kernels check the rest."""
    allowed = {name: range(-rows, rows) for name, rows in index_limits(model.graph).items()}
    if loss not in ELEMENTWISE and (classes := describe(model).class_count) is not None:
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
                    * (name == LABELS and loss == "cross_entropy" and describe(model).class_axis == -1)
                )
    _require_a_label(batches)


def _require_a_label(batches: Batches) -> None:
    """Refuses data in which no label counts, so that every loss would be 0."""
    examples, is_continued = batches.examples, batches.examples.loss == "causal_lm"
    has_labels = LABELS in examples.types(1)[0]
    name, ignored = (LABELS, IGNORED_LABEL) if has_labels else (MASK, 0)
    for step in range(batches.per_epoch):
        if examples.loss in ELEMENTWISE or (found := examples.unchecked(name, batches.all_rows(step))) is None:
            return
        if ((found[1][..., 1:] if is_continued else found[1]) != ignored).any():
            return
    raise InputError(
        f"there is nothing to learn from: in all {examples.count:,} examples, {name!r} is {ignored}"
        f"{' after the first position' * is_continued}, which means ignored; correct the data"
    )
