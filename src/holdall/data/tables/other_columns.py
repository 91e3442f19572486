"""The columns of a table that a model does not read, put beside its results so that those can be joined."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from holdall.base.errors import InputError
from holdall.data.tables.column_names import key_of
from holdall.data.tables.table import Table

_CELL_BYTES, _TEXT_COPIES = 100, 3  # For a cell that is kept: as a Python object, then as JSON, and then encoded.


class OtherColumns:
    """Reads a table again, in step with its results, for the cells of all its columns but the `used` ones."""

    def __init__(self, table: Table, used: Collection[str]) -> None:
        self._table, self._rows = table, table.whole_rows()
        names = enumerate(table.names[: table.width])  # A column with no name is a margin, or else pandas' index.
        self._places = [at for at, name in names if name not in used and (name or table.sample(name))]
        self._keys: list[str] = []
        self._last: list[tuple[int, list[Any]]] = []  # The windows of a long text share its row.

    def nbytes(self) -> int:
        """What all the cells take in a list of results."""
        cells = (row[at] for _, row in self._table.whole_rows() for at in self._places) if self._places else ()
        return sum(_CELL_BYTES + _TEXT_COPIES * len(json.dumps(cell)) for cell in cells)

    def cells(self, place: int | str, taken: Iterable[str]) -> dict[str, Any]:
        """The cells at the last line asked for, or a later one. A name that is `taken` gets `input_` before it."""
        if not self._places:
            return {}
        if (found := next((each for each in chain(self._last, self._rows) if each[0] == place), None)) is None:
            raise InputError(f"{self._table.file.path!r} has changed while it was read; run the command again")
        self._last, row = [found], found[1]
        self._keys = self._keys or self._free_names(taken)
        return {key: row[at] for key, at in zip(self._keys, self._places, strict=True)}

    def _free_names(self, taken: Iterable[str]) -> list[str]:
        names, keys = [], set(map(key_of, taken))  # Spreadsheets and databases do not tell letter cases apart.
        for at in self._places:
            name = self._table.names[at] or str(at + 1)
            while key_of(name) in keys:
                name = f"input_{name}"
            keys.add(key_of(name))
            names.append(name)
        return names
