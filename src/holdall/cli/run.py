"""`holdall run`: a model's results for the texts, pictures or arrays of a file."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from holdall.base.errors import printable
from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.data.predictions import ERROR
from holdall.data.suffixes import ARRAYS
from holdall.data.tags.predictions import ENTITIES
from holdall.ir.types import Array, show_shape
from holdall.jobs.predict import predict
from holdall.jobs.prediction_files import Row, is_table
from holdall.report.terminal import counted, say
from holdall.report.text import figure_lines

_SHOWN_NUMBERS, _SHOWN_CHARACTERS = 4, 80


def main(arguments: Namespace) -> Result:
    output = arguments.output
    done = predict(**keywords(arguments), on_row=_print_row if output is None and not arguments.json else None)
    figures, lines = done.figures, [_summary(name, array) for name, array in done.outputs.items()]
    if output is not None and done.example_count:
        lines.append(f"saved {output}, with {counted(done.example_count, 'example')}")
    elif output is not None:
        is_named_so = is_table(output) or output.lower().endswith(ARRAYS)
        lines.append(f"saved {output}" + " (as a .npz file)" * (not is_named_so))
    elif done.example_count:
        for line in () if arguments.json else figure_lines(figures):  # Standard output holds the predictions alone.
            say(line)
        return Result(figures | {"predictions": list(done)}, [], failure=done.failure)
    return Result(figures, [*lines, *figure_lines(figures)], failure=done.failure)


def _print_row(row: Row, caption: str) -> None:
    (kind, _), *fields = row.items()
    if kind == "line" and len(caption) > _SHOWN_CHARACTERS:
        caption = f"{caption[: _SHOWN_CHARACTERS - 3]}..."
    if ERROR in row:
        cells = [f"error: {row[ERROR]}", caption]
    elif ENTITIES in row:
        cells = ["; ".join("{text} ({label} {start}-{end})".format_map(each) for each in row[ENTITIES]), caption]
    elif "tokens" in row:
        cells = [" ".join(f"{token}/{label}" for token, label in zip(row["tokens"], row["labels"], strict=True))]
    elif "labels" in row:
        cells = [";".join(map(str, row["labels"])), ";".join(f"{score:.4f}" for score in row["scores"]), caption]
    elif "value" in row:
        cells = [str(row["value"]), caption]
    else:
        cells = [*(_cell(key, each) for key, each in fields), caption]
    print("\t".join(map(printable, cells)), flush=True)


def _cell(key: str, value: object) -> str:
    return _first_numbers(value, len(value)) if isinstance(value, list) else format(value, ".4f" * (key == "score"))


def _first_numbers(numbers: Sequence[float], count: int) -> str:
    return " ".join([f"{number:.6g}" for number in numbers[:_SHOWN_NUMBERS]] + ["..."] * (count > _SHOWN_NUMBERS))


def _summary(name: str, array: Array) -> str:
    numbers = _first_numbers(array.flat[:_SHOWN_NUMBERS].tolist(), array.size)
    return f"{name}: {array.dtype}{show_shape(array.shape)} {numbers}"
