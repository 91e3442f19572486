"""Walks through JSON, such as a tokenizer's, whose objects would take ten times the size of its text."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_PIECE_BYTES = 1 << 16
_NEXT_MARK = re.compile(r"[ \t\r\n]*(.?)", re.DOTALL)
_DECODE = json.JSONDecoder().raw_decode


class JsonStream:
    """A place in a JSON text, which only moves on. What is no JSON raises ValueError."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        pieces = (each[at : at + _PIECE_BYTES] for each in chunks for at in range(0, len(each), _PIECE_BYTES))
        self._pieces, self._text, self._at = codecs.iterdecode(pieces, "utf-8-sig"), "", 0

    def _widen(self) -> bool:
        """Doubles the text ahead, so that a long value is tried only a few times. It gives False at the end."""
        pieces = [self._text[self._at :]]
        wanted = len(pieces[0])
        while wanted >= 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(pieces), 0
        return len(pieces) > 1

    def peek(self) -> str:
        """The first character of what comes next, which is empty at the end."""
        while True:
            found = _NEXT_MARK.match(self._text, self._at)
            assert found
            self._at = found.start(1)
            if found[1] or not self._widen():
                return found[1]

    def _take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            raise ValueError(f"{mark!r} stands where {marks[0]!r} should")
        self._at += 1
        return mark

    def value(self) -> Any:
        """Reads the next value whole."""
        self.peek()
        while True:
            try:
                value, end = _DECODE(self._text, self._at)
            except ValueError:
                if not self._widen():
                    raise
                continue
            if end + 2 < len(self._text):  # Nearer the end, a number may have been cut after "1e-".
                break
            if not self._widen():
                value, end = _DECODE(self._text)
                break
        self._at = end
        return value

    def _entries(self, brackets: str) -> Iterator[None]:
        self._take(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._take(f",{brackets[1]}") == ",":
            yield

    def items(self) -> Iterator[Any]:
        """Reads the list that comes next, an item at a time."""
        return (self.value() for _ in self._entries("[]"))

    def keys(self) -> Iterator[str]:
        """Gives each key of the object that comes next. The caller reads its value before it asks for another."""
        for _ in self._entries("{}"):
            if not isinstance(key := self.value(), str):
                raise ValueError("a key is no text")
            self._take(":")
            yield key
