"""Prints what a language model writes, which must not drive the terminal."""

from __future__ import annotations

import json
import re
import sys

from holdall.base.errors import printable

_CONTROL_CODE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # All but a tab and a line feed.


def print_piece(piece: str, *, escapes: bool) -> None:
    shown = _CONTROL_CODE.sub(lambda code: printable(code[0]), piece) if escapes else piece
    print(shown.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), end="", flush=True)


def print_row(row: object) -> None:
    """Prints a line of JSON, with letters as they are where the output can hold them."""
    line = json.dumps(row, ensure_ascii=not sys.stdout.encoding.lower().startswith("utf"))
    print(re.sub("[\x7f-\x9f\u2028\u2029]", lambda code: f"\\u{ord(code[0]):04x}", line), flush=True)
