"""`holdall generate`: a language model continues a text, which is printed as it comes, or answers a file of them."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from holdall.base.errors import InputError
from holdall.base.units import format_size
from holdall.cli.arguments import keywords
from holdall.cli.model_text import print_piece, print_row
from holdall.cli.result import Result
from holdall.generate.sampling import Sampling
from holdall.jobs.text_generator import TextGenerator
from holdall.report.terminal import counted, discard_output, format_seconds, say

_FOR_THE_TEXT = ("chat", "system", "max_new_tokens", *vars(Sampling()))
_FOR_A_FILE = {"batch_size": None, "text_column": None, "encoding": None, "header": True, "skip_bad_rows": False}


def main(arguments: Namespace) -> Result:
    settings = keywords(arguments)
    prompt, path = settings.pop("prompt"), settings.pop("input")
    asked, reading = ({name: settings.pop(name) for name in names} for names in (_FOR_THE_TEXT, _FOR_A_FILE))
    if path is None and (given := [name for name, usual in _FOR_A_FILE.items() if reading[name] != usual]):
        flag = "no-header" if given[0] == "header" else given[0].replace("_", "-")
        raise InputError(f"--{flag} applies to --input, and not to --prompt; leave it out")
    with TextGenerator(**settings) as generator:
        if path is not None:
            return _answer_file(generator, path, asked | reading, arguments.json)
        generation = generator.generate(prompt, **asked) if arguments.json else generator.stream(prompt, **asked)
        if not arguments.json:
            _print(generation)
            for warning in generation.warnings:
                say(warning)
    figures = generation.figures
    seconds, peak = figures["step_seconds"], format_size(figures["measured_process_bytes"])
    rate = f", then {(len(seconds) - 1) / sum(seconds[1:]):.3g} a second" if len(seconds) > 1 else ""
    say(
        f"{counted(len(seconds), 'token')}: the first after {format_seconds(seconds[0])}{rate}; the process took {peak}"
    )
    return Result(figures, [])


def _answer_file(generator: TextGenerator, path: str, settings: dict[str, Any], is_json: bool) -> Result:
    answers, rows, count, tokens = generator.generate_many(path, keeps_all=is_json, **settings), [], 0, 0
    started = time.perf_counter()
    for each in answers:
        count, tokens = count + 1, tokens + len(each.tokens)
        if is_json:
            rows.append({key: getattr(each, key) for key in ("text", "reason", "tokens", "prompt_tokens")})
        else:
            print_row({"text": each.text, "reason": each.reason})
    figures = {key: value for key, value in each.figures.items() if not hasattr(each, key) and key != "step_seconds"}
    seconds, peak = time.perf_counter() - started, format_size(figures["measured_process_bytes"])
    say(
        f"{counted(count, 'answer')} with {counted(tokens, 'token')} in {format_seconds(seconds)}, "
        f"{tokens / seconds:,.1f} a second; the process took {peak}"
    )
    return Result({"answers": rows, "seconds": seconds, **figures}, [])


def _print(pieces: Iterable[str]) -> None:
    """Prints the pieces as they come, for as long as anything reads them."""
    try:
        try:
            for piece in pieces:
                print_piece(piece, escapes=sys.stdout.isatty())
        finally:
            print(flush=True)
    except BrokenPipeError:
        discard_output()
