"""How well two texts match, from the scale that a table uses to the one that a loss needs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from holdall.base.errors import InputError
from holdall.data.labels import number_in
from holdall.data.tables.column_names import words_of
from holdall.data.tables.table import Table
from holdall.description.signature import COSINE

_ANSWERS = dict.fromkeys(("true", "yes", "relevant"), 1.0) | dict.fromkeys(("false", "no", "irrelevant"), 0.0)
_TOPS = (1, 2, 3, 4, 5, 10, 100)  # Of the usual scales.
_GRADES = 5  # Up to here, a rare whole number may be the best grade. Beyond it, it is likelier a slip.
_STRAY_SHARE = 0.05


def score_in(cell: str) -> float | None:
    """The number that a cell spells, or 1 or 0 for yes or no."""
    return _ANSWERS.get(cell.casefold(), number_in(cell))


class Scores:
    """The scores of one column. It is shown each, and then `settle`s on the `top` that they are divided by."""

    def __init__(self, table: Table, name: str, loss: str) -> None:
        self._table, self._name, self._loss, self.top = table, name, loss, 1
        self._counts = [0] * len(_TOPS)  # Of the scores for which each scale is the smallest.
        self._lowest = self._highest = (0.0, 0)  # Each with its line.
        self._are_whole = True

    def read(self, cell: str, line: int) -> float:
        """A cell's score, unless it is refused."""
        least, error = -1 if self._loss == COSINE else 0, self._table.file.error
        if (score := score_in(cell)) is None:
            found = repr(cell[:60]) if cell else "empty"
            raise error(line, f"the score in {self._name!r} is {found}; give a number, or remove the row")
        if not least <= score <= _TOPS[-1]:
            raise error(line, f"the score is {cell}, which is on no usual scale; give scores from 0 to 1")
        is_first = not any(self._counts)
        self._lowest = (score, line) if is_first or score < self._lowest[0] else self._lowest
        self._highest = (score, line) if is_first or score > self._highest[0] else self._highest
        self._counts[bisect_left(_TOPS, score)] += 1
        self._are_whole &= score.is_integer()
        return score

    def settle(self, known_top: int | None, must_vary: bool) -> None:
        """Takes the smallest scale that holds all scores, and no smaller one than the training's `known_top`."""
        (lowest, low_line), (highest, high_line), error = self._lowest, self._highest, self._table.file.error
        self.top = max(_TOPS[bisect_left(_TOPS, highest)], known_top or 1)
        if known_top and self.top > known_top and (known_top == 1 or self.top > _GRADES):
            raise error(high_line, f"the score is {highest:g}, but those trained on end at {known_top}; use one scale")
        if lowest < 0 and self.top > 1:
            raise error(low_line, f"the score is {lowest:g}, but others go up to {highest:g}; correct or remove it")
        if must_vary and lowest == highest:
            raise InputError(
                f"every score in {self._name!r} is {lowest:g}; for texts that all match, give --loss contrastive"
            )
        if known_top:
            return
        for top in (1, _GRADES) if not self._are_whole else (_GRADES,):
            if self.top > top and sum(self._counts[_TOPS.index(top) + 1 :]) < _STRAY_SHARE * sum(self._counts):
                raise error(high_line, f"the score is {highest:g}, but nearly all are at most {top}; correct it")
        if self.top == 2 and self._are_whole and words_of(self._name)[-1:] in (["label"], ["labels"]):
            raise InputError(
                f"0, 1 and 2 in {self._name!r} may be classes, such as entailment, neutral and contradiction; "
                "if they are grades, write them as 0, 0.5 and 1, or name the column 'score'"
            )

    def notes(self) -> Iterator[str]:
        divided = f", and are divided by {self.top}" * (self.top > 1)
        yield f"the scores go from {self._lowest[0]:g} to {self._highest[0]:g}{divided}"
