"""What a whole training holds beside its step, and the budget that the step then gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from holdall.base.errors import BudgetError
from holdall.base.units import format_size
from holdall.base.uses import Use
from holdall.data.examples import BatchType
from holdall.io.room import Planned, bytes_in_memory
from holdall.jobs.findings import EVALUATION_RECORD_BYTES, FINDINGS_BYTES
from holdall.jobs.memory import Fit, batch_inputs, fit_budget, nbytes, shapes_of
from holdall.jobs.settings import Resources
from holdall.jobs.training_loop import TrainingLoop
from holdall.report.terminal import say
from holdall.system.limits import auto_budget, current_resident_bytes
from holdall.train.training import Training

RECORD_BYTES = 200  # For each step: its loss and time as Python floats, and then as JSON.
EVALUATION_NODE_BYTES = 3000  # For each of the model's nodes: the forward pass as a graph, compiled and planned.


def fit_training(
    resources: Resources, training: Training, loop: TrainingLoop, other_bytes: int, files: Sequence[Planned]
) -> Fit:
    """Fits a training into its budget, in the memory that other ranks and the `files` that lie on tmpfs leave."""
    ranks, is_auto = training.ranks, resources.process_budget == "auto"
    file_bytes = int(ranks.gathered(bytes_in_memory(files)).max())
    room = max(current_resident_bytes() + (auto_budget() - file_bytes) // ranks.local_size, 1)
    if is_auto and (file_bytes or ranks.size > 1):
        resources = replace(resources, process_budget=room)
    if not file_bytes:
        return _fit(resources, training, loop, other_bytes)
    paths = " and ".join(repr(each.path) for each in files if bytes_in_memory([each])) or "the first rank's files"
    problem = f"{paths} would take {format_size(file_bytes)} of memory, on tmpfs"
    remedy = "give --output a name on a disk" + ", --checkpoint a folder on one, or --no-checkpoint" * bool(loop.folder)
    refusal = f"{problem}, which leaves the process {format_size(room)}, and it needs"
    try:
        fit = _fit(resources, training, loop, other_bytes)
    except BudgetError as error:
        if not is_auto:
            raise
        raise BudgetError(f"{refusal} {format_size(error.minimum_bytes)}; {remedy}", error.minimum_bytes) from None
    if (needed := fit.figures["process_bytes"]) > room:
        raise BudgetError(f"{refusal} {format_size(needed)}; lower --budget, or {remedy}", needed)
    say(f"{problem}, beside the budget")
    return fit


def _fit(resources: Resources, training: Training, loop: TrainingLoop, other_bytes: int) -> Fit:
    """Plans the steps. An evaluation is held to the room of a step, or to as little more as it needs."""
    batches, held_out = loop.batches, loop.held_out
    types, reading_bytes = batches.types(loop.steps), batches.reading_bytes
    record_bytes, widened = loop.steps * RECORD_BYTES, None
    other_bytes += FINDINGS_BYTES
    if held_out:
        types += [each for each in held_out.types(1) if not any(_covers(known, each) for known in types)]
        reading_bytes = max(reading_bytes, held_out.reading_bytes)
        other_bytes += EVALUATION_NODE_BYTES * len(training.model.graph.nodes)
        other_bytes += 2 * training.objective.judge().nbytes(held_out.used)  # The figures that are kept, and the next.
        record_bytes += EVALUATION_RECORD_BYTES * loop.most_evaluations
        widened = cache(partial(training.evaluation_budget, [*map(shapes_of, held_out.types(held_out.per_epoch))]))
    inputs = batch_inputs(batches)
    uses = [
        Use(reading_bytes - batches.examples.reading_bytes, *inputs[:2]),
        Use(batches.examples.reading_bytes, "reading the examples"),
        Use(record_bytes, f"the losses of {loop.steps:,} steps", "lower --steps or --epochs"),
    ]
    fit = fit_budget(resources, training, types, other_bytes, uses=uses, inputs=inputs, widened=widened)
    training.evaluation_bytes = fit.figures["peak_bytes"]
    return fit


def _covers(large: BatchType, small: BatchType) -> bool:
    return all(name in large and nbytes(large[name]) >= nbytes(each) for name, each in small.items())
