"""Moves the weights that a training left in memory to a file, so that the next job can stream them."""

from __future__ import annotations

from dataclasses import replace

from holdall.api.model import Model
from holdall.formats.merging import Adapted, Merged, adapted_among, taken_apart
from holdall.io.spool import spooled
from holdall.ir.encodings import stored_form
from holdall.ir.stacks import in_files
from holdall.jobs.settings import Resources
from holdall.rewrite.adapters import Rows
from holdall.runtime.state import Snapshot
from holdall.system.limits import auto_budget


def streamable(model: Model, resources: Resources, folder: str | None, *, trains: bool) -> Model:
    """The model with its tuned weights in a temporary file in `folder`, if memory is short.

    Adapters on experts are large too, and PEFT's files have half of their numbers in an order that runs cannot read.
    Those go there as well, unless the job `trains` them.
    """
    stacks = {name: x for name, x in adapted_among(model.store).items() if x.rows == Rows.EXPERTS and not trains}
    adapters, factors = taken_apart(stacks)
    tuned = {name: weight for name, weight in model.store.items() if type(stored_form(weight)) in (Merged, Snapshot)}
    tuned |= {name: factor for name, factor in factors.items() if not in_files(factor)}
    nbytes = sum(stored_form(weight).nbytes for weight in tuned.values())
    if not tuned or not resources.spill or (resources.options.is_auto and 2 * nbytes < auto_budget()):
        return model
    moved = {**model.store, **factors, **spooled(tuned, "the tuned weights", folder)}
    for name, (left, right, scale) in adapters.items():
        moved[name] = Adapted(stacks[name].base, moved.pop(left), moved.pop(right), scale, Rows.EXPERTS)
    return replace(model, store=moved)
