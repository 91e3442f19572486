"""Surviving `os.fork`, after which a child has its parent's memory and files, but only one of its threads."""

from __future__ import annotations

import os
import threading
import weakref

_living: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()


class ForkAware:
    """Is told of each fork from the moment of this `__init__`, so a subclass calls it last."""

    def __init__(self) -> None:
        _living[id(self)] = self

    def before_fork(self) -> None:
        """It must wait for nothing: other threads may hold any lock."""

    def after_fork_in_child(self) -> None:
        """No other thread runs yet."""


class Lock(ForkAware):
    """Reentrant. A child finds it free if another thread held it, and `abandoned` then says so."""

    def __init__(self) -> None:
        self._lock, self.abandoned = threading.RLock(), False
        super().__init__()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self.abandoned = threading.RLock(), True


def _each_living() -> list[ForkAware]:
    return [each for reference in _living.valuerefs() if (each := reference()) is not None]


def _before() -> None:
    for each in _each_living():
        each.before_fork()


def _after_in_child() -> None:
    for each in _each_living():
        each.after_fork_in_child()


os.register_at_fork(before=_before, after_in_child=_after_in_child)
