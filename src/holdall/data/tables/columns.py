"""Which columns of a table hold the text and the label."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from holdall.base.errors import InputError, abridged
from holdall.data.tables.column_names import (
    HALF_WORDS,
    LABEL_WORDS,
    MOST_NAME_WORDS,
    PAIRS,
    TEXT_WORDS,
    TITLE_WORDS,
    ends_in,
    is_index,
    key_of,
    named,
    words_of,
)
from holdall.data.tables.samples import are_classes, has_words, is_prose
from holdall.data.tables.table import Table

_SHOWN_COLUMNS = 12


def listed(names: Sequence[str]) -> str:
    return abridged([repr(name[:30]) for name in names if name], _SHOWN_COLUMNS) or "none"


def _best(names: Sequence[str], words: Sequence[str]) -> list[str]:
    """The column that the first word names, or else all that end in any of them."""
    return [name for name in names if key_of(name) == words[0]] or [name for name in names if ends_in(name, words)]


def label_candidates(names: Sequence[str]) -> list[str]:
    """The columns whose names say that they hold the label."""
    return _best(names, LABEL_WORDS)


class Columns:
    """The choice of a table's columns, by the names that the file gives them.

    Args:
        texts: The names that the user has given to the text's columns, if any.
        label: The same for the label's.
        expected: The text's columns in the table that the model learnt from. They hold where the user names none.
        insists: Whether a table that lacks those must have an evident stand-in for each.
        taken: Columns that have another use.
    """

    def __init__(
        self,
        table: Table,
        texts: Sequence[str],
        label: str | None,
        expected: Sequence[str],
        insists: bool,
        taken: Sequence[str] = (),
    ) -> None:
        self._table, self._path = table, table.file.path
        self._names = [name for name in table.names if name and name not in taken]
        if len(texts) > 2:
            raise InputError(f"--text-column is given {len(texts)} times, but an example has one text or two")
        self._given_label = None if label is None else self._one(named(self._names, label), "label", label)
        self.texts = [self._one(named(self._names, name), "text", name) for name in texts]
        if self._given_label in self.texts or len(set(self.texts)) < len(self.texts):
            raise InputError(f"the column {self._given_label or self.texts[0]!r} is named twice; name it once")
        self.texts = self.texts or self._expected_texts(expected, insists) or self._obvious_texts()

    @property
    def has_label(self) -> bool:
        """Whether one is named, or has a name that says so."""
        return bool(self._given_label or label_candidates(self._others(self.texts)))

    def label(self) -> str:
        others = self._others(self.texts)
        return self._given_label or self._one(label_candidates(others) or others, "label")

    def _expected_texts(self, expected: Sequence[str], insists: bool) -> list[str]:
        free = [name for name in self._names if name != self._given_label]
        found = [named(free, name) for name in expected]
        if all(found) and (self._table.has_header or all(has_words(self._table.sample(x[0])) for x in found)):
            return [self._one(each, "text") for each in found]
        if not insists:
            return []
        worded = [name for name in self._unlabelled() if has_words(self._table.sample(name))]
        if len(worded) == len(expected) == 1 or (len(expected) == 1 and not self._table.has_header):
            return []
        if len(expected) == 2 and (pair := self._pair()):
            return pair
        raise InputError(
            f"the model learnt from the column(s) {listed(expected)}, but {self._path!r} has {listed(self._names)}; "
            f"name {'each of the two' if len(expected) == 2 else 'the text'} with --text-column"
        )

    def _pair(self) -> list[str]:
        pairs = ([named(self._others([self._given_label]), name) for name in pair] for pair in PAIRS)
        return next(([self._one(each, "text") for each in pair] for pair in pairs if all(pair)), [])

    def _unlabelled(self) -> list[str]:
        """The columns that may hold a text. One such as "label_text" spells the label out."""
        free = [name for name in self._others([self._given_label]) if words_of(name)[0] != LABEL_WORDS[0]]
        return [name for name in free if self._given_label or not ends_in(name, LABEL_WORDS)]

    def _obvious_texts(self) -> list[str]:
        if pair := self._pair():
            return pair
        free = self._unlabelled()
        if not self._table.has_header:
            return [self._one(self._by_content(free), "text")]
        by_name = _best(free, TEXT_WORDS)
        left = [name for name in free if len(words_of(name)) <= MOST_NAME_WORDS]
        is_numeric = len(left) == 1 and (cells := self._table.sample(left[0])) and not has_words(cells)
        text = self._one(by_name or ([] if is_numeric else left), "text")
        if rival := next((name for name in free if name != text and self._may_go_with(name, text)), None):
            first, second = (f"--text-column {shlex.quote(name)}" for name in sorted((text, rival), key=free.index))
            raise InputError(
                f"{self._path!r} has text in both {text!r} and {rival!r}; "
                f"give {first} {second} for the pair, or one of those for one text"
            )
        return [text]

    def _may_go_with(self, name: str, text: str) -> bool:
        """Whether a column may be the other half of each example. Beside "text" itself, only its name can say so."""
        cells, is_plain = self._table.sample(name), key_of(text) == TEXT_WORDS[0]
        if not has_words(cells):
            return False
        return ends_in(name, HALF_WORDS) or (not is_plain and (ends_in(name, TITLE_WORDS) or is_prose(cells)))

    def _by_content(self, names: Sequence[str]) -> list[str]:
        """The columns beside which all others hold numbers or classes."""
        samples = {name: cells for name in names[:_SHOWN_COLUMNS] if has_words(cells := self._table.sample(name))}
        if len(names) == 1 or len(names) > _SHOWN_COLUMNS:
            return list(names)
        return [x for x in samples if all(are_classes(samples[y], samples[x]) for y in samples if y != x)]

    def _others(self, taken: Sequence[str | None]) -> list[str]:
        return [name for name in self._names if name not in taken and not is_index(name)]

    def _one(self, candidates: Sequence[str], role: str, wanted: str | None = None) -> str:
        return only_column(self._table, candidates, role, wanted)


def only_column(table: Table, candidates: Sequence[str], role: str, wanted: str | None = None) -> str:
    """The one candidate for a role. `wanted` is the name that the user has given to it."""
    path = table.file.path
    if len(candidates) == 1 and table.names.count(candidates[0]) == 1:
        return candidates[0]
    if candidates and len(set(map(key_of, candidates))) == 1:
        raise InputError(f"{path!r} has two columns called {candidates[0]!r}; remove or rename one")
    columns = f"its columns are {listed([name for name in table.names if name])}"
    if wanted is not None:
        hint = "if that is a row of data, give --no-header" if table.may_lack_header else f"correct --{role}-column"
        raise InputError(f"{path!r} has no column {wanted!r}: {columns}; {hint}")
    raise InputError(f"cannot tell which column of {path!r} holds the {role}: {columns}; name one with --{role}-column")
