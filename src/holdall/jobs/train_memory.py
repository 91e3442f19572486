"""What a whole training holds beside its step, and the budget that the step then gets."""

from __future__ import annotations

from argparse import Namespace
from functools import cache, partial

from holdall.base.uses import Use
from holdall.data.examples import BatchType
from holdall.jobs.memory import Fit, batch_inputs, fit_budget, nbytes, shapes_of
from holdall.jobs.training_loop import Job
from holdall.train.training import Training

RECORD_BYTES = 200  # For each step: its loss and time as Python floats, and then as JSON.
EVALUATION_RECORD_BYTES = 1000
EVALUATION_NODE_BYTES = 3000  # For each of the model's nodes: the forward pass as a graph, compiled and planned.


def fit_training(arguments: Namespace, training: Training, job: Job, other_bytes: int) -> Fit:
    """An evaluation is held to the room of a step, or to as little more as it needs."""
    batches, held_out = job.batches, job.held_out
    types, reading_bytes = batches.types(job.steps), batches.reading_bytes
    record_bytes, widened = job.steps * RECORD_BYTES, None
    if held_out:
        types += [each for each in held_out.types(1) if not any(_covers(known, each) for known in types)]
        reading_bytes = max(reading_bytes, held_out.reading_bytes)
        other_bytes += EVALUATION_NODE_BYTES * len(training.model.graph.nodes)
        record_bytes += EVALUATION_RECORD_BYTES * (job.steps // batches.per_epoch + 2)
        widened = cache(partial(training.evaluation_budget, [*map(shapes_of, held_out.types(held_out.per_epoch))]))
    inputs = batch_inputs(batches)
    uses = [
        Use(reading_bytes - batches.examples.reading_bytes, *inputs),
        Use(batches.examples.reading_bytes, "reading the examples"),
        Use(record_bytes, f"the losses of {job.steps:,} steps", "lower --steps or --epochs"),
    ]
    fit = fit_budget(arguments.budget, training, types, other_bytes, uses=uses, inputs=inputs, widened=widened)
    training.evaluation_bytes = fit.figures["peak_bytes"]
    return fit


def _covers(large: BatchType, small: BatchType) -> bool:
    return all(name in large and nbytes(large[name]) >= nbytes(each) for name, each in small.items())
