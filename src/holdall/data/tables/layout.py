"""Which delimiter a table has, and which of its rows is the header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from holdall.base.errors import InputError
from holdall.data.lines import TextFile
from holdall.data.tables.cells import Row, rows_of
from holdall.data.tables.column_names import LABEL_WORDS, PAIRS, TEXT_WORDS, ends_in, is_usual_name, key_of, named
from holdall.data.tables.samples import first_of, is_number

_DELIMITERS = ",;\t|"
_HEADER_ROWS = 20  # How far down the header may be, under a title.
_NAMED_COLUMNS = 1000  # Only so many cells of a row are looked at, since one long line may have a million.
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)  # Excel's.


class TableLayout(NamedTuple):
    """A table's delimiter and header, with the rows around that."""

    delimiter: str
    header: Row  # With numbers for names, if the file has none.
    above: list[Row]
    below: list[Row]  # The first of them.
    is_sure: bool  # That the header is one.

    @property
    def agreeing_rows(self) -> int:
        """How many of the rows have the header's cells. With one column that is no sign of the right delimiter."""
        widths = range(self.header.width, len(self.header.cells) + 1) if self.header.width > 1 else ()
        return sum(len(row.cells) in widths and not row.has_bad_quotes for row in self.below)


def find_layout(
    file: TextFile, usual: str, has_header: bool, given: Sequence[str], expected: Sequence[str]
) -> TableLayout:
    """Tries each delimiter on the first rows, unless the file declares its own.

    Args:
        usual: The delimiter that the file's name implies, which wins a tie.
        given: The names that the user has given to columns. The header has to have them.
        expected: Names that it may well have.
    """
    declared = _DECLARATION.fullmatch(next(file.lines(), (1, ""))[1])
    layouts, start = [], int(bool(declared))
    for delimiter in dict.fromkeys(declared[1] if declared else usual + _DELIMITERS):
        rows = (row for row in rows_of(file, delimiter) if row.line > start)
        if sample := first_of(rows, lambda row: sum(map(len, row.lines))):
            layouts.append(layout_of(delimiter, sample, has_header, given, expected))
    if not layouts:
        raise InputError(f"{file.path!r} is empty")
    if sure := [each for each in layouts if each.is_sure]:
        return max(sure, key=lambda each: (each.agreeing_rows, each.header.width))
    if split := [each for each in layouts if 2 * each.agreeing_rows > len(each.below)]:
        best = max(split, key=lambda each: (each.agreeing_rows, each.delimiter == "\t"))
        rivals = [each.delimiter for each in split if each.agreeing_rows == best.agreeing_rows]
        if not has_header and len(rivals) > 1 and best.delimiter != "\t":
            raise InputError(
                f"cannot tell whether {' or '.join(map(repr, rivals))} parts the cells of {file.path!r}; "
                f"add a header, or a first line such as sep={rivals[-1]}"
            )
        return best
    return layouts[0]


def layout_of(
    delimiter: str, rows: list[Row], has_header: bool, given: Sequence[str], expected: Sequence[str]
) -> TableLayout:
    """The layout of a table's first rows, once those are cut into cells."""
    return _with_header(delimiter, rows, given, expected) if has_header else _numbered(delimiter, rows)


def begins_as_table(file: TextFile, has_header: bool, expected: Sequence[str]) -> bool:
    """Whether a file whose name says plain text begins with the names of columns, or else with cells between tabs."""
    line = next((text for _, text in file.lines() if text.strip()), "")
    if not has_header:
        return "\t" in line.strip()
    for delimiter in _DELIMITERS:
        cells = [cell.strip(' "\n') for cell in line.split(delimiter, _NAMED_COLUMNS)]
        if sum(is_usual_name(cell) or bool(named(expected, cell)) for cell in cells) >= max(2, len(cells) / 2):
            return True
    return False


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _numbered(delimiter: str, rows: list[Row]) -> TableLayout:
    usual = _usual_width(rows)
    width = max(row.width for row in rows if len(row.cells) == usual)
    names = [str(place + 1) if place < width else "" for place in range(usual)]
    return TableLayout(delimiter, Row(rows[0].line - 1, names, []), [], rows, is_sure=False)


def _with_header(delimiter: str, rows: list[Row], given: Sequence[str], expected: Sequence[str]) -> TableLayout:
    """The layout whose header is the first row under any title, unless a later one leaves no doubt."""

    def at(place: int, is_sure: bool) -> TableLayout:
        return TableLayout(delimiter, rows[place], rows[:place], rows[place + 1 :], is_sure)

    top, has_columns = rows[:_HEADER_ROWS], _usual_width(rows[len(rows) // 2 :]) > 1
    certain = [place for place, row in enumerate(top) if _is_certain(row, given)]
    if certain and (has_columns or given or certain[0] == 0):  # A title may be the very name that was given.
        return at(next((place for place in certain if has_columns and top[place].width > 1), certain[0]), True)
    for place, row in enumerate(top):
        is_likely = _is_likely(row, rows[place + 1 :], expected)
        is_lone = has_columns and row.width == 1 and key_of(row.cells[0]) != TEXT_WORDS[0]
        if not is_lone and (is_likely or not (has_columns and is_title(row))):
            return at(place, is_likely)
    return at(0, _is_likely(rows[0], rows[1:], expected))


def is_title(row: Row) -> bool:
    """Whether a row above the header of several columns is a title or a comment."""
    return len(row.filled) == 1 or row.cells[0].startswith("#")


def _is_certain(row: Row, given: Sequence[str]) -> bool:
    if row.has_bad_quotes:
        return False
    if given:
        return all(named(row.cells, name) for name in given)
    usual = [cell for cell in row.cells[:_NAMED_COLUMNS] if is_usual_name(cell)]
    return len(usual) > 1 and any(ends_in(cell, (*TEXT_WORDS, *(first for first, _ in PAIRS))) for cell in usual)


def _is_likely(row: Row, below: Sequence[Row], expected: Sequence[str]) -> bool:
    """Whether a row is probably the header. It is data, whatever its names, if a cell is like those below it."""
    cells = row.cells[:_NAMED_COLUMNS]
    if row.has_bad_quotes or not any(is_usual_name(cell) or named(expected, cell) for cell in cells):
        return False
    if any(key_of(cell) in (TEXT_WORDS[0], LABEL_WORDS[0]) or named(expected, cell) for cell in cells):
        return True
    others = [each.cells for each in below if each.cells != row.cells]
    return not any(
        is_number(cell) or any(each[place : place + 1] == [cell] for each in others)
        for place, cell in enumerate(cells)
        if cell
    )
