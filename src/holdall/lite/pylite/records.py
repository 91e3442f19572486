"""The files that a `LiteNetwork` can be asked to write at each run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from holdall.base.errors import InputError
from holdall.lite.config import LiteIOType
from holdall.lite.network import Loaded

Path: TypeAlias = str | os.PathLike[str]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None


def make_folder(path: Path) -> Path:
    with writing(path):
        os.makedirs(path, exist_ok=True)
    return path


class Records:
    """Writes a profile of each run, and its inputs and outputs as text or as arrays, where it has a place for them."""

    def __init__(self) -> None:
        self.profile_file: Path | None = None
        self.array_folder: Path | None = None
        self._text_file: Path | None = None
        self._runs = 0

    def start_text(self, path: Path) -> None:
        with writing(path), open(path, "w"):
            self._text_file = path

    @contextmanager
    def of_run(self, loaded: Loaded) -> Iterator[None]:
        """Records the run that the block makes, unless it fails."""
        if profile_file := self.profile_file:
            from holdall.runtime.profiler import Profiler

            loaded.session.profiler = profiler = Profiler()
        yield
        if profile_file and profiler.plan:
            from holdall.report.profile import save_trace
            from holdall.report.steps import PlanSteps

            save_trace(os.fspath(profile_file), profiler, PlanSteps(profiler.plan.origin))
        if self._text_file or self.array_folder:
            self._dump(loaded)
        self._runs += 1

    def _dump(self, loaded: Loaded) -> None:
        from holdall.io.arrays import save_arrays

        ports = (loaded.inputs | loaded.outputs).values()
        tensors = {io.name: tensor for io, tensor in ports if io.io_type == LiteIOType.LITE_IO_VALUE}
        arrays = {name: tensor.get_data_by_share() for name, tensor in tensors.items()}
        if self.array_folder:
            save_arrays(os.path.join(self.array_folder, f"run-{self._runs}.npz"), arrays)
        if self._text_file:
            with writing(self._text_file), open(self._text_file, "a", encoding="utf-8") as file:
                for name, array in arrays.items():
                    print(f"run {self._runs}, {name}: {tensors[name].layout}\n{np.array2string(array)}", file=file)
