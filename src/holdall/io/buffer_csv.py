"""Buffer lifetimes as CSV with the columns `id,lower,upper,size`, as MiniMalloc reads and writes them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from holdall.base.errors import InputError

_COLUMNS = ("id", "lower", "upper", "size")
_INT64_MAX = 2**63 - 1

# Spreadsheets add up to two zero decimals. Three could be a group of thousands, and an exponent hides lost digits.
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]00?)?")


@dataclass(frozen=True)
class BufferTable:
    """Buffers with lifetimes: `ids[i]` takes `sizes[i]` bytes over the times `[lower[i], upper[i])`."""

    ids: list[str]
    lower: NDArray[np.int64]
    upper: NDArray[np.int64]
    sizes: NDArray[np.int64]


def read_buffers(path: str | os.PathLike[str]) -> BufferTable:
    """Reads a UTF-8 table separated by commas, semicolons or tabs.

    Columns may come in any order. Rows above the header, empty rows and other columns, `offset` too, are ignored.

    Raises:
        InputError: The file cannot be read, or a row is not a buffer.
    """
    header, rows = _split_at_header(path, _read_text(path))
    ids, numbers, total_bytes = [], [], 0
    for where, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{where}: {cells[-1]!r} lies beyond the header's {len(header)} columns; "
                "write numbers without separators and put quotes around an id that has one"
            )
        row = dict(zip(header, cells, strict=False))
        lower, upper, size = (_whole_number(where, column, row.get(column, "")) for column in _COLUMNS[1:])
        if upper < lower:
            raise InputError(f"{where}: upper {upper} is before lower {lower}; a buffer lives from lower until upper")
        if size < 0:
            raise InputError(f"{where}: size {size} is negative; give the buffer's size in bytes")
        if row.get("alignment", "") not in ("", "1"):
            raise InputError(
                f"{where}: alignment {row['alignment']!r} is not supported; "
                "remove the column and round every size up to a multiple of the largest alignment"
            )
        if row.get("id", "").lower() == "total" and size == total_bytes:
            raise InputError(f"{where}: {row['id']!r} is the sum of the sizes above, not a buffer; delete the row")
        total_bytes += size
        if total_bytes > _INT64_MAX:
            raise InputError(f"{where}: size {size} takes the total past 2**63 - 1; give sizes in a larger unit")
        ids.append(row.get("id", ""))
        numbers.append((lower, upper, size))
    return BufferTable(ids, *np.array(numbers, dtype=np.int64).reshape(-1, 3).T.copy())


def format_buffers(table: BufferTable, offsets: NDArray[np.int64]) -> str:
    """Returns the table as CSV, in its own order, with an `offset` column added."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*_COLUMNS, "offset"))
    writer.writerows(zip(table.ids, table.lower, table.upper, table.sizes, offsets, strict=True))
    return text.getvalue()


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a readable CSV file") from None
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise InputError(f"{path}, line {line}: byte {byte:#04x} is not UTF-8; save the file as CSV UTF-8") from None


def _rows(path: str | os.PathLike[str], text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each row that is not empty, after the file and line that messages call it by."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield f"{path}, line {line}", stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; look for a quote that is never closed") from None


def _split_at_header(path: str | os.PathLike[str], text: str) -> tuple[list[str], Iterator[tuple[str, list[str]]]]:
    for delimiter in ",;\t":
        rows = _rows(path, text, delimiter)
        for where, cells in rows:
            header = [cell.lower() for cell in cells]
            if not set(_COLUMNS) <= set(header):
                continue
            if repeated := [column for column in _COLUMNS if header.count(column) > 1]:
                raise InputError(f"{where}: two columns are called {repeated[0]!r}; remove or rename one")
            return header, rows
    first_line = text.partition("\n")[0][:60]
    raise InputError(f"{path}, line 1: {first_line!r} is not the header; start the file with {','.join(_COLUMNS)}")


def _whole_number(where: str, column: str, cell: str) -> int:
    match = _WHOLE_NUMBER.fullmatch(cell)
    if match is None:
        raise InputError(f"{where}: {column} is {cell[:60]!r}; write a whole number in plain digits, such as 1048576")
    number = int(match[1])
    if abs(number) > _INT64_MAX:
        raise InputError(f"{where}: {column} {number} does not fit in 64 bits; give it in a larger unit")
    return number
