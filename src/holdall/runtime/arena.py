"""The working memory of a run, which all of a session's plans share, and several sessions may."""

from __future__ import annotations

from collections import deque

from holdall import _native
from holdall.ir.types import Array
from holdall.system.forks import ForkAware, Lock

REMEMBERED_RUNS = 32


class Arena(ForkAware):
    """A block of working memory, for whoever holds `lock`. Nothing in it outlives a run."""

    def __init__(self) -> None:
        self.lock = Lock()
        self._memory = _native.allocate(0)
        self._recent: deque[int] = deque(maxlen=REMEMBERED_RUNS)
        super().__init__()

    @property
    def nbytes(self) -> int:
        return len(self._memory)

    def take(self, needed: int, most: int | None) -> Array:
        """Returns from `needed` to `most` bytes. The block shrinks once no recent run has needed half of it."""
        self._recent.append(needed)
        useful = 2 * max(self._recent)
        if not needed <= len(self._memory) <= (useful if most is None else min(useful, most)):
            self._memory = _native.allocate(0)  # Under `ulimit -v` there may be no room for both.
            self._memory = _native.allocate(needed)
        return self._memory

    def free(self) -> None:
        with self.lock:
            self._memory = _native.allocate(0)

    def after_fork_in_child(self) -> None:
        self._memory = _native.allocate(0)
