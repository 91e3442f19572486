"""How the learning rate changes from step to step. The formulas are those of Transformers' `get_scheduler`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from holdall.base.errors import InputError
from holdall.optim.base import checked_count, checked_setting

# The share of the rate, from the share of the steps after the warm-up that are done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def _share(percentage: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+%", percentage) or float(percentage[:-1]) > 100:
        raise InputError(f"warmup is a number of steps, or a share of them from '0%' to '100%', but got {percentage!r}")
    return float(percentage[:-1]) / 100


class Schedule:
    """The share of the rate at each step. `warmup` is a number of steps, or a share of `steps`: 0.1, or "10%"."""

    def __init__(self, name: str, warmup: float | str, steps: int | None) -> None:
        if not isinstance(name, str) or name not in SCHEDULES:
            raise InputError(f"schedule is {', '.join(map(repr, SCHEDULES))}, but got {name!r}")
        given, is_percentage = warmup, isinstance(warmup, str)
        warmup = _share(warmup) if isinstance(warmup, str) else checked_setting("warmup", warmup)
        is_share = warmup > 0 and (is_percentage or warmup < 1)
        if warmup > 1 and not warmup.is_integer():
            raise InputError(f"warmup is a whole number of steps, or a share below 1, but got {warmup}")
        if steps is None and (name != "constant" or is_share):
            needy = f"a warmup of {given}" if name == "constant" else f"the {name} schedule"
            raise InputError(f"{needy} needs the length of the training; give steps=")
        self.name, self.steps = name, 1 if steps is None else checked_count("steps", steps)
        self.warmup_steps = math.ceil(warmup * self.steps if is_share else warmup)

    def share(self, done: int) -> float:
        """The share of the optimizer's rate for the step that follows `done` steps."""
        if done < self.warmup_steps:
            return done / self.warmup_steps
        return SCHEDULES[self.name](min((done - self.warmup_steps) / max(self.steps - self.warmup_steps, 1), 1))
