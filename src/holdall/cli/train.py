"""`holdall train`: fine-tunes a model on the examples of a file, and saves it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from holdall.api.model import Model
from holdall.base.errors import BudgetError, InputError, ModelError
from holdall.base.units import format_size
from holdall.cli import Result
from holdall.cli.arguments import DEFAULT_EPOCHS, DEFAULT_OPTIMIZER
from holdall.data.batches import Batches
from holdall.description.decoder import without_cache
from holdall.formats.locations import at_revision
from holdall.io.room import Planned, bytes_in_memory, require_joint_room
from holdall.jobs.data import batches_of, open_examples, open_model
from holdall.jobs.files import embedded_lines
from holdall.jobs.interrupts import Interrupts, Stopped
from holdall.jobs.memory import Fit, current_resident_bytes, peak_resident_bytes
from holdall.jobs.profiling import Profile
from holdall.jobs.progress import Progress, trained_parameters
from holdall.jobs.ranges import require_in_range
from holdall.jobs.sessions import reserve_disk
from holdall.jobs.tasks import open_training_for
from holdall.jobs.train_files import Outputs
from holdall.jobs.train_memory import fit_training
from holdall.jobs.training_loop import Job
from holdall.ops.functional import RANDOM_KEY
from holdall.report.terminal import counted, say
from holdall.report.text import figure_lines, grouped_names
from holdall.rewrite import RewriterConfig
from holdall.system.limits import auto_budget
from holdall.system.ranks import EXCHANGE_BYTES, Ranks, joining_note, may_have_peers, world
from holdall.system.threads import default_threads
from holdall.train.keeper import Keeper, recorded_revisions
from holdall.train.names import known_names
from holdall.train.training import Training


def main(arguments: Namespace) -> Result:
    if arguments.no_checkpoint and (arguments.checkpoint is not None or arguments.checkpoint_every):
        other = "--checkpoint" if arguments.checkpoint is not None else "--checkpoint-every"
        raise InputError(f"--no-checkpoint contradicts {other}; leave one of them out")
    ranks, interrupts = _joined(arguments) if may_have_peers() else Ranks(), Interrupts()
    with interrupts.outliving_the_terminal(), ranks.together(), ExitStack() as stack:
        outputs, keeper = Outputs(arguments, writes=ranks.rank == 0), None
        outputs.require_apart(arguments.checkpoint)
        if arguments.checkpoint is not None and ranks.rank == 0:
            keeper = stack.enter_context(closing(Keeper(arguments.checkpoint, is_default=False)))
        outputs.claim(stack)
        train = partial(_train, arguments, ranks, interrupts, outputs, keeper)
        result = next(filter(None, map(train, _revisions(arguments, outputs))))
    if isinstance(result, Result):
        return result
    raise Stopped(result)


def _revisions(arguments: Namespace, outputs: Outputs) -> list[str | None]:
    """Those of a hub model to try: first each that a checkpoint was made from, since the hub may have moved on."""
    recorded = recorded_revisions(arguments.model, outputs.model, arguments.checkpoint)
    return [None] if arguments.no_checkpoint else [*recorded, None]


def _joined(arguments: Namespace) -> Ranks:
    """The ranks of one machine share out its cores. Only the first speaks, also for the others' errors."""
    if note := joining_note():
        say(note)
    ranks = world()
    arguments.threads = arguments.threads or max(default_threads() // ranks.local_size, 1)
    if ranks.rank:
        import traceback

        sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=sys.__stderr__)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        arguments.profile = None
    return ranks


def _train(
    arguments: Namespace,
    ranks: Ranks,
    interrupts: Interrupts,
    outputs: Outputs,
    keeper: Keeper | None,
    revision: str | None,
) -> Result | int | None:
    """The result, or the number of the signal that stopped the training. None if `revision` is another job's."""
    try:
        model = open_model(Namespace(**{**vars(arguments), "model": at_revision(arguments.model, revision)}))
    except ModelError as error:
        if revision is None or arguments.checkpoint is not None:
            raise
        say(f"the checkpoint of revision {revision} cannot be resumed, so it is left alone: {error}")
        return None
    outputs.require_writable(model)
    profile = Profile(arguments, outputs.inputs)
    batches, held_out = _batches(arguments, without_cache(model), ranks)
    steps = arguments.steps or (arguments.epochs or DEFAULT_EPOCHS) * batches.per_epoch
    options = {name: getattr(arguments, name) for name in ("warmup", "schedule", "seed")}
    options.update(steps=steps, rewriter=RewriterConfig(auto_parallel={"enable": ranks.size > 1}))

    with ExitStack() as stack:
        training = open_training_for(batches.examples, model, arguments.lr, arguments, **options)
        stack.callback(training.close)
        outputs.require_format(training.task.model)
        for each in filter(None, (batches, held_out)):
            require_in_range(training.model, each, steps if each is batches else each.per_epoch)
        job = Job(training, batches, held_out, steps, arguments, ranks, interrupts)
        if arguments.checkpoint is not None:
            job.resume(arguments.checkpoint, keeper)
        elif not arguments.no_checkpoint:
            folder = job.default_folder(outputs.model)
            keeper = None if ranks.rank else stack.enter_context(closing(Keeper(folder, is_default=True)))
            job.resume(folder, keeper)
            if revision and not job.done:
                return None
        files = [*outputs.planned, *job.planned]
        fit = _fit(arguments, training, job, ranks, profile.nbytes + EXCHANGE_BYTES * (ranks.size > 1), files)
        profile.watch(fit.session)
        _describe_weights(training, arguments)
        for line in embedded_lines(model.metadata):
            say(line)
        kept = f"checkpoint {job.folder}" if job.folder else "no checkpoint"
        say(f"settings: {_settings(arguments, training, job)}, output {outputs.model}, {kept}")
        each_rank = f", on each of {ranks.size} ranks" * (ranks.size > 1)
        needed, budget = format_size(fit.figures["process_bytes"]), format_size(fit.budget_bytes)
        say(f"memory: {needed} of a budget of {budget}{each_rank}")
        reserve_disk(fit, "step")
        _require_room(outputs, files)  # Now that the spill file has taken its own.
        if job.folder is None:
            outputs.reserve()
        progress, resumed = Progress(training, steps, fit, job.done), job.done
        stack.enter_context(job.signals_deferred())
        if signal_number := job.run(progress):
            return signal_number
        tuned = training.tuned
        training.close()
        with job.finishing():
            outputs.save(tuned)  # In the room that the arena has left.
    figures = progress.figures | profile.finish()
    figures.update(resumed_steps=resumed, evaluations=job.evaluations)
    highest = ranks.gathered(figures["process_bytes"], peak_resident_bytes()).max(0)
    figures["process_bytes"], figures["measured_process_bytes"] = map(int, highest)
    shown = {key: figure for key, figure in figures.items() if figure != []}
    return Result(figures, [f"saved {outputs.model}{_outcome(figures)}", *figure_lines(shown)], is_summary=True)


def _fit(
    arguments: Namespace, training: Training, job: Job, ranks: Ranks, other_bytes: int, files: list[Planned]
) -> Fit:
    """Fits the budget in the memory that the machine's other ranks leave, and the files that will lie on tmpfs."""
    file_bytes, is_auto = int(ranks.gathered(bytes_in_memory(files)).max()), arguments.budget == "auto"
    room = max(current_resident_bytes() + (auto_budget() - file_bytes) // ranks.local_size, 1)
    if is_auto and (file_bytes or ranks.size > 1):
        arguments = Namespace(**{**vars(arguments), "budget": room})
    if not file_bytes:
        return fit_training(arguments, training, job, other_bytes)
    paths = " and ".join(repr(each.path) for each in files if bytes_in_memory([each])) or "the first rank's files"
    problem = f"{paths} would take {format_size(file_bytes)} of memory, on tmpfs"
    remedy = "give --output a name on a disk" + ", --checkpoint a folder on one, or --no-checkpoint" * bool(job.folder)
    refusal = f"{problem}, which leaves the process {format_size(room)}, and it needs"
    try:
        fit = fit_training(arguments, training, job, other_bytes)
    except BudgetError as error:
        if not is_auto:
            raise
        raise BudgetError(f"{refusal} {format_size(error.minimum_bytes)}; {remedy}", error.minimum_bytes) from None
    if (needed := fit.figures["process_bytes"]) > room:
        raise BudgetError(f"{refusal} {format_size(needed)}; lower --budget, or {remedy}", needed)
    say(f"{problem}, beside the budget")
    return fit


def _require_room(outputs: Outputs, files: list[Planned]) -> None:
    require_joint_room(outputs.planned)
    try:
        require_joint_room(files)
    except InputError as error:
        raise InputError(
            f"there is no room for a checkpoint: {error}; "
            "make room, give --checkpoint a folder on another disk, or add --no-checkpoint"
        ) from None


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
