"""A sheet of a workbook, read as the same table in a CSV file would be."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

from holdall.base.errors import InputError
from holdall.data.lines import TextFile
from holdall.data.tables.cells import Row
from holdall.data.tables.delimited import Delimited
from holdall.data.tables.layout import TableLayout, layout_of
from holdall.data.tables.samples import first_of
from holdall.data.unpacking.workbook import UNCALCULATED

_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!|NAME\?)")


def sheet_layout(file: TextFile, has_header: bool, given: Sequence[str], expected: Sequence[str]) -> TableLayout:
    """Finds a sheet's header, as `find_layout` does in a CSV file."""
    if not (sample := first_of(_rows(file), lambda row: len(row.lines[0]))):
        raise InputError(f"{file.path!r} is empty")
    width = max(len(row.cells) for row in sample)
    return layout_of(",", [_padded(row, width) for row in sample], has_header, given, expected)


class Sheet(Delimited):
    """A table whose cells came apart, so that none can be out of place. Those under no name are passed over."""

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        for line, cells in super().rows(names):
            with self.bad_rows:
                for name, cell in zip(names, cells, strict=True):
                    if cell == UNCALCULATED:
                        way_out = "open the workbook in a spreadsheet, and save it"
                        raise self.file.error(line, f"{name!r} has a formula that was never calculated; {way_out}")
                    if _ERROR.fullmatch(cell):
                        raise self.file.error(line, f"{name!r} has the error {cell}; correct it, or remove the row")
                yield line, [self.clean(line, cell) for cell in cells]

    def _all_rows(self) -> Iterator[Row]:
        rows = (_padded(row, len(self.names)) for row in _rows(self.file))
        return (row for row in rows if any(row.cells[: self._width]))

    def _checked(self, row: Row, least: int) -> list[str]:
        self.file.require_row(row.line, row.lines[0])
        return row.cells


def _rows(file: TextFile) -> Iterator[Row]:
    for line, text in file.lines():
        if text != "\n":
            yield Row(line, json.loads(text) if text.endswith("\n") else [text], [text])  # Or else it is too long.


def _padded(row: Row, width: int) -> Row:
    return row._replace(cells=row.cells + [""] * (width - len(row.cells)))
