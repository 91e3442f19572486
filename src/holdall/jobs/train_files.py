"""The files that `holdall train` writes beside its checkpoint: their names, their locks and their room."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import ExitStack

from holdall.api.model import Model, check_save
from holdall.base.errors import InputError
from holdall.formats.locations import MODEL_SUFFIXES, model_stem
from holdall.io.atomic import Reservation, folder_of, require_file_name
from holdall.io.locks import claimed
from holdall.io.room import Planned
from holdall.jobs.files import model_files, require_new, require_output
from holdall.jobs.profiling import trace_path
from holdall.train import checkpoints


class Outputs:
    """The tuned model, the log and the trace. Only the first rank `writes` them."""

    def __init__(self, arguments: Namespace, *, writes: bool) -> None:
        suffix = next(filter(arguments.model.lower().endswith, MODEL_SUFFIXES), ".onnx")
        self.model = f"{model_stem(arguments.model)}-tuned{suffix}" if arguments.output is None else arguments.output
        self.inputs = [arguments.data, *[arguments.eval] * isinstance(arguments.eval, str)]
        paths = {"--output": self.model, "--log": arguments.log, "--profile": trace_path(arguments)}
        self._paths = {flag: path for flag, path in paths.items() if path is not None and writes}
        self._is_named, self._writes, self._bytes = arguments.output is not None, writes, 0
        self._room = Reservation(self.model, 0)

    def require_apart(self, checkpoint: str | None) -> None:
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
        if self._writes and not self._is_named:
            require_new(self.model, "--output")

    def require_writable(self, model: Model) -> None:
        """Refuses a name that is one of the inputs, and a disk without room for the model."""
        self.inputs = list(dict.fromkeys([*self.inputs, *model_files(model)]))
        self._bytes = sum(map(os.path.getsize, model_files(model)))
        for flag, path in self._paths.items():
            require_output(path, self._bytes * (flag == "--output"), self.inputs, flag)

    def require_format(self, model: Model) -> None:
        """Not every model can be written in every format."""
        if self._writes:
            check_save(model, self.model)

    @property
    def planned(self) -> list[Planned]:
        return [Planned(self.model, self._bytes)] * self._writes

    def reserve(self) -> None:
        """Holds the model's room on disk, for a run that has no checkpoint to fall back on."""
        if self._writes:
            self._room = Reservation(self.model, self._bytes)
            self._room.take()

    def save(self, tuned: Model) -> None:
        if self._writes:
            self._room.release()
            self._require_new()
            tuned.save(self.model)
