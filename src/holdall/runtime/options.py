"""The options that `compile`, `Trainer` and `function` share."""

import operator
import os
from dataclasses import dataclass

from holdall.base.errors import InputError
from holdall.base.settings import single
from holdall.base.units import Budget, parse_size
from holdall.rewrite.config import RewriterConfig, checked_config
from holdall.system.limits import auto_budget
from holdall.system.threads import default_threads

MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """The options of a session, as the user gave them. `compile` says what each means."""

    budget: int | str | None = None
    threads: int | None = None
    spill: bool = True
    spill_dir: str | os.PathLike[str] | None = None
    optimize: bool = True
    rewriter: RewriterConfig | None = None

    def __post_init__(self) -> None:
        for name in ("budget", "threads", "spill", "spill_dir", "optimize"):
            object.__setattr__(self, name, single(name, getattr(self, name)))
        object.__setattr__(self, "rewriter", None if self.rewriter is None else checked_config(self.rewriter))

    @property
    def is_auto(self) -> bool:
        return self._word == "auto"

    @property
    def _word(self) -> str | None:
        return self.budget.strip().lower() if isinstance(self.budget, str) else None

    def budget_bytes(self) -> Budget:
        if self._word == "min":
            return "min"
        if self.is_auto:
            return auto_budget()
        return None if self.budget is None else parse_size(self.budget)

    def thread_count(self) -> int:
        if self.threads is None:
            return default_threads()
        if not hasattr(self.threads, "__index__") or not 1 <= self.threads <= MAX_THREADS:
            raise InputError(f"threads is a whole number from 1 to {MAX_THREADS}, but got {self.threads!r}")
        return operator.index(self.threads)
