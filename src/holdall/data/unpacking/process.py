"""Runs the reader of a workbook or a Parquet file in a short process, so that no step pays for its library.

The child gets one line of JSON. It answers with the table as text, a zero byte, and a line with an error or a result.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import signal
import subprocess
import sys
import warnings
from typing import TYPE_CHECKING, Any

from holdall.base.errors import HoldallError, InputError, first_line
from holdall.system.limits import count_children
from holdall.system.short_process import serving_command

if TYPE_CHECKING:
    from holdall.io.spool import Spool

_CHUNK_BYTES = 1 << 16
_END = b"\0"  # JSON never holds this byte.


def convert(reader: str, spool: Spool, path: str, *more: str | None) -> Any:
    """Appends to a spool what `write` in this package's module `reader` makes of a file, and returns its result."""
    pipe = subprocess.PIPE
    with subprocess.Popen(serving_command(__name__), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        assert child.stdin and child.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(json.dumps([reader, path, *more]).encode() + b"\n")
                child.stdin.flush()
            answer = b""
            while not answer and (chunk := child.stdout.read1(_CHUNK_BYTES)):  # type: ignore[attr-defined]
                text, end, rest = chunk.partition(_END)
                spool.append(text)
                answer = end + rest
            if answer and not answer.endswith(b"\n"):
                answer += child.stdout.readline()
            count_children([child.pid])
        finally:
            child.kill()
    if not answer.endswith(b"\n"):
        raise HoldallError(f"the process that read {path!r} ended early; memory may have run out")
    problem, is_input, result = json.loads(answer.removeprefix(_END))
    if problem:
        raise (InputError if is_input else HoldallError)(problem)
    return result


def serve() -> None:
    """The child's work. It then waits, so that its memory can be measured."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    sys.modules.update(dict.fromkeys(("numpy", "PIL", "lxml")))  # type: ignore[arg-type]  # Imported only if found.
    name, path, *more = json.loads(sys.stdin.readline())
    reader, out = importlib.import_module(f"{__package__}.{name}"), sys.stdout.buffer
    try:
        answer = [None, False, reader.write(out, path, *more)]
    except HoldallError as error:
        answer = [str(error), isinstance(error, InputError), []]
    except BaseException as error:  # The libraries raise many kinds, and a panic of Rust's is no Exception.
        answer = [f"cannot read {path!r} ({first_line(error) or type(error).__name__}); {reader.REMEDY}", True, []]
    out.write(_END + json.dumps(answer).encode() + b"\n")
    out.flush()
    sys.stdin.read()
