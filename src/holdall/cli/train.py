"""`holdall train`: fine-tunes a model on the examples of a file, and saves it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from holdall.budget import auto_budget, format_size
from holdall.cli import Result
from holdall.cli.arguments import DEFAULT_EPOCHS, DEFAULT_OPTIMIZER
from holdall.cli.data import batches_of, open_examples, open_model
from holdall.cli.files import model_files, require_output
from holdall.cli.interrupts import act_on
from holdall.cli.job import Job
from holdall.cli.memory import peak_resident_bytes
from holdall.cli.profiling import Profile
from holdall.cli.ranges import require_in_range
from holdall.cli.sessions import reserve_disk
from holdall.cli.tasks import open_training_for
from holdall.cli.train_memory import fit_training
from holdall.cli.training import Progress, trained_parameters
from holdall.data.batches import Batches
from holdall.decoders import without_cache
from holdall.errors import InputError
from holdall.formats.locations import MODEL_SUFFIXES, model_stem
from holdall.model import Model
from holdall.ops.functional import RANDOM_KEY
from holdall.ranks import EXCHANGE_BYTES, Ranks, launched_ranks, world
from holdall.report.terminal import counted, say
from holdall.report.text import figure_lines, grouped_names
from holdall.rewrite import RewriterConfig
from holdall.threads import default_threads
from holdall.train.checkpoints import locked
from holdall.train.names import known_names
from holdall.train.training import Training


def main(arguments: Namespace) -> Result:
    if arguments.checkpoint_every and arguments.checkpoint is None:
        raise InputError("--checkpoint-every needs a folder for the checkpoints; add --checkpoint DIR")
    ranks = _joined(arguments) if launched_ranks() > 1 else Ranks()
    with ranks.together(), ExitStack() as stack:
        if arguments.checkpoint is not None and ranks.rank == 0:
            stack.enter_context(locked(arguments.checkpoint))
        result = _train(arguments, ranks)
    return result if isinstance(result, Result) else act_on(result)


def _joined(arguments: Namespace) -> Ranks:
    """The ranks of one machine share out its cores and memory. Only the first speaks, also for the others' errors."""
    ranks = world()
    arguments.threads = arguments.threads or max(default_threads() // ranks.local_size, 1)
    if arguments.budget == "auto":
        arguments.budget = peak_resident_bytes() + auto_budget() // ranks.local_size
    if ranks.rank:
        import traceback

        sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=sys.__stderr__)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        arguments.profile = None
    return ranks


def _train(arguments: Namespace, ranks: Ranks) -> Result | int:
    """The result, or the number of the signal that stopped the training."""
    model = open_model(arguments)
    outputs = _Outputs(arguments, model, ranks)
    outputs.require_room()
    profile = Profile(arguments, outputs.inputs)
    batches, held_out = _batches(arguments, without_cache(model), ranks)
    steps = arguments.steps or (arguments.epochs or DEFAULT_EPOCHS) * batches.per_epoch
    options = {name: getattr(arguments, name) for name in ("warmup", "schedule", "seed")}
    options.update(steps=steps, rewriter=RewriterConfig(auto_parallel={"enable": ranks.size > 1}))

    with closing(open_training_for(batches.examples, model, arguments.lr, arguments, **options)) as training:
        outputs.require_format(training.task.model)
        for each in filter(None, (batches, held_out)):
            require_in_range(training.model, each, steps if each is batches else each.per_epoch)
        job = Job(training, batches, held_out, steps, arguments, ranks)
        job.resume()
        fit = fit_training(arguments, training, job, profile.nbytes + EXCHANGE_BYTES * (ranks.size > 1))
        profile.watch(fit.session)
        _describe_weights(training, arguments)
        say(f"settings: {_settings(arguments, training, job)}, output {outputs.model}")
        each_rank = f", on each of {ranks.size} ranks" * (ranks.size > 1)
        needed, budget = format_size(fit.figures["process_bytes"]), format_size(fit.budget_bytes)
        say(f"memory: {needed} of a budget of {budget}{each_rank}")
        reserve_disk(fit, "step")
        outputs.require_room()  # Again, now that the spill file has taken its room.
        job.require_room()
        progress, resumed = Progress(training, steps, fit, job.done), job.done
        if signal_number := job.run(progress):
            return signal_number
        tuned = training.tuned
    if ranks.rank == 0:
        tuned.save(outputs.model)  # In the room that the arena has left.
    figures = progress.figures | profile.finish()
    figures.update(resumed_steps=resumed, evaluations=job.evaluations)
    highest = ranks.gathered(figures["process_bytes"], peak_resident_bytes()).max(0)
    figures["process_bytes"], figures["measured_process_bytes"] = map(int, highest)
    shown = {key: figure for key, figure in figures.items() if figure != []}
    return Result(figures, [f"saved {outputs.model}{_outcome(figures)}", *figure_lines(shown)])


class _Outputs:
    def __init__(self, arguments: Namespace, model: Model, ranks: Ranks) -> None:
        suffix = next(filter(arguments.model.lower().endswith, MODEL_SUFFIXES), ".onnx")
        self.model = f"{model_stem(arguments.model)}-tuned{suffix}" if arguments.output is None else arguments.output
        self.inputs = [arguments.data, *model_files(model), *[arguments.eval] * isinstance(arguments.eval, str)]
        self._bytes, self._log = sum(map(os.path.getsize, model_files(model))), arguments.log
        self._writes = ranks.rank == 0

    def require_format(self, model: Model) -> None:
        """Not every model can be written in every format."""
        if self._writes:
            model._check_save(self.model)

    def require_room(self) -> None:
        if self._writes:
            require_output(self.model, self._bytes, self.inputs)
        if self._writes and self._log is not None:
            if os.path.realpath(self._log) == os.path.realpath(self.model):
                raise InputError(f"--log and --output are both {self._log!r}; give one another name")
            require_output(self._log, 0, self.inputs, "--log")


def _batches(arguments: Namespace, model: Model, ranks: Ranks) -> tuple[Batches, Batches | None]:
    """This rank's share of those to train on, and of those to evaluate on."""
    examples, held_out = open_examples(arguments.data, model, arguments), None
    if isinstance(arguments.eval, float):
        examples, held_out = examples.split(arguments.eval)
    elif arguments.eval is not None:
        held_out = open_examples(arguments.eval, model, arguments, like=examples)
    seed = arguments.seed if arguments.shuffle else None
    batches = batches_of(examples, model, arguments.batch_size, seed, ranks.size).share(ranks.rank, ranks.size)
    return batches, replace(batches, examples=held_out, seed=None) if held_out else None


def _describe_weights(training: Training, arguments: Namespace) -> None:
    task = training.task
    names = {name: known[0] for name, known in known_names(task.model).items()}
    adapted = {factor: name for name, pair in task.adapters.of.items() for factor in pair} if task.adapters else {}
    trained = dict.fromkeys(adapted.get(name, name) for name in training.trained)
    if task.model is not task.original:
        say(f"a new head with {counted(task.classes, 'output')}: {' and '.join(task.head)}")
    through = f" through adapters of rank {arguments.lora}" if adapted else ""
    say(f"training {counted(len(trained), 'weight')}{through}, with {trained_parameters(training):,} parameters:")
    for entry in grouped_names(names.get(name, name) for name in trained):
        say(f"  {entry}")
    if kept := [names.get(name, name) for name in task.model.weights if name not in trained]:
        say(f"left as they are: {', '.join(grouped_names(kept))}")


def _settings(arguments: Namespace, training: Training, job: Job) -> str:
    batches, warmup = job.batches, training.schedule.warmup_steps
    order = f"shuffled with seed {arguments.seed}" if arguments.shuffle else "in order"
    held = f"; {job.held_out.used:,} held out" if job.held_out else ""
    parts = [
        f"loss {batches.examples.loss}",
        f"optimizer {arguments.optimizer or DEFAULT_OPTIMIZER}",
        f"{arguments.schedule} lr {arguments.lr:g}" + f" after {counted(warmup, 'step')} of warm-up" * bool(warmup),
        None if arguments.weight_decay is None else f"weight decay {arguments.weight_decay:g}",
        None if arguments.clip_norm is None else f"gradients clipped to a norm of {arguments.clip_norm:g}",
        f"batch size {batches.size}",
        f"{counted(job.steps, 'step')} (epochs: {job.steps / batches.per_epoch:.3g}; "
        f"{counted(batches.used, 'example')}, {order}{held})",
        "dropout on" if RANDOM_KEY.name in training.model.graph.updates else "no dropout",
    ]
    return ", ".join(filter(None, parts))


def _outcome(figures: dict[str, Any]) -> str:
    held_out = [each["loss"] for each in figures["evaluations"] if each["loss"] is not None]
    series = {"the loss": figures["losses"], "the held-out loss": held_out}
    return "".join(f"; {name} went from {each[0]:.4f} to {each[-1]:.4f}" for name, each in series.items() if each)
