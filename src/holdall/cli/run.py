"""`holdall run`: a model's outputs for the arrays of a file."""

from __future__ import annotations

import contextlib
from argparse import Namespace

from holdall.cli import Result
from holdall.cli.data import open_feed, types_of
from holdall.cli.files import model_files, require_output
from holdall.cli.memory import fit_budget, nbytes, peak_resident_bytes
from holdall.cli.profiling import Profile
from holdall.cli.sessions import Stopwatch, open_session, reserve_disk
from holdall.errors import InputError
from holdall.formats.arrays import save_arrays
from holdall.ir.types import Array, show_shape
from holdall.model import load
from holdall.report.text import figure_lines
from holdall.train.objectives import output_shapes

SHOWN_NUMBERS = 4


def main(arguments: Namespace) -> Result:
    model, output = load(arguments.model), arguments.output
    arrays = open_feed(arguments.input, model)
    if output is not None and output.lower().endswith(".npy") and len(model.outputs) != 1:
        raise InputError(f"{output!r} can hold one array, but the model has {len(model.outputs)}; name a .npz file")
    profile = Profile(arguments, [arguments.input, *model_files(model)])
    with contextlib.closing(open_session(model, arguments)) as session:
        fit = fit_budget(arguments.budget, session, [types_of(arrays)], profile.nbytes)
        profile.watch(session)
        reserve_disk(fit, "run")
        if output is not None:
            shapes = output_shapes(model, fit.shapes[0])
            output_bytes = sum(nbytes(each._replace(shape=shapes[name])) for name, each in model.outputs.items())
            require_output(output, output_bytes, [arguments.input, *model_files(model)])
        feed, stopwatch = {name: source.read() for name, source in arrays.items()}, Stopwatch(session)
        outputs: dict[str, Array] = {}
        for _ in range(arguments.repeat):
            outputs.clear()  # The budget has room for one run's outputs.
            with stopwatch.lap():
                outputs.update(session.run(feed))
    lines = [_summary(name, array) for name, array in outputs.items()]
    if output is not None:
        save_arrays(output, outputs)
        lines.append(f"saved {output}")
    figures = {**fit.figures, **profile.finish(), "step_seconds": stopwatch.seconds}
    figures["measured_process_bytes"] = peak_resident_bytes()
    return Result(figures, [*lines, *figure_lines(figures)])


def _summary(name: str, array: Array) -> str:
    numbers = [f"{number:.6g}" for number in array.flat[:SHOWN_NUMBERS].tolist()]
    return f"{name}: {array.dtype}{show_shape(array.shape)} {' '.join(numbers + ['...'] * (array.size > len(numbers)))}"
