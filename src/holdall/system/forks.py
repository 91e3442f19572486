"""Surviving `os.fork`, after which a child has its parent's memory and files, but only one of its threads."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref

from holdall.system import imports

_living: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()
_had_threads = False  # At the last fork.


class ForkAware:
    """An object that is told of each fork once this `__init__` has run, so a subclass calls it last."""

    def __init__(self) -> None:
        _living[id(self)] = self

    def before_fork(self) -> None:
        """Runs in the parent. It must wait for nothing, since other threads may hold any lock."""

    def after_fork_in_child(self) -> None:
        """Runs in the child, before it has any other thread."""


class Lock(ForkAware):
    """A reentrant lock. A forked child finds it free if another thread held it, and `abandoned` then says so."""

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


def _free_cached_properties() -> None:
    """Renews the lock that Python 3.11 keeps for each `cached_property`, which a lost thread may hold."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("holdall.") and module]
    for kind in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
        for member in vars(kind).values():
            if type(member) is functools.cached_property:
                vars(member)["lock"] = threading.RLock()


def _before() -> None:
    global _had_threads
    imports.await_others()
    _had_threads = len(sys._current_frames()) > 1
    for each in _each_living():
        each.before_fork()


def _after_in_child() -> None:
    imports.forget_others()
    if _had_threads and sys.version_info < (3, 12):
        _free_cached_properties()
    for each in _each_living():
        each.after_fork_in_child()


os.register_at_fork(before=_before, after_in_child=_after_in_child)
