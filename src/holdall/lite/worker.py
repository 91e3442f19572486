"""The thread on which a network runs, so that `forward` can return at once."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from holdall.base.errors import HoldallError, StateError
from holdall.system.forks import ForkAware

_here = threading.local()  # `worker` is the one whose job this thread is in.


class _Outcome:
    """A job and how it ended. It drops the job before it is done, so that a dropped network is freed at once."""

    def __init__(self, job: Callable[[], object] | None, error: BaseException | None = None) -> None:
        self.job, self.error, self.done = job, error, threading.Event()
        if job is None:
            self.done.set()


class Worker(ForkAware):
    """Does one job at a time: on a thread that ends when this is dropped, or `in_place` on the caller's."""

    def __init__(self) -> None:
        self.in_place = False
        self._pool, self._last = _new_pool(), _Outcome(None)
        super().__init__()

    def start(self, job: Callable[[], object]) -> None:
        self._last = outcome = _Outcome(job)
        if self.in_place:
            self._do(outcome)
            return
        try:
            self._pool.submit(self._do, outcome)
        except RuntimeError:  # The system gives no more threads, or Python is shutting down.
            self._do(outcome)

    def _do(self, outcome: _Outcome) -> None:
        outer, _here.worker = getattr(_here, "worker", None), self
        try:
            assert outcome.job
            outcome.job()
        except HoldallError as error:
            outcome.error = copy.copy(error)  # Without the traceback, whose frames would keep the network alive.
        except BaseException as error:
            outcome.error = error
            if self.in_place and not isinstance(error, Exception):
                raise
        finally:
            _here.worker, outcome.job = outer, None
            outcome.done.set()

    def settle(self) -> None:
        """Waits for the last job, unless that is the caller."""
        if getattr(_here, "worker", None) is not self:
            self._last.done.wait()

    def wait(self) -> None:
        """Waits for the last job, and raises its error if it had one."""
        self.settle()
        if error := self._last.error:
            raise copy.copy(error) if isinstance(error, HoldallError) else error

    def after_fork_in_child(self) -> None:
        cut_off = StateError("the process forked during this run, which goes on in the parent; call forward again")
        error = self._last.error if self._last.done.is_set() else cut_off
        self._pool, self._last = _new_pool(), _Outcome(None, error)


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "holdall-lite")
