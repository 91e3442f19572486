"""Columns whose numbers stand for classes with names, as a `ClassLabel` of `datasets` declares them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_NO_LABEL = -1


def with_class_names(row: dict[str, Any], declared: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Names the classes in a row's lists. A single one keeps its number, which tells its order and may be a score."""
    for column, names in declared.items():
        if isinstance(cell := row.get(column), list):
            row[column] = [names[x] if type(x) is int and 0 <= x < len(names) else x for x in cell]
        elif cell == _NO_LABEL:
            row[column] = None
    return row
