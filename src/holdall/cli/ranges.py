"""Checks labels and token numbers before step 1, so that a bad one does not end a run hours later."""

from holdall.data.batches import Batches
from holdall.data.tokens import table_rows
from holdall.errors import InputError
from holdall.ir.graph import Graph
from holdall.ops.functional import IGNORED_LABEL
from holdall.train.losses import LABELS, prediction_name


def _allowed(graph: Graph, loss: str) -> dict[str, range]:
    """The numbers that each array may hold, as far as the graph shows them. The kernels check the rest."""
    allowed = {name: range(-rows, rows) for name, rows in table_rows(graph).items()}
    shape = graph.outputs[prediction_name(graph)].type.shape
    if loss != "mse" and shape and isinstance(shape[-1], int):
        allowed[LABELS] = range(shape[-1])
    return allowed


def require_in_range(graph: Graph, loss: str, batches: Batches, steps: int) -> None:
    for name, allowed in _allowed(graph, loss).items():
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
                    * (name == LABELS and loss == "cross_entropy")
                )
