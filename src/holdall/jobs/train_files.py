"""The files that a fine-tuning writes: their names, their locks and their room."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from holdall.api.model import Model, check_save, files_of
from holdall.base.errors import InputError
from holdall.io.atomic import Reservation, folder_of, require_file_name
from holdall.io.locks import claimed
from holdall.io.room import Planned, require_joint_room
from holdall.jobs.files import model_files, require_new, require_output
from holdall.jobs.settings import Path, Settings, checked_path
from holdall.train import checkpoints


@dataclass
class FileNames(Settings):
    """Where a fine-tuning saves its model, its checkpoints, its log and its trace."""

    output: Path | None = None
    overwrite: bool = True
    checkpoint: Path | bool | None = None
    checkpoint_every: int | None = None
    log: Path | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        self._check_counts("checkpoint_every")
        self.model, self.log_path = checked_path("output", self.output), checked_path("log", self.log)
        self.folder = None if isinstance(self.checkpoint, bool) else checked_path("checkpoint", self.checkpoint)
        self.keeps_checkpoint = self.folder is not None or (self.checkpoint is not False and self.model is not None)
        self.writes_no_weights = self.model is None and self.folder is None
        if self.checkpoint is False and self.checkpoint_every:
            raise InputError("--no-checkpoint contradicts --checkpoint-every; leave one of them out")
        if (self.checkpoint or self.checkpoint_every) and not self.keeps_checkpoint:
            raise InputError("a checkpoint needs a place; give checkpoint= a folder, or give output=")


class Outputs:
    """The tuned model, the log and the trace, which must replace none of the `inputs`. Only the first rank `writes`."""

    def __init__(self, names: FileNames, inputs: Sequence[str], *, writes: bool) -> None:
        paths = {"--output": names.model, "--log": names.log_path, "--profile": checked_path("profile", names.profile)}
        self._paths = {flag: path for flag, path in paths.items() if path is not None and writes}
        self.inputs, self._model, self._overwrites = inputs, self._paths.get("--output"), names.overwrite
        self._bytes, self._room = 0, Reservation(self._model or "", 0)
        self._require_apart(names.folder)

    def _require_apart(self, checkpoint: str | None) -> None:
        """Refuses two names for one file, and the name of a file of any checkpoint."""
        taken = {}
        if checkpoint is not None:
            folder = os.path.realpath(checkpoint)
            taken = dict.fromkeys([folder, *(os.path.join(folder, x) for x in checkpoints.NAMES)], "--checkpoint")
        for flag, path in self._paths.items():
            if (other := taken.setdefault(real := os.path.realpath(path), flag)) != flag:
                raise InputError(f"{flag} and {other} are both {path!r}; give one another name")
            if os.path.basename(real) in checkpoints.NAMES and checkpoints.notes_in(folder_of(real)):
                raise InputError(f"{path!r} is part of a checkpoint; give {flag} another name")

    def claim(self, stack: ExitStack) -> None:
        """Keeps other jobs from these files until the stack closes."""
        for flag, path in self._paths.items():
            require_file_name(path)
            stack.enter_context(claimed(path, flag))
        stack.callback(lambda: self._room.release())
        self._require_new()

    def _require_new(self) -> None:
        if self._model is not None and not self._overwrites:
            require_new(self._model, "--output")

    def require_writable(self, model: Model) -> None:
        """Refuses a name that is one of the inputs, and a disk without room for the model."""
        self.inputs = list(dict.fromkeys([*self.inputs, *model_files(model)]))
        self._bytes = sum(file.size for file in files_of(model)) or sum(x.nbytes for x in model.store.values())
        for flag, path in self._paths.items():
            require_output(path, self._bytes * (flag == "--output"), self.inputs, flag)

    def require_format(self, model: Model) -> None:
        """Refuses a model that the output's format cannot hold."""
        if self._model is not None:
            check_save(model, self._model)

    @property
    def planned(self) -> list[Planned]:
        return [] if self._model is None else [Planned(self._model, self._bytes)]

    def require_room(self, files: Sequence[Planned]) -> None:
        """Refuses a disk without room for the model, or for all these files, of which the others are checkpoints."""
        require_joint_room(self.planned)
        try:
            require_joint_room(files)
        except InputError as error:
            raise InputError(
                f"there is no room for a checkpoint: {error}; "
                "make room, give --checkpoint a folder on another disk, or add --no-checkpoint"
            ) from None

    def reserve(self) -> None:
        """Holds the model's room on disk, for a run that has no checkpoint to fall back on."""
        if self._model is not None:
            self._room = Reservation(self._model, self._bytes)
            self._room.take()

    def save(self, tuned: Model) -> None:
        if self._model is not None:
            self._room.release()
            self._require_new()
            tuned.save(self._model)
