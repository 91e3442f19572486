"""`holdall plan`: what `run` or `train` would take."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from holdall.base.errors import InputError
from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.jobs.data import open_model, paths_among
from holdall.jobs.files import model_files, require_output
from holdall.jobs.memory import DRIFT_BYTES, Fit
from holdall.jobs.planning import plan_job
from holdall.jobs.progress import trained_parameters
from holdall.jobs.recipe import Recipe
from holdall.jobs.settings import Reading, Resources
from holdall.report.terminal import say
from holdall.report.text import figure_lines


def main(arguments: Namespace) -> Result:
    given = keywords(arguments)
    if not arguments.train and (names := [each.name for each in fields(Recipe) if given.get(each.name) is not None]):
        raise InputError(f"--{names[0].replace('_', '-')} describes a training step; add --train")
    if arguments.batch_size and arguments.input is None:
        raise InputError("--batch-size is for the examples of --input; with --shape, the batch is the first size")
    shapes = dict(arguments.shape or ())
    if twice := [name for name, shape in arguments.shape or () if shapes[name] != shape]:
        raise InputError(f"--shape gives {twice[0]!r} two shapes; keep the one that you mean")
    recipe, resources = Recipe.among(given) if arguments.train else None, Resources.among(given)
    model = open_model(arguments.model, arguments.tokenizer, resources, arguments.adapter)
    if arguments.html is not None:
        require_output(arguments.html, 0, [*model_files(model), *paths_among(arguments.input)], "--html")
    fit, model, training = plan_job(model, arguments.input, shapes, recipe, Reading.among(given), resources)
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
