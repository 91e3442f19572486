"""What a fine-tuning says of itself before step 1, and at its end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from holdall.api.model import Model
from holdall.base.errors import abridged
from holdall.base.units import format_size
from holdall.jobs.files import embedded_lines
from holdall.jobs.memory import Fit
from holdall.jobs.progress import trained_parameters
from holdall.jobs.recipe import Recipe
from holdall.jobs.training_loop import TrainingLoop
from holdall.ops.functional import RANDOM_KEY
from holdall.report.measures import weakest_classes
from holdall.report.terminal import counted
from holdall.report.text import grouped_names
from holdall.train.losses import DPO_BETA
from holdall.train.names import known_names
from holdall.train.similarity import PairObjective
from holdall.train.training import Training


def introduction(
    model: Model, training: Training, loop: TrainingLoop, recipe: Recipe, output: str | None, fit: Fit, verbose: bool
) -> Iterator[str]:
    """The lines that say what will be trained, how, and in how much memory."""
    each_rank = f", on each of {training.ranks.size} ranks" * (training.ranks.size > 1)
    memory = f"memory: {format_size(fit.needed_bytes)} of a budget of {format_size(fit.budget_bytes)}{each_rank}"
    first, *listed = _weight_lines(training, recipe, verbose)
    yield from (f"{first}; {memory}", *listed)
    if output is not None:
        yield from embedded_lines(model.metadata)
    files = [f"output {output}"] * (output is not None) + [
        f"checkpoint {loop.folder}" if loop.folder else "no checkpoint"
    ]
    yield f"settings: {', '.join([*_settings(training, loop, recipe), *files])}"


def _weight_lines(training: Training, recipe: Recipe, verbose: bool) -> Iterator[str]:
    task = training.task
    adapted = {factor: name for name, pair in task.adapters.of.items() for factor in pair[:2]} if task.adapters else {}
    trained = dict.fromkeys(adapted.get(name, name) for name in training.trained)
    kept = [name for name in task.model.weights if name not in trained and name not in training.model.graph.updates]
    through = f" through adapters of rank {task.adapters.rank}" if task.adapters else ""
    head = f", including a new head with {counted(task.classes, 'output')}" * (task.model is not task.original)
    rest = f"; {len(kept):,} left as they are (--verbose)" * (bool(kept) and not verbose)
    parameters = f"{trained_parameters(training):,} parameters"
    yield f"training {counted(len(trained), 'weight')}{through}, with {parameters}{head}{rest}"
    if verbose:
        names = {name: known[0] for name, known in known_names(task.model).items()}
        yield from (f"  {entry}" for entry in grouped_names(names.get(name, name) for name in trained))
        if kept:
            yield f"left as they are: {', '.join(grouped_names(names.get(name, name) for name in kept))}"


def _settings(training: Training, loop: TrainingLoop, recipe: Recipe) -> Iterator[str]:
    batches, warmup, optimizer = loop.batches, training.schedule.warmup_steps, training.optimizer
    loss = batches.examples.loss
    yield f"loss {loss}" + f" with a beta of {recipe.dpo_beta or DPO_BETA:g}" * (loss == "dpo")
    if isinstance(training.objective, PairObjective):
        yield f"embeddings by {training.objective.embedder}"
    if recipe.class_weights:
        yield f"{recipe.class_weights} class weights"
    yield f"optimizer {type(optimizer).__name__.lower()}"
    yield f"{recipe.schedule} lr {optimizer.lr:g}" + f" after {counted(warmup, 'step')} of warm-up" * bool(warmup)
    if recipe.dtype is not None:
        yield f"weights in {recipe.dtype}"
    if recipe.weight_decay is not None:
        yield f"weight decay {recipe.weight_decay:g}"
    if recipe.clip_norm is not None:
        yield f"gradients clipped to a norm of {recipe.clip_norm:g}"
    if (adapters := training.task.adapters) and adapters.scale != 1:
        yield f"lora alpha {adapters.scale * adapters.rank:g}"
    if loop.eval_every != batches.per_epoch:
        yield f"an evaluation after every {counted(loop.eval_every, 'step')}"
    if recipe.keep_best:
        yield f"keeping the best {recipe.keep_best}" + f" with a patience of {recipe.patience}" * bool(recipe.patience)
    yield f"batch size {batches.size}"
    order = f"shuffled with seed {recipe.seed}" if recipe.shuffle else "in order"
    order += ", grouped by length" * batches.examples.is_grouped
    held = f"; {loop.held_out.used:,} held out" if loop.held_out else ""
    if loop.held_out and (absent := loop.held_out.examples.absent_classes):
        held += f", with no example of {abridged([*map(repr, absent)], 10)}"
    epochs = f"epochs: {loop.steps / batches.per_epoch:.3g}"
    yield f"{counted(loop.steps, 'step')} ({epochs}; {counted(batches.used, 'example')}, {order}{held})"
    if batches.examples.can_augment:
        yield "no crops or flips" if batches.augment_seed is None else "random crops and flips (--no-augment)"
    yield "dropout on" if RANDOM_KEY.name in training.model.graph.updates else "no dropout"


def choice(figures: Mapping[str, Any]) -> str:
    """Says which step's weights were kept and why, if there was a choice."""
    if (step := figures.get("best_step")) is None:
        return ""
    metric, last = figures["keep_best"], figures["evaluations"][-1]["step"]
    best = f"the best {metric} ({figures['held_out'][metric]:.4f})"
    early = f"stopped early, after step {last:,}; " * figures["stopped_early"]
    if step == 0:
        return f"{early}kept the weights from before training, since no later ones beat {best}"
    return f"{early}kept the weights of step {step:,}, which had {best}"


def outcome(figures: Mapping[str, Any]) -> list[str]:
    """A clause for each loss that says how far it came, and one for the class that does worst."""
    held_out = [each["loss"] for each in figures["evaluations"] if each["loss"] is not None]
    held_out += [figures["held_out"]["loss"]] if "best_step" in figures else []
    series = {"the loss": figures["losses"], "the held-out loss": held_out}
    clauses = [f"{name} went from {each[0]:.4f} to {each[-1]:.4f}" for name, each in series.items() if each]
    if len(figures.get("held_out", {}).get("by_class", ())) > 1:
        [(name, weakest)] = weakest_classes(figures["held_out"], 1)
        clauses.append(f"the lowest F1 is {weakest['f1']:.4f}, for {name!r} (--verbose)")
    return clauses
