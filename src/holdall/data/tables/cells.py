"""The lines of a CSV or TSV file as rows of cells, with nothing yet known about its header."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from holdall.data.lines import MOST_LINE_CHARACTERS, TextFile

_FENCE = re.compile(r"\s*`{3,} ?[a-z]*\s*", re.IGNORECASE)  # Markdown's, around a table that was pasted.


class Row(NamedTuple):
    line: int
    cells: list[str]  # None has space around it.
    lines: list[str]  # As the file has them.
    has_bad_quotes: bool = False

    @property
    def width(self) -> int:
        """The number of cells up to the last one that is filled."""
        return max(place for place, cell in enumerate(self.cells) if cell) + 1

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def unquoted(line: str, delimiter: str) -> list[str]:
    """A line's cells if quotes mean nothing."""
    return [cell.strip() for cell in line.split(delimiter)]


def rows_of(file: TextFile, delimiter: str) -> Iterator[Row]:
    """Each row that holds data. A line whose quotes are wrong is a row of its own, and reading goes on after it."""
    source, taken, again = file.lines(), list[tuple[int, str]](), deque[tuple[int, str]]()

    def lines() -> Iterator[str]:
        while numbered := (again.popleft() if again else next(source, None)):
            taken.append(numbered)
            yield numbered[1]

    while True:
        try:
            for cells in _parsed(lines(), delimiter):
                texts = [text for _, text in taken]
                if delimiter == "\t" and len(texts) > 1 and _are_rows(texts, len(cells)):
                    break
                if any(cells := [cell.strip() for cell in cells]) and not _FENCE.fullmatch(texts[0]):
                    yield Row(taken[0][0], cells, texts)
                taken.clear()
            else:
                return
        except csv.Error:
            pass
        line, text = taken[0]
        if any(cells := unquoted(text, delimiter)):
            yield Row(line, cells, [text], delimiter != "\t")  # Most programs that write tabs give quotes no meaning.
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def _are_rows(lines: list[str], cells: int) -> bool:
    """Whether lines that quotes join have the same tabs each, some of them inside the quotes."""
    tabs = [line.count("\t") for line in lines if line != "\n"]
    return 0 < tabs[0] == tabs[-1] and sum(tabs) >= cells and 2 * tabs.count(tabs[0]) > len(tabs)


def _parsed(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    """Parses one row. The limit on a cell's length is the whole process's, so it is raised only meanwhile."""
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
