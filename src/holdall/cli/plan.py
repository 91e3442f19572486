"""`holdall plan`: what `run` or `train` would take."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from holdall.cli import Result
from holdall.cli.arguments import TASK_FLAGS
from holdall.cli.data import as_fed, open_feed, types_of
from holdall.cli.files import model_files, require_output
from holdall.cli.memory import DRIFT_BYTES, Fit, fit_budget
from holdall.cli.sessions import open_session
from holdall.cli.training import open_trainer, trained_parameters
from holdall.data.arrays import implied_loss
from holdall.decoders import without_cache
from holdall.errors import InputError
from holdall.ir.sizes import Dim
from holdall.ir.types import INT64, TensorType
from holdall.model import Model, load
from holdall.report.terminal import say
from holdall.report.text import figure_lines
from holdall.train.losses import LABELS, MASK
from holdall.train.trainer import FINE_TUNING_RATE


def main(arguments: Namespace) -> Result:
    given = [name for name in ("loss", "optimizer", *TASK_FLAGS) if getattr(arguments, name) is not None]
    if given and not arguments.train:
        raise InputError(f"--{given[0].replace('_', '-')} describes a training step; add --train")
    loaded, shapes = load(arguments.model), dict(arguments.shape or ())
    model = without_cache(loaded) if arguments.train else as_fed(loaded, arguments.input, shapes)
    arrays = {} if arguments.input is None else open_feed(arguments.input, model, (LABELS, MASK) * arguments.train)
    feed = types_of(arrays) if arrays else _feed_of_shapes(model, shapes)
    if arguments.html is not None:
        require_output(arguments.html, 0, [*model_files(model), *filter(None, [arguments.input])], "--html")
    trainer, heading = None, []
    if arguments.train:
        loss = arguments.loss or implied_loss(model.graph, arrays)
        trainer = open_trainer(loaded, loss, FINE_TUNING_RATE, arguments)
        heading = [f"a step of {loss} on {trained_parameters(trainer):,} parameters"]
    fit = fit_budget(arguments.budget, trainer or open_session(model, arguments), [feed])
    if fit.session.is_staged:
        say(
            "this model runs in stages: the figures leave out those whose sizes depend on data, and the rest of the "
            "report is of the largest other one; `holdall run` gives the figures of all"
        )
    result = _reported(fit, heading, arguments)
    if arguments.explain:
        from holdall.cli.explain import explained

        return explained(result, model, fit.shapes[0], trainer)
    return result


def _reported(fit: Fit, heading: list[str], arguments: Namespace) -> Result:
    # Imported only now, so that the prediction is of a process like that of `run` or `train`.
    from holdall.report.page import save_page
    from holdall.report.plan import PlanReport
    from holdall.runtime.sweep import Allowance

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
    expected = ", ".join(f"{name!r} {each}" for name, each in model.inputs.items())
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
