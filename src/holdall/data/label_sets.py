"""Examples that each have any number of labels: in a list, in one cell, or in a column for each label."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from holdall.base.errors import InputError
from holdall.data.labels import Labels, means_none, number_in
from holdall.data.request import Request
from holdall.data.tables.column_names import is_index, key_of, named
from holdall.data.tables.columns import label_candidates, listed, only_column
from holdall.data.tables.lists import SEPARATORS, doubt_about, first_lists, items_in, joining_of, parts_of, plain_cell
from holdall.data.tables.samples import has_words, is_prose
from holdall.data.tables.table import Table
from holdall.description import describe
from holdall.ir.types import FLOAT32, Array, TensorType

_STRAY_SHARE = 0.2  # Fewer cells that say neither yes nor no are bad rows of a label's column.
_ANSWERS = dict.fromkeys(("true", "yes", "y", "x"), 1.0) | dict.fromkeys(("false", "no", "n"), 0.0)


def _degree(cell: str, takes_fractions: bool) -> float | None:
    """How far a label applies, if the cell says so."""
    number = _ANSWERS.get(cell.casefold(), number_in(cell))
    return number if number in (0, 1) or (number is not None and 0 < number < 1 and takes_fractions) else None


def _takes_fractions(request: Request) -> bool:
    """Whether a number such as 0.3 is known to be a probability, and no measure."""
    return request.loss == "bce" or bool(_settled_classes(request))


def _settled_classes(request: Request) -> tuple[str, ...]:
    """The classes of the other examples, or of the model, if each of those applies or not on its own."""
    if request.like:
        names = request.like.class_names or ()
        return names if request.loss == "bce" and len(names) > 1 else ()
    model = describe(request.model)
    count = model.example_outputs or 0
    is_declared = count > 1 and (model.is_multi_label or (request.keeps_head and request.loss == "bce"))
    return (model.class_names or tuple(map(str, range(count)))) if is_declared else ()


def label_columns(request: Request, table: Table) -> list[str]:
    """The columns that each stand for a label, if the table has its labels so."""
    if len(request.label_columns) > 1:
        return [only_column(table, named(table.names, name), "label", name) for name in request.label_columns]
    if request.label_columns or request.loss not in (None, "bce"):
        return []
    known = [named(table.names, name) for name in _settled_classes(request)]
    if known and all(known) and table.has_header:
        return [only_column(table, each, "label") for each in known]
    texts = {*map(key_of, request.text_columns)}
    free = [name for name in table.names if name and not is_index(name) and key_of(name) not in texts]
    fractions = _takes_fractions(request)
    samples = {
        name: [_degree(x, fractions) for x in table.sample(name)] for name in free if not first_lists(table, name)
    }
    filled = [name for name, degrees in samples.items() if degrees.count(None) < _STRAY_SHARE * len(degrees)]
    if len(filled) < 2 or len(label_candidates(free)) == 1:
        return []
    says_no = any(0 in samples[name] for name in filled)  # Or else an empty column may be a rare label's.
    return [only_column(table, [x], "label") for x in samples if x in filled or not (says_no or samples[x])]


def _may_be_labels(cells: Sequence[str]) -> bool:
    """Whether a column holds numbers or names that repeat, and not remarks."""
    return bool(cells) and not is_prose(cells) and (not has_words(cells) or len({*cells}) < len(cells))


def holds_sets(request: Request, table: Table, name: str) -> bool:
    """Whether one column has any number of labels in each cell. It refuses one that can be read both ways."""
    cells, model = Counter(table.sample(name)), describe(request.model)
    if request.loss not in (None, "bce"):
        return False
    settled = _settled_classes(request)
    if first_lists(table, name) or (settled and (request.like or request.keeps_head)):
        return True
    if request.loss == "bce":  # One number from 0 to 1 is for a single output.
        return not cells or not all(0 <= number <= 1 if (number := number_in(x)) is not None else False for x in cells)
    own = {*map(key_of, model.class_names or ())}
    if own and own.issuperset(map(key_of, cells)):
        return False
    if (joining := joining_of(cells)) and not joining.is_sure and not settled and not request.keeps_head:
        raise InputError(doubt_about(name, joining))
    return joining is not None


class LabelSets:
    """A table's sets of labels. Like `Labels`, it `settle`s on its classes once `rows` has been read.

    Args:
        columns: The one that has the labels, or one for each label.
    """

    loss = "bce"

    def __init__(self, request: Request, table: Table, columns: Sequence[str], texts: Sequence[str]) -> None:
        self._request, self._table, self._columns, self._texts = request, table, columns, texts
        self._settled, self._count, self._unlabelled = _settled_classes(request), 0, 0
        self._fractions = _takes_fractions(request)
        if (request.keeps_head or request.like) and not self._settled:
            whose = "the model gives" if request.keeps_head else "the training is for"
            raise InputError(
                f"{request.path!r} has several labels for an example, in {listed(columns)}, but {whose} no such "
                "labels; " + ("train it on these first" if request.keeps_head else "give both files the same kind")
            )
        # Where each label has a place that says yes or no, these are their names.
        self._places = self._named_columns() if len(columns) > 1 else self._named_places()
        self._takes_blanks = len(columns) > 1 and not any(
            _degree(cell, False) == 0 for name in columns for cell in table.sample(name)
        )
        self._separator = None if self._places else self._found_separator()
        is_own = {*map(key_of, self._places)} == {*map(key_of, self._settled)}
        classes = (self._settled if is_own else self._places) if self._places else request.classes
        self._classes = Labels(replace(request, loss="cross_entropy", classes=classes), columns[0], table.file.error)

    def _named_columns(self) -> Sequence[str]:
        request, keys = self._request, {*map(key_of, self._columns)}
        if len(keys) < len(self._columns):
            raise InputError("--label-column names a column twice; name it once")
        others = [x for x in self._table.names if x and not is_index(x) and x not in (*self._columns, *self._texts)]
        others = [name for name in others if _may_be_labels(self._table.sample(name))]
        if others and not (request.label_columns or request.loss or keys == {*map(key_of, self._settled)}):
            raise InputError(
                f"cannot tell whether {request.path!r} has its labels in {listed(self._columns)} or in "
                f"{listed(others)}; give --loss bce for all of the former, or name each one with --label-column"
            )
        if (request.keeps_head or request.like) and keys != {*map(key_of, self._settled)}:
            raise InputError(
                f"the classes are {listed(self._settled)}, but {request.path!r} has columns for "
                f"{listed(self._columns)}; give it one for each class"
            )
        return self._columns

    def _named_places(self) -> Sequence[str]:
        """Lists of one length that hold only 0 and 1 would make no sense as the numbers of classes."""
        request, lists = self._request, first_lists(self._table, self._columns[0])
        if len({*map(len, lists)}) != 1 or (width := len(lists[0])) < 2:
            return ()
        if any(_degree(item, self._fractions) is None for items in lists for item in items):
            return ()
        names = request.class_names or self._settled
        if len(names) != width and (request.class_names or request.keeps_head or request.like):
            raise InputError(
                f"the lists in {self._columns[0]!r} say yes or no to {width} classes, but there are {len(names)} "
                f"({listed(names)}); give each class a place"
            )
        return names if len(names) == width else tuple(map(str, range(width)))

    def _found_separator(self) -> str | None:
        """Reads the whole column, since a comma only parts labels if nothing else does."""
        found, known = set[str](), {*map(key_of, (*self._settled, *self._request.class_names))}
        for line, (value,) in self._table.values(self._columns):
            with self._table.bad_rows:
                is_plain = isinstance(value, str) and items_in(self._table, line, self._columns[0], value) is None
                if is_plain and key_of(value) not in known:
                    found.update(each for each in SEPARATORS if each in value)
        self._table.bad_rows.clear()
        if {";", "|"} <= found:
            raise InputError(f"both ';' and '|' stand between the labels in {self._columns[0]!r}; use one of them")
        return next((each for each in SEPARATORS if each in found), None)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line, and then its labels as `encode` takes them, and its texts."""
        table, texts, count = self._table, self._texts, len(self._columns)
        for line, values in table.values([*self._columns, *texts]):
            with table.bad_rows:
                cells = [table.cell(line, name, value) for name, value in zip(texts, values[count:], strict=True)]
                degrees = self._answered(line, values[:count]) if self._places else self._listed(line, values[0])
                for label in degrees:
                    self._classes.check(label, line)
                for label in degrees:
                    self._classes.add(label, line)
                self._count, self._unlabelled = self._count + 1, self._unlabelled + (not degrees)
                yield line, [json.dumps(degrees), *cells]

    def _listed(self, line: int, value: object) -> dict[str, float]:
        table, name = self._table, self._columns[0]
        if (labels := items_in(table, line, name, value)) is None:
            cell = plain_cell(table, line, name, value)
            cell = cell[1:-1] if cell.startswith("[") and cell.endswith("]") and cell.count("[") == 1 else cell
            labels = parts_of(cell, self._separator) if self._separator else [cell]
        if void := next((x for x in labels if means_none(x) and key_of(x) not in map(key_of, self._settled)), None):
            raise table.file.error(line, f"the label is {void!r}, which often means none; leave it empty if it does")
        numbers = [number for number in map(number_in, labels) if number is not None]
        if len(numbers) == len(labels) and (len({*numbers}) < len(numbers) or any(0 < x < 1 for x in numbers)):
            raise table.file.error(
                line,
                f"{name!r} has {', '.join(labels)[:60]}, which is no set of classes; for a probability of each class, "
                "give lists and --loss bce, and for a tag of each word, call the column 'ner_tags'",
            )
        return dict.fromkeys(filter(None, labels), 1.0)

    def _answered(self, line: int, values: Sequence[object]) -> dict[str, float]:
        table, degrees = self._table, {}
        if len(self._columns) > 1:
            cells = [table.cell(line, name, value) for name, value in zip(self._columns, values, strict=True)]
        elif len(cells := items_in(table, line, self._columns[0], values[0]) or []) != len(self._places):
            problem = f"{self._columns[0]!r} has {len(cells)} place(s), but in the first rows {len(self._places)}"
            raise table.file.error(line, f"{problem}; give 0 or 1 for each class")
        for name, cell in zip(self._places, cells, strict=True):
            if (degree := 0 if not cell and self._takes_blanks else _degree(cell, self._fractions)) is None:
                raise table.file.error(
                    line, f"the label {name!r} is {repr(cell[:60]) if cell else 'empty'}; give 0 or 1"
                )
            if degree:
                degrees[name] = degree
        return degrees

    def settle(self) -> None:
        if self._unlabelled == self._count:
            raise InputError(f"no example of {self._request.path!r} has any label in {listed(self._columns)}")
        self._classes.settle()
        if self._classes.are_new and not (self._request.loss or self._request.classes or self._places):
            self._classes.refuse_twins("--loss bce")
        self.names, self.are_new = self._classes.names, self._classes.are_new

    def notes(self) -> Iterator[str]:
        between = f", with {self._separator!r} between them" * bool(self._separator)
        without = f"; {self._unlabelled:,} of {self._count:,} have none" * bool(self._unlabelled)
        yield f"an example may have several labels{between}{without}"
        if self._separator and not (self._request.loss or self._settled):
            yield "warning: if each cell is the name of one class, give --loss cross_entropy; if not, --loss bce"
        yield from self._classes.notes()

    def type(self, size: int) -> TensorType:
        return TensorType(FLOAT32, (size, len(self.names)))

    def encode(self, cells: Sequence[str]) -> Array:
        encoded = np.zeros((len(cells), len(self.names)), FLOAT32)
        for row, degrees in zip(encoded, map(json.loads, cells), strict=True):
            row[self._classes.encode([*degrees])] = [*degrees.values()]
        return encoded
