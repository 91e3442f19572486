"""What the commands that train have in common: the training and the record of its steps."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from holdall.cli.arguments import DEFAULT_OPTIMIZER, OPTIMIZERS, TASK_FLAGS
from holdall.cli.memory import Fit, peak_resident_bytes
from holdall.cli.sessions import Stopwatch, session_options
from holdall.data.examples import Examples
from holdall.errors import HoldallError, InputError
from holdall.model import Model
from holdall.optim import Optimizer
from holdall.report.terminal import ProgressBar
from holdall.train.losses import LABELS
from holdall.train.padding import with_pad_token
from holdall.train.trainer import Trainer
from holdall.train.training import Training


def new_training(model: Model, loss: str, optimizer: Optimizer, arguments: Namespace, **options: Any) -> Training:
    """Through the library's door, so that a flag means what the argument of its name does."""
    return Trainer(model, loss, optimizer, **{**session_options(arguments), **options})._training


def open_training(model: Model, loss: str, rate: float, arguments: Namespace, **more: Any) -> Training:
    optimizer = OPTIMIZERS[arguments.optimizer or DEFAULT_OPTIMIZER](lr=rate)
    task = {name: getattr(arguments, name) for name in TASK_FLAGS}
    return new_training(model, loss, optimizer, arguments, **{**task, **more})


def open_training_for(examples: Examples, model: Model, rate: float, arguments: Namespace, **more: Any) -> Training:
    """With their loss, and with a new head if they or the flags call for one."""
    classes, names = arguments.classes, examples.class_names
    if names and (examples.has_new_classes or classes):
        if classes not in (None, len(names)):
            raise InputError(f"--classes is {classes}, but the data has {len(names)}; leave the flag out")
        classes = names
    labels = examples.types(1)[0].get(LABELS)
    is_per_example = labels is not None and len(labels.shape) <= 1 + (examples.loss == "mse")
    pool = arguments.pool or ("mean" if classes and is_per_example else None)
    model = with_pad_token(model, examples.pad_token) if classes else model
    return open_training(model, str(examples.loss), rate, arguments, classes=classes, pool=pool, **more)


def trained_parameters(training: Training) -> int:
    weights = (training.model._store[name] for name in training.trained)
    return sum(weight.nbytes // weight.type.dtype.itemsize for weight in weights)


class Progress:
    """Runs steps under a progress bar, and keeps their losses and times."""

    def __init__(self, training: Training, steps: int, fit: Fit, done: int = 0) -> None:
        self._bar, self._stopwatch = ProgressBar(steps, fit.budget_bytes, done + 1), Stopwatch(fit.session)
        self._losses: list[float] = []
        self.figures: dict[str, Any] = fit.figures | {
            "step_seconds": self._stopwatch.seconds,
            "losses": self._losses,
            "trained_parameters": trained_parameters(training),
        }

    def step(self, number: int, take: Callable[[], float]) -> tuple[float, float]:
        """The step's loss and seconds."""
        try:
            with self._stopwatch.lap():
                self._losses.append(take())
        except HoldallError as error:
            error.args = (f"step {number}: {error}",)
            raise
        self._bar.show(number, self._losses[-1], peak_resident_bytes())
        return self._losses[-1], self._stopwatch.seconds[-1]
