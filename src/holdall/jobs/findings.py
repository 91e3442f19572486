"""What a fine-tuning remembers for its report, in a memory that grows with neither its steps nor its data."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from holdall.data.examples import Examples
from holdall.system.ranks import Ranks
from holdall.train.judges import Arrays, Judge
from holdall.train.metrics import joined

MOST_POINTS, MOST_MISTAKES = 400, 25
MOST_CHARACTERS = 400
POINT_BYTES, EVALUATION_RECORD_BYTES = 60, 1000  # The first is for a point of the loss, as JSON.
FINDINGS_BYTES = 256 << 10  # Two curves and two lists of mistakes, with what a checkpoint holds of them as JSON.


class Curve:
    """Numbers over time. When there are too many points, neighbours are replaced by their mean.

    Args:
        sums: For each point, how many were added to it, and then their sum for each number.
    """

    def __init__(self, sums: Sequence[list[float]] = ()) -> None:
        self.sums = list(sums)

    def add(self, *numbers: float) -> None:
        sums, point = self.sums, [1, *numbers]
        if sums and sums[-1][0] < sums[0][0]:
            sums[-1] = _sum(sums[-1], point)
            return
        if len(sums) == MOST_POINTS:
            sums[:] = map(_sum, sums[::2], sums[1::2])
        sums.append(point)

    @property
    def points(self) -> list[list[float]]:
        return [[total / count for total in totals] for count, *totals in self.sums]


def _sum(first: list[float], second: list[float]) -> list[float]:
    return [a + b for a, b in zip(first, second, strict=True)]


class Mistake(NamedTuple):
    """An example that a model got wrong, or where nothing is simply wrong, one with a high loss."""

    row: int
    loss: float
    cells: dict[str, str]


class Mistakes:
    """The examples of one evaluation that have the highest loss, leaving out those that were predicted rightly."""

    def __init__(self, examples: Examples) -> None:
        self._examples, self._worst, self._wrong, self._decided = examples, list[Mistake](), 0, 0
        self.rows: Sequence[int] = ()  # Those of the batch that is being evaluated.

    def add(self, judge: Judge, results: Arrays, feed: Arrays) -> None:
        verdicts = judge.verdicts(results, feed, [*map(self._examples.origin, self.rows)])
        for row, (loss, fields, is_right, summary) in zip(self.rows, verdicts, strict=False):
            self._decided, self._wrong = self._decided + (is_right is not None), self._wrong + (is_right is False)
            is_worse = len(self._worst) < MOST_MISTAKES or loss >= self._worst[-1].loss
            if is_worse and (loss > 0 if is_right is None else not is_right):
                mistake = Mistake(row, loss, {key: as_text(each) for key, each in (summary or fields).items()})
                self._worst = _worst([*self._worst, mistake])

    def gathered(self, ranks: Ranks) -> dict[str, Any]:
        """The mistakes of all ranks as plain values, with how many examples were `wrong` of the `decided` ones."""
        own = "".join(f"{json.dumps(each)}\n" for each in self._worst).encode()
        lines = joined(np.frombuffer(own, np.uint8), ranks).tobytes().splitlines()
        wrong, decided = map(int, ranks.gathered(self._wrong, self._decided).sum(0))
        return {"worst": _worst([Mistake(*json.loads(line)) for line in lines]), "wrong": wrong, "decided": decided}


def _worst(mistakes: list[Mistake]) -> list[Mistake]:
    return sorted(mistakes, key=lambda each: (-each.loss, each.row))[:MOST_MISTAKES]


def as_text(value: object) -> str:
    """A field of a verdict, or an example's text, as it is shown."""
    text = _spelt(value)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…"


def _spelt(value: object) -> str:
    match value:
        case None:
            return ""
        case float():
            return f"{value:.4g}"
        case list() | tuple():
            return ", ".join(map(_spelt, value[:MOST_CHARACTERS]))
        case dict():
            return " ".join(map(_spelt, value.values()))
    return str(value)
