"""What a whole training holds beside its step, and the budget that the step then gets."""

from __future__ import annotations

from argparse import Namespace

from holdall.cli.job import Job
from holdall.cli.memory import Fit, fit_budget, nbytes
from holdall.data.examples import BatchType
from holdall.train.training import Training

RECORD_BYTES = 200  # For each step: its loss and time as Python floats, and then as JSON.
EVALUATION_RECORD_BYTES = 1000
EVALUATION_NODE_BYTES = 3000  # For each of the model's nodes: the forward pass as a graph, compiled and planned.


def fit_training(arguments: Namespace, training: Training, job: Job, other_bytes: int) -> Fit:
    """An evaluation fits in the room of a step on the same batch, and is held to that."""
    batches, held_out = job.batches, job.held_out
    types, reading_bytes = batches.types(job.steps), batches.examples.reading_bytes
    if held_out:
        types += [each for each in held_out.types(1) if not any(_covers(known, each) for known in types)]
        reading_bytes = max(reading_bytes, held_out.examples.reading_bytes)
        other_bytes += EVALUATION_NODE_BYTES * len(training.model.graph.nodes)
        other_bytes += EVALUATION_RECORD_BYTES * (job.steps // batches.per_epoch + 2)
    fit = fit_budget(arguments.budget, training, types, other_bytes + reading_bytes + job.steps * RECORD_BYTES)
    training.evaluation_bytes = fit.figures["peak_bytes"]
    return fit


def _covers(large: BatchType, small: BatchType) -> bool:
    return all(name in large and nbytes(large[name]) >= nbytes(each) for name, each in small.items())
