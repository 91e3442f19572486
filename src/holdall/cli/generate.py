"""`holdall generate`: a language model continues a text, which is printed as it comes."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable

from holdall.base.errors import printable
from holdall.base.units import format_size
from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.generate.sampling import Sampling
from holdall.jobs.text_generator import TextGenerator
from holdall.report.terminal import counted, discard_output, format_seconds, say

_FOR_THE_TEXT = ("prompt", "chat", "system", "max_new_tokens", *vars(Sampling()))


def main(arguments: Namespace) -> Result:
    settings = keywords(arguments)
    asked = {name: settings.pop(name) for name in _FOR_THE_TEXT}
    with TextGenerator(**settings) as generator:
        generation = generator.generate(**asked) if arguments.json else generator.stream(**asked)
        if not arguments.json:
            _print(generation)
    figures = generation.figures
    seconds, peak = figures["step_seconds"], format_size(figures["measured_process_bytes"])
    rate = f", then {(len(seconds) - 1) / sum(seconds[1:]):.3g} a second" if len(seconds) > 1 else ""
    say(
        f"{counted(len(seconds), 'token')}: the first after {format_seconds(seconds[0])}{rate}; the process took {peak}"
    )
    return Result(figures, [])


def _print(pieces: Iterable[str]) -> None:
    """Prints the pieces as they come, for as long as anything reads them."""
    encoding = sys.stdout.encoding
    try:
        try:
            for piece in pieces:
                shown = "".join(map(_harmless, piece)) if sys.stdout.isatty() else piece
                print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
        finally:
            print(flush=True)
    except BrokenPipeError:
        discard_output()


def _harmless(character: str) -> str:
    """Escapes a control code, since a model's words must not drive the terminal."""
    is_code = (character < " " and character not in "\n\t") or "\x7f" <= character < "\xa0"
    return printable(character) if is_code else character
