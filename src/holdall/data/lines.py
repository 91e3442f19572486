"""A text file, read in pieces of bounded size, with the same result however it was saved."""

from __future__ import annotations

import codecs
import os
import re
import stat
from collections.abc import Iterator
from functools import partial

from holdall.data.bad_rows import BadRows, LineError
from holdall.errors import InputError

MOST_LINE_CHARACTERS = 1 << 20
PIECE_CHARACTERS = 1 << 16
WINDOWS = "cp1252"  # What Excel's plain CSV has in Western Europe and the Americas.

# What a byte that cannot be decoded becomes, and what only a file that is no text holds.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class TextFile:
    """Every kind of line ending is read as a line feed."""

    def __init__(self, path: str, skip_bad_rows: bool = False) -> None:
        self.path, self.bad_rows = path, BadRows(skip_bad_rows)
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InputError(f"{path!r} is a pipe or a device; name a file")
            self._encoding = _encoding_of(path)
        except OSError as error:
            raise InputError(f"cannot open {path!r}: {error.strerror}") from None
        self.notes = [f"{path} is not UTF-8, so it is read as Windows-1252"] * (self._encoding == WINDOWS)

    def error(self, line: int, problem: str) -> LineError:
        return LineError(self.path, line, problem)

    def pieces(self) -> Iterator[str]:
        """All the text, cut anywhere."""
        return (piece for _, piece in self._read(PIECE_CHARACTERS, by_line=False))

    def lines(self, *, cut: bool = False) -> Iterator[tuple[int, str]]:
        """Each line after its number. One that is too long is an error, or with `cut` loses its end."""
        last = 0
        for line, text in self._read(MOST_LINE_CHARACTERS, by_line=True):
            if line > last:
                if len(text) == MOST_LINE_CHARACTERS and not cut:
                    raise self.error(
                        line, f"the line has over {MOST_LINE_CHARACTERS:,} characters; put each example on its own"
                    )
                yield line, text
            last = line

    def _require_text(self, line: int, text: str) -> None:
        """`line` is where the text begins."""
        if (not text.isascii() or "\0" in text) and (found := _NOT_TEXT.search(text)):
            line += text.count("\n", 0, found.start())
            raise self.error(line, "there are bytes that are no text; save the file as UTF-8 (in Excel: CSV UTF-8)")

    def _read(self, most: int, by_line: bool) -> Iterator[tuple[int, str]]:
        line = 1
        with open(self.path, encoding=self._encoding, errors="surrogateescape") as file:
            try:
                for text in iter(partial(file.readline if by_line else file.read, most), ""):
                    self._require_text(line, text)
                    yield line, text
                    line += text.count("\n")
            except UnicodeError:
                raise self.error(line, "here or soon after, the UTF-16 is damaged; save the file as UTF-8") from None


def _encoding_of(path: str) -> str:
    """What the byte-order mark says. With none, the first character beyond ASCII tells UTF-8 from Windows-1252."""
    with open(path, "rb") as file:
        head = file.read(3)
        if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return marked
        file.seek(0)
        for chunk in iter(partial(file.read, PIECE_CHARACTERS), b""):
            if not chunk.isascii() and (found := _NOT_ASCII.search(chunk)):
                first = (chunk[found.start() :] + file.read(3))[:4].decode("utf-8", "surrogateescape")[0]
                return WINDOWS if _NOT_TEXT.match(first) else "utf-8"
    return "utf-8"
