"""Where the results of `predict` go, a batch at a time: to a function, a table, or an array file."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from holdall.base.errors import abridged
from holdall.data.examples import Examples, Origin
from holdall.data.predictions import ERROR, Describer
from holdall.data.suffixes import DELIMITERS
from holdall.data.tags.predictions import ENTITIES
from holdall.io.arrays import ArraySource, save_arrays
from holdall.io.atomic import atomic_write
from holdall.io.spool import Spool
from holdall.ir.types import Array, TensorType
from holdall.report.terminal import counted

if TYPE_CHECKING:
    from holdall.data.tables.other_columns import OtherColumns

Row: TypeAlias = dict[str, Any]
Take: TypeAlias = Callable[[Origin, Row], object]  # Of an example and its results.

_SHOWN_FAILURES = 5
_JSON_LINES = (".jsonl", ".ndjson")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# An input's cell may be a key, so "-3.5", "+44 20" and "@bob" stay: a formula does harm only by a call or a link.
_ACTIVE = re.compile(r"=|[-+@].*([a-z][\d_.]*\s*\(|[|\[])", re.IGNORECASE | re.DOTALL)


class Sink(ABC):
    """Takes the results of each batch."""

    @property
    def failure(self) -> str | None:
        """What went wrong with some examples, though the others have their results."""
        return None

    @abstractmethod
    def add(self, origins: Iterable[Origin], results: Mapping[str, Array]) -> None:
        """Takes one batch's results. `origins` says where each of their rows comes from."""


def is_table(path: str | None) -> bool:
    return path is not None and path.lower().endswith((*DELIMITERS, *_JSON_LINES))


def other_columns(examples: Examples) -> OtherColumns | None:
    """The columns beside the text, for examples that come from a table."""
    if examples.table is None:
        return None
    from holdall.data.tables.other_columns import OtherColumns

    return OtherColumns(examples.table, examples.text_columns)


def joined(origin: Origin, fields: Row, others: OtherColumns | None = None) -> Row:
    """An example's row: where it comes from, its results, and then the other columns of the table that it is in."""
    row = {origin.kind: origin.place, **fields}
    return row | others.cells(origin.place, [*row, ERROR]) if others else row


class RowSink(Sink):
    """Hands each example's row to a function, with its origin."""

    def __init__(self, describer: Describer, take: Take) -> None:
        self._describer, self._take, self._failed_count, self._failed = describer, take, 0, list[str]()

    def add(self, origins: Iterable[Origin], results: Mapping[str, Array]) -> None:
        for origin, fields in self._describer(results, origins):
            if ERROR in fields:
                self._failed_count += 1
                self._failed = [*self._failed, f"{origin.kind} {origin.place}"][: _SHOWN_FAILURES + 1]
            self._take(origin, fields)

    @property
    def failure(self) -> str | None:
        if not self._failed:
            return None
        return (
            f"the model's output is not finite for {counted(self._failed_count, 'example')} "
            f"({abridged(self._failed, _SHOWN_FAILURES)}); look for NaN or huge numbers in the input"
        )


class _TableWriter:
    """Writes rows as CSV or TSV, or with no delimiter as JSON Lines."""

    def __init__(self, file: IO[str], delimiter: str | None, others: OtherColumns | None) -> None:
        self._file, self._others, self._has_header = file, others, False
        self._writer = csv.writer(file, delimiter=delimiter, lineterminator="\n") if delimiter else None

    def write(self, origin: Origin, fields: Row) -> None:
        row = joined(origin, fields, self._others)
        if self._writer is None:
            self._file.write(json.dumps(row) + "\n")
            return
        cells: dict[str, object] = {}
        for key, each in row.items():
            if key not in fields and key != origin.kind:
                cells[key] = _kept(each)
            elif key == "embedding":
                cells |= {f"{key}_{at}": x for at, x in enumerate(each)}
            elif key != ERROR:  # Its row has empty cells.
                cells[key] = _inert(_joined(key, each, fields) if isinstance(each, list) else each)
        if not self._has_header:
            self._has_header = True
            self._writer.writerow(cells)
        self._writer.writerow(cells.values())


def _joined(key: str, items: list[Any], fields: Row) -> str:
    """A list as one cell. The names in a set of labels may have spaces, which a text's tokens and tags do not."""
    if key == ENTITIES:
        return json.dumps(items, ensure_ascii=False)
    return (" " if "tokens" in fields else ";").join(map(str, items))


def _inert(cell: object) -> object:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not cell[1:].isdigit()
    return f"'{cell}" if is_formula else cell


def _kept(cell: object) -> str:
    """A cell of the input as a CSV file holds it."""
    text = cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell, ensure_ascii=False)
    return f"'{text}" if _ACTIVE.match(text.lstrip()) else text


@contextmanager
def table_writer(path: str, others: OtherColumns | None = None) -> Iterator[Take]:
    """Gives a function that writes a row for an example's results. Examples must come in the order of their table."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "backslashreplace", newline="")
        yield _TableWriter(text, DELIMITERS.get(os.path.splitext(path)[1].lower()), others).write
        text.detach().detach()


@contextmanager
def table_file(path: str, describer: Describer, others: OtherColumns | None = None) -> Iterator[Sink]:
    with table_writer(path, others) as write:
        yield RowSink(describer, write)


class _Stacked(Sink):
    """Stacks the batches' arrays, each in a file of its own, since an archive holds one after another."""

    def __init__(self, path: str, scratch_dir: str | None) -> None:
        self._path, self._scratch_dir, self._count = path, scratch_dir, 0
        self._spools: dict[str, tuple[Spool, TensorType]] = {}

    def add(self, origins: Iterable[Origin], results: Mapping[str, Array]) -> None:
        self._count += len(next(iter(results.values())))
        for name, array in results.items():
            if name not in self._spools:
                self._spools[name] = Spool(repr(name), self._scratch_dir), TensorType(array.dtype, array.shape[1:])
            self._spools[name][0].append_array(array)

    def save(self) -> None:
        arrays = {
            name: ArraySource.in_file(spool.file, dtype, (self._count, *map(int, shape)))
            for name, (spool, (dtype, shape)) in self._spools.items()
        }
        save_arrays(self._path, arrays)


@contextmanager
def array_file(path: str, scratch_dir: str | None) -> Iterator[Sink]:
    stacked = _Stacked(path, scratch_dir)
    yield stacked
    stacked.save()
