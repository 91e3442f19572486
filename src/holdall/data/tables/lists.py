"""Cells that hold several values: as a list, as the text of one, or with a separator between them."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from holdall.data.tables.samples import is_number, is_prose

if TYPE_CHECKING:
    from holdall.data.tables.table import Table

SEPARATORS = ";|,"
_LEAST_JOINED_SHARE = 0.05  # Fewer cells with a separator may be slips.
_LEAST_FREE_SHARE = 0.5  # Of those cells, whose every part must also occur alone. The rest may have a rare label.
# Python, JSON and NumPy write a list so, which is how pandas and datasets put one in a CSV file.
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9][0-9.]*+(?:e[+-]?[0-9]++)?|[Tt]rue|[Ff]alse""")
_ITEMS = rf"\s*+(?:(?:{_ITEM.pattern})(?:[\s,]++|(?=.\Z)))*+"
_LIST = re.compile(rf"""\[{_ITEMS}\]|\{{{_ITEMS}\}}|\((?=['")]){_ITEMS}\)""")
_OPENING = re.compile(r"""\S*\[['"]\w""")


def spelt_items(cell: str) -> list[str] | None:
    """The items of a text such as "['a', 'b']", or None if it is no list. "(1)" and "[0, 5)" are none."""
    if not _LIST.fullmatch(cell):
        return None
    return [_unquoted(each) if each[0] in "'\"" else each for each in _ITEM.findall(cell)]


def _unquoted(item: str) -> str:
    for parse in (json.loads, ast.literal_eval) if "\\" in item else ():
        with suppress(ValueError, SyntaxError):
            return str(parse(item))
    return item[1:-1]


def items_in(table: Table, line: int, name: str, value: object) -> list[str] | None:
    """The items of one of a table's `values`, with no space around any, or None if it is no list."""
    items = value if isinstance(value, list) else spelt_items(table.cell(line, name, value))
    if items and any(isinstance(each, list | dict) for each in items):
        raise table.file.error(line, f"{name!r} holds lists or objects inside a list; give a list of texts or numbers")
    return items and [table.cell(line, name, each) for each in items]


def plain_cell(table: Table, line: int, name: str, value: object) -> str:
    """A cell that has no `items_in` it, though others may. One that begins a list of texts is a damaged list."""
    if _OPENING.match(cell := table.cell(line, name, value)):
        raise table.file.error(line, f"{name!r} has {cell[:60]!r}, which is no whole list; correct it")
    return cell


def first_lists(table: Table, name: str) -> list[list[str]]:
    """The lists that a column has in the first rows. There are none if most of its cells are plain."""
    cells = table.sample(name)
    spelt = [items for items in map(spelt_items, cells) if items is not None]
    return table.sampled_lists(name) or (spelt if 2 * len(spelt) > len(cells) else [])


def parts_of(cell: str, separator: str) -> list[str]:
    return [part for part in map(str.strip, cell.split(separator)) if part]


class Joining(NamedTuple):
    """The sign that a column's cells each hold several labels."""

    cell: str  # One that shows it.
    is_sure: bool


def joining_of(counts: Mapping[str, int]) -> Joining | None:
    """Looks for cells whose parts also occur apart, given how many rows have each cell.

    Parts that always go together are one name. A comma is never sure, since names and decimals have them too.
    """
    for separator in SEPARATORS:
        split = {cell: parts_of(cell.casefold(), separator) for cell in counts}
        joined = {cell: parts for cell, parts in split.items() if len(parts) > 1}
        if not joined or is_prose([part for parts in split.values() for part in parts]):
            continue
        alone = {parts[0] for parts in split.values() if len(parts) == 1}
        uses = Counter(part for parts in joined.values() for part in set(parts))
        if separator == ",":
            if not alone.isdisjoint(uses) and not all(map(is_number, counts)):
                return Joining(next(iter(joined)), False)
        elif not alone.isdisjoint(uses) or max(uses.values()) > 1:
            rows = sum(counts[cell] for cell in joined)
            # In a path such as "billing|refund" or a name such as "Toys; Games", some part never occurs alone.
            free_rows = sum(counts[cell] for cell, parts in joined.items() if alone.issuperset(parts))
            is_sure = rows >= _LEAST_JOINED_SHARE * sum(counts.values()) and free_rows > _LEAST_FREE_SHARE * rows
            return Joining(next(iter(joined)), is_sure)
    return None


def doubt_about(name: str, joining: Joining) -> str:
    return (
        f"{joining.cell!r} in {name!r} may be several labels or one; "
        "give --loss bce for several, or --loss cross_entropy for one"
    )
