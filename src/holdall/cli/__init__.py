"""The `holdall` command: its result, its errors and its exit status."""

from __future__ import annotations

import functools
import gc
import importlib
import json
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from holdall.cli.arguments import parse_arguments
from holdall.errors import BudgetError, HoldallError, InputError, ModelError, printable
from holdall.report.terminal import discard_output, say

FAILED, BAD_INPUT, OVER_BUDGET, SIGNALLED = 1, 2, 3, 128


class Result(NamedTuple):
    """`figures` are shown with --json, and `lines` without it."""

    figures: dict[str, Any]
    lines: list[str]


class _Terminated(KeyboardInterrupt):
    """SIGTERM unwinds as Ctrl-C does, so that no partial file is left."""


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _Terminated


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        status, result = 0, _run(parse_arguments(argv))
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        return _stop_printing(FAILED)
    except (HoldallError, OSError, MemoryError, KeyboardInterrupt) as error:
        status, result = _failure(error)
    finally:
        signal.signal(signal.SIGTERM, before)
    try:
        for line in [json.dumps(result.figures)] if "--json" in argv else map(printable, result.lines):
            print(line, flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"holdall: cannot print the result: {error.strerror}")
        return _stop_printing(status or FAILED)
    return status


def _run(arguments: Namespace) -> Result:
    say_once = functools.cache(say)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
        # Each command has a module of its own, since whatever is imported counts against the budget.
        command = importlib.import_module(f"holdall.cli.{arguments.command}")
        # Fitting a budget collects garbage several times, and would search all that the imports made each time.
        gc.collect(1)
        gc.freeze()
        try:
            result: Result = command.main(arguments)
        finally:
            gc.unfreeze()
    return result


def _stop_printing(status: int) -> int:
    discard_output()
    return status


def _failure(error: BaseException) -> tuple[int, Result]:
    status, message, figures = FAILED, str(error), {}
    match error:
        case KeyboardInterrupt():
            number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
            status, message = SIGNALLED + number, f"stopped by {number.name}"
        case BudgetError():
            status, figures = OVER_BUDGET, {"minimum_bytes": error.minimum_bytes}
        case InputError() | ModelError():
            status = BAD_INPUT
        case MemoryError():
            message = "the system has run out of memory; give a smaller --budget"
    say(f"holdall: {message}")
    return status, Result({"error": message, **figures}, [])
