"""From labels as people write them to the numbers that a loss takes."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from holdall.base.errors import InputError, abridged
from holdall.data.request import Request
from holdall.data.tables.lists import doubt_about, joining_of
from holdall.data.tables.samples import is_number, is_prose
from holdall.description import describe
from holdall.ir.types import FLOAT32, INT64, Array, TensorType

MOST_CLASSES = 50_000
MOST_LABEL_CHARACTERS = 200
_SHOWN_CLASSES = 10
_STRAY_SHARE = 0.1
_OF_NUMBERS = {"mse": "numbers", "bce": "probabilities"}  # The losses for one output, and what their labels are.
_AS_CLASSES = "--loss cross_entropy"
_AS_SETS = ", or if an example may have no label or several give --loss bce"
_MOSTLY_NUMBERS = f"most labels are numbers (if they are classes, give {_AS_CLASSES})"
_FEW_CLASSES, _FEW_NUMBERS = 10, 4  # So few different labels are classes, however few examples each has.

# How programs write that there is no value. "None" and "unknown" are as often classes, so they are only pointed out.
_MISSING = re.compile(r"#?n/?a|n\.a\.|<na>|-?nan|\(?null\)?|nil|\\n|#[a-z/0]+[!?]|undefined|-{2,}|[?\u2013\u2014]+")
_DOUBTFUL = ("none", "unknown", "missing", "-", ".")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
_CODE = re.compile(r"[+-]?0[0-9].*|[0-9]+e[0-9]+")  # Such as "007" and "2E5", whose spelling tells them apart.

# A comma before three digits may group thousands, so that is no number here.
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+|[0-9]+,(?![0-9]{3}$)[0-9]+|0,[0-9]+)([eE][+-]?[0-9]+)?")


def _plain(label: str) -> str:
    """One spelling for what looks the same: accents as macOS stores them, wide letters, and either case."""
    return unicodedata.normalize("NFKC", label).casefold()


def number_in(label: str) -> float | None:
    """The number that a label spells, if it does."""
    plain = _plain(label).replace("\N{MINUS SIGN}", "-")
    number = float(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) else math.inf
    return number if abs(number) < 1e38 else None


def means_none(label: str) -> bool:
    """Whether a label is how programs write that there is no value."""
    return _MISSING.fullmatch(_plain(label)) is not None


def _whole(label: str) -> int | None:
    number = number_in(label)
    if number is None or not number.is_integer() or abs(number) >= 2**53 or _CODE.fullmatch(_plain(label)):
        return None
    return int(number)


def _key(label: str) -> str:
    """What two spellings of one label share. Spreadsheets turn "true" into "TRUE" and "1" into "1.00"."""
    return _plain(label) if (whole := _whole(label)) is None else str(whole)


class Labels:
    """A data set's labels. It is shown each of them, and then `settle`s on a loss and on classes.

    Args:
        name: What the one output of a regression is called.
        error: Makes the error for a problem at a place, which is a line or a folder's number.
        are_cells: Whether they come from a table, where a word such as "NULL" stands for no label.
        declared: The names that the file has for its numbers. They name new classes, or find the model's by name.
    """

    def __init__(
        self,
        request: Request,
        name: str,
        error: Callable[[int, str], InputError],
        are_cells: bool = False,
        declared: Sequence[str] = (),
    ) -> None:
        self._request, self._name, self._error, self._are_cells = request, name, error, are_cells
        self._model = describe(request.model)
        are_numbers = request.loss in _OF_NUMBERS
        self._needs_numbers = f"{request.loss} needs numbers" if are_numbers else None
        like = None if are_numbers else request.like
        self._trained = (like.class_names if like else None) or ()  # Those that data to evaluate on must keep to.
        if request.keeps_head and not are_numbers and (scores := self._model.example_outputs) != 1:
            if not scores:
                raise InputError(f"the model gives no classes to compare {name!r} with; train it on such labels first")
            self._trained = self._model.class_names or tuple(map(str, range(scores)))
        self._given = request.class_names if len(request.class_names) > 1 and not are_numbers else ()
        self._trained = self._trained or self._given
        self._by_given = {key: self._given[number] for key, number in _numbering(self._given).items()}
        keys = set(map(_key, declared))
        is_overruled = are_numbers or request.class_names or request.classes not in (None, len(keys))
        is_usable = not is_overruled and 1 < len(keys) == len(declared)
        self._declared = {str(number): each for number, each in enumerate(declared) if is_usable}
        if self._declared and keys <= set(map(_key, self._trained or self._model.class_names or ())):
            self._by_given = self._declared
        self._known = _numbering(self._trained or self._model.class_names or (), not (like and like.has_new_classes))
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, int] = {}
        self._has_overflowed = False
        self._numbers: dict[str, int] = {}
        self.names: tuple[str, ...] = ()

    def _named(self, label: str) -> str:
        return self._by_given.get(_key(label), label) if self._by_given else label

    def check(self, label: str, place: int) -> None:
        """Refuses a label that cannot be used."""
        if label and self._declared and label not in self._declared:
            wrong = f"the label is {label}, but the data declares only {len(self._declared):,} classes"
            raise self._error(place, f"{wrong}; correct it, or remove the row")
        if (label := self._named(label)) not in self._counts and (problem := self._problem(label)):
            raise self._error(place, problem)

    def add(self, label: str, place: int) -> None:
        """Counts a label, unless it is refused."""
        self.check(label, place)
        if (label := self._named(label)) in self._counts:
            self._counts[label] += 1
        elif len(self._counts) < MOST_CLASSES:
            self._counts[label], self._first_places[label] = 1, place
        elif number_in(label) is None:
            raise InputError(f"{self._name!r} has over {MOST_CLASSES:,} classes; {self._other_use()}")
        else:
            self._has_overflowed = True

    def _problem(self, label: str) -> str | None:
        request, way_out = self._request, "correct it, or remove the row"
        if not label:
            return f"the label in {self._name!r} is empty; {way_out}" + _AS_SETS * (
                self._are_cells and not request.loss
            )
        if len(label) > MOST_LABEL_CHARACTERS:
            way_out = self._other_use() if self._model.is_language_model else way_out
            return f"the label in {self._name!r} is {len(label):,} characters long; {way_out}"
        if self._needs_numbers and number_in(label) is None:
            return f"the label is {label!r}, but {self._needs_numbers}; {way_out}"
        if request.loss == "bce" and not 0 <= (number_in(label) or 0) <= 1:
            return f"the label is {label}, but bce needs numbers from 0 to 1; {way_out}"
        if self._trained and _key(label) not in self._known:
            which = "model's classes" if request.keeps_head else "classes being trained"
            return f"{label!r} is none of the {which} ({_listed(self._trained)}); {way_out}"
        is_doubted = self._are_cells and (request.skip_bad_rows or not request.loss) and _key(label) not in self._known
        if is_doubted and means_none(label):
            if not request.skip_bad_rows and self._are_mostly_numbers():
                return f"the label is {label!r}, but {_MOSTLY_NUMBERS}; {way_out}"
            return f"the label is {label!r}, which often means none; correct it, or if it is a class give {_AS_CLASSES}"
        return None

    def _other_use(self) -> str:
        if self._model.is_language_model:
            return "to learn to write them, give --loss causal_lm"
        return "if the labels are in another column, name it with --label-column"

    def _are_mostly_numbers(self) -> bool:
        """Whether nearly all labels are numbers, so that a word is a mistake and not one more class."""
        if self._request.loss or not self._counts:
            return False
        numbers = {label: number_in(label) for label in self._counts}
        words = [count for label, count in self._counts.items() if numbers[label] is None]
        share = sum(words) / self._counts.total()
        are_measures = any(each and not each.is_integer() for each in numbers.values())
        return share <= _STRAY_SHARE or (share < 0.5 and (1 in words or are_measures))

    def start_again(self) -> None:
        """Forgets the labels but for their kind, so that `add` itself refuses a stray word among numbers."""
        self._needs_numbers = _MOSTLY_NUMBERS if self._are_mostly_numbers() else self._needs_numbers
        self._counts, self._first_places, self._has_overflowed = Counter(), {}, False

    def _refuse_stray_words(self) -> None:
        for label, place in self._first_places.items() if self._are_mostly_numbers() else ():
            if number_in(label) is None:
                way_out = "correct it, or leave such rows out with --skip-bad-rows"
                raise self._error(place, f"the label is {label!r}, but {_MOSTLY_NUMBERS}; {way_out}")

    def settle(self) -> None:
        self._refuse_stray_words()
        request, numbers = self._request, [number_in(label) for label in self._counts]
        model, scores = self._model, self._model.example_outputs
        is_measure = None not in numbers and (scores == 1 or any(each and not each.is_integer() for each in numbers))
        self.loss = request.loss or ("mse" if is_measure else "cross_entropy")
        if request.keeps_head and (self.loss in _OF_NUMBERS) != (scores == 1):
            outputs = "one number" if scores == 1 else "no single number"
            raise InputError(
                f"the model gives {outputs} for an example, which does not suit the labels in {self._name!r}"
            )
        if self.loss == "causal_lm":
            raise InputError(f"causal_lm continues text, and cannot learn the labels of {request.path!r}")
        if self.loss in _OF_NUMBERS:
            self.names, self.are_new = (self._name,), scores != 1
        elif self._has_overflowed:
            raise InputError(f"{self._name!r} has over {MOST_CLASSES:,} different labels; for measures give --loss mse")
        elif request.like and request.like.class_names:
            self._take(request.like.class_names, are_new=request.like.has_new_classes)
        elif request.keeps_head:
            self._take(self._trained, are_new=False)
        elif self._given:
            self._take(self._given, are_new=self._given != model.class_names)
        elif (own := model.class_names or tuple(map(str, range(scores or 0)))) and scores and self._suits(own):
            self._take(own, are_new=False)
        elif self._declared:
            if not self._by_given:
                self._by_given = self._declared
                self._counts = Counter({self._named(label): count for label, count in self._counts.items()})
            self._take(tuple(self._declared.values()), are_new=True)
        else:
            self._take(self._found(), are_new=True)
            if self._are_cells and not request.loss:
                if joining := joining_of(self._counts):
                    raise InputError(doubt_about(self._name, joining))
                self._refuse_unlikely_classes()
                self.refuse_twins(_AS_CLASSES)

    def _refuse_unlikely_classes(self) -> None:
        """Refuses labels such as prices, dates and texts, of which each would be a class."""
        count, total = len(self.names), self._counts.total()
        wholes = [whole for whole in map(_whole, self.names) if whole is not None]
        are_rare = 2 * count > total
        problem = f"{self._name!r} has {count:,} different labels in {total:,} rows ({_listed(self.names)})"
        if len(wholes) == count:
            is_numbering = wholes[0] >= -1 and wholes[-1] <= 1.25 * count
            if (count > _FEW_CLASSES and (are_rare or not is_numbering)) or (
                count > _FEW_NUMBERS and are_rare and not is_numbering
            ):
                raise InputError(f"{problem}; give --loss mse if they are measures, or {_AS_CLASSES} if classes")
        elif all(map(is_number, self.names)):
            if count > _FEW_CLASSES or are_rare:
                raise InputError(f"{problem}; write measures as plainly as 1250.5, or for classes give {_AS_CLASSES}")
        elif are_rare and (count > _FEW_CLASSES or is_prose(self.names)):
            raise InputError(f"{problem}; {self._other_use()}; if they are classes, give {_AS_CLASSES}")

    def refuse_twins(self, flag: str) -> None:
        """Refuses two labels that differ as little as by a full stop, which are likelier one class than two."""
        firsts: dict[str, str] = {}
        for label, place in self._first_places.items():
            first = firsts.setdefault(_BETWEEN_LETTERS.sub(" ", _key(label).strip("'\"").rstrip(".,;")), label)
            if _key(first) != _key(label):
                way_out = f"spell them alike, or if they are two classes give {flag}"
                raise self._error(place, f"the label is {label!r}, and elsewhere {first!r}; {way_out}")

    def _suits(self, names: Sequence[str]) -> bool:
        """Whether the labels are a model's own classes: half of its names or more, or its numbers up to the last."""
        keys = set(map(_key, self._counts))
        if keys <= set(map(_key, names)) and number_in(names[0]) is None:
            return 2 * len(keys) >= len(names)
        numbering = _numbering(names)
        return keys <= set(numbering) and (len(keys) == 1 or len(names) - 1 in map(numbering.get, keys))

    def _found(self) -> tuple[str, ...]:
        """The names of the classes, in an order and a spelling that the order of the rows does not change."""
        spellings = {_key(x): x for x in sorted(self._counts, key=lambda x: (self._counts[x], x))}
        if len(spellings) < 2:
            only = next(iter(self._counts))
            raise InputError(f"every example of {self._request.path!r} is {only!r}; learning takes two classes or more")
        numbers = {key: number_in(key) for key in spellings}
        keys = sorted(spellings, key=lambda key: (numbers[key] is None, numbers[key] or 0, key))
        return tuple(spellings[key] if _whole(key) is None else key for key in keys)

    def _take(self, names: tuple[str, ...], are_new: bool) -> None:
        self.names, self.are_new, numbering = names, are_new, _numbering(names, by_place=not are_new)
        self._numbers = {label: numbering[_key(label)] for label in self._counts}

    def notes(self) -> Iterator[str]:
        if self.loss in _OF_NUMBERS:
            yield f"the labels are {_OF_NUMBERS[self.loss]} to predict; for classes, give {_AS_CLASSES}"
            return
        counts: Counter[int] = Counter()
        for label, count in self._counts.items():
            counts[self._numbers[label]] += count
        listed = _listed([f"{self.names[number]} ({counts[number]:,})" for number in sorted(counts)])
        whose = "" if self._request.like else ", new to the model" if self.are_new else ", which the model has"
        yield f"{len(counts):,} classes{whose}: {listed}"
        spellings: dict[int, list[str]] = {}
        for label in sorted(self._counts):
            spellings.setdefault(self._numbers[label], []).append(repr(label))
        if merged := [" = ".join(each) for each in spellings.values() if len(each) > 1]:
            yield f"these spellings are one class: {_listed(merged)}"
        if not self.are_new or self._request.like:
            return
        if void := [repr(x) for x in self.names if _key(x) in _DOUBTFUL or _MISSING.fullmatch(_key(x))]:
            yield f"warning: {_listed(void)} is trained as a class; if it means no label, remove those examples"
        if lone := [x for x in sorted(counts) if counts[x] == 1]:
            yield f"warning: only one example has {_listed([repr(self.names[x]) for x in lone])}; is that a slip?"

    def type(self, size: int) -> TensorType:
        return TensorType(FLOAT32, (size, 1)) if self.loss in _OF_NUMBERS else TensorType(INT64, (size,))

    def encode(self, labels: Sequence[str]) -> Array:
        if self.loss in _OF_NUMBERS:
            return np.array([[number_in(label)] for label in labels], FLOAT32)
        return np.array([self._numbers[self._named(label)] for label in labels], INT64)


def _numbering(names: Sequence[str], by_place: bool = True) -> dict[str, int]:
    """Each class's number by its name, and also by its place unless the names are numbers themselves."""
    named = {_key(name): number for number, name in enumerate(names)}
    if by_place and all(number_in(name) is None for name in names):
        return {str(number): number for number in range(len(names))} | named
    return named


def _listed(names: Sequence[str]) -> str:
    return abridged(names, _SHOWN_CLASSES)
