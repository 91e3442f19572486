"""`holdall train`: fine-tunes a model on the examples of a file, and saves it."""

from __future__ import annotations

import itertools
import os
from argparse import Namespace
from contextlib import closing

from holdall.budget import format_size
from holdall.cli import Result
from holdall.cli.arguments import DEFAULT_EPOCHS, DEFAULT_OPTIMIZER
from holdall.cli.data import batches_of, open_examples, open_model
from holdall.cli.files import model_files, require_output
from holdall.cli.memory import fit_budget, peak_resident_bytes
from holdall.cli.profiling import Profile
from holdall.cli.ranges import require_in_range
from holdall.cli.sessions import reserve_disk
from holdall.cli.training import open_trainer, train_steps, trained_parameters
from holdall.data.classes import with_class_names
from holdall.decoders import without_cache
from holdall.formats.locations import model_stem
from holdall.model import Model
from holdall.ops.functional import RANDOM_KEY
from holdall.report.terminal import counted, say
from holdall.report.text import figure_lines, grouped_names
from holdall.train.trainer import FINE_TUNING_RATE, Trainer

RECORD_BYTES = 200  # For each step: its loss and time as Python floats, and then as JSON.


def main(arguments: Namespace) -> Result:
    model = open_model(arguments)
    suffix = ".hold" if arguments.model.lower().endswith(".hold") else ".onnx"
    output = f"{model_stem(arguments.model)}-tuned{suffix}" if arguments.output is None else arguments.output
    output_bytes, inputs = sum(map(os.path.getsize, model_files(model))), [arguments.data, *model_files(model)]
    require_output(output, output_bytes, inputs)
    profile = Profile(arguments, inputs)
    fed = without_cache(model)
    examples = open_examples(arguments.data, fed, arguments)
    if examples.has_new_classes and examples.class_names:
        model = with_class_names(model, examples.class_names)
    batches = batches_of(examples, fed, arguments.batch_size, arguments.seed if arguments.shuffle else None)
    loss = str(examples.loss)
    steps = arguments.steps or (arguments.epochs or DEFAULT_EPOCHS) * batches.per_epoch
    rate = FINE_TUNING_RATE if arguments.lr is None else arguments.lr

    with closing(open_trainer(model, loss, rate, arguments)) as trainer:
        require_in_range(fed.graph, loss, batches, steps)
        other_bytes = examples.reading_bytes + steps * RECORD_BYTES + profile.nbytes
        fit = fit_budget(arguments.budget, trainer, batches.types(steps), other_bytes)
        profile.watch(fit.session)
        _describe_weights(model, trainer)
        dropout = "dropout on" if RANDOM_KEY.name in trainer._model.weights else "no dropout"
        order = f"shuffled with seed {arguments.seed}" if arguments.shuffle else "in order"
        say(
            f"settings: loss {loss}, optimizer {arguments.optimizer or DEFAULT_OPTIMIZER}, constant lr {rate:g}, "
            f"batch size {batches.size}, {counted(steps, 'step')} (epochs: {steps / batches.per_epoch:.3g}; "
            f"{counted(batches.used, 'example')}, {order}), {dropout}, output {output}"
        )
        say(f"memory: {format_size(fit.figures['process_bytes'])} of a budget of {format_size(fit.budget_bytes)}")
        reserve_disk(fit, "step")
        require_output(output, output_bytes, inputs)  # Again, now that the spill file has taken its room.
        numbers = itertools.count()
        figures = train_steps(trainer, lambda: batches.read(next(numbers)), steps, fit)
        tuned = trainer.model
    tuned.save(output)  # In the room that the arena has left.
    figures |= profile.finish()
    figures["measured_process_bytes"] = peak_resident_bytes()
    first, last = figures["losses"][0], figures["losses"][-1]
    return Result(figures, [f"saved {output}; the loss went from {first:.4f} to {last:.4f}", *figure_lines(figures)])


def _describe_weights(model: Model, trainer: Trainer) -> None:
    say(f"training {counted(len(trainer._trained), 'weight')}, with {trained_parameters(trainer):,} parameters:")
    for entry in grouped_names(trainer._trained):
        say(f"  {entry}")
    if kept := [name for name in model.weights if name not in trainer._trained]:
        say(f"left as they are: {', '.join(grouped_names(kept))}")
