"""Moves the weights that a training left in memory to a file, so that the next job can stream them."""

from __future__ import annotations

from dataclasses import replace

from holdall.api.model import Model
from holdall.formats.merging import Merged
from holdall.io.spool import spooled
from holdall.ir.encodings import stored_form
from holdall.jobs.settings import Resources
from holdall.runtime.state import Snapshot
from holdall.system.limits import auto_budget


def streamable(model: Model, resources: Resources, folder: str | None) -> Model:
    """The model with its tuned weights in a temporary file in `folder`, if memory is short."""
    tuned = {name: weight for name, weight in model.store.items() if type(stored_form(weight)) in (Merged, Snapshot)}
    nbytes = sum(stored_form(weight).nbytes for weight in tuned.values())
    if not tuned or not resources.spill or (resources.options.is_auto and 2 * nbytes < auto_budget()):
        return model
    return replace(model, store={**model.store, **spooled(tuned, "the tuned weights", folder)})
