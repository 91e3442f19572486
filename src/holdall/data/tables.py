"""CSV, TSV and JSON Lines, a row at a time."""

from __future__ import annotations

import contextlib
import csv
import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from holdall.data.columns import could_be_header, key_of
from holdall.data.lines import MOST_LINE_CHARACTERS, TextFile
from holdall.errors import InputError

_HEADER_ROWS = 20  # How far down the header may be, under a title.


class Table(ABC):
    names: list[str]

    def __init__(self, file: TextFile) -> None:
        self.file, self.bad_rows = file, file.bad_rows

    @abstractmethod
    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """These columns of each row that is not empty, after its line. No cell has space around it."""

    def _empty(self) -> InputError:
        return InputError(f"{self.file.path!r} is empty")


class Delimited(Table):
    """With commas, semicolons, tabs or bars, whichever make a header. `given` are names that it should have."""

    def __init__(self, file: TextFile, usual_delimiter: str, given: Sequence[str]) -> None:
        super().__init__(file)
        headers = [found for each in dict.fromkeys(usual_delimiter + ",;\t|") if (found := self._header(each, given))]
        first = next(self._records(usual_delimiter), None) if not headers else None
        if headers:
            self._header_line, self.names, self._delimiter = min(headers, key=lambda x: (x[0], -len(x[1])))
        elif first:
            (self._header_line, self.names), self._delimiter = first, usual_delimiter
        else:
            raise self._empty()

    def _header(self, delimiter: str, given: Sequence[str]) -> tuple[int, list[str], str] | None:
        """A lone cell is a title, unless it is one word or the very name that was given."""
        with contextlib.suppress(_BadQuotes):
            for line, cells in islice(self._records(delimiter), _HEADER_ROWS):
                filled = [cell for cell in cells if cell]
                is_title = len(filled) == 1 and not filled[0].isidentifier() and filled[0] not in given
                if not is_title and could_be_header(filled, given):
                    return line, cells, delimiter
        return None

    def _records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        source, taken, again = self.file.lines(), [], deque[tuple[int, str]]()

        def lines() -> Iterator[str]:
            while numbered := (again.popleft() if again else next(source, None)):
                taken.append(numbered)
                yield numbered[1]

        while True:
            try:
                for cells in _cells_of(lines(), delimiter):
                    if any(cells := [cell.strip() for cell in cells]):
                        yield taken[0][0], cells
                    taken.clear()
                return
            except csv.Error:
                if delimiter != "\t":
                    problem = 'a quote is never closed, or one inside a cell is not doubled as ""'
                    raise _BadQuotes(str(self.file.error(taken[0][0], problem))) from None
            # Most programs that write tabs give quotes no meaning.
            yield taken[0][0], [cell.strip() for cell in taken[0][1].split(delimiter)]
            again.extendleft(reversed(taken[1:]))
            taken.clear()

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        places = [self.names.index(name) for name in names]
        least, most = max(places) + 1, max(place for place, name in enumerate(self.names) if name) + 1
        for line, cells in self._records(self._delimiter):
            if line <= self._header_line or cells == self.names:  # Files that were joined repeat their header.
                continue
            if len(cells) < least or any(cells[most:]):
                raise self.file.error(
                    line,
                    f"the row has {len(cells)} cell(s), but the header has {most}; "
                    f"fill it in, or put double quotes around a text that holds {self._delimiter!r} or a line break",
                )
            yield line, [cells[place] for place in places]


def _cells_of(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    """The limit on a cell's length is the whole process's, so it is raised only while a row is read."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        usual = csv.field_size_limit(MOST_LINE_CHARACTERS)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(usual)
        if cells is None:
            return
        yield cells


class _BadQuotes(InputError):
    """Which may only mean that the delimiter is another."""


class JsonLines(Table):
    """The first object's keys are the columns."""

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        first = next(self.objects(), None)
        if first is None:
            raise self._empty()
        self.names = list(first[1])

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each line's number and its whole object. Work on one belongs in `with self.bad_rows`."""
        for line, text in self.file.lines():
            if text.isspace():
                continue
            if text.lstrip().startswith("["):
                raise self.file.error(line, "this is no JSON object but a list; write one {...} on each line")
            try:
                row = json.loads(text)
            except (ValueError, RecursionError) as error:
                reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise self.file.error(line, f"this is not JSON ({reason}); write one object on each line") from None
            if not isinstance(row, dict):
                raise self.file.error(line, "this is no JSON object; write one {...} on each line")
            yield line, row

    def value(self, line: int, row: dict[str, Any], name: str) -> Any:
        """What an object holds under a name, in any letter case."""
        if name in row:
            return row[name]
        for key, value in row.items():
            if key_of(key) == key_of(name):
                return value
        raise self.file.error(line, f"the object has no {name!r}; add it, or remove the line")

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        for line, row in self.objects():
            with self.bad_rows:
                yield line, [self._cell(line, name, self.value(line, row, name)) for name in names]

    def _cell(self, line: int, name: str, value: object) -> str:
        if isinstance(value, list | dict):
            raise self.file.error(line, f"{name!r} holds a list or an object; give one text or number")
        text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
        return self.clean(line, text).strip()

    def clean(self, line: int, text: str) -> str:
        """JSON can spell what no text file holds: other line endings, and half of a character."""
        try:
            text.encode()
        except UnicodeError:
            raise self.file.error(line, "a \\u escape is only half of a character; correct or remove it") from None
        return text.replace("\r\n", "\n")
