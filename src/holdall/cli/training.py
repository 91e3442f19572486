"""What the commands that train have in common: the trainer and the loop."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from holdall.cli.arguments import DEFAULT_OPTIMIZER, OPTIMIZERS
from holdall.cli.memory import Fit, peak_resident_bytes
from holdall.cli.sessions import Stopwatch, session_options
from holdall.errors import HoldallError
from holdall.ir.types import Array
from holdall.model import Model
from holdall.report.terminal import ProgressBar
from holdall.train.trainer import Trainer


def open_trainer(model: Model, loss: str, rate: float, arguments: Namespace) -> Trainer:
    optimizer = OPTIMIZERS[arguments.optimizer or DEFAULT_OPTIMIZER](lr=rate)
    return Trainer(model, loss, optimizer, **session_options(arguments))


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
