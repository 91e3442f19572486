"""The record of a training's steps, under a progress bar."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from holdall.base.errors import HoldallError
from holdall.jobs.memory import Fit, peak_resident_bytes
from holdall.jobs.sessions import Stopwatch
from holdall.report.terminal import ProgressBar
from holdall.train.training import Training


def trained_parameters(training: Training) -> int:
    weights = (training.model.store[name] for name in training.trained)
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
