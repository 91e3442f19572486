"""From labels as people write them to the numbers that a loss takes."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from holdall.data.request import Request
from holdall.description import describe
from holdall.errors import InputError, abridged
from holdall.ir.types import FLOAT32, INT64, Array, TensorType

MOST_CLASSES = 50_000
MOST_LABEL_CHARACTERS = 200
_SHOWN_CLASSES = 10
_STRAY_SHARE = 0.1

# A comma before three digits may group thousands, so that is no number here.
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+|[0-9]+,(?![0-9]{3}$)[0-9]+|0,[0-9]+)([eE][+-]?[0-9]+)?")


def _plain(label: str) -> str:
    """One spelling for what looks the same: accents as macOS stores them, wide letters, and either case."""
    return unicodedata.normalize("NFKC", label).casefold()


def _number(label: str) -> float | None:
    plain = _plain(label).replace("\N{MINUS SIGN}", "-")
    number = float(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) else math.inf
    return number if abs(number) < 1e38 else None


def _key(label: str) -> str:
    """Spreadsheets turn "true" into "TRUE" and "1" into "1.00"."""
    number = _number(label)
    return str(int(number)) if number is not None and number.is_integer() and abs(number) < 2**53 else _plain(label)


class Labels:
    """Is shown every label, then `settle`s on a loss and on classes.

    Args:
        name: What the one output of a regression is called.
        error: Makes the error for a problem at a place, which is a line or a folder's number.
    """

    def __init__(self, request: Request, name: str, error: Callable[[int, str], InputError]) -> None:
        self._request, self._name, self._error = request, name, error
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, int] = {}
        self._has_overflowed = False
        self._numbers: dict[str, int] = {}
        self.names: tuple[str, ...] = ()

    def add(self, label: str, place: int) -> None:
        if label in self._counts:
            self._counts[label] += 1
        elif not label or len(label) > MOST_LABEL_CHARACTERS:
            problem = f"is {len(label):,} characters long" if label else "is empty"
            raise self._error(place, f"the label in {self._name!r} {problem}; correct it, or remove the row")
        elif len(self._counts) < MOST_CLASSES:
            self._counts[label], self._first_places[label] = 1, place
        elif _number(label) is None:
            raise self._error(place, f"{self._name!r} has over {MOST_CLASSES:,} classes; is it the label column?")
        else:
            self._has_overflowed = True

    def refuse_stray_words(self) -> None:
        """Among numbers, "n/a" or a shifted cell is a mistake, and not one more class."""
        numbers = {label: _number(label) for label in self._counts}
        words = [count for label, count in self._counts.items() if numbers[label] is None]
        share = sum(words) / self._counts.total()
        are_measures = any(each and not each.is_integer() for each in numbers.values())
        if not self._request.loss and (share <= _STRAY_SHARE or (share < 0.5 and (1 in words or are_measures))):
            self._require_numbers("most labels are numbers (if they are classes, give --loss cross_entropy)")

    def settle(self) -> None:
        request, numbers = self._request, [_number(label) for label in self._counts]
        model = describe(request.model)
        scores = model.example_scores
        is_measure = None not in numbers and (scores == 1 or any(each and not each.is_integer() for each in numbers))
        self.loss = request.loss or ("mse" if is_measure else "cross_entropy")
        if self.loss == "causal_lm":
            raise InputError(f"causal_lm continues text, and cannot learn the labels of {request.path!r}")
        if self.loss == "mse":
            self._require_numbers("mse needs numbers")
            self.names, self.are_new = (self._name,), scores != 1
        elif self._has_overflowed:
            raise InputError(f"{self._name!r} has over {MOST_CLASSES:,} different labels; for measures give --loss mse")
        elif request.like and request.like.class_names:
            self._take(request.like.class_names, are_new=request.like.has_new_classes)
        elif (own := model.class_names or tuple(map(str, range(scores or 0)))) and scores and self._suits(own):
            self._take(own, are_new=False)
        else:
            self._take(self._found(), are_new=True)

    def _require_numbers(self, reason: str) -> None:
        for label, place in self._first_places.items():
            if _number(label) is None:
                raise self._error(place, f"the label is {label!r}, but {reason}; correct it, or remove the row")

    def _suits(self, names: Sequence[str]) -> bool:
        """Whether the labels are a model's own classes: half of its names or more, or its numbers up to the last."""
        keys = set(map(_key, self._counts))
        if keys <= set(map(_key, names)) and _number(names[0]) is None:
            return 2 * len(keys) >= len(names)
        numbering = _numbering(names)
        return keys <= set(numbering) and (len(keys) == 1 or len(names) - 1 in map(numbering.get, keys))

    def _found(self) -> tuple[str, ...]:
        """In an order, and with a spelling, that the order of the rows does not change."""
        spellings = {_key(x): x for x in sorted(self._counts, key=lambda x: (self._counts[x], x))}
        if len(spellings) < 2:
            only = next(iter(self._counts))
            raise InputError(f"every example of {self._request.path!r} is {only!r}; learning takes two classes or more")
        numbers = {key: _number(key) for key in spellings}
        keys = sorted(spellings, key=lambda key: (numbers[key] is None, numbers[key] or 0, key))
        return tuple(spellings[key] if numbers[key] is None else key for key in keys)

    def _take(self, names: tuple[str, ...], are_new: bool) -> None:
        self.names, self.are_new, numbering = names, are_new, _numbering(names, by_place=not are_new)
        for label, place in self._first_places.items():
            if _key(label) not in numbering:
                raise self._error(place, f"{label!r} is none of the classes being trained ({_listed(names)})")
            self._numbers[label] = numbering[_key(label)]

    def notes(self) -> Iterator[str]:
        if self.loss == "mse":
            yield "the labels are numbers to predict; for classes, give --loss cross_entropy"
            return
        counts: Counter[int] = Counter()
        for label, count in self._counts.items():
            counts[self._numbers[label]] += count
        listed = _listed([f"{self.names[number]} ({counts[number]:,})" for number in sorted(counts)])
        whose = "" if self._request.like else ", new to the model" if self.are_new else ", which the model has"
        yield f"{len(counts):,} classes{whose}: {listed}"
        if self.are_new and not self._request.like and (lone := [x for x in sorted(counts) if counts[x] == 1]):
            yield f"warning: only one example has {_listed([repr(self.names[x]) for x in lone])}; is that a slip?"

    def type(self, size: int) -> TensorType:
        return TensorType(FLOAT32, (size, 1)) if self.loss == "mse" else TensorType(INT64, (size,))

    def encode(self, labels: Sequence[str]) -> Array:
        if self.loss == "mse":
            return np.array([[_number(label)] for label in labels], FLOAT32)
        return np.array([self._numbers[label] for label in labels], INT64)


def _numbering(names: Sequence[str], by_place: bool = True) -> dict[str, int]:
    """A class goes by its name, or by its place unless the names are numbers themselves."""
    named = {_key(name): number for number, name in enumerate(names)}
    if by_place and all(_number(name) is None for name in names):
        return {str(number): number for number in range(len(names))} | named
    return named


def _listed(names: Sequence[str]) -> str:
    return abridged(names, _SHOWN_CLASSES)
