"""Data that a program holds: rows, texts, a data frame or arrays. It is copied to disk, and then read as a file is."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from holdall.base.errors import InputError, abridged
from holdall.data.bad_rows import BadRows
from holdall.data.class_columns import with_class_names
from holdall.data.lines import TextFile
from holdall.data.text.records import Records
from holdall.io.arrays import ArraySource
from holdall.io.spool import Spool
from holdall.ir.types import Array, show_shape

NAME = "<data>"  # What messages call it.


class Rows(TextFile):
    """Rows that came from memory, as the lines of a JSON Lines file. They are numbered from 0, as Python does."""

    unit = "row"

    def __init__(self, rows: Iterable[Mapping[Any, Any]], skip_bad_rows: bool, scratch_dir: str | None) -> None:
        self.path, self.bad_rows, self.notes, self._encoding = NAME, BadRows(skip_bad_rows, self.unit), [], "utf-8"
        self._lines = Records(NAME, scratch_dir)
        for row in rows:
            self._lines.append([json.dumps(row, ensure_ascii=False)])

    def lines(self) -> Iterator[tuple[int, str]]:
        return ((number, self._lines[number][0]) for number in range(self._lines.count))

    def pieces(self, checked: bool = True) -> Iterator[str]:
        return (f"{text}\n" for _, text in self.lines())


def _plain(value: Any) -> Any:
    """A cell as JSON holds it. A missing one is None, however its library spells that."""
    if isinstance(value, np.floating):
        value = float(str(value))  # The digits that a file would have.
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, value if isinstance(value, Sequence) else sorted(value, key=str))]
    if (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    has_text = not isinstance(value, bytes) and not str(value).startswith("<")
    return str(value) if has_text else {}  # Such as a picture, which is refused only if its column is used.


def stored(
    data: Any, inputs: Collection[str], text_columns: Sequence[str], skip_bad_rows: bool, scratch_dir: str | None
) -> Rows | dict[str, ArraySource]:
    """The data on disk: as arrays if it holds one of the model's `inputs`, and otherwise as rows.

    Args:
        text_columns: The names for bare texts or pairs, if the model expects any.
    """
    if hasattr(data, "__array__") and not hasattr(data, "columns") and np.asarray(data).dtype.kind in "fiub":
        return {"": _whole("", data, scratch_dir)}
    if isinstance(data, Mapping) and any(name in data for name in inputs):
        return {name: _whole(name, each, scratch_dir) for name, each in data.items()}
    rows = (_as_row(number, each, text_columns) for number, each in enumerate(_items(data)))
    if (first := next(rows, None)) is None:
        raise InputError("the data has no rows")
    if any(name in first and not isinstance(first[name], str) for name in inputs):
        return _stacked(first, rows, scratch_dir)
    declared = _class_names(getattr(data, "features", None))
    table = Rows(
        (with_class_names(row, declared) for row in map(_plain, chain([first], rows))), skip_bad_rows, scratch_dir
    )
    table.class_names = declared
    return table


def _class_names(features: object) -> dict[str, list[str]]:
    """For each column of classes by their numbers, or of lists of those, the names that a `datasets.Dataset` has."""
    columns = features if isinstance(features, Mapping) else {}
    items = {column: x[0] if isinstance(x, list) else getattr(x, "feature", x) for column, x in columns.items()}
    return {column: list(names) for column, x in items.items() if (names := getattr(x, "names", None))}


def _items(data: Any) -> Iterable[Any]:
    if hasattr(data, "iter_rows"):  # Polars.
        return (row for row in data.iter_rows(named=True))
    if hasattr(data, "to_batches"):  # Arrow.
        return chain.from_iterable(batch.to_pylist() for batch in data.to_batches())
    if hasattr(data, "itertuples"):  # Pandas.
        if len(set(data.columns)) < len(data.columns):
            raise InputError("the data frame has two columns of one name; remove or rename one")
        return (dict(zip(data.columns, cells, strict=True)) for cells in data.itertuples(index=False, name=None))
    if isinstance(data, Mapping):
        lengths = {len(x) if hasattr(x, "__len__") and not isinstance(x, str) else None for x in data.values()}
        if None in lengths or len(lengths) > 1 or any(hasattr(x, "column_names") for x in data.values()):
            raise InputError(
                f"the data is a dictionary ({abridged([*map(repr, data)], 5)}), so each entry must be a column of one "
                "length; put a single row in a list, and of several splits pick one"
            )
        return (dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True))
    if isinstance(data, bytes) or hasattr(data, "read") or not (isinstance(data, Iterable) or hasattr(data, "__len__")):
        raise InputError(f"data is a path, rows, texts or a data frame, but got a {type(data).__name__}")
    return (item for item in data)


def _as_row(number: int, item: Any, text_columns: Sequence[str]) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    texts = [item] if isinstance(item, str) else item
    if not isinstance(texts, list | tuple) or not 1 <= len(texts) <= 2 or not all(isinstance(x, str) for x in texts):
        raise InputError(f"row {number} of the data is {item!r:.60}; give a dictionary, a text or a pair of texts")
    usual = ["text"] if len(texts) == 1 else ["text1", "text2"]
    return dict(zip(text_columns if len(text_columns) == len(texts) else usual, texts, strict=True))


def _numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.empty(0, object)
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name!r} in the data is no array of numbers; pad it to one length, or leave it out")
    return array


class _Column:
    """An array that is written to disk an example at a time."""

    def __init__(self, name: str, scratch_dir: str | None) -> None:
        self._name, self._spool, self._count = name, Spool(NAME, scratch_dir), 0
        self._first: Array | None = None

    def append(self, value: Any) -> None:
        array = _numbers(self._name, value)
        first = self._first = array if self._first is None else self._first
        if array.shape != first.shape or not np.can_cast(array.dtype, first.dtype, "same_kind"):
            raise InputError(
                f"{self._name!r} is {array.dtype}{show_shape(array.shape)} in row {self._count} of the data, but "
                f"{first.dtype}{show_shape(first.shape)} in row 0; give every row one type and length"
            )
        self._spool.append_array(array.astype(first.dtype, copy=False))
        self._count += 1

    def source(self, *leading: int) -> ArraySource:
        assert self._first is not None
        return ArraySource.in_file(self._spool.file, self._first.dtype, (*leading, *self._first.shape))


def _whole(name: str, value: Any, scratch_dir: str | None) -> ArraySource:
    column = _Column(name, scratch_dir)
    column.append(value)
    return column.source()


def _stacked(
    first: Mapping[str, Any], others: Iterable[Mapping[str, Any]], scratch_dir: str | None
) -> dict[str, ArraySource]:
    """The columns of numbers. A data set that has been tokenized usually keeps its texts too."""
    columns = {name: _Column(name, scratch_dir) for name, cell in first.items() if not isinstance(cell, str)}
    for count, row in enumerate(chain([first], others), 1):
        for name, column in columns.items():
            if name not in row:
                raise InputError(f"row {count - 1} of the data has no {name!r}; add it, or remove the row")
            column.append(row[name])
    return {name: column.source(count) for name, column in columns.items()}
