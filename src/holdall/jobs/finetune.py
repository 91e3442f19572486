"""`finetune`: from a model and examples to a tuned model."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from holdall.api.model import Model
from holdall.api.saving import to_be_merged
from holdall.base.errors import InputError, ModelError
from holdall.data.batches import Batches
from holdall.data.examples import DEFAULT_BATCH_SIZE
from holdall.data.request import CHAT_VERSION
from holdall.description.decoder import without_cache
from holdall.description.signature import LABELS
from holdall.formats.locations import at_revision
from holdall.jobs.data import Data, Dataset, batches_of, open_model, paths_among, scratch_folder
from holdall.jobs.interrupts import Interrupts, Stopped, unwinding_on_signals
from holdall.jobs.profiling import Profile, trace_path
from holdall.jobs.progress import Progress
from holdall.jobs.ranges import require_in_range
from holdall.jobs.recipe import DEFAULT_EPOCHS, Recipe
from holdall.jobs.sessions import reserve_disk
from holdall.jobs.settings import ModelName, Path, Reading, Resources, job
from holdall.jobs.train_files import FileNames, Outputs
from holdall.jobs.train_memory import fit_training
from holdall.jobs.train_report import TrainingReport
from holdall.jobs.train_summary import choice, introduction
from holdall.jobs.training_loop import TrainingLoop
from holdall.optim import Optimizer
from holdall.report.terminal import say
from holdall.rewrite import RewriterConfig
from holdall.system.limits import peak_resident_bytes
from holdall.system.ranks import EXCHANGE_BYTES, Ranks, may_have_peers, world
from holdall.system.threads import default_threads
from holdall.train.checkpoints import notes_in
from holdall.train.keeper import Keeper, recorded_revisions
from holdall.train.names import Patterns
from holdall.train.training import Training


@dataclass(frozen=True)
class Finetuned:
    """The result of `finetune`.

    Attributes:
        model: The tuned model. Saving it to a folder writes what `output` would hold.
        losses: Each step's loss. After a checkpoint was resumed, they begin with the first new step.
        evaluations: For each, its `step` and `epoch`, the `loss`, and the task's other measures that are one number.
        figures: All that `holdall train --json` prints.
    """

    model: Model
    losses: list[float] = field(repr=False)
    evaluations: list[dict[str, Any]]
    figures: dict[str, Any] = field(repr=False)


@job
def finetune(
    model: ModelName,
    data: Data,
    *,
    adapter: Path | None = None,
    output: Path | None = None,
    eval: Data | float | None = None,
    eval_every: int | None = None,
    keep_best: str | None = None,
    patience: int | None = None,
    loss: str | None = None,
    class_weights: str | None = None,
    train_on: str | None = None,
    dpo_beta: float | None = None,
    optimizer: str | Optimizer | None = None,
    lr: float | None = None,
    warmup: float | str = 0,
    schedule: str = "constant",
    clip_norm: float | None = None,
    weight_decay: float | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = True,
    augment: bool = True,
    seed: int = 0,
    classes: int | Sequence[str] | None = None,
    pool: str | None = None,
    freeze: Patterns = None,
    train_only: Patterns = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float | None = None,
    merge: bool = False,
    quantize: str | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | Sequence[str] | None = None,
    encoding: str | None = None,
    header: bool = True,
    skip_bad_rows: bool = False,
    tokenizer: Path | None = None,
    max_length: int | None = None,
    checkpoint: Path | bool | None = None,
    checkpoint_every: int | None = None,
    log: Path | None = None,
    report: Path | None = None,
    profile: Path | None = None,
    overwrite: bool = True,
    budget: int | str | None = None,
    process_budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
    spill_dir: Path | None = None,
    progress: bool = True,
    verbose: bool = False,
) -> Finetuned:
    """Fine-tunes a model on a table, text, chats, pictures or arrays, as `holdall train` does.

    Each keyword means what the flag of its name does. These differ, or have no flag:

    Args:
        model: A `Model`, or whatever `load` takes. It is not changed.
        data: A path; or in memory any iterable of dictionaries, a data frame, or a dictionary of arrays.
        adapter: A PEFT or GGUF adapter for the model, which the training goes on from.
        output: Where to save the tuned model. Without it, none is written.
        eval: Other data to evaluate on, or a share of `data` to hold out: 0.1 or "10%".
        optimizer: "adamw" (the default), "adamw8bit", "adam", "sgd", or an object from `holdall.optim`.
        checkpoint: A folder to save in and resume from, or False for none. By default there is one beside `output`.
        overwrite: Whether `output` may replace a file, or a folder that Holdall wrote.
        budget: The most that Holdall holds for the model, as for `Trainer`.
        process_budget: The most that the whole process holds, which is the command's `--budget`.
        progress: Whether to show a progress bar on standard error.

    Raises:
        KeyboardInterrupt: A signal has stopped the training. With a checkpoint, the same call goes on. With neither
            a checkpoint nor `output`, the error's `model` is the model as tuned so far.
    """
    given = locals()
    recipe, reading, resources = Recipe.among(given), Reading.among(given), Resources.among(given)
    names = FileNames.among(given | {"profile": trace_path(profile, model)})
    ranks = world() if may_have_peers() else Ranks()
    if ranks.size > 1:  # The ranks of one machine share out its cores.
        resources.threads = resources.threads or max(default_threads() // ranks.local_size, 1)
    interrupts, held_out = Interrupts(), _share_or_data(eval)
    judging = {"--keep-best": keep_best, "--patience": patience, "--eval-every": eval_every}
    if held_out is None and (flag := next((flag for flag, each in judging.items() if each is not None), None)):
        raise InputError(f"{flag} needs examples to judge the model on; add --eval 10%, or --eval with a file")
    with ExitStack() as stack:
        if names.keeps_checkpoint or ranks.size > 1:
            stack.enter_context(unwinding_on_signals())
        stack.enter_context(interrupts.outliving_the_terminal())
        stack.enter_context(ranks.together())
        outputs = Outputs(names, paths_among(data, held_out), writes=ranks.rank == 0)
        keeper = None
        if names.folder is not None and ranks.rank == 0:
            keeper = stack.enter_context(closing(Keeper(names.folder, is_default=False)))
        outputs.claim(stack)
        trace = profile if ranks.rank == 0 else None
        run = _Run(
            data, held_out, adapter, recipe, reading, resources, names, outputs, ranks, interrupts, keeper, trace
        )
        attempts = (run.attempt(model, revision, progress, verbose) for revision in _revisions(model, names))
        result = next(filter(None, attempts))
    if isinstance(result, Finetuned):
        return result
    raise result


def _share_or_data(given: Data | float | None) -> Data | float | None:
    if isinstance(given, str) and re.fullmatch(r"[0-9]*\.?[0-9]+%?", given) and not os.path.exists(given):
        share = float(given[:-1]) / 100 if given.endswith("%") else float(given)
    elif isinstance(given, int | float):
        share = float(given)
    else:
        return given
    if not 0 < share < 1:
        raise InputError(f"--eval {given} is neither a file nor a share between 0 and 1, such as 0.1 or 10%")
    return share


def _has_one_label(batches: Batches) -> bool:
    labels = batches.examples.types(batches.size)[0].get(LABELS)
    return labels is not None and set(labels.shape) == {1}


def _revisions(model: ModelName, names: FileNames) -> list[str | None]:
    """The revisions of a hub model to try: first those of checkpoints, since the hub may have moved on."""
    if not isinstance(model, str) or not names.keeps_checkpoint:
        return [None]
    found = (each for output in names.possible_models for each in recorded_revisions(model, output, names.folder))
    return [*dict.fromkeys(found), None]


@dataclass
class _Run:
    """One call of `finetune`, once its files are locked. `keeper` holds a checkpoint folder that the user named."""

    data: Data
    held_out: Data | float | None
    adapter: Path | None
    recipe: Recipe
    reading: Reading
    resources: Resources
    names: FileNames
    outputs: Outputs
    ranks: Ranks
    interrupts: Interrupts
    keeper: Keeper | None
    trace: Path | None
    _datasets: list[Dataset] = field(default_factory=list)  # Kept between attempts: an iterator can be read once.

    def attempt(
        self, name: ModelName, revision: str | None, shows_bar: bool, verbose: bool
    ) -> Finetuned | Stopped | None:
        """Trains, and gives the result, or the stop by a signal, or None if `revision` is another job's."""
        recipe, outputs, ranks = self.recipe, self.outputs, self.ranks
        report = TrainingReport(None if ranks.rank else self.names.report_path)
        try:
            pinned = at_revision(name, revision) if isinstance(name, str) else name
            model = open_model(pinned, self.reading.tokenizer, self.resources, self.adapter, trains=True)
        except ModelError as error:
            if revision is None or self.names.folder is not None:
                raise
            say(f"the checkpoint of revision {revision} cannot be resumed, so it is left alone: {error}")
            return None
        outputs.require_writable(model)
        profile = Profile(self.trace, name, outputs.inputs)
        notes = {} if self.names.folder is None else notes_in(self.names.folder)
        chat_version = notes.get("chat_version", 1) if notes else CHAT_VERSION
        is_stratified = bool(notes.get("stratified")) or not notes  # A job keeps the split that it began with.
        batches, held_out = self._batches(without_cache(model), chat_version, is_stratified)
        if notes and not notes.get("settings", {}).get("augment"):  # A job that began without it goes on so.
            recipe = replace(recipe, augment=False)
        if recipe.augment and batches.examples.can_augment:
            batches = replace(batches, augment_seed=recipe.seed)
        report.mark()
        steps = recipe.steps or (recipe.epochs or DEFAULT_EPOCHS) * batches.per_epoch
        rewriter = RewriterConfig(auto_parallel={"enable": ranks.size > 1})

        with ExitStack() as stack:
            training = recipe.training_for(batches.examples, model, self.resources, steps=steps, rewriter=rewriter)
            stack.callback(training.close)
            outputs.require_format(self._to_save(training.stand_in, training))
            for each in filter(None, (batches, held_out)):
                require_in_range(training.model, each, steps if each is batches else each.per_epoch)
            source = name if isinstance(name, str) else None
            scratch_dir = scratch_folder(self.resources)
            loop = TrainingLoop(
                training, batches, held_out, steps, recipe, self.names, source, self.interrupts, scratch_dir
            )
            loop.notes |= {"chat_version": chat_version, "stratified": is_stratified}
            self._resume(loop, stack)
            if revision and self.names.folder is None and not loop.done:
                return None
            files = [*outputs.planned, *loop.planned]
            other_bytes = profile.nbytes + report.nbytes + EXCHANGE_BYTES * (ranks.size > 1) + outputs.saving_bytes
            fit = fit_training(self.resources, training, loop, other_bytes, files)
            profile.watch(fit.session)
            report.mark()
            lines = [*introduction(model, training, loop, recipe, self.names.model, fit, verbose)]
            for line in lines:
                say(line)
            reserve_disk(fit, "step")
            outputs.require_room(files)  # Now that the spill file has taken its own.
            if loop.folder is None:
                outputs.reserve()
            resumed = loop.done
            progress = Progress(training, steps, fit, resumed, shows_bar and ranks.rank == 0)
            stack.enter_context(loop.signals_deferred())
            if signal_number := loop.run(progress, report.watch):
                if not self.names.writes_no_weights:
                    return Stopped(signal_number)
                say(f"stopped after step {loop.done}; the KeyboardInterrupt's `model` keeps the work")
                return Stopped(signal_number, self._to_save(training.tuned, training) if loop.done else model)
            tuned = self._to_save(training.tuned_with(loop.best.weights if loop.best else {}), training)
            training.close()
            with loop.finishing():
                outputs.save(tuned)  # In the room that the arena has left.
        if chosen := choice(loop.figures):
            say(chosen)
        report.save(name, paths_among(self.data), lines, loop, fit)
        figures = progress.figures | profile.finish() | loop.figures
        figures["resumed_steps"] = resumed
        highest = ranks.gathered(figures["process_bytes"], peak_resident_bytes()).max(0)
        figures["process_bytes"], figures["measured_process_bytes"] = map(int, highest)
        return Finetuned(tuned, figures["losses"], loop.evaluations, figures)

    def _to_save(self, tuned: Model, training: Training) -> Model:
        if self.names.merge and not training.task.adapters:
            raise InputError("--merge is for adapters; add --lora with their rank, or leave it out")
        return to_be_merged(tuned, True) if self.names.merge else tuned

    def _batches(self, model: Model, chat_version: int, is_stratified: bool) -> tuple[Batches, Batches | None]:
        """This rank's share of the batches to train on, and of those to evaluate on."""
        recipe, size, share = self.recipe, self.reading.batch_size, self.held_out
        if not self._datasets:
            given = [self.data] if share is None or isinstance(share, float) else [self.data, share]
            self._datasets = [Dataset(each, model, self.reading, self.resources) for each in given]
        first, *others = self._datasets
        most = recipe.steps and recipe.steps * (size or DEFAULT_BATCH_SIZE)
        is_mixed, in_order = any(not each.is_arrays for each in others), not recipe.shuffle
        shows_text = self.names.report_path is not None
        read = partial(Dataset.labelled, model=model, chat_version=chat_version, keeps_captions=shows_text)
        examples = read(first, loss=recipe.loss, shares_settings=is_mixed, most_examples=most, keeps_order=in_order)
        held_out = read(others[0], loss=examples.loss, shares_settings=True, like=examples) if others else None
        if isinstance(share, float):
            examples, held_out = examples.split(share, by_class=is_stratified)
        batches = batches_of(examples, model, size, recipe.seed if recipe.shuffle else None, self.ranks.size)
        if recipe.class_weights and examples.loss == "cross_entropy" and _has_one_label(batches):
            raise InputError("--class-weights changes nothing in a batch of one label; raise --batch-size")
        batches = batches.share(self.ranks.rank, self.ranks.size)
        return batches, replace(batches, examples=held_out, seed=None) if held_out else None

    def _resume(self, loop: TrainingLoop, stack: ExitStack) -> None:
        if self.names.folder is not None:
            loop.resume(self.names.folder, self.keeper)
        elif self.names.keeps_checkpoint:
            folder = loop.default_folder(str(self.names.model))
            keeper = None if self.ranks.rank else stack.enter_context(closing(Keeper(folder, is_default=True)))
            loop.resume(folder, keeper)
