"""`holdall run`: a model's outputs for the arrays of a file, or for text or pictures."""

from __future__ import annotations

import contextlib
import itertools
from argparse import Namespace

from holdall.cli import Result
from holdall.data.examples import Origin
from holdall.data.predictions import Describer, Embedder
from holdall.description.signature import output_shapes
from holdall.io.arrays import save_arrays
from holdall.ir.types import Array, show_shape
from holdall.jobs.data import as_fed, is_raw, open_feed, open_model, refuse_text_flags, types_of
from holdall.jobs.files import model_files, require_output, require_single_array
from holdall.jobs.memory import fit_budget, nbytes, peak_resident_bytes, shapes_of
from holdall.jobs.prediction_files import SHOWN_NUMBERS, first_numbers, is_table, table_file
from holdall.jobs.profiling import Profile
from holdall.jobs.sessions import Stopwatch, open_session, reserve_disk
from holdall.report.text import figure_lines


def main(arguments: Namespace) -> Result:
    model, output = as_fed(open_model(arguments), arguments.input), arguments.output
    if is_raw(arguments.input):
        from holdall.cli.run_examples import run_examples

        return run_examples(model, arguments)
    refuse_text_flags(arguments, model)
    arrays = open_feed(arguments.input, model)
    embed = Embedder(model, arguments.pool, arguments.normalize) if arguments.pool or arguments.normalize else None
    describe = Describer(model, embed is not None) if is_table(output) else None
    require_single_array(output, 1 if embed else len(model.outputs))
    profile, types = Profile(arguments, [arguments.input, *model_files(model)]), types_of(arrays)
    with contextlib.closing(open_session(model, arguments)) as session:
        fit = fit_budget(
            arguments.budget, session, [types], profile.nbytes + (embed.nbytes(shapes_of(types)) if embed else 0)
        )
        profile.watch(session)
        reserve_disk(fit, "run")
        if output is not None:
            shapes = output_shapes(model, fit.shapes[0])
            output_bytes = sum(nbytes(each._replace(shape=shapes[name])) for name, each in model.outputs.items())
            require_output(output, output_bytes, [arguments.input, *model_files(model)])
        feed, stopwatch = {name: source.read() for name, source in arrays.items()}, Stopwatch(session)
        outputs = stopwatch.run(feed, arguments.repeat)
    outputs = embed(outputs, feed) if embed else outputs
    lines = [_summary(name, array) for name, array in outputs.items()]
    failure = None
    if output is not None:
        if describe is None:
            save_arrays(output, outputs)
        else:
            with table_file(output, describe) as table:
                table.add((Origin("row", row, "") for row in itertools.count()), outputs)
            failure = table.failure
        is_named_so = describe or output.lower().endswith((".npz", ".npy", ".safetensors"))
        lines.append(f"saved {output}" + " (as a .npz file)" * (not is_named_so))
    figures = {**fit.figures_after_run(), **profile.finish(), "step_seconds": stopwatch.seconds}
    figures["measured_process_bytes"] = peak_resident_bytes()
    return Result(figures, [*lines, *figure_lines(figures)], failure=failure)


def _summary(name: str, array: Array) -> str:
    numbers = first_numbers(array.flat[:SHOWN_NUMBERS].tolist(), array.size)
    return f"{name}: {array.dtype}{show_shape(array.shape)} {numbers}"
