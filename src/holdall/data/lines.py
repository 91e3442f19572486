"""A text file, read in pieces of bounded size, with the same result however it was saved."""

from __future__ import annotations

import io
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO

from holdall.base.errors import InputError
from holdall.data.bad_rows import BadRows, LineError
from holdall.data.encodings import encoding_of
from holdall.data.suffixes import COMPRESSIONS, PARQUET, WORKBOOKS, last_suffix, without_sheet
from holdall.data.unknown_files import refuse_misnamed
from holdall.io.spool import Spool

MOST_LINE_CHARACTERS = 1 << 20
PIECE_CHARACTERS = 1 << 16
_SHOWN_CHARACTERS = 60
_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"  # The byte-order mark, which files that were joined have again further down.
_END_OF_FILE = "\x1a"  # DOS's, which `copy` still appends.

# What a byte that cannot be decoded becomes, and what only a file that is no text holds.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_NOT_ASCII = re.compile("[^\0-\x7f]")


class TextFile:
    """A file of text in any encoding. Every kind of line ending is read as a line feed.

    Compressed text, a workbook's sheet and a Parquet file are first unpacked to text, in `scratch_dir`.
    """

    unit = "line"  # What messages call the place of a row.
    class_names: Mapping[str, Sequence[str]] = {}  # What the file says that the numbers in a column stand for.

    def __init__(
        self, path: str, encoding: str | None = None, skip_bad_rows: bool = False, scratch_dir: str | None = None
    ) -> None:
        is_converted = last_suffix(path) in (*WORKBOOKS, *PARQUET)
        self.unit = "row" if is_converted else self.unit
        self.path, self.bad_rows, self.notes = path, BadRows(skip_bad_rows, self.unit), list[str]()
        on_disk = without_sheet(path)[0]
        try:
            if not stat.S_ISREG(os.stat(on_disk).st_mode):
                raise InputError(f"{on_disk!r} is a pipe or a device; name a file")
            refuse_misnamed(on_disk)
            self._unpacked = self._unpack(scratch_dir)
            with self._opened() as file:
                self._encoding = "utf-8" if is_converted else encoding_of(file, path, encoding)
        except OSError as error:
            raise InputError(f"cannot open {on_disk!r}: {error.strerror}") from None
        if not self._encoding.startswith("utf"):
            self.notes.append(self._decoded_line())

    def _unpack(self, folder: str | None) -> Spool | None:
        (path, sheet), suffix = without_sheet(self.path), last_suffix(self.path)
        if suffix not in (*COMPRESSIONS, *WORKBOOKS, *PARQUET):
            return None
        from holdall.data.unpacking.compressed import decompress
        from holdall.data.unpacking.process import convert

        spool = Spool(repr(path), folder)
        if suffix in WORKBOOKS:
            self.notes += convert("workbook", spool, path, sheet, spool.folder)
        elif suffix in PARQUET:
            notes, self.class_names = convert("parquet", spool, path)
            self.notes += notes
        else:
            decompress(path, suffix, spool)
        return spool

    def _opened(self) -> BinaryIO:
        return self._unpacked.reader() if self._unpacked else open(self.path, "rb")

    def _decoded_line(self) -> str:
        """A note that shows a decoded line, since only a reader of the language can judge the encoding."""
        for line, text in self._read(PIECE_CHARACTERS, by_line=True):
            if not text.isascii() and (found := _NOT_ASCII.search(text)):
                shown = text[max(found.start() - _SHOWN_CHARACTERS // 3, 0) :][:_SHOWN_CHARACTERS].strip()
                way_out = "if that is garbled, give --encoding"
                return f"{self.path} is read as {self._encoding}, so line {line} has {shown!r}; {way_out}"
        return f"{self.path} is read as {self._encoding}"

    def error(self, line: int, problem: str) -> LineError:
        return LineError(self.path, line, problem, self.unit)

    def pieces(self, checked: bool = True) -> Iterator[str]:
        """All the text, cut anywhere. Unless it is `checked`, bytes that are no text are left for `require_row`."""
        for number, (line, piece) in enumerate(self._read(PIECE_CHARACTERS, by_line=False)):
            if checked:
                self.require_text(line, piece)
            yield piece if number else piece.removeprefix(_MARK)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line after its number, unchecked: see `require_row`. One that is too long loses its end."""
        last = 0
        for line, text in self._read(MOST_LINE_CHARACTERS + 2, by_line=True):
            if line > last and text != _END_OF_FILE:
                yield line, text.removeprefix(_MARK)
            last = line

    def require_row(self, line: int, text: str) -> None:
        """Refuses one of `lines` that was too long, or is no text."""
        if len(text) - text.endswith("\n") > MOST_LINE_CHARACTERS:
            limit = f"{MOST_LINE_CHARACTERS:,} characters"
            raise self.error(line, f"the line has over {limit}; put each example on its own")
        self.require_text(line, text)

    def require_text(self, line: int, text: str) -> None:
        """Refuses bytes that the encoding does not have. `line` is where the text begins."""
        if (not text.isascii() or "\0" in text) and (found := _NOT_TEXT.search(text)):
            raise self.error(
                line + text.count("\n", 0, found.start()),
                f"there are bytes that are no text in {self._encoding} (0x{ord(found[0]) & 0xFF:02X}); "
                "correct the line, or give the file's --encoding",
            )

    def _read(self, most: int, by_line: bool) -> Iterator[tuple[int, str]]:
        line = 1
        with io.TextIOWrapper(self._opened(), self._encoding, "surrogateescape") as file:
            try:
                for text in iter(partial(file.readline if by_line else file.read, most), ""):
                    yield line, text
                    line += text.count("\n")
            except UnicodeError:
                problem = f"here or soon after, the {self._encoding} is damaged"
                raise self.error(line, f"{problem}; save the file as UTF-8, or give its --encoding") from None
