"""What every table offers, and JSON Lines as one."""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.data.bad_rows import LineError
from holdall.data.lines import TextFile
from holdall.data.tables import json_array
from holdall.data.tables.column_names import key_of
from holdall.data.tables.samples import first_of


class Table(ABC):
    """A file of rows with named columns."""

    names: list[str]
    has_header = True  # Or else the names are numbers.
    may_lack_header = False  # The names may be a row of data.

    def __init__(self, file: TextFile) -> None:
        self.file, self.bad_rows = file, file.bad_rows

    @abstractmethod
    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """Yields the line and these columns of each row that is not empty. No cell has space around it."""

    def values(self, names: Sequence[str]) -> Iterator[tuple[int, Sequence[Any]]]:
        """Like `rows`, but with lists, and with space around a text, where the file can hold those."""
        return self.rows(names)

    def cell(self, line: int, name: str, value: object) -> str:
        """One of `values` as `rows` gives it."""
        if isinstance(value, list | dict):
            way_out = "give one text or number, in an object for each row, as pandas does with orient='records'"
            raise self.file.error(line, f"{name!r} holds a list or an object; {way_out}")
        return self.clean(line, _spelt(value))

    @abstractmethod
    def whole_rows(self) -> Iterator[tuple[int, list[Any]]]:
        """Yields the line and the first `width` columns of each row, unchecked."""

    @property
    def width(self) -> int:
        """The number of columns up to the last one that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name or place == 1)

    @abstractmethod
    def sample(self, name: str) -> list[str]:
        """The cells that a column has filled in the first rows."""

    def sampled_lists(self, name: str) -> list[list[str]]:
        """The lists that a column has in the first rows, where the file can hold those."""
        return []

    def clean(self, line: int, text: str) -> str:
        """A text with plain line endings. It refuses half of a character, which JSON can spell."""
        try:
            text.encode()
        except UnicodeError:
            raise self.file.error(line, "a \\u escape is only half of a character; correct or remove it") from None
        return text.replace("\r\n", "\n")


class JsonLines(Table):
    """A table with an object on each line, or in one array. The keys of the first ones are its columns."""

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        self._is_array = json_array.is_array(file)
        if self._is_array:
            file.unit = file.bad_rows.unit = "item"
        lines = first_of(self._lines(), lambda numbered: len(numbered[1]))
        if not lines:
            raise InputError(f"{file.path!r} is empty")
        self._samples: dict[str, list[str]] = {}
        self._lists: dict[str, list[list[str]]] = {}
        spellings: dict[str, str] = {}
        for line, text in lines:
            with contextlib.suppress(LineError):  # It is reported when the rows are read.
                row = self._parsed(line, text)
                for key, value in row.items():
                    usual = spellings.setdefault(key_of(key), key)
                    cells = self._samples.setdefault(name := key if usual in row else usual, [])
                    if isinstance(value, list):
                        self._lists.setdefault(name, []).append([*map(_spelt, value)])
                    elif value not in (None, "") and not isinstance(value, dict):
                        cells.append(str(value))
        if not self._samples or lines[0][1].strip() in ("[", "{"):  # One value over many lines has no rows to skip.
            self._parsed(*lines[0])
        self.names = list(self._samples)

    def sample(self, name: str) -> list[str]:
        return self._samples[name]

    def sampled_lists(self, name: str) -> list[list[str]]:
        return self._lists.get(name, [])

    def _lines(self) -> Iterator[tuple[int, str]]:
        if self._is_array:
            return json_array.items(self.file)
        return ((line, text) for line, text in self.file.lines() if text.strip())

    def _parsed(self, line: int, text: str) -> dict[str, Any]:
        if text.lstrip().startswith("["):
            raise self.file.error(line, "this is no JSON object but a list; write one {...} on each line")
        self.file.require_row(line, text)
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            way_out = "write one object on each line, or one array of objects and nothing else"
            raise self.file.error(line, f"this is not JSON ({reason}); {way_out}") from None
        if not isinstance(row, dict):
            raise self.file.error(line, "this is no JSON object; write one {...} on each line")
        return row

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each line's number and its whole object. Work on one belongs in `with self.bad_rows`."""
        for line, text in self._lines():
            with self.bad_rows:
                yield line, self._parsed(line, text)

    def value(self, line: int, row: dict[str, Any], name: str) -> Any:
        """What an object holds under a name, in any letter case."""
        if name in row:
            return row[name]
        for key, value in row.items():
            if key_of(key) == key_of(name):
                return value
        raise self.file.error(line, f"the object has no {name!r}; add it, or remove the line")

    def rows(self, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        for line, row in self.objects():
            with self.bad_rows:
                yield line, [self.cell(line, name, self.value(line, row, name)) for name in names]

    def values(self, names: Sequence[str]) -> Iterator[tuple[int, Sequence[Any]]]:
        for line, row in self.objects():
            with self.bad_rows:
                yield line, [self.value(line, row, name) for name in names]

    def whole_rows(self) -> Iterator[tuple[int, list[Any]]]:
        for line, text in self._lines():
            with contextlib.suppress(LineError):
                row = self._parsed(line, text)
                by_key = {key_of(key): value for key, value in row.items()}
                yield line, [row.get(name, by_key.get(key_of(name))) for name in self.names]


def _spelt(value: object) -> str:
    return (value if isinstance(value, str) else "" if value is None else json.dumps(value)).strip()
