"""`holdall train`: fine-tunes a model on the examples of a file, and saves it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from holdall.base.units import format_size
from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.formats.gguf import names_gguf
from holdall.formats.locations import MODEL_SUFFIXES, model_stem
from holdall.jobs.finetune import finetune
from holdall.jobs.train_files import DefaultOutput
from holdall.jobs.train_summary import outcome
from holdall.report.measures import class_lines
from holdall.report.terminal import say
from holdall.report.text import figure_lines
from holdall.system.ranks import joining_note, may_have_peers, world


def main(arguments: Namespace) -> Result:
    if may_have_peers():
        _silence_other_ranks()
    suffix = next(filter(arguments.model.lower().endswith, MODEL_SUFFIXES), arguments.pool and ".onnx")
    if arguments.quantize or (names_gguf(arguments.model) and not (arguments.classes or arguments.pool)):
        suffix = ".gguf"
    is_named, stem = arguments.output is not None, f"{model_stem(arguments.model)}-tuned"
    output = arguments.output if is_named else stem + suffix if suffix else DefaultOutput(stem)
    settings = keywords(arguments)
    settings.update(output=output, overwrite=is_named)
    figures = finetune(**settings).figures
    peak = f"the process took {format_size(figures['measured_process_bytes'])}"
    saved = " and ".join(filter(None, [os.fspath(output), arguments.report]))
    shown = {key: each for key, each in figures.items() if each != [] and (arguments.verbose or key == "profile")}
    lines = ["; ".join([f"saved {saved}", *outcome(figures), peak]), *figure_lines(shown)]
    lines += class_lines(figures.get("held_out", {})) if arguments.verbose else ()
    return Result(figures, lines, is_summary=True)


def _silence_other_ranks() -> None:
    """Joins the launcher's other ranks. Only the first then speaks, also for the others' errors."""
    if note := joining_note():
        say(note)
    if world().rank:
        import traceback

        sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=sys.__stderr__)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
