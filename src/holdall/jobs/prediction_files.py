"""Where the results of `holdall run` go, a batch at a time: to the terminal, a table, or an array file."""

from __future__ import annotations

import csv
import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from holdall.base.errors import abridged, printable
from holdall.data.examples import Origin
from holdall.data.predictions import ERROR, Describer
from holdall.data.suffixes import DELIMITERS
from holdall.io.arrays import ArraySource, save_arrays
from holdall.io.atomic import atomic_write
from holdall.io.spool import Spool
from holdall.ir.types import Array, TensorType
from holdall.report.terminal import counted

SHOWN_NUMBERS = 4
_SHOWN_CHARACTERS, _SHOWN_FAILURES = 80, 5
_JSON_LINES = (".jsonl", ".ndjson")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Sink(ABC):
    @property
    def failure(self) -> str | None:
        """What went wrong with some examples, though the others have their results."""
        return None

    @abstractmethod
    def add(self, origins: Iterable[Origin], results: Mapping[str, Array]) -> None:
        """`origins` says where each row of the results comes from."""


def is_table(path: str | None) -> bool:
    return path is not None and path.lower().endswith((*DELIMITERS, *_JSON_LINES))


def first_numbers(numbers: Sequence[float], count: int) -> str:
    return " ".join([f"{number:.6g}" for number in numbers[:SHOWN_NUMBERS]] + ["..."] * (count > SHOWN_NUMBERS))


class _Rows(Sink):
    def __init__(self, describe: Describer) -> None:
        self.describer, self._failed_count, self._failed = describe, 0, list[str]()

    def add(self, origins: Iterable[Origin], results: Mapping[str, Array]) -> None:
        for origin, fields in self.describer(results, origins):
            if ERROR in fields:
                self._failed_count += 1
                self._failed = [*self._failed, f"{origin.kind} {origin.place}"][: _SHOWN_FAILURES + 1]
            self._add_row(origin, fields)

    @property
    def failure(self) -> str | None:
        if not self._failed:
            return None
        return (
            f"the model's output is not finite for {counted(self._failed_count, 'example')} "
            f"({abridged(self._failed, _SHOWN_FAILURES)}); look for NaN or huge numbers in the input"
        )

    @abstractmethod
    def _add_row(self, origin: Origin, fields: dict[str, Any]) -> None: ...


class Printed(_Rows):
    def _add_row(self, origin: Origin, fields: dict[str, Any]) -> None:
        if ERROR in fields:
            fields = {ERROR: f"error: {fields[ERROR]}"}
        elif "tokens" in fields:
            tagged = (f"{token}/{label}" for token, label in zip(fields["tokens"], fields["labels"], strict=True))
            print(printable(" ".join(tagged)), flush=True)
            return
        cells = [
            first_numbers(each, len(each)) if isinstance(each, list) else f"{each:.4f}" if key == "score" else str(each)
            for key, each in fields.items()
        ]
        is_cut = origin.kind == "line" and len(origin.caption) > _SHOWN_CHARACTERS
        caption = f"{origin.caption[: _SHOWN_CHARACTERS - 3]}..." if is_cut else origin.caption
        print("\t".join(map(printable, [*cells, caption])), flush=True)


class Listed(_Rows):
    """For the one object that --json prints."""

    def __init__(self, describe: Describer) -> None:
        super().__init__(describe)
        self.rows: list[dict[str, Any]] = []

    def _add_row(self, origin: Origin, fields: dict[str, Any]) -> None:
        self.rows.append({origin.kind: origin.place, **fields})

    @staticmethod
    def bytes_for_each(numbers: int) -> int:
        """A row as Python objects, then as JSON, and then encoded."""
        return 1000 + 100 * numbers


class _Table(_Rows):
    def __init__(self, describe: Describer, file: IO[str], delimiter: str | None) -> None:
        super().__init__(describe)
        self._file, self._has_header = file, False
        self._writer = csv.writer(file, delimiter=delimiter, lineterminator="\n") if delimiter else None

    def _add_row(self, origin: Origin, fields: dict[str, Any]) -> None:
        row = {origin.kind: origin.place, **fields}
        if self._writer is None:
            self._file.write(json.dumps(row) + "\n")
            return
        cells: dict[str, object] = {}
        for key, each in row.items():
            if key == "embedding":
                cells |= {f"{key}_{at}": x for at, x in enumerate(each)}
            elif key != ERROR:  # Its row has empty cells.
                cells[key] = _inert(" ".join(map(str, each)) if isinstance(each, list) else each)
        if not self._has_header:
            self._has_header = True
            self._writer.writerow(cells)
        self._writer.writerow(cells.values())


def _inert(cell: object) -> object:
    """A spreadsheet would run a name that begins like a formula. It shows one behind an apostrophe as text."""
    is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not cell[1:].isdigit()
    return f"'{cell}" if is_formula else cell


@contextmanager
def table_file(path: str, describe: Describer) -> Iterator[Sink]:
    with atomic_write(path) as file:
        text = io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "backslashreplace", newline="")
        yield _Table(describe, text, DELIMITERS.get(os.path.splitext(path)[1].lower()))
        text.detach().detach()


class _Stacked(Sink):
    """Each array waits in a file of its own, since an archive holds one after another."""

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
