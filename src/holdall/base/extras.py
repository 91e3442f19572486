"""Packages that only some features need."""

from __future__ import annotations

import importlib
from types import ModuleType

from holdall.base.errors import HoldallError, first_line


def require(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that `extra` installs. `purpose` begins the error's sentence, as in "reading images"."""
    try:
        return importlib.import_module(module_name)
    except (ImportError, OSError, RuntimeError) as error:  # The last two are how a missing shared library shows.
        absent = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        state = "is not installed" if absent else f"cannot be imported ({first_line(error, 500)})"
        raise HoldallError(
            f'{purpose} needs {module_name}, which {state}; run `pip install ".[{extra}]"` in Holdall\'s source folder'
        ) from error
