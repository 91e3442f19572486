"""A model's measures as text: the single figures, those of each class, and which classes it confuses."""

from __future__ import annotations

import heapq
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from holdall.base.errors import printable

COLUMNS = 100
MOST_LISTED_CLASSES, WEAKEST_CLASSES, MOST_LISTED_CONFUSIONS = 40, 20, 10
_FEW_CLASSES, _MOST_NAME_CHARACTERS = 12, 28


class Confusion(NamedTuple):
    """A confusion matrix with a row for each true class. Among many, it has those that occur or are predicted."""

    names: list[str]
    counts: list[list[int]]

    @classmethod
    def among(cls, measures: Mapping[str, Any]) -> Confusion:
        matrix = measures.get("confusion", ())
        names = measures.get("classes", range(len(matrix)))
        met = [
            at
            for at, row in enumerate(matrix)
            if len(matrix) <= _FEW_CLASSES or any(row) or any(other[at] for other in matrix)
        ]
        return cls([str(names[at]) for at in met], [[matrix[row][column] for column in met] for row in met])

    def commonest(self, most: int) -> list[tuple[str, str, int]]:
        """The true class, the predicted one and the count, for the mistakes that are made most often."""
        cells = ((x, y, count) for x, row in enumerate(self.counts) for y, count in enumerate(row) if count and x != y)
        return [(self.names[x], self.names[y], n) for x, y, n in heapq.nlargest(most, cells, key=lambda cell: cell[2])]


def single_figures(measures: Mapping[str, Any]) -> dict[str, int | float]:
    return {name: each for name, each in measures.items() if isinstance(each, int | float)}


def weakest_classes(measures: Mapping[str, Any], most: int) -> list[tuple[str, Mapping[str, Any]]]:
    """The classes with the lowest F1. Among equals, those with the most examples come first."""
    return heapq.nsmallest(most, measures["by_class"].items(), key=lambda each: (each[1]["f1"], -each[1]["support"]))


def measure_lines(measures: Mapping[str, Any]) -> list[str]:
    figures = single_figures(measures)
    width = max(map(len, figures)) + 2
    lines = [f"{name:<{width}}{each:{',' if isinstance(each, int) else '.4f'}}" for name, each in figures.items()]
    return [*lines, *class_lines(measures)]


def class_lines(measures: Mapping[str, Any]) -> Iterator[str]:
    """The tables of classes, if there are any, each after an empty line."""
    if by_class := measures.get("by_class"):
        is_cut = len(by_class) > MOST_LISTED_CLASSES
        shown = weakest_classes(measures, WEAKEST_CLASSES) if is_cut else by_class.items()
        rows = [
            [name, *(f"{each[key]:.4f}" for key in ("precision", "recall", "f1")), f"{each['support']:,}"]
            for name, each in shown
        ]
        yield ""
        yield from _table([["class", "precision", "recall", "f1", "support"], *rows])
        if is_cut:
            yield f"these have the lowest F1 of {len(by_class):,} classes; --json has all"
    if (confusion := Confusion.among(measures)).names and (lines := _confusion_lines(confusion)):
        yield from ("", *lines)


def _confusion_lines(confusion: Confusion) -> list[str]:
    """The matrix with names above it, or with numbers if that is too wide, or else its largest mistakes."""
    names, numbers = confusion.names, [str(at + 1) for at in range(len(confusion.names))]
    numbered = [f"{number:>{len(numbers[-1])}} {name}" for number, name in zip(numbers, names, strict=True)]
    for above, beside in ((names, names), (numbers, numbered)) if len(names) <= MOST_LISTED_CLASSES else ():
        rows = ([name, *map(str, row)] for name, row in zip(beside, confusion.counts, strict=True))
        lines = _table([["true \\ predicted", *above], *rows])
        if _width(lines[0]) <= COLUMNS:
            return lines
    commonest = [[true, taken, f"{n:,}"] for true, taken, n in confusion.commonest(MOST_LISTED_CONFUSIONS)]
    return _table([["most often confused", "predicted as", "count"], *commonest], texts=2) if commonest else []


def _table(rows: Sequence[Sequence[str]], texts: int = 1) -> list[str]:
    """Aligns the first few columns, of texts, on the left, and the others on the right."""
    cells = [[_shortened(printable(each)) for each in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - _width(cell))
        return cell + gap if at < texts else gap + cell

    return ["  ".join(padded(*each) for each in enumerate(row)) for row in cells]


def _shortened(name: str) -> str:
    """Leaves out the middle of a long name, since classes often share a start."""
    half = _MOST_NAME_CHARACTERS // 2 - 1
    return name if len(name) <= _MOST_NAME_CHARACTERS else f"{name[:half]}..{name[-half:]}"


def _width(text: str) -> int:
    """The columns that a text takes in a terminal."""
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in text if unicodedata.category(x) != "Mn")
