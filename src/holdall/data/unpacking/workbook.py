"""A sheet of an .xlsx workbook as lines of JSON, each with the cells of the row that has its number.

openpyxl reads the workbook's parts and each cell. Its own loops, like those of other libraries, keep all of a
workbook's texts and something of each row in memory, so the two loops here take their place.
"""

from __future__ import annotations

import datetime
import json
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from typing import IO, Any, BinaryIO
from xml.etree.ElementTree import Element, fromstring, iterparse

from holdall.base.errors import InputError, abridged
from holdall.base.extras import require

REMEDY = "open it in a spreadsheet, and save it as an Excel workbook with no password"
UNCALCULATED = "#UNCALCULATED!"  # Stands for a formula whose result the file lacks.

_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_OFFSET, _SPAN = struct.Struct("q"), struct.Struct("qq")
_MOST_ROWS = 1 << 26  # Excel's own limit is 1 << 20, which other programs pass.
_SHOWN_SHEETS = 8


def write(out: BinaryIO, path: str, wanted: str | None, folder: str) -> list[str]:
    """Writes the sheet that is `wanted`, or else the only one, and returns notes for the user."""
    require("openpyxl", "tables", "reading .xlsx files")
    with tempfile.TemporaryFile(dir=folder) as texts, tempfile.TemporaryFile(dir=folder) as ends:
        book, last = _Workbook(path, _SharedTexts(texts, ends)), 0
        name = book.chosen(wanted)
        for number, cells in book.rows(name):
            if not last < number <= _MOST_ROWS:
                raise ValueError(f"row {number} follows row {last}")
            out.write(b"\n" * (number - last - 1) + json.dumps(cells).encode() + b"\n")
            last = number
    return [f"{path}: reading the sheet {name!r}"] * (len(book.sheets) > 1 and wanted is None)


class _SharedTexts:
    """The texts that cells refer to by their numbers, on disk."""

    def __init__(self, texts: IO[bytes], ends: IO[bytes]) -> None:
        self._texts, self._ends = texts, ends

    def fill(self, source: IO[bytes]) -> None:
        end = 0
        self._ends.write(_OFFSET.pack(end))
        for item in _children(source, "sst"):
            end += self._texts.write("".join(x.text or "" for x in item.iterfind(f"{_MAIN}t")).encode())
            end += self._texts.write("".join(x.text or "" for x in item.iterfind(f"{_MAIN}r/{_MAIN}t")).encode())
            self._ends.write(_OFFSET.pack(end))
        self._texts.flush()
        self._ends.flush()

    def __getitem__(self, number: int) -> str:
        start, end = _SPAN.unpack(os.pread(self._ends.fileno(), _SPAN.size, number * _OFFSET.size))
        return os.pread(self._texts.fileno(), end - start, start).decode()


class _Workbook:
    """An open workbook. `sheets` has the part of the archive that holds each, and whether it is shown."""

    def __init__(self, path: str, texts: _SharedTexts) -> None:
        from openpyxl.reader.excel import ExcelReader
        from openpyxl.styles.numbers import is_date_format, is_timedelta_format
        from openpyxl.worksheet._reader import WorkSheetParser
        from openpyxl.xml.constants import SHARED_STRINGS

        reader = ExcelReader(path, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        self._path, self._archive = path, reader.archive
        found = reader.parser.find_sheets()
        self.sheets = {str(sheet.name): (part.target, sheet.state == "visible") for sheet, part in found}
        # A program that cannot calculate stores 0 for each formula, and asks the spreadsheet to do the work.
        self._has_stand_ins = b'fullCalcOnLoad="1"' in self._archive.read(reader.parser.workbook_part_name)
        if part := reader.package.find(SHARED_STRINGS):
            texts.fill(self._archive.open(part.PartName[1:]))
        self._formats = self._number_formats()
        dates = {style for style, each in self._formats.items() if is_date_format(each)}
        spans = {style for style in dates if is_timedelta_format(self._formats[style])}
        self._parser = WorkSheetParser(None, texts, True, reader.wb.epoch, dates, spans)

    def _number_formats(self) -> dict[int, str]:
        """How each style shows a number."""
        from openpyxl.styles.numbers import BUILTIN_FORMATS
        from openpyxl.xml.constants import ARC_STYLE

        if ARC_STYLE not in self._archive.namelist():
            return {}
        styles = fromstring(self._archive.read(ARC_STYLE))
        own = {int(x.get("numFmtId", 0)): x.get("formatCode", "") for x in styles.iterfind(f"{_MAIN}numFmts/*")}
        codes = {**BUILTIN_FORMATS, **own}
        numbers = (int(each.get("numFmtId", 0)) for each in styles.iterfind(f"{_MAIN}cellXfs/*"))
        return {style: codes.get(number, "") for style, number in enumerate(numbers)}

    def chosen(self, wanted: str | None) -> str:
        if wanted is None:
            found = [name for name, (_, is_shown) in self.sheets.items() if is_shown and any(self.rows(name))]
        else:
            found = [name for name in self.sheets if name.casefold() == wanted.casefold()]
        if len(found) == 1:
            return found[0]
        if not self.sheets or not (found or wanted is not None):
            raise InputError(f"{self._path!r} shows no sheet with any cells; if that is wrong, {REMEDY}")
        names = found or list(self.sheets)
        problem = "has several sheets" if found else f"has no sheet {wanted!r}"
        listed = abridged([*map(repr, names)], _SHOWN_SHEETS)
        raise InputError(f"{self._path!r} {problem}; name one of {listed}, as in {f'{self._path}:{names[0]}'!r}")

    def rows(self, name: str) -> Iterator[tuple[int, list[str]]]:
        """The number of each row that is not empty, and its cells up to the last one that is filled."""
        self._parser.row_counter = 0
        for row in _children(self._archive.open(self.sheets[name][0]), "sheetData"):
            number, parsed = self._parser.parse_row(row)
            self._parser.row_dimensions.clear()
            shown = {cell["column"]: self._shown(cell, element) for cell, element in zip(parsed, row, strict=True)}
            if width := max((column for column, text in shown.items() if text), default=0):
                yield number, [shown.get(column, "") for column in range(1, width + 1)]

    def _shown(self, cell: dict[str, Any], element: Element) -> str:
        """A cell as text: a number in full, a date as in ISO 8601, and a formula as its stored result."""
        from openpyxl.utils.escape import unescape

        value = cell["value"]
        lacks_result = (value is None and cell["data_type"] != "str") or (value == 0 and self._has_stand_ins)
        if lacks_result and element.find(f"{_MAIN}f") is not None:
            return UNCALCULATED
        if isinstance(value, str):
            return str(unescape(value)).strip()
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, int | float) and value == round(value):
            zeros = re.fullmatch("0+", self._formats.get(cell["style_id"], ""))  # Such a format spells a code, as 007.
            return str(round(value)).zfill(zeros.end() if zeros else 0)
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        return "" if value is None else str(value)


def _children(source: IO[bytes], parent_tag: str) -> Iterator[Element]:
    """Each child of an element of an XML file in turn, none of which is kept."""
    with source:
        events = iterparse(source, ("start", "end"))
        parent, depth = next((element for _, element in events if element.tag == _MAIN + parent_tag), None), 0
        for event, element in events if parent is not None else ():
            depth += 1 if event == "start" else -1
            if depth < 0:
                break
            if depth == 0:
                yield element
                parent.remove(element)  # type: ignore[union-attr]
        while source.read(1 << 16):  # The archive's checksum is compared at the part's end.
            pass
