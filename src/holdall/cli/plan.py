"""`holdall plan`: what `run` or `train` would take."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.cli import Result
from holdall.cli.arguments import TASK_FLAGS
from holdall.data.arrays import implied_loss
from holdall.description.decoder import MASK, without_cache
from holdall.description.signature import LABELS
from holdall.ir.sizes import Dim
from holdall.ir.types import INT64, TensorType, show_types
from holdall.jobs.data import (
    as_fed,
    batches_of,
    is_raw,
    open_examples,
    open_feed,
    open_model,
    open_raw,
    refuse_text_flags,
    types_of,
)
from holdall.jobs.files import model_files, require_output
from holdall.jobs.memory import DRIFT_BYTES, Feed, Fit, fit_budget
from holdall.jobs.progress import trained_parameters
from holdall.jobs.sessions import open_session
from holdall.jobs.tasks import open_training, open_training_for
from holdall.report.terminal import say
from holdall.report.text import figure_lines
from holdall.train.trainer import FINE_TUNING_RATE
from holdall.train.training import Training


def main(arguments: Namespace) -> Result:
    given = [name for name in ("loss", "optimizer", *TASK_FLAGS) if getattr(arguments, name) is not None]
    if given and not arguments.train:
        raise InputError(f"--{given[0].replace('_', '-')} describes a training step; add --train")
    if arguments.batch_size and arguments.input is None:
        raise InputError("--batch-size is for the examples of --input; with --shape, the batch is the first size")
    shapes = dict(arguments.shape or ())
    if twice := [name for name, shape in arguments.shape or () if shapes[name] != shape]:
        raise InputError(f"--shape gives {twice[0]!r} two shapes; keep the one that you mean")
    loaded = open_model(arguments)
    model = without_cache(loaded) if arguments.train else as_fed(loaded, arguments.input, shapes)
    if arguments.html is not None:
        require_output(arguments.html, 0, [*model_files(model), *filter(None, [arguments.input])], "--html")
    has_examples = arguments.input and (is_raw(arguments.input) or (arguments.train and arguments.batch_size))
    training, feeds, other_bytes = (_of_examples if has_examples else _of_one_batch)(loaded, model, arguments)
    fit = fit_budget(arguments.budget, training or open_session(model, arguments), feeds, other_bytes)
    heading = (
        [f"a step of {training.objective.name} on {trained_parameters(training):,} parameters"] if training else []
    )
    if fit.session.is_staged:
        say(
            "this model runs in stages: the figures leave out those whose sizes depend on data, and the rest of the "
            "report is of the largest other one; `holdall run` gives the figures of all"
        )
    result = _reported(fit, heading, arguments)
    if arguments.explain:
        from holdall.cli.explain import explained

        return explained(result, model, fit.shapes[0], training)
    return result


class _Work(NamedTuple):
    training: Training | None
    feeds: Sequence[Feed]
    other_bytes: int = 0


def _of_examples(loaded: Model, model: Model, arguments: Namespace) -> _Work:
    """In the batches that `run` or `train` would make of them."""
    path, training = arguments.input, None
    if arguments.train:
        examples = open_examples(path, model, arguments)
        training = open_training_for(examples, loaded, FINE_TUNING_RATE, arguments)
    else:
        examples = open_raw(path, model, arguments, is_training=False)
    batches = batches_of(examples, model, arguments.batch_size, None)
    return _Work(training, batches.types(batches.per_epoch), batches.reading_bytes)


def _of_one_batch(loaded: Model, model: Model, arguments: Namespace) -> _Work:
    refuse_text_flags(arguments, model)
    arrays = {} if arguments.input is None else open_feed(arguments.input, model, (LABELS, MASK) * arguments.train)
    feed = types_of(arrays) if arrays else _feed_of_shapes(model, dict(arguments.shape or ()))
    if not arguments.train:
        return _Work(None, [feed])
    loss = arguments.loss or implied_loss(model, arrays)
    return _Work(open_training(loaded, loss, FINE_TUNING_RATE, arguments), [feed])


def _reported(fit: Fit, heading: list[str], arguments: Namespace) -> Result:
    # Imported only now, so that the prediction is of a process like that of `run` or `train`.
    from holdall.report.page import save_page
    from holdall.report.plan import PlanReport
    from holdall.report.sweep import Allowance

    figures = dict(fit.figures)
    allowance = Allowance(fit.budget_bytes, figures["process_bytes"] - figures["peak_bytes"], 2 * DRIFT_BYTES)
    report = PlanReport(fit.session.plan(fit.shapes[0]), allowance)
    lines = [*heading, *report.summary_lines(), *figure_lines(figures), ""]
    if arguments.sweep or arguments.html is not None:
        say("planning at other budgets and batch sizes")
    else:
        lines.append("--sweep estimates what other budgets would cost, and --html FILE draws all of this.")
    if arguments.sweep:
        figures |= report.sweep_figures()
        lines += report.sweep_lines()
    if arguments.html is not None:
        save_page(arguments.html, report, str(Path(*Path(arguments.model).parts[-2:])))
        lines.append(f"saved {arguments.html}")
    return Result(figures, lines)


def _feed_of_shapes(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, TensorType]:
    """An input may be left out if its sizes are fixed, or are those of another."""
    inputs = model.graph.inputs
    feed = {name: TensorType(inputs[name].type.dtype if name in inputs else INT64, s) for name, s in shapes.items()}
    known: dict[Dim, int] = {}
    for name in shapes.keys() & inputs.keys():
        known.update(zip(inputs[name].type.shape, shapes[name], strict=False))
    expected = show_types(model.inputs)
    if strays := [name for name in shapes if name not in (*inputs, LABELS, MASK)]:
        raise InputError(f"--shape names {strays[0]!r}, but the model takes {expected}")
    for name in (name for name in inputs if name not in shapes):
        dtype, declared = inputs[name].type
        if not all(isinstance(size, int) or size in known for size in declared):
            example = "x".join(
                str(size) if isinstance(size, int) else "128" if axis else "1" for axis, size in enumerate(declared)
            )
            raise InputError(f"the model takes {expected}; give --input, or a shape such as --shape {name}={example}")
        feed[name] = TensorType(dtype, tuple(size if isinstance(size, int) else known[size] for size in declared))
    return feed
