"""The steps of a fine-tuning, with the evaluations and checkpoints between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from holdall.base.errors import DivergedError, HoldallError, InputError
from holdall.data.batches import Batches
from holdall.data.blame import bad_number, batch_name
from holdall.io.room import Planned
from holdall.ir.types import Array
from holdall.jobs.best import Best
from holdall.jobs.findings import EVALUATION_RECORD_BYTES, FINDINGS_BYTES, MOST_POINTS, POINT_BYTES, Curve, Mistakes
from holdall.jobs.interrupts import Interrupts
from holdall.jobs.log import TrainingLog
from holdall.jobs.progress import Progress
from holdall.jobs.recipe import Recipe
from holdall.jobs.train_files import FileNames
from holdall.report.terminal import counted, say
from holdall.train import checkpoints
from holdall.train.checkpoints import Checkpoint
from holdall.train.keeper import Keeper, default_folder, free_number, unfinished
from holdall.train.training import Training

# Like the rate, these may change when a named checkpoint is resumed. The others are its identity.
_ADJUSTABLE = ("warmup", "schedule", "clip_norm", "weight_decay", "augment")
_CHOOSING = ("keep_best", "patience")  # So may these, of which an older checkpoint says nothing.
_REMEDY = "lower --lr, add --clip-norm 1 or check the data"
_FEW_EPOCHS, _SHORT_RUN_EVALUATIONS = 3, 10
_BATCHES_FOR_EACH_STEP = 3  # Evaluating so many takes about as long as one step.


def _evaluation_interval(recipe: Recipe, steps: int, batches: Batches, held_out: Batches | None) -> int:
    """The steps between evaluations. That is an epoch, unless it leaves too few to choose the best weights among."""
    if recipe.eval_every or not (recipe.keep_best and held_out) or steps >= _FEW_EPOCHS * batches.per_epoch:
        return recipe.eval_every or batches.per_epoch
    interval = max(steps / _SHORT_RUN_EVALUATIONS, held_out.per_epoch / _BATCHES_FOR_EACH_STEP)
    return min(math.ceil(interval), batches.per_epoch)


class TrainingLoop:
    """One fine-tuning, from its first step or its checkpoint. `batches` and `held_out` are this rank's.

    Args:
        source: The name that the model was loaded by, under which a checkpoint records its revision.
    """

    def __init__(
        self,
        training: Training,
        batches: Batches,
        held_out: Batches | None,
        steps: int,
        recipe: Recipe,
        names: FileNames,
        source: str | None,
        interrupts: Interrupts,
        scratch_dir: str | None,
    ) -> None:
        self._training, self.batches, self.held_out, self._ranks = training, batches, held_out, training.ranks
        self._every, self._interrupts = names.checkpoint_every, interrupts
        self._writes_no_weights = names.writes_no_weights
        self._log_path = names.log_path if self._ranks.rank == 0 else None
        adjustable = {"lr": training.optimizer.lr} | {name: getattr(recipe, name) for name in _ADJUSTABLE}
        adjustable |= {name: given for name in _CHOOSING if (given := getattr(recipe, name))}
        self._settings = adjustable | {"steps": steps, "ranks": self._ranks.size}
        # With the checkpoint's identity, all that decides the steps so far. A constant rate makes no use of the length.
        self._recipe = adjustable | {
            "warmup": training.schedule.warmup_steps,
            "steps": None if recipe.schedule == "constant" else steps,
            "seed": recipe.seed,
        }
        self.notes: dict[str, Any] = {"settings": self._settings, "recipe": self._recipe, "source": source}
        self.steps, self.done = steps, 0
        self.eval_every = _evaluation_interval(recipe, steps, batches, held_out)
        self.folder: str | None = None
        self.keeper: Keeper | None = None  # Only the first rank has one.
        self._saved = 0, 0  # The steps and evaluations in the folder's checkpoint.
        self._log = TrainingLog(None, None)
        self._last: Checkpoint | None = None  # The final state, which outlives the training's session.
        self.evaluations: list[dict[str, Any]] = []
        self.findings: dict[str, Any] = {}  # All that was found of the weights to be saved: `measures` and `mistakes`.
        self.curve, self.best = Curve(), None
        if recipe.keep_best is not None:
            self.best = Best(recipe.keep_best, training.objective.judge().metrics, recipe.patience, scratch_dir)

    @property
    def figures(self) -> dict[str, Any]:
        """The evaluations, all the measures of the weights that are saved, and how those were chosen."""
        figures: dict[str, Any] = {"evaluations": self.evaluations}
        if self.findings:
            figures["held_out"] = self.findings["measures"]
        if self.best and self.best.evaluation:
            best = {"keep_best": self.best.metric, "best_step": self.best.evaluation["step"]}
            figures |= best | {"stopped_early": self.done < self.steps}
        return figures

    @property
    def most_evaluations(self) -> int:
        """How many there will be by the end, with those of a checkpoint."""
        return len(self.evaluations) + (self.steps - self.done) // self.eval_every + 3

    @property
    def _has_steps_left(self) -> bool:
        return self.done < self.steps and not (self.best and self.best.has_lost_patience(self.evaluations))

    @cached_property
    def _data(self) -> str:
        return self.batches.fingerprint()

    @cached_property
    def _held_out_data(self) -> str | None:
        return self.held_out.examples.fingerprint() if self.held_out else None

    def resume(self, folder: str, keeper: Keeper | None) -> None:
        """Keeps checkpoints in a folder, and goes on from the one that it has, if any."""
        self.folder, self.keeper = folder, keeper
        if not self._ranks.agree_on(found := checkpoints.exists(folder)):
            raise InputError(f"only some ranks see the checkpoint in {folder!r}; give --checkpoint a shared folder")
        if not found:
            return
        saved, optimizer = checkpoints.read(folder), self._training.optimizer
        self._training.restore(saved, folder, self._data)
        optimizer.lr, self.done = self._settings["lr"], self._training.steps_done
        if self.done > self.steps:
            raise InputError(
                f"the checkpoint in {folder!r} is after step {self.done}, but only {self.steps} are asked for; "
                "ask for more, or name another folder"
            )
        is_same_held_out = saved.notes.get("held_out", self._held_out_data) == self._held_out_data
        self.evaluations = saved.notes.get("evaluations", []) if is_same_held_out else []
        self.curve = Curve(saved.notes.get("curve", ()))
        say(f"resuming after step {self.done} of {self.steps}, from {folder}")
        self._resume_findings(saved, is_same_held_out)
        self._saved = self.done, len(self.evaluations)
        for name, old in saved.notes.get("settings", {}).items():
            if self._settings.get(name, old) != old:
                say(f"  {name} was {old} and is now {self._settings[name]}")

    def _resume_findings(self, saved: Checkpoint, is_same_held_out: bool) -> None:
        """Takes up the checkpoint's best weights and its findings, unless it chose them in another way."""
        best, findings = self.best, saved.notes.get("findings")
        if is_same_held_out and findings and saved.notes["settings"].get("keep_best") == (best and best.metric):
            self.findings = findings
            if best and saved.best:
                best.keep(findings["measures"], saved.best)
            return
        self.evaluations = [each for each in self.evaluations if each["step"] < self.done]  # It is made again.
        if best and self.done:
            say(f"  the best {best.metric} is chosen from here on, since the checkpoint has not kept it")

    def default_folder(self, output: str) -> str:
        """The folder beside the output that has this job's checkpoint, or else a free one. No other job's is used."""
        number = 0
        if self._ranks.rank == 0:
            alike = (each for each, notes in unfinished(output) if notes.get("recipe") == self._recipe)
            own = (each for each in alike if self._can_resume(default_folder(output, each)))
            if not (number := next(own, 0)):
                number = free_number(output)
                for other, _ in unfinished(output):
                    say(f"starting anew; {default_folder(output, other)} is another job's, and is left alone")
        return default_folder(output, int(self._ranks.gathered(number).max()))

    def _can_resume(self, folder: str) -> bool:
        try:
            saved = checkpoints.read(folder)
            self._training.require_resumable(saved, folder, self._data)
        except InputError:
            return False
        except HoldallError:
            say(f"the checkpoint in {folder} cannot be read, so it is left alone")
            return False
        return saved.steps_done <= self.steps and not checkpoints.is_locked(folder)

    @property
    def planned(self) -> list[Planned]:
        """The checkpoints and the best weights to come. A new one of each is whole before the last one goes."""
        copies = 2 if not self.done else int(self._has_steps_left)
        best = self.best.planned(self._training.model_weights, copies) if self.best else []
        return best + ([Planned(self.keeper.path, self._checkpoint_bytes(), copies)] if self.keeper else [])

    def _checkpoint_bytes(self) -> int:
        """The most that a checkpoint will take, with the notes that are yet to come."""
        nbytes = self._checkpoint()._replace(best=self._training.model_weights if self.best else {}).nbytes
        if self.held_out:
            nbytes += FINDINGS_BYTES + self._training.objective.judge().nbytes(self.held_out.used)
            nbytes += EVALUATION_RECORD_BYTES * self.most_evaluations
        return nbytes + POINT_BYTES * min(self.steps, MOST_POINTS)

    def signals_deferred(self) -> AbstractContextManager[None]:
        if self.folder is None and self._ranks.size == 1 and not self._writes_no_weights:
            return nullcontext()
        notice = "stopping after this step; Ctrl-C or SIGTERM again stops now"
        return self._interrupts.deferred(notice * (self._ranks.rank == 0))

    def run(self, progress: Progress, watch: Callable[[], None]) -> int:
        """Takes the remaining steps. Returns the number of the signal that stopped it, or 0 at the end.

        Args:
            watch: Is called after each batch that trains or is evaluated.
        """
        self._log = TrainingLog(self._log_path, self.done if any(self._saved) else None)
        if self.keeper and self._has_steps_left:
            self.keeper.start(self._checkpoint_bytes())
        with self._keeping_the_work():
            self._evaluate_if_due(watch)
            while not (stop := self._signal()) and self._has_steps_left:
                rate = self._training.rate
                loss, seconds = progress.step(self.done + 1, partial(self._step, self.done))
                self.done += 1
                self._log.write({**self._position(), "loss": loss, "lr": rate, "seconds": seconds})
                self.curve.add(self.done, loss)
                watch()
                self._evaluate_if_due(watch)
                if self._is_due():
                    self._save_if_possible()
            if self._has_steps_left or self._lacks_evaluation():
                self._save()
                if self.keeper and self.done:
                    say(f"saved a checkpoint after step {self.done}; the same command goes on from there")
                return stop
            if self.keeper and not self.keeper.is_default:
                self._save_if_possible()
        self._last = self._checkpoint() if self.keeper else None
        return 0

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Surrounds the saving of the model. If that fails, the checkpoint stays, with all the steps if it can."""
        with self._keeping_the_work():
            try:
                yield
            except InputError as error:  # After training, a full disk is no fault of the input.
                raise HoldallError(str(error)) from None
        if self.keeper:
            self.keeper.succeed()

    @contextmanager
    def _keeping_the_work(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_sound = self._ranks.rank == 0 and (not isinstance(error, DivergedError) or self._blame_data(error))
            if is_sound and self.done:
                with suppress(HoldallError, OSError, MemoryError):  # The first error is the one to report.
                    self._save()
            if self.keeper and self._saved[0]:
                say(f"the checkpoint in {self.folder} keeps the work up to step {self._saved[0]}")
            raise

    def _blame_data(self, error: DivergedError) -> bool:
        """Names the batch in the error. Returns whether that alone is at fault, so that the weights are worth saving.

        Weights that are finite may still have blown up, and must not replace a checkpoint from before that.
        """
        is_data = False
        if self.done and (name := (self._last or self._training.checkpoint("")).first_not_finite()):
            batch, found = batch_name(self.batches, self.done - 1), bad_number(self.batches, self.done - 1)
            message = f"step {self.done} ({batch}) or an earlier one made {name!r} NaN or infinite; "
            message += f"{found}, so correct the data" if found else _REMEDY
        elif self.done < self.steps and not self._lacks_evaluation():
            found = bad_number(self.batches, self.done)
            # Infinities that the step before came through are meant, as in a mask.
            is_data = bool(found) and not (self.done and bad_number(self.batches, self.done - 1))
            message = f"{str(error).partition(';')[0]}; "
            batch = batch_name(self.batches, self.done)
            message += f"{found}, so correct the data" if is_data else f"{_REMEDY} in {batch}"
        else:
            return False
        error.args = (message,)  # The ranks know a shared error by its identity.
        return is_data

    def _signal(self) -> int:
        """The number of a signal that any rank has had, or 0."""
        return int(self._ranks.gathered(self._interrupts.number).max())

    def _step(self, step: int) -> float:
        return self._training.step(self.batches.read(step), counts=bool(self.batches.rows(step)))

    def _position(self) -> dict[str, float]:
        return {"step": self.done, "epoch": self.done / self.batches.per_epoch}

    def _is_due(self) -> bool:
        has_hung_up, self._interrupts.has_hung_up = self._interrupts.has_hung_up, False
        if self.keeper is None:
            return False
        return has_hung_up or (self.done % self._every == 0 if self._every else self.keeper.pace.is_due)

    def _checkpoint(self) -> Checkpoint:
        checkpoint = self._training.checkpoint(self._data)
        notes = self.notes | {"evaluations": self.evaluations, "held_out": self._held_out_data}
        notes |= {"curve": self.curve.sums, "findings": self.findings}
        return checkpoint._replace(notes={**checkpoint.notes, **notes}, best=self.best.weights if self.best else {})

    def _save(self) -> None:
        state = self.done, len(self.evaluations)
        if self.keeper and self._saved != state and (self.done or not self.keeper.is_default):
            self._log.sync()
            self.keeper.save(self._last or self._checkpoint())
            self._saved = state

    def _save_if_possible(self) -> None:
        """Saves, or warns. A disk that is full now may have room later, and ending the run would lose more."""
        try:
            self._save()
        except DivergedError:
            raise
        except HoldallError as error:
            say(f"warning: no checkpoint after step {self.done}, but training goes on: {error}")

    def _lacks_evaluation(self) -> bool:
        """Whether an evaluation is owed. One comes before the first step, at each interval and at the end."""
        is_due = self.done % self.eval_every == 0 or self.done == self.steps
        return bool(self.held_out) and is_due and not (self.evaluations and self.evaluations[-1]["step"] == self.done)

    def _evaluate_if_due(self, watch: Callable[[], None]) -> None:
        """Evaluates, if that is owed. An evaluation that a signal cuts short is made on resuming."""
        if self.held_out is None or not self._lacks_evaluation():
            return
        mistakes = Mistakes(self.held_out.examples)
        measures = self._training.evaluate(self._held_out_batches(self.held_out, mistakes, watch), mistakes.add)
        figures = {name: each for name, each in measures.items() if isinstance(each, float)}
        if self._signal():
            return
        when = f"after {counted(self.done, 'step')} (epochs: {self._position()['epoch']:.3g})"
        if not math.isfinite(figures["loss"]):
            bad = (bad_number(self.held_out, step) for step in range(0 if self.done else self.held_out.per_epoch))
            remedy = f"{found}, so correct the data" if (found := next(filter(None, bad), None)) else _REMEDY
            raise DivergedError(f"the held-out loss is {figures['loss']} {when}; {remedy}")
        finite = {name: number if math.isfinite(number) else None for name, number in figures.items()}
        measures, best = {**self._position(), **measures, **finite}, self.best
        if best and best.is_beaten_by(measures, self.evaluations):
            best.keep(measures, self._training.model_weights)
        if not best or best.evaluation is None or best.evaluation is measures:
            self.findings = {"measures": measures, "mistakes": mistakes.gathered(self._ranks)}
        self.evaluations.append({**self._position(), **finite})
        self._log.write({**self._position(), **{f"eval_{name}": number for name, number in finite.items()}})
        say(f"held out, {when}: {', '.join(f'{name} {number:.4f}' for name, number in figures.items())}")

    def _held_out_batches(
        self, batches: Batches, mistakes: Mistakes, watch: Callable[[], None]
    ) -> Iterator[dict[str, Array]]:
        for step in range(batches.per_epoch):
            if step and self._interrupts.number:
                return
            if rows := batches.rows(step):
                mistakes.rows = rows
                yield batches.read(step)
                watch()
