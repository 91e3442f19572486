"""Which columns of a table hold the text and the label."""

from __future__ import annotations

import re
from collections.abc import Sequence

from holdall.errors import InputError

# The first of each wins over the rest. Between any others the user has to choose.
_TEXT_WORDS = ("text", "sentence", "review", "content", "body", "comment", "message", "tweet", "document", "sms")
_LABEL_WORDS = ("label", "labels", "class", "category", "sentiment", "target", "intent", "topic", "rating", "score")
_PAIRS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"))
_INDEX_WORDS = ("id", "idx", "index")
_MOST_NAME_WORDS = 3
_SHOWN_COLUMNS = 12


def key_of(name: str) -> str:
    return name.strip().casefold()


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _ending_in(columns: Sequence[str], words: Sequence[str]) -> list[str]:
    """Such as "Review", "review_text" and "reviewText"."""
    ends = {name: found[-1] for name in columns if 0 < len(found := _words(name)) <= _MOST_NAME_WORDS}
    return (
        [name for name in ends if key_of(name) == words[0]]
        or [name for name in ends if ends[name] == words[0]]
        or [name for name in ends if ends[name] in words]
    )


def _named(columns: Sequence[str], wanted: str) -> list[str]:
    """The exact spelling wins, where two columns differ only in case."""
    return [name for name in columns if name == wanted] or [name for name in columns if key_of(name) == key_of(wanted)]


def could_be_header(cells: Sequence[str], given: Sequence[str]) -> bool:
    """`given` are the names that the user has given to any columns."""
    known = (*given, *(first for first, _ in _PAIRS))
    return any(_named(cells, name) for name in known) or bool(_ending_in(cells, _TEXT_WORDS + _LABEL_WORDS))


class Columns:
    """Names as the file spells them."""

    def __init__(self, path: str, names: Sequence[str], texts: Sequence[str], label: str | None) -> None:
        self._path, self._names = path, [name for name in names if name]
        self._given_label = None if label is None else self._one(_named(self._names, label), "label", label)
        self.texts = [self._one(_named(self._names, name), "text", name) for name in texts] or self._obvious_texts()
        if len(self.texts) > 2:
            raise InputError(f"--text-column is given {len(texts)} times, but an example has one text or two")

    @property
    def has_label(self) -> bool:
        """Whether one is named, or has a name that says so."""
        return bool(self._given_label or _ending_in(self._others(self.texts), _LABEL_WORDS))

    def label(self) -> str:
        others = self._others(self.texts)
        return self._given_label or self._one(_ending_in(others, _LABEL_WORDS) or others, "label")

    def _obvious_texts(self) -> list[str]:
        for pair in _PAIRS:
            if all(len(_named(self._names, name)) == 1 for name in pair):
                return [_named(self._names, name)[0] for name in pair]
        free = self._others([self._given_label])
        labels = [] if self._given_label else _ending_in(free, _LABEL_WORDS)
        rest = [name for name in free if name not in labels and len(_words(name)) <= _MOST_NAME_WORDS]
        return [self._one(_ending_in(free, _TEXT_WORDS) or rest, "text")]

    def _others(self, taken: Sequence[str | None]) -> list[str]:
        indices = [name for name in self._names if set(_words(name)[-1:]) <= set(_INDEX_WORDS)]
        return [name for name in self._names if name not in taken and name not in indices]

    def _one(self, candidates: Sequence[str], role: str, wanted: str | None = None) -> str:
        if len(candidates) == 1 and self._names.count(candidates[0]) == 1:
            return candidates[0]
        listed = ", ".join(repr(name[:30]) for name in self._names[:_SHOWN_COLUMNS]) or "none"
        if candidates and len(set(map(key_of, candidates))) == 1:
            raise InputError(f"{self._path!r} has two columns called {candidates[0]!r}; remove or rename one")
        if wanted is not None:
            raise InputError(f"{self._path!r} has no column {wanted!r}: its columns are {listed}")
        raise InputError(
            f"cannot tell which column of {self._path!r} holds the {role}: its columns are {listed}; "
            f"name one with --{role}-column, and see that the file begins with their names"
        )
