"""Starts one of Holdall's functions in a process of its own, whose memory goes back to the system when it ends."""

import sys
from pathlib import Path

# An empty stand-in for the package keeps its `__init__` from running, whose NumPy and ops would take 20 MiB.
_CHILD = """
import importlib, sys
sys.path[:] = sys.argv[3:]
sys.modules["holdall"] = type(sys)("holdall")
sys.modules["holdall"].__path__ = [sys.argv[2]]
importlib.import_module(sys.argv[1]).serve()
"""


def serving_command(module: str) -> list[str]:
    """The command line that calls `serve` of a module."""
    return [sys.executable, "-c", _CHILD, module, str(Path(__file__).parents[1]), *sys.path]
