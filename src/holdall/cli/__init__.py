"""The `holdall` command: its result, its errors and its exit status."""

from __future__ import annotations

import errno
import functools
import gc
import importlib
import json
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from holdall.base.errors import BudgetError, HoldallError, InputError, ModelError, printable
from holdall.cli.arguments import parse_arguments
from holdall.cli.result import Result
from holdall.jobs.interrupts import Stopped, signal_name, unwinding_on_signals
from holdall.report.terminal import discard_output, prepare_streams, say

FAILED, BAD_INPUT, OVER_BUDGET, SIGNALLED = 1, 2, 3, 128


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    prepare_streams()
    try:
        with unwinding_on_signals():
            result = _run(parse_arguments(argv))
        status = FAILED if result.failure else 0
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        return _stop_printing(FAILED)
    except (HoldallError, OSError, MemoryError, KeyboardInterrupt) as error:
        status, result = _failure(error)
    try:
        for line in [json.dumps(result.figures)] if "--json" in argv else map(printable, result.lines):
            print(line, flush=True)
    except OSError as error:
        has_reader = error.errno not in (errno.EPIPE, errno.EIO)
        if has_reader:
            say(f"holdall: cannot print the result: {error.strerror}")
        is_needed = not result.is_summary or (has_reader and "--json" in argv)
        return _stop_printing(status or FAILED * is_needed)
    if result.failure:
        say(f"holdall: {result.failure}")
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
            number = error.number if isinstance(error, Stopped) else signal.SIGINT
            status, message = SIGNALLED + number, f"stopped by {signal_name(number)}"
        case BudgetError():
            status, figures = OVER_BUDGET, {"minimum_bytes": error.minimum_bytes}
        case InputError() | ModelError():
            status = BAD_INPUT
        case MemoryError():
            message = "the system has run out of memory; give a smaller --budget"
    say(f"holdall: {message}")
    return status, Result({"error": message, **figures}, [])
