"""CSV and TSV, a row at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from holdall.data.lines import TextFile
from holdall.data.tables.cells import Row, rows_of, unquoted
from holdall.data.tables.column_names import key_of
from holdall.data.tables.layout import TableLayout, is_title
from holdall.data.tables.samples import is_number
from holdall.data.tables.table import Table

_TOTAL = re.compile(
    r"((grand|sub)\W?)?(total[es]?|totaal|sum|summe|gesamt|suma|итого|всего|合计|总计|合計|總計|합계)(\W+(\d.*)?)?",
    re.IGNORECASE,
)
_MOST_SUMMARY_ROWS = 4  # A total may be followed by such rows as a mean and a count.
_SUMMARY = re.compile(r"(average|avg|mean|median|count|min|max)\W*", re.IGNORECASE)


class Delimited(Table):
    """A table with commas, semicolons, tabs or bars between its cells."""

    def __init__(self, file: TextFile, layout: TableLayout) -> None:
        super().__init__(file)
        self._layout, self._width = layout, layout.header.width
        self.names, self.has_header = layout.header.cells, bool(layout.header.lines)
        self.may_lack_header = self.has_header and not layout.is_sure
        self._keys = list(map(key_of, self.names[: self._width]))
        for number, text in enumerate(layout.header.lines):
            file.require_row(layout.header.line + number, text)

    def sample(self, name: str) -> list[str]:
        return self._column(self.names.index(name))

    def _column(self, place: int) -> list[str]:
        rows = (row.cells for row in self._layout.below if len(row.cells) >= self._width and not self._is_header(row))
        return [cells[place] for cells in rows if cells[place]]

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        places = [self.names.index(name) for name in names]
        least = max(places) + 1
        self._count_rows_above()
        for row in self._without_totals():
            with self.bad_rows:
                cells = self._checked(row, least)
                yield row.line, [cells[place] for place in places]

    def whole_rows(self) -> Iterator[tuple[int, list[str]]]:
        for row in self._all_rows():
            yield row.line, [*self._cells(row), *[""] * self._width][: self._width]

    def _all_rows(self) -> Iterator[Row]:
        return rows_of(self.file, self._layout.delimiter)

    def _cells(self, row: Row) -> list[str]:
        """A row's cells, without the quotes' meaning if that leaves a line between tabs too short."""
        is_short = len(row.lines) == 1 and len(row.cells) < self._width == row.lines[0].count("\t") + 1
        return unquoted(row.lines[0], "\t") if is_short and self._layout.delimiter == "\t" else row.cells

    def _count_rows_above(self) -> None:
        """Reports the rows above the header. One may be data, unless it is narrower or set apart by an empty line."""
        header, above, below = self._layout.header, self._layout.above, self._layout.below
        is_apart = bool(above and below) and _has_gap(above[-1], header) and not _has_gap(header, below[0])
        for row in above:
            if is_apart or row.width < self._width or (self._width > 1 and is_title(row)):
                self.bad_rows.remark(row.line, "left out {} row(s) above the header")
                continue
            problem = (
                f"this may be the header or a row of data, but {self.file.unit} {header.line} has the names of columns"
            )
            way_out = "remove what is above the header, or name this line's column with --text-column"
            self.bad_rows.add(self.file.error(row.line, f"{problem}; {way_out}"))

    def _is_header(self, row: Row) -> bool:
        """Whether a row repeats the header, as in files that were joined."""
        first = row.cells[0]
        if not self.has_header or len(first) != len(self.names[0]) or row.width != self._width:
            return False
        return row.cells == self.names or (self._width > 1 and list(map(key_of, row.cells[: row.width])) == self._keys)

    def _without_totals(self) -> Iterator[Row]:
        """The rows under the header. One that looks like a total waits, since only at the end is it taken for one."""
        waiting: list[Row] = []
        for row in self._all_rows():
            if row.line <= self._layout.header.line:
                continue
            if self._is_header(row):
                self.bad_rows.remark(row.line, "left out {} repeat(s) of the header")
                continue
            if waiting and not (len(waiting) < _MOST_SUMMARY_ROWS and _sums_up(row, _SUMMARY)):
                yield from waiting
                waiting.clear()
            if waiting or (self._width > 1 and _sums_up(row, _TOTAL)):
                waiting.append(row)
            else:
                yield row
        for row in waiting:
            problem = f"{row.lines[0].strip()[:60]!r} at the end looks like a total, and not an example"
            self.bad_rows.add(self.file.error(row.line, f"{problem}; remove the row, or move it up if it is one"))

    def _checked(self, row: Row, least: int) -> list[str]:
        """A row's cells, of which there are at least so many."""
        cells, delimiter, width = self._cells(row), self._layout.delimiter, self._width
        for number, text in enumerate(row.lines):
            self.file.require_row(row.line + number, text)
        if row.has_bad_quotes:
            problem = 'a quote is never closed, or one inside a cell is not doubled as ""'
            raise self.file.error(row.line, f"{problem}; correct it")
        if len(row.lines) > 1:
            self._refuse_swallowed_rows(row)
            self.bad_rows.remark(row.line, "{} row(s) have line breaks inside quotes")
        if len(cells) < least or any(cells[width:]):
            raise self.file.error(
                row.line,
                f"the row has {len(cells)} cell(s), but {'the header has' if self.has_header else 'most have'} "
                f"{width}; fill it in, or put double quotes around a text that holds {delimiter!r} or a line break",
            )
        if len(cells) < width:
            self.bad_rows.remark(row.line, "warning: {} row(s) lack their last cells; see that none is out of place")
        return cells

    def _refuse_swallowed_rows(self, row: Row) -> None:
        """Refuses a cell that two stray quotes have made of several rows, whose lines still end in labels."""
        lines = [unquoted(text, self._layout.delimiter) for text in row.lines if not text.isspace()]
        if self._width == 1 or any(len(cells) != len(row.cells) for cells in lines):
            return
        for place, cell in enumerate(row.cells[: self._width]):
            if not cell or "\n" in cell:
                continue
            found, seen = [cells[place] for cells in lines], {cell, *self._column(place)}
            counts_up = all(each.isdecimal() and len(each) < 19 for each in found) and (
                list(map(int, found)) == list(range(int(found[0]), int(found[0]) + len(found)))
            )
            if counts_up or 2 * (sum(each in seen for each in found) - 1) >= len(found) - 1:
                problem = f"a quote runs to line {row.line + len(row.lines) - 1}, over lines that look like rows"
                raise self.file.error(row.line, f'{problem}; remove it, or quote the cell and double it as ""')


def _has_gap(row: Row, following: Row) -> bool:
    return following.line > row.line + len(row.lines)


def _sums_up(row: Row, words: re.Pattern[str]) -> bool:
    """Whether a row is such a word, and then only numbers."""
    first = next(filter(None, row.cells))
    return bool(words.fullmatch(first)) and all(is_number(cell.split()[0]) for cell in row.filled[1:])
