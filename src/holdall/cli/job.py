"""The steps of `holdall train`, with the evaluations and checkpoints between them."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

from holdall.cli.interrupts import Interrupts
from holdall.cli.journal import Journal
from holdall.cli.training import Progress
from holdall.data.batches import Batches
from holdall.errors import InputError
from holdall.ir.types import Array
from holdall.ranks import Ranks
from holdall.report.terminal import counted, say
from holdall.train import checkpoints
from holdall.train.training import Training

CHECKPOINT_SECONDS = 300
# These may change when a run is resumed. The others decide the checkpoint's identity, or change no result.
_ADJUSTABLE = ("lr", "warmup", "schedule", "clip_norm", "weight_decay")


class Job:
    """`batches` and `held_out` are this rank's shares."""

    def __init__(
        self,
        training: Training,
        batches: Batches,
        held_out: Batches | None,
        steps: int,
        arguments: Namespace,
        ranks: Ranks,
    ) -> None:
        self._training, self.batches, self.held_out, self._ranks = training, batches, held_out, ranks
        self._folder, self._every = arguments.checkpoint, arguments.checkpoint_every
        self._log_path = arguments.log if ranks.rank == 0 else None
        self._settings = {name: getattr(arguments, name) for name in _ADJUSTABLE} | {
            "steps": steps,
            "ranks": ranks.size,
        }
        self.steps, self.done, self._saved_at = steps, 0, time.monotonic()
        self._saved = 0, 0  # The steps and evaluations in the folder's checkpoint.
        self.evaluations: list[dict[str, Any]] = []
        notice = "stopping after this step; signal again to stop now" if ranks.rank == 0 else ""
        self._interrupts = Interrupts(notice)

    @cached_property
    def _data(self) -> str:
        return self.batches.fingerprint()

    def resume(self) -> None:
        """From the folder's checkpoint, if it has one."""
        if self._folder is None:
            return
        if not self._ranks.agree_on(found := checkpoints.exists(self._folder)):
            raise InputError(f"only some ranks see the checkpoint in {self._folder!r}; use a folder that they share")
        if not found:
            return
        saved, optimizer = checkpoints.read(self._folder), self._training.optimizer
        self._training.restore(saved, self._folder, self._data)
        optimizer.lr, self.done = self._settings["lr"], self._training.steps_done
        if self.done > self.steps:
            raise InputError(
                f"the checkpoint in {self._folder!r} is after step {self.done}, but only {self.steps} are asked for; "
                "ask for more, or name another folder"
            )
        self.evaluations = saved.notes.get("evaluations", [])
        self._saved = self.done, len(self.evaluations)
        say(f"resuming after step {self.done} of {self.steps}, from {self._folder}")
        for name, old in saved.notes.get("settings", {}).items():
            if self._settings.get(name, old) != old:
                say(f"  {name} was {old} and is now {self._settings[name]}")

    def require_room(self) -> None:
        """A new checkpoint is whole before the last one goes."""
        if self._folder is not None and self._ranks.rank == 0:
            self._training.checkpoint(self._data).require_room(self._folder, copies=1 if self.done else 2)

    def run(self, progress: Progress) -> int:
        """Returns the number of the signal that stopped it, or 0 if it came to the end."""
        journal = Journal(self._log_path, self.done if any(self._saved) else None)
        with self._interrupts if self._folder is not None or self._ranks.size > 1 else nullcontext():
            self._evaluate_if_due(journal)
            while not (stop := self._signal()) and self.done < self.steps:
                rate = self._training.rate
                loss, seconds = progress.step(self.done + 1, partial(self._step, self.done))
                self.done += 1
                journal.write({**self._position(), "loss": loss, "lr": rate, "seconds": seconds})
                self._evaluate_if_due(journal)
                if self._is_due():
                    self._save(journal)
            self._save(journal)
            stop = stop or self._signal()
        if stop and self.done and self._folder is not None:
            say(f"saved a checkpoint after step {self.done}; the same command goes on from there")
        return stop

    def _signal(self) -> int:
        """The number of one that any rank has had."""
        return int(self._ranks.gathered(self._interrupts.number).max())

    def _step(self, step: int) -> float:
        return self._training.step(self.batches.read(step), counts=bool(self.batches.rows(step)))

    def _position(self) -> dict[str, float]:
        return {"step": self.done, "epoch": self.done / self.batches.per_epoch}

    def _is_due(self) -> bool:
        return self.done % self._every == 0 if self._every else time.monotonic() - self._saved_at > CHECKPOINT_SECONDS

    def _save(self, journal: Journal) -> None:
        state = self.done, len(self.evaluations)
        if self._folder is not None and self._ranks.rank == 0 and self._saved != state:
            journal.sync()
            checkpoint = self._training.checkpoint(self._data)
            notes = {**checkpoint.notes, "settings": self._settings, "evaluations": self.evaluations}
            checkpoint._replace(notes=notes).write(self._folder)
            self._saved = state
        self._saved_at = time.monotonic()

    def _evaluate_if_due(self, journal: Journal) -> None:
        """Before the first step, after each epoch and at the end. One that a signal cuts short is made on resuming."""
        is_due = self.done % self.batches.per_epoch == 0 or self.done == self.steps
        if self.held_out is None or not is_due or (self.evaluations and self.evaluations[-1]["step"] == self.done):
            return
        figures = self._training.evaluate(self._held_out_batches(self.held_out))
        if self._signal():
            return
        finite = {name: number if math.isfinite(number) else None for name, number in figures.items()}
        self.evaluations.append({**self._position(), **finite})
        journal.write({**self._position(), **{f"eval_{name}": number for name, number in finite.items()}})
        when = f"after {counted(self.done, 'step')} (epochs: {self._position()['epoch']:.3g})"
        say(f"held out, {when}: {', '.join(f'{name} {number:.4f}' for name, number in figures.items())}")

    def _held_out_batches(self, batches: Batches) -> Iterator[dict[str, Array]]:
        for step in range(batches.per_epoch):
            if step and self._interrupts.number:
                return
            if batches.rows(step):
                yield batches.read(step)
