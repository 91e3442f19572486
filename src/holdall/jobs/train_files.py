"""The files that a fine-tuning writes: their names, their locks and their room."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePath

from holdall.api.model import Model
from holdall.api.saving import check_save, files_of, folder_writer, gguf_writer, saves_folder
from holdall.base.errors import InputError
from holdall.formats.dispatch import names_file
from holdall.formats.gguf import names_gguf, require_quantize
from holdall.io.atomic import Reservation, folder_of, require_file_name
from holdall.io.locks import claimed
from holdall.io.room import Planned, require_joint_room
from holdall.jobs.files import model_files, require_new, require_output
from holdall.jobs.settings import Path, Settings, checked_path
from holdall.train import checkpoints


@dataclass
class DefaultOutput:
    """The output of a command that names none. Only the model can tell whether that is a folder or an ONNX file."""

    stem: str
    path: str | None = None

    @property
    def candidates(self) -> list[str]:
        return [self.stem, f"{self.stem}.onnx"]

    def __fspath__(self) -> str:
        return self.path or self.stem


@dataclass
class FileNames(Settings):
    """Where a fine-tuning saves its model, its checkpoints, its log, its report and its trace."""

    output: Path | None = None
    overwrite: bool = True
    merge: bool = False
    quantize: str | None = None
    checkpoint: Path | bool | None = None
    checkpoint_every: int | None = None
    log: Path | None = None
    report: Path | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        self._check_counts("checkpoint_every")
        self.model, self.log_path = checked_path("output", self.output), checked_path("log", self.log)
        self.report_path = checked_path("report", self.report)
        require_quantize(self.quantize, self.model)
        self.folder = None if isinstance(self.checkpoint, bool) else checked_path("checkpoint", self.checkpoint)
        self.keeps_checkpoint = self.folder is not None or (self.checkpoint is not False and self.model is not None)
        self.writes_no_weights = self.model is None and self.folder is None
        if self.checkpoint is False and self.checkpoint_every:
            raise InputError("--no-checkpoint contradicts --checkpoint-every; leave one of them out")
        if (self.checkpoint or self.checkpoint_every) and not self.keeps_checkpoint:
            raise InputError("a checkpoint needs a place; give checkpoint= a folder, or give output=")

    @property
    def possible_models(self) -> list[str]:
        return self.output.candidates if isinstance(self.output, DefaultOutput) else [self.model or ""]


class Outputs:
    """The tuned model and the other files, which must replace none of the `inputs`. Only the first rank `writes`."""

    def __init__(self, names: FileNames, inputs: Sequence[str], *, writes: bool) -> None:
        paths = {"--output": names.model, "--log": names.log_path, "--report": names.report_path}
        paths["--profile"] = checked_path("profile", names.profile)
        self._paths = {flag: path for flag, path in paths.items() if path is not None and writes}
        if isinstance(names.output, DefaultOutput):
            self._paths.pop("--output", None)
        self.inputs, self._names, self._writes = inputs, names, writes
        self._bytes, self._is_folder, self._room = 0, False, Reservation("", 0)
        self.saving_bytes = 0  # The memory that saving takes, which a small arena would not leave it.
        self._claims = ExitStack()
        self._require_apart()

    @property
    def _model(self) -> str | None:
        return self._paths.get("--output")

    def _require_apart(self) -> None:
        """Refuses two names for one file, a name inside the output, and the name of a file of any checkpoint."""
        taken = {}
        if self._names.folder is not None:
            folder = os.path.realpath(self._names.folder)
            taken = dict.fromkeys([folder, *(os.path.join(folder, x) for x in checkpoints.NAMES)], "--checkpoint")
        for flag, path in self._paths.items():
            if (other := taken.setdefault(real := os.path.realpath(path), flag)) != flag:
                raise InputError(f"{flag} and {other} are both {path!r}; give one another name")
            if os.path.basename(real) in checkpoints.NAMES and checkpoints.notes_in(folder_of(real)):
                raise InputError(f"{path!r} is part of a checkpoint; give {flag} another name")
        for real, flag in taken.items() if self._model else ():
            if PurePath(os.path.realpath(str(self._model))) in PurePath(real).parents:
                raise InputError(
                    f"{flag} is inside {self._model!r}, which is written as a whole; name a place beside it"
                )

    def claim(self, stack: ExitStack) -> None:
        """Keeps other jobs from these files until the stack closes."""
        stack.enter_context(self._claims)
        for flag, path in self._paths.items():
            if flag != "--output" or names_file(path):
                require_file_name(path)
            self._claims.enter_context(claimed(path, flag))
        stack.callback(lambda: self._room.release())
        self._require_new()

    def _claim_default(self, default: DefaultOutput, model: Model) -> None:
        folder, file = default.candidates
        default.path = self._names.model = path = folder if saves_folder(model, folder) else file
        if self._writes and path != self._model:
            self._paths["--output"] = path
            self._require_apart()
            self._claims.enter_context(claimed(path, "--output"))
            self._require_new()

    def _require_new(self) -> None:
        if self._model is not None and not self._names.overwrite:
            require_new(self._model, "--output")

    def require_writable(self, model: Model) -> None:
        """Refuses a name that is one of the inputs, and a disk without room for the model."""
        if isinstance(self._names.output, DefaultOutput):
            self._claim_default(self._names.output, model)
        self.inputs = list(dict.fromkeys([*self.inputs, *model_files(model)]))
        self._is_folder = self._model is not None and saves_folder(model, self._model)
        self._bytes = sum(file.size for file in files_of(model))
        if not self._bytes or model.origin:  # Its files may hold fewer bits than are written.
            self._bytes = sum(each.nbytes for each in model.store.values())
        if self._model is not None and names_gguf(self._model):  # Only `require_format` can tell.
            self._bytes = 0
        for flag, path in self._paths.items():
            if flag == "--output" and self._is_folder:
                from holdall.io.folders import require_replaceable

                require_replaceable(path, files_of(model))
            else:
                require_output(path, self._bytes * (flag == "--output"), self.inputs, flag)

    def require_format(self, model: Model) -> None:
        """Refuses a model that the output's format cannot hold. Only the tuned model tells some formats' room."""
        if self._model is not None and names_gguf(self._model):
            writer = gguf_writer(model, self._model, self._names.quantize)
            writer.check(self._model)
            self._bytes, self.saving_bytes = writer.nbytes, writer.held_bytes
        elif self._model is not None:
            check_save(model, self._model)
            self._bytes = folder_writer(model, self._model).nbytes if self._is_folder else self._bytes

    @property
    def planned(self) -> list[Planned]:
        if self._model is None:
            return []
        return [
            Planned(os.path.realpath(self._model) if self._is_folder else self._model, self._bytes, 1, self._is_folder)
        ]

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
            self._room = Reservation(self._model, self._bytes, is_folder=self._is_folder)
            self._room.take()

    def save(self, tuned: Model) -> None:
        if self._model is not None:
            self._room.release()
            self._require_new()
            tuned.save(self._model, quantize=self._names.quantize)
