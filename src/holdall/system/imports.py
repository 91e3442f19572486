"""Keeping a forked child from waiting for an import that another thread of its parent had begun.

Holdall imports much only when it is first needed, so any call may be inside an import. Python leaves that module's
lock held in the child, and has no public way to see or free it.
"""

from __future__ import annotations

import importlib._bootstrap
import sys
import threading
import time
from typing import Any

PATIENCE_SECONDS = 2  # The import may itself be waiting for the thread that forks.
_NAP_SECONDS = 0.002

_locks: dict[str, Any] = vars(importlib._bootstrap)["_module_locks"]  # Weak references, by the module's name.


def _of_other_threads() -> dict[str, Any]:
    locks = {name: reference() for name, reference in _locks.copy().items()}
    return {name: lock for name, lock in locks.items() if lock is not None and lock.owner != threading.get_ident()}


def await_others() -> None:
    """Lets other threads' imports finish before a fork, since not every module can be run a second time."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(lock.owner is not None for lock in _of_other_threads().values()) and time.monotonic() < deadline:
        time.sleep(_NAP_SECONDS)


def forget_others() -> None:
    """In the child, drops the modules that were left half run, so that the next import starts them again."""
    for name in _of_other_threads():
        _locks.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
