"""`evaluate`: how well a model does on labelled examples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from holdall.api.model import unmerged
from holdall.base.errors import DivergedError, InputError
from holdall.base.uses import Use
from holdall.data.blame import bad_number, batch_name
from holdall.data.examples import Examples, Origin
from holdall.description import describe
from holdall.description.decoder import without_cache
from holdall.description.encoders import as_embedder
from holdall.description.padding import with_pad_token
from holdall.description.signature import PAIRED
from holdall.ir.types import INT64, TensorType
from holdall.jobs.data import Data, Dataset, batches_of, loss_of, masked_for, open_model, paths_among
from holdall.jobs.files import model_files, require_output
from holdall.jobs.memory import batch_inputs, fit_budget, shapes_of
from holdall.jobs.prediction_files import is_table, table_writer
from holdall.jobs.ranges import require_in_range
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
from holdall.report.terminal import ProgressBar
from holdall.system.ranks import Ranks
from holdall.train.evaluation import Tally, judging_session
from holdall.train.judges import Judge, Verdict
from holdall.train.losses import EVALUATED_LOSSES
from holdall.train.objectives import Objective
from holdall.train.step import LOSS
from holdall.train.training import objective_for


class Evaluation(dict[str, Any]):
    """The measures that `evaluate` gives, by name. Its `figures` tell of memory and time."""

    figures: dict[str, Any]


@job
def evaluate(
    model: ModelName,
    data: Data,
    *,
    adapter: Path | None = None,
    output: Path | None = None,
    loss: str | None = None,
    train_on: str | None = None,
    batch_size: int | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    threshold: float | None = None,
    encoding: str | None = None,
    header: bool = True,
    skip_bad_rows: bool = False,
    tokenizer: Path | None = None,
    max_length: int | None = None,
    budget: int | str | None = None,
    process_budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
    spill_dir: Path | None = None,
    progress: bool = True,
) -> Evaluation:
    """Measures a model on data of the kinds that `finetune` takes, as `holdall eval` does.

    The result has `loss` and `scored_labels`. A language model adds `perplexity`. Classes add `accuracy`, `macro_f1`,
    `by_class` with each one's precision, recall and F1, `confusion` with a row for each true class, and their names
    as `classes`. One number an example adds `spearman`. Sets of labels add `precision`, `recall` and `micro_f1`, and
    entities those two and `f1`. Pairs that match add `accuracy_at_1`, `recall_at_10`, `mrr_at_10` and `ndcg_at_10`.
    Keywords that are not listed are those of `finetune` and `predict`.

    Args:
        output: A table, which gets each example's prediction beside its label, and its loss.
        classes: The names that the data's numbers stand for, if those are not the model's own.
    """
    given = locals()
    reading, resources = Reading.among(given), Resources.among(given)
    require_choice("loss", loss, EVALUATED_LOSSES)
    served = without_cache(opened := open_model(model, reading.tokenizer, resources, adapter))
    least = checked_threshold(threshold, served)
    if (path := checked_path("output", output)) is not None:
        if not is_table(path):
            raise InputError(f"--output {path!r} should end in .csv, .tsv or .jsonl")
        require_output(path, 0, [*paths_among(data), *model_files(opened)])
    as_listed = {"keeps_order": True, "keeps_captions": True} if path else {}
    dataset = Dataset(data, served, reading, resources)
    if classes is not None and (dataset.is_arrays or not isinstance(classes, list | tuple)):
        raise InputError("for an evaluation, --classes lists the names of a table's numbers, as in O,B-PER,I-PER")
    examples = dataset.labelled(served, loss, keeps_head=True, **as_listed)
    if examples.loss == "dpo":
        raise InputError(
            "dpo measures a model against the one that its training began from; give these to train --eval"
        )
    if examples.loss == "causal_lm":
        describe(opened).require_causal(resources.options, "causal_lm", "evaluate it on labels")
    if examples.loss in PAIRED:
        served = as_embedder(with_pad_token(served, examples.pad_token))
    served = masked_for(served, examples)
    batches = batches_of(examples, served, reading.batch_size)
    objective = objective_for(served, loss_of(examples)._replace(threshold=least))
    require_in_range(served, batches, batches.per_epoch)
    feeds = [_completed(objective, each) for each in batches.types(batches.per_epoch)]
    tally = Tally(objective)
    uses = [Use(batches.reading_bytes, "reading the examples"), Use(tally.judge.nbytes(batches.used), "the measures")]

    with ExitStack() as stack:
        session = stack.enter_context(closing(judging_session(unmerged(served), objective, resources.options)))
        write = stack.enter_context(_verdict_file(path, examples, tally.judge)) if path else None
        fit = fit_budget(resources, session, feeds, uses=uses, inputs=batch_inputs(batches), runs=batches)
        reserve_disk(fit, "batch")
        stopwatch, bar = Stopwatch(session), ProgressBar(examples.count, "example", is_shown=progress)
        for step in range(batches.per_epoch):
            feed = objective.completed(batches.read(step))
            results = stopwatch.run(feed, 1)
            if not math.isfinite(results[LOSS]):
                found = bad_number(batches, step) or "the model's weights may be damaged"
                raise DivergedError(f"the loss is {results[LOSS]} on {batch_name(batches, step)}; {found}")
            tally.add(results, feed)
            if write:
                origins = [*map(examples.origin, batches.rows(step))]
                for origin, verdict in zip(origins, tally.judge.verdicts(results, feed, origins), strict=False):
                    write(origin, verdict)
            bar.show(min((step + 1) * batches.size, batches.used))
            del feed, results  # The budget has room for one batch.
        result = Evaluation(tally.figures(Ranks()))
    result.figures = fit.figures_after_run(stopwatch.seconds)
    return result


@contextmanager
def _verdict_file(path: str, examples: Examples, judge: Judge) -> Iterator[Callable[[Origin, Verdict], None]]:
    """Gives a function that writes an example's row, with its table's columns, or with its text if it is no row."""
    from holdall.data.tables.other_columns import OtherColumns

    table, first = examples.table, examples.origin(0)
    others = OtherColumns(table, examples.label_columns) if table and table.file.unit == first.kind else None
    has_text = not others and first.caption not in ("", first.place)
    with table_writer(path, others) as write:

        def write_verdict(origin: Origin, verdict: Verdict) -> None:
            fields = verdict.fields | {"loss": float(f"{verdict.loss:.7g}")}
            fields |= {"correct": verdict.is_right} if "accuracy" in judge.metrics else {}
            write(origin, fields | ({"text": origin.caption} if has_text else {}))

        yield write_verdict


def _completed(objective: Objective, batch: dict[str, TensorType]) -> dict[str, TensorType]:
    """The types of a batch once it has the labels that the loss expects."""
    shapes = objective.completed_shapes(shapes_of(batch))
    return {name: TensorType(batch[name].dtype if name in batch else INT64, shape) for name, shape in shapes.items()}
