"""`holdall train`: fine-tunes a model on the examples of a file, and saves it."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from holdall.budget import format_size
from holdall.cli import Result
from holdall.cli.arguments import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, DEFAULT_OPTIMIZER
from holdall.cli.data import Batches, count_examples, open_feed
from holdall.cli.files import model_files, require_output
from holdall.cli.memory import fit_budget, peak_resident_bytes
from holdall.cli.profiling import Profile
from holdall.cli.ranges import require_in_range
from holdall.cli.sessions import reserve_disk
from holdall.cli.training import implied_loss, open_trainer, train_steps, trained_parameters
from holdall.errors import InputError
from holdall.formats.arrays import ArraySource
from holdall.model import Model, load
from holdall.report.terminal import counted, say
from holdall.report.text import figure_lines, grouped_names
from holdall.runtime.spill import default_folder
from holdall.train.losses import LABELS, MASK
from holdall.train.trainer import FINE_TUNING_RATE, Trainer

RECORD_BYTES = 200  # For each step: its loss and time as Python floats, and then as JSON.


def main(arguments: Namespace) -> Result:
    model = load(arguments.model)
    arrays = open_feed(arguments.data, model, (LABELS, MASK), _unpacking_folder(arguments))
    source = Path(arguments.model)
    suffix = ".hold" if source.suffix.lower() == ".hold" else ".onnx"
    output = f"{source.stem}-tuned{suffix}" if arguments.output is None else arguments.output
    output_bytes, inputs = sum(map(os.path.getsize, model_files(model))), [arguments.data, *model_files(model)]
    require_output(output, output_bytes, inputs)
    profile = Profile(arguments, inputs)
    loss, batches = _choose_loss(arguments, model, arrays), _batches(arguments, model, arrays)
    steps = arguments.steps or (arguments.epochs or DEFAULT_EPOCHS) * batches.per_epoch
    rate = FINE_TUNING_RATE if arguments.lr is None else arguments.lr

    with closing(open_trainer(model, loss, rate, arguments)) as trainer:
        require_in_range(model.graph, loss, batches, steps)
        other_bytes = batches.order_bytes + steps * RECORD_BYTES + profile.nbytes
        fit = fit_budget(arguments.budget, trainer, batches.types(steps), other_bytes)
        profile.watch(fit.session)
        _describe_weights(model, trainer)
        order = f"shuffled with seed {arguments.seed}" if arguments.shuffle else "in order"
        say(
            f"settings: loss {loss}, optimizer {arguments.optimizer or DEFAULT_OPTIMIZER}, constant lr {rate:g}, "
            f"batch size {batches.size}, {counted(steps, 'step')} (epochs: {steps / batches.per_epoch:.3g}; "
            f"{counted(batches.examples, 'example')}, {order}), no dropout, output {output}"
        )
        say(f"memory: {format_size(fit.figures['process_bytes'])} of a budget of {format_size(fit.budget_bytes)}")
        reserve_disk(fit, "step")
        require_output(output, output_bytes, inputs)  # Again, now that the spill file has taken its room.
        rows = batches.rows()
        figures = train_steps(trainer, lambda: batches.read(next(rows)), steps, fit)
        tuned = trainer.model
    tuned.save(output)  # In the room that the arena has left.
    figures |= profile.finish()
    figures["measured_process_bytes"] = peak_resident_bytes()
    first, last = figures["losses"][0], figures["losses"][-1]
    return Result(figures, [f"saved {output}; the loss went from {first:.4f} to {last:.4f}", *figure_lines(figures)])


def _unpacking_folder(arguments: Namespace) -> str | None:
    """For compressed data. The system's temporary folder is the last choice, since it may be memory."""
    folder = Path(arguments.spill_dir or default_folder())
    return next((str(each) for each in (folder, folder.parent) if each.is_dir() and os.access(each, os.W_OK)), None)


def _choose_loss(arguments: Namespace, model: Model, arrays: dict[str, ArraySource]) -> str:
    """Also drops a mask that neither the model nor the loss reads."""
    loss: str = arguments.loss or implied_loss(model.graph, arrays)
    if loss != "causal_lm":
        if LABELS not in arrays:
            raise InputError(
                f"{arguments.data!r} has no array {LABELS!r}, which {loss} needs; add one for each example"
            )
        if MASK not in model.inputs:
            arrays.pop(MASK, None)
    return loss


def _batches(arguments: Namespace, model: Model, arrays: Mapping[str, ArraySource]) -> Batches:
    examples, seed = count_examples(arrays), arguments.seed if arguments.shuffle else None
    fixed = next((x.shape[0] for x in model.inputs.values() if x.shape and isinstance(x.shape[0], int)), None)
    if not isinstance(fixed, int):
        return Batches(arrays, min(arguments.batch_size or DEFAULT_BATCH_SIZE, examples), examples, seed)
    if arguments.batch_size not in (None, fixed) or not 0 < fixed <= examples:
        raise InputError(
            f"the model takes batches of exactly {fixed}, but got {min(arguments.batch_size or examples, examples)}; "
            "export it with a dynamic first axis"
        )
    if examples % fixed:
        say(f"the model takes batches of exactly {fixed}, so each epoch leaves out {examples % fixed} of the examples")
    return Batches(arrays, fixed, examples - examples % fixed, seed)


def _describe_weights(model: Model, trainer: Trainer) -> None:
    say(f"training {counted(len(trainer._trained), 'weight')}, with {trained_parameters(trainer):,} parameters:")
    for entry in grouped_names(trainer._trained):
        say(f"  {entry}")
    if kept := [name for name in model.weights if name not in trainer._trained]:
        say(f"left as they are: {', '.join(grouped_names(kept))}")
