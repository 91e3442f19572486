"""`evaluate`: how well a model does on labelled examples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from holdall.api.model import Model, unmerged
from holdall.base.errors import DivergedError, InputError
from holdall.base.uses import Use
from holdall.data.batches import Batches
from holdall.data.blame import bad_number, batch_name
from holdall.description import describe
from holdall.description.decoder import without_cache
from holdall.description.signature import LABELS
from holdall.ir.types import INT64, TensorType
from holdall.jobs.data import Data, Dataset, batches_of, masked_for, open_model
from holdall.jobs.memory import batch_inputs, fit_budget, shapes_of
from holdall.jobs.ranges import require_in_range
from holdall.jobs.sessions import Stopwatch, reserve_disk
from holdall.jobs.settings import ModelName, Path, Reading, Resources, job, require_choice
from holdall.report.terminal import ProgressBar
from holdall.train.evaluation import PREDICTED, predicting_session
from holdall.train.losses import NAMED_LOSSES
from holdall.train.metrics import ClassCounts, RankCorrelation, perplexity
from holdall.train.objectives import NamedObjective
from holdall.train.step import LOSS


class Evaluation(dict[str, Any]):
    """The measures that `evaluate` gives, by name. Its `figures` tell of memory and time."""

    figures: dict[str, Any]


@job
def evaluate(
    model: ModelName,
    data: Data,
    *,
    adapter: Path | None = None,
    loss: str | None = None,
    train_on: str | None = None,
    batch_size: int | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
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
    `confusion` with a row for each true class, and their names as `classes`. One number an example adds `spearman`.
    The keywords are those of `finetune`.
    """
    given = locals()
    reading, resources = Reading.among(given), Resources.among(given)
    require_choice("loss", loss, NAMED_LOSSES)
    served = without_cache(opened := open_model(model, reading.tokenizer, resources, adapter))
    examples = Dataset(data, served, reading, resources).labelled(served, loss, keeps_head=True)
    if examples.loss == "dpo":
        raise InputError(
            "dpo measures a model against the one that its training began from; give these to train --eval"
        )
    if examples.loss == "causal_lm":
        describe(opened).require_causal(resources.options, "causal_lm", "evaluate it on labels")
    served = masked_for(served, examples)
    batches = batches_of(examples, served, reading.batch_size)
    objective = NamedObjective(served, str(examples.loss))
    require_in_range(served, batches, batches.per_epoch)
    feeds = [_completed(objective, each) for each in batches.types(batches.per_epoch)]
    measure = _measure(served, batches, feeds[0][LABELS])
    uses = [Use(batches.reading_bytes, "reading the examples"), Use(measure.nbytes if measure else 0, "the measures")]

    with closing(predicting_session(unmerged(served), objective, resources.options, measure is not None)) as session:
        fit = fit_budget(resources, session, feeds, uses=uses, inputs=batch_inputs(batches), runs=batches)
        reserve_disk(fit, "batch")
        stopwatch, bar = Stopwatch(session), ProgressBar(examples.count, "example", is_shown=progress)
        total, count = 0.0, 0
        for step in range(batches.per_epoch):
            feed = objective.completed(batches.read(step))
            results, terms = stopwatch.run(feed, 1), objective.terms(feed)
            if not math.isfinite(results[LOSS]):
                found = bad_number(batches, step) or "the model's weights may be damaged"
                raise DivergedError(f"the loss is {results[LOSS]} on {batch_name(batches, step)}; {found}")
            total, count = total + float(results[LOSS]) * terms, count + terms
            if measure:
                measure.add(results[PREDICTED], feed[LABELS])
            bar.show(min((step + 1) * batches.size, batches.used))
            del feed, results  # The budget has room for one batch.
    if not count:
        raise InputError("there is nothing to evaluate on: no example has a label that counts")
    result = Evaluation(loss=total / count, scored_labels=count, **(measure.figures() if measure else {}))
    if examples.loss == "causal_lm":
        result["perplexity"] = perplexity(result["loss"])
    if "confusion" in result and (names := describe(served).class_names):
        result["classes"] = list(names)
    result.figures = fit.figures_after_run(stopwatch.seconds)
    return result


def _completed(objective: NamedObjective, batch: dict[str, TensorType]) -> dict[str, TensorType]:
    """The types of a batch once it has the labels that the loss expects."""
    shapes = objective.completed_shapes(shapes_of(batch))
    return {name: TensorType(batch[name].dtype if name in batch else INT64, shape) for name, shape in shapes.items()}


def _measure(model: Model, batches: Batches, labels: TensorType) -> ClassCounts | RankCorrelation | None:
    loss, classes = batches.examples.loss, describe(model).class_count
    if loss == "cross_entropy" and classes:
        return ClassCounts(classes)
    return RankCorrelation(batches.used) if loss == "mse" and set(labels.shape[1:]) <= {1} else None
