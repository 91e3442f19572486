"""`holdall eval`: how well a model does on the examples of a file."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Sequence

from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.jobs.evaluate import evaluate

_MOST_SHOWN_CLASSES, _MOST_NAME_CHARACTERS = 12, 16


def main(arguments: Namespace) -> Result:
    measures = evaluate(**keywords(arguments))
    numbers = {name: each for name, each in measures.items() if isinstance(each, int | float)}
    lines = [f"{name:<15}{each:{',' if isinstance(each, int) else '.4f'}}" for name, each in numbers.items()]
    if 0 < len(matrix := measures.get("confusion", ())) <= _MOST_SHOWN_CLASSES:
        lines += ["", *_confusion_lines(matrix, measures.get("classes", range(len(matrix))))]
    overflowed = {name: None for name, each in numbers.items() if not math.isfinite(each)}
    return Result(measures | overflowed | measures.figures, lines)


def _confusion_lines(matrix: Sequence[Sequence[int]], classes: Sequence[object]) -> list[str]:
    names = [str(name)[:_MOST_NAME_CHARACTERS] for name in classes]
    rows = [["true \\ predicted", *names], *([name, *map(str, row)] for name, row in zip(names, matrix, strict=True))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]
