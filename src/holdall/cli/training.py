"""What the commands that train have in common: the trainer, the loss that the data implies, and the loop."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from holdall.cli.arguments import DEFAULT_OPTIMIZER, OPTIMIZERS
from holdall.cli.memory import Fit, peak_resident_bytes
from holdall.cli.sessions import Stopwatch, session_options
from holdall.errors import HoldallError
from holdall.formats.arrays import ArraySource
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.model import Model
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.indexing import Take
from holdall.report.terminal import ProgressBar
from holdall.train.losses import LABELS, prediction_name, tokens_name
from holdall.train.trainer import Trainer

SAMPLED_EXAMPLES = 32


def open_trainer(model: Model, loss: str, rate: float, arguments: Namespace) -> Trainer:
    optimizer = OPTIMIZERS[arguments.optimizer or DEFAULT_OPTIMIZER](lr=rate)
    return Trainer(model, loss, optimizer, **session_options(arguments))


def implied_loss(graph: Graph, arrays: Mapping[str, ArraySource]) -> str:
    labels = arrays.get(LABELS)
    if labels is not None and labels.dtype.kind == "f":
        return "mse"
    if _scores_its_vocabulary(graph) and (labels is None or _repeats(labels, arrays[tokens_name(graph)])):
        return "causal_lm"
    return "cross_entropy"


def _scores_its_vocabulary(graph: Graph) -> bool:
    shape = graph.outputs[prediction_name(graph)].type.shape
    tables = (node.inputs[0].type for node in graph.nodes if isinstance(node.primitive, Take))
    return len(shape) == 3 and any(table.rank == 2 and table.shape[0] == shape[2] for table in tables)


def _repeats(labels: ArraySource, tokens: ArraySource) -> bool:
    """Labels that differ from the tokens are shifted already, or those of masked words."""
    if labels.shape != tokens.shape or not labels.shape:
        return False
    rows = range(min(labels.shape[0], SAMPLED_EXAMPLES))
    sample = labels.rows(rows)
    return bool(((sample == tokens.rows(rows)) | (sample == IGNORED_LABEL)).all())


def trained_parameters(trainer: Trainer) -> int:
    weights = (trainer._model._store[name] for name in trainer._trained)
    return sum(weight.nbytes // weight.type.dtype.itemsize for weight in weights)


def train_steps(
    trainer: Trainer, next_batch: Callable[[], Mapping[str, Array]], steps: int, fit: Fit
) -> dict[str, Any]:
    """Runs the steps under a progress bar. Each batch is dropped before the next is made."""
    losses: list[float] = []
    bar, stopwatch = ProgressBar(steps, fit.budget_bytes), Stopwatch(fit.session)
    for step in range(1, steps + 1):
        try:
            with stopwatch.lap():
                losses.append(trainer.step(next_batch()))
        except HoldallError as error:
            error.args = (f"step {step}: {error}",)
            raise
        bar.show(step, losses[-1], peak_resident_bytes())
    figures = {"step_seconds": stopwatch.seconds, "losses": losses, "trained_parameters": trained_parameters(trainer)}
    return fit.figures | figures
