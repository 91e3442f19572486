"""Where the results of `predict` go, a batch at a time: to a function, a table, or an array file."""

from __future__ import annotations

import csv
import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

from holdall.base.errors import abridged
from holdall.data.examples import Origin
from holdall.data.predictions import ERROR, Describer
from holdall.data.suffixes import DELIMITERS
from holdall.io.arrays import ArraySource, save_arrays
from holdall.io.atomic import atomic_write
from holdall.io.spool import Spool
from holdall.ir.types import Array, TensorType
from holdall.report.terminal import counted

Row: TypeAlias = dict[str, Any]

ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors")
_SHOWN_FAILURES = 5
_JSON_LINES = (".jsonl", ".ndjson")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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


class RowSink(Sink):
    """Hands each example's row to a function, with the example's text or file name."""

    def __init__(self, describer: Describer, take: Callable[[Row, str], object]) -> None:
        self._describer, self._take, self._failed_count, self._failed = describer, take, 0, list[str]()

    def add(self, origins: Iterable[Origin], results: Mapping[str, Array]) -> None:
        for origin, fields in self._describer(results, origins):
            if ERROR in fields:
                self._failed_count += 1
                self._failed = [*self._failed, f"{origin.kind} {origin.place}"][: _SHOWN_FAILURES + 1]
            self._take({origin.kind: origin.place, **fields}, origin.caption)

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

    def __init__(self, file: IO[str], delimiter: str | None) -> None:
        self._file, self._has_header = file, False
        self._writer = csv.writer(file, delimiter=delimiter, lineterminator="\n") if delimiter else None

    def write(self, row: Row, caption: str) -> None:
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
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not cell[1:].isdigit()
    return f"'{cell}" if is_formula else cell


@contextmanager
def table_file(path: str, describer: Describer) -> Iterator[Sink]:
    with atomic_write(path) as file:
        text = io.TextIOWrapper(io.BufferedWriter(file), "utf-8", "backslashreplace", newline="")
        yield RowSink(describer, _TableWriter(text, DELIMITERS.get(os.path.splitext(path)[1].lower())).write)
        text.detach().detach()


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
