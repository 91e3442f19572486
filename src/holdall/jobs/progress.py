"""The record of a training's steps, under a progress bar."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from holdall.base.errors import HoldallError
from holdall.base.units import format_size
from holdall.jobs.memory import Fit
from holdall.jobs.sessions import Stopwatch
from holdall.report.terminal import ProgressBar
from holdall.system.limits import peak_resident_bytes
from holdall.train.training import Training


def trained_parameters(training: Training) -> int:
    weights = (training.model.store[name] for name in training.trained)
    return sum(weight.nbytes // weight.type.dtype.itemsize for weight in weights)


class Progress:
    """Runs steps under a progress bar, and keeps their losses and times."""

    def __init__(self, training: Training, steps: int, fit: Fit, done: int = 0, is_shown: bool = True) -> None:
        self._bar = ProgressBar(steps, "step", first=done + 1, is_shown=is_shown, is_eager=True)
        self._fit, self._stopwatch = fit, Stopwatch(fit.session)
        self._losses: list[float] = []
        self.figures: dict[str, Any] = fit.figures | {
            "step_seconds": self._stopwatch.seconds,
            "losses": self._losses,
            "trained_parameters": trained_parameters(training),
        }

    def step(self, number: int, take: Callable[[], float]) -> tuple[float, float]:
        """Takes a step, and returns its loss and its seconds."""
        try:
            with self._stopwatch.lap():
                self._losses.append(take())
        except HoldallError as error:
            error.args = (f"step {number}: {error}",)
            raise
        held_bytes = peak_resident_bytes() if self._fit.is_for_process else self._fit.needed_bytes
        memory = f"{format_size(held_bytes)} of {format_size(self._fit.budget_bytes)}"
        self._bar.show(number, f"loss {self._losses[-1]:.4f}", memory)
        return self._losses[-1], self._stopwatch.seconds[-1]
