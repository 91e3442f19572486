"""`predict`: a model's results for texts, pictures or arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from holdall.api.model import Model, compile_session
from holdall.base.errors import InputError
from holdall.base.uses import Use
from holdall.data.examples import BatchType, Examples, Origin
from holdall.data.predictions import Describer
from holdall.data.suffixes import ARRAYS
from holdall.description import describe
from holdall.description.embedding import EMBEDDINGS, Embedder
from holdall.description.padding import with_pad_token
from holdall.description.signature import output_shapes
from holdall.io.arrays import save_arrays
from holdall.ir.types import FLOAT32, Array
from holdall.jobs.data import (
    Data,
    Dataset,
    as_fed,
    batches_of,
    open_model,
    paths_among,
    refuse_for_one_batch,
    scratch_folder,
    types_of,
)
from holdall.jobs.files import model_files, require_output, require_single_array
from holdall.jobs.memory import batch_inputs, fit_budget, nbytes, shapes_of
from holdall.jobs.prediction_files import (
    Row,
    RowSink,
    Sink,
    Take,
    array_file,
    is_table,
    joined,
    other_columns,
    table_file,
)
from holdall.jobs.profiling import Profile
from holdall.jobs.sessions import Stopwatch, reserve_disk
from holdall.jobs.settings import (
    ModelName,
    Path,
    Reading,
    Resources,
    checked_path,
    checked_threshold,
    job,
    require_choice,
)
from holdall.optim.base import checked_count
from holdall.report.terminal import ProgressBar, say
from holdall.train.head import POOLS

if TYPE_CHECKING:
    from holdall.data.tables.other_columns import OtherColumns

_LAP_BYTES = 120  # For the time of each run, as a float and then as JSON.
_ROW_BYTES, _CELL_BYTES = 1000, 100  # For a row that is kept: as Python objects, then as JSON, and then encoded.


class Predictions(Sequence[Row]):
    """The result of `predict`: a dictionary for each example, unless those went to `output` or `on_row`.

    Attributes:
        example_count: How many texts or pictures there were. None for arrays.
        outputs: For arrays, the model's outputs by name, or the embeddings.
        failure: If the output was not finite for some examples, a message that names them. Their rows have an `error`.
        figures: The memory and the times, as `holdall run --json` prints them.
    """

    def __init__(self, rows: Callable[[], list[Row]], figures: dict[str, Any], failure: str | None) -> None:
        self._make_rows, self.figures, self.failure = rows, figures, failure
        self.example_count: int | None = None
        self.outputs: dict[str, Array] = {}

    @cached_property
    def _rows(self) -> list[Row]:
        return self._make_rows()

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._rows == list(other)

    def __repr__(self) -> str:
        return f"<Predictions with the outputs {', '.join(self.outputs)}>" if self.outputs else repr(self._rows)


@job
def predict(
    model: ModelName,
    input: Data,
    *,
    adapter: Path | None = None,
    output: Path | None = None,
    pool: str | None = None,
    normalize: bool = False,
    prompt_name: str | None = None,
    threshold: float | None = None,
    batch_size: int | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    header: bool = True,
    skip_bad_rows: bool = False,
    tokenizer: Path | None = None,
    max_length: int | None = None,
    repeat: int = 1,
    profile: Path | None = None,
    on_row: Callable[[Row, str], object] | None = None,
    budget: int | str | None = None,
    process_budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
    spill_dir: Path | None = None,
    progress: bool = True,
) -> Predictions:
    """Runs a model on texts, pictures or arrays, as `holdall run` does, and gives a row for each example.

    A row has `label` and `score`, or `value`, or `embedding`, or a tagger's `entities`, `tokens`, `labels` and
    `scores`. A multi-label model adds `labels` and `scores`, and a reranker a `score` to its `value`. A row also has
    the `line`, `row` or `file` that it came from, and a table's columns other than the text. Keywords that are not
    listed are those of `finetune`.

    Args:
        input: Data as `finetune` takes it, or a list of texts or of pairs of texts.
        output: A table or an array file, which gets the results in place of memory.
        pool: Gives embeddings: the "mean" of the tokens' vectors, or "cls" for the first.
        normalize: Gives embeddings of length 1.
        threshold: The probability over which a multi-label model gives a label, which is 0.5 by default.
        prompt_name: Puts the prompt that the model declares under this name, such as "query", before each text.
        repeat: Runs and times each batch so many times.
        on_row: Gets each row of texts or pictures as it comes, in place of memory, with its text or file name
            and without other columns.
    """
    given = locals()
    reading, resources = Reading.among(given), Resources.among(given)
    require_choice("pool", pool, POOLS)
    if output is not None and on_row:
        raise InputError("output and on_row would both take the rows; give one of them")
    opened = open_model(model, reading.tokenizer, resources, adapter)
    dataset = Dataset(input, opened, reading, resources)
    fed, inputs = (
        as_fed(opened, dataset.arrays if dataset.is_arrays else ()),
        [*paths_among(input), *model_files(opened)],
    )
    path, times = checked_path("output", output), checked_count("repeat", repeat)
    least, trace = checked_threshold(threshold, fed), Profile(profile, model, inputs)
    run = _Run(fed, dataset, reading, resources, inputs, path, pool, normalize, least, times, trace)
    return run.on_arrays() if dataset.is_arrays else run.on_examples(on_row, progress and not on_row)


@dataclass
class _Run:
    """One call of `predict`. `inputs` are the files that `output` must not replace."""

    model: Model
    dataset: Dataset
    reading: Reading
    resources: Resources
    inputs: Sequence[str]
    output: str | None
    pool: str | None
    normalize: bool
    threshold: float
    repeat: int
    profile: Profile

    def on_arrays(self) -> Predictions:
        """Runs all the arrays as one batch."""
        model, output = self.model, self.output
        refuse_for_one_batch(self.reading, model)
        arrays = self.dataset.feed(model)
        embed = Embedder(model, self.pool, self.normalize) if self.pool or self.normalize else None
        describer = Describer(model, embed is not None, self.threshold) if is_table(output) else None
        require_single_array(output, 1 if embed else len(model.outputs))
        types = types_of(arrays)
        with closing(compile_session(embed.model if embed else model, self.resources.options)) as session:
            fit = fit_budget(self.resources, session, [types], self.profile.nbytes)
            self.profile.watch(session)
            reserve_disk(fit, "run")
            if output is not None:
                shapes = output_shapes(model, fit.shapes[0])
                output_bytes = sum(nbytes(each._replace(shape=shapes[name])) for name, each in model.outputs.items())
                require_output(output, output_bytes, self.inputs)
            feed, stopwatch = {name: source.read() for name, source in arrays.items()}, Stopwatch(session)
            outputs = stopwatch.run(feed, self.repeat)
        failure = None
        if output is not None and describer:
            with table_file(output, describer) as table:
                _add_whole(table, outputs)
            failure = table.failure
        elif output is not None:
            save_arrays(output, outputs)

        def rows() -> list[Row]:
            kept: list[Row] = []
            if output is None:
                _add_whole(
                    RowSink(Describer(model, embed is not None, self.threshold), lambda *x: kept.append(joined(*x))),
                    outputs,
                )
            return kept

        result = Predictions(rows, self.profile.finish() | fit.figures_after_run(stopwatch.seconds), failure)
        result.outputs = outputs
        return result

    def on_examples(self, on_row: Callable[[Row, str], object] | None, shows_bar: bool) -> Predictions:
        """Runs texts or pictures, a batch at a time."""
        model, output, embeds = self.model, self.output, self._embeds()
        if output is not None:
            require_output(output, 0, self.inputs)
            if not is_table(output) and not output.lower().endswith(ARRAYS):
                raise InputError(f"--output {output!r} should end in .csv, .tsv, .jsonl, {', '.join(ARRAYS)}")
        describer = Describer(model, embeds, self.threshold) if output is None or is_table(output) else None
        examples = self.dataset.examples(model, cuts_texts=embeds or describer is None)
        embed = Embedder(with_pad_token(model, examples.pad_token), self.pool, self.normalize) if embeds else None
        if embed:
            say(f"each example gets an embedding: {embed}")
        batches = batches_of(examples, model, self.reading.batch_size)
        types = batches.types(batches.per_epoch)
        largest = shapes_of(types[0])
        width = embed.width(largest) if embed else None
        if describer is None:
            numbers = {EMBEDDINGS: width} if width else _stacked_numbers(model, examples, types)
            require_single_array(output, len(numbers))
            require_output(str(output), examples.count * sum(numbers.values()) * FLOAT32.itemsize, self.inputs)
        other_bytes = batches.reading_bytes + self.profile.nbytes
        other_bytes += batches.per_epoch * self.repeat * _LAP_BYTES
        keeps_rows = describer and output is None and not on_row
        row_bytes = _ROW_BYTES + _CELL_BYTES * describer.cells(largest, width) if describer and keeps_rows else 0
        others = other_columns(examples)
        list_bytes = examples.count * row_bytes + (others.nbytes() if others and keeps_rows else 0)
        uses = [Use(list_bytes, "the list of predictions", "write them to a file with --output")]

        kept: list[Row] = []

        def take(origin: Origin, fields: Row) -> None:
            if on_row:
                on_row(joined(origin, fields), origin.caption)
            else:
                kept.append(joined(origin, fields, others))

        with closing(compile_session(embed.model if embed else model, self.resources.options)) as session:
            fit = fit_budget(
                self.resources, session, types, other_bytes, uses=uses, inputs=batch_inputs(batches), runs=batches
            )
            self.profile.watch(session)
            reserve_disk(fit, "run")
            stopwatch, bar = Stopwatch(session), ProgressBar(examples.count, "example", is_shown=shows_bar)
            with self._sink(describer, take, others) as sink:
                for step in range(batches.per_epoch):
                    rows, feed = batches.rows(step), batches.read(step)
                    results = stopwatch.run(feed, self.repeat)
                    origins = [examples.origin(row) for row in rows]
                    sink.add(origins, {name: array[: len(rows)] for name, array in results.items() if array.ndim})
                    bar.show(rows[-1] + 1)
                    del feed, results  # The budget has room for one batch.
        figures = self.profile.finish() | fit.figures_after_run(stopwatch.seconds)
        result = Predictions(lambda: kept, figures, sink.failure)
        result.example_count = examples.whole_count
        return result

    def _embeds(self) -> bool:
        """Whether the results are embeddings: when asked for, and for a model that gives vectors and no classes."""
        described = describe(self.model)
        if described.is_language_model and not (self.pool or self.normalize):
            raise InputError(
                "the model gives logits over its vocabulary; to continue a text, use `holdall generate` or "
                "ha.TextGenerator, and for embeddings give --pool"
            )
        return bool(self.pool or self.normalize or described.gives_embeddings)

    def _sink(
        self, describer: Describer | None, take: Take, others: OtherColumns | None
    ) -> AbstractContextManager[Sink]:
        if describer is None:
            return array_file(str(self.output), scratch_folder(self.resources))
        if self.output is None:
            return nullcontext(RowSink(describer, take))
        return table_file(self.output, describer, others)


def _add_whole(sink: Sink, outputs: Mapping[str, Array]) -> None:
    sink.add((Origin("row", row, "") for row in itertools.count()), outputs)


def _stacked_numbers(model: Model, examples: Examples, types: Sequence[BatchType]) -> dict[str, int]:
    """How many numbers of each output an example has. Outputs whose rows differ in size are refused."""
    shapes = [output_shapes(model, shapes_of(each)) for each in types]
    for name, declared in model.outputs.items():
        rows = (next(iter(each.values())).shape[0] for each in types)
        varies = examples.is_unpadded and not all(isinstance(size, int) for size in declared.shape[1:])
        if varies or any(each[name] != (n, *shapes[0][name][1:]) for each, n in zip(shapes, rows, strict=True)):
            raise InputError(
                f"{name!r} is {declared}, which has no row of one size for each example; "
                "name a .jsonl file as --output, give --pool, or run the model on arrays"
            )
    return {name: math.prod(shape[1:]) for name, shape in shapes[0].items()}
