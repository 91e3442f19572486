"""`holdall run` on text or pictures, a batch at a time."""

from __future__ import annotations

import contextlib
import math
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.base.uses import Use
from holdall.cli import Result
from holdall.data.examples import BatchType, Examples
from holdall.data.predictions import EMBEDDINGS, Describer, Embedder
from holdall.description import describe
from holdall.description.padding import with_pad_token
from holdall.description.signature import output_shapes
from holdall.ir.types import FLOAT32
from holdall.jobs.data import batches_of, open_raw, scratch_folder
from holdall.jobs.files import model_files, require_output, require_single_array
from holdall.jobs.memory import batch_inputs, fit_budget, peak_resident_bytes, shapes_of
from holdall.jobs.prediction_files import Listed, Printed, Sink, array_file, is_table, table_file
from holdall.jobs.profiling import Profile
from holdall.jobs.sessions import Stopwatch, open_session, reserve_disk
from holdall.report.terminal import Tally, counted, say
from holdall.report.text import figure_lines
from holdall.runtime.feeds import Shapes
from holdall.runtime.session import PLANNING_BYTES

_LAP_BYTES, _JSON_LAP_BYTES = 48, 120  # For the time of each run.
_ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors")


def run_examples(model: Model, arguments: Namespace) -> Result:
    output, inputs = arguments.output, [arguments.input, *model_files(model)]
    if output is not None:
        require_output(output, 0, inputs)
        if not is_table(output) and not output.lower().endswith(_ARRAY_SUFFIXES):
            raise InputError(f"--output {output!r} should end in .csv, .tsv, .jsonl, {', '.join(_ARRAY_SUFFIXES)}")
    embeds, profile = _embeds(model, arguments), Profile(arguments, inputs)
    describer = Describer(model, embeds) if output is None or is_table(output) else None
    examples = open_raw(arguments.input, model, arguments, is_training=False)
    embed = Embedder(with_pad_token(model, examples.pad_token), arguments.pool, arguments.normalize) if embeds else None
    if embed:
        say(f"each example gets an embedding: {embed}")
    batches = batches_of(examples, model, arguments.batch_size, None)
    types = batches.types(batches.per_epoch)
    numbers = (
        {EMBEDDINGS: embed.width(shapes_of(types[0]))}
        if embed
        else _numbers_for_each(model, examples, types, describer is None)
    )
    if describer is None:
        require_single_array(output, len(numbers))
        require_output(output, examples.count * sum(numbers.values()) * FLOAT32.itemsize, inputs)
    listed = Listed(describer) if describer and output is None and arguments.json else None

    other_bytes = batches.reading_bytes + profile.nbytes + PLANNING_BYTES * examples.is_unpadded
    other_bytes += batches.per_epoch * arguments.repeat * (_JSON_LAP_BYTES if arguments.json else _LAP_BYTES)
    other_bytes += embed.nbytes(shapes_of(types[0])) if embed else 0
    cells = describer.cells(shapes_of(types[0]), numbers.get(EMBEDDINGS)) if describer else 0
    listed_bytes = examples.count * Listed.bytes_for_each(cells) if listed else 0
    uses = [Use(listed_bytes, "the predictions that --json lists", "write them to a file with --output")]
    with contextlib.closing(open_session(model, arguments)) as session:
        fit = fit_budget(arguments.budget, session, types, other_bytes, uses=uses, inputs=batch_inputs(batches))
        session.counts_plans = examples.is_unpadded  # Each further length is planned when it is met.
        profile.watch(session)
        reserve_disk(fit, "run")
        stopwatch, tally = Stopwatch(session), Tally(examples.count, "example")

        def run_batch(step: int, sink: Sink) -> None:
            rows, feed = batches.rows(step), batches.read(step)
            outputs = stopwatch.run(feed, arguments.repeat)
            results = embed(outputs, feed) if embed else outputs
            kept = {name: array[: len(rows)] for name, array in results.items() if array.ndim}
            sink.add([examples.origin(row) for row in rows], kept)
            if not isinstance(sink, Printed):
                tally.show(rows[-1] + 1)

        with nullcontext(listed) if listed else _sink(describer, arguments) as sink:
            for step in range(batches.per_epoch):
                run_batch(step, sink)
    figures = {**fit.figures_after_run(), **profile.finish(), "step_seconds": stopwatch.seconds}
    figures |= {"predictions": listed.rows} if listed else {}
    figures["measured_process_bytes"] = peak_resident_bytes()
    if output is not None:
        lines = [f"saved {output}, with {counted(examples.count, 'example')}", *figure_lines(figures)]
        return Result(figures, lines, failure=sink.failure)
    for line in () if listed else figure_lines(figures):  # Standard output holds the predictions alone.
        say(line)
    return Result(figures, [], failure=sink.failure)


def _embeds(model: Model, arguments: Namespace) -> bool:
    """Whether the results are embeddings: when asked for, and for a model that gives vectors and no scores."""
    if arguments.pool or arguments.normalize:
        return True
    described = describe(model)
    if described.is_language_model:
        raise InputError(
            "the model scores its vocabulary; to continue a text, use `holdall generate`, or for embeddings --pool"
        )
    return described.gives_embeddings


def _numbers_for_each(model: Model, examples: Examples, types: Sequence[BatchType], is_stacked: bool) -> dict[str, int]:
    """How many numbers of each output an example has."""
    shapes: list[Shapes] = [output_shapes(model, shapes_of(each)) for each in types]
    for name, declared in model.outputs.items() if is_stacked else ():
        rows = (next(iter(each.values())).shape[0] for each in types)
        varies = examples.is_unpadded and not all(isinstance(size, int) for size in declared.shape[1:])
        if varies or any(each[name] != (n, *shapes[0][name][1:]) for each, n in zip(shapes, rows, strict=True)):
            raise InputError(
                f"{name!r} is {declared}, which has no row of one size for each example; "
                "name a .jsonl file as --output, give --pool, or run the model on arrays"
            )
    return {name: math.prod(shape[1:]) for name, shape in shapes[0].items()}


def _sink(describer: Describer | None, arguments: Namespace) -> AbstractContextManager[Sink]:
    if describer is None:
        return array_file(arguments.output, scratch_folder(arguments))
    return nullcontext(Printed(describer)) if arguments.output is None else table_file(arguments.output, describer)
