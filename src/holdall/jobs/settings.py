"""The settings that jobs share, checked once. Each has the name of its flag on the command line."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar, cast

from holdall.api.model import Model
from holdall.base.errors import HoldallError, InputError
from holdall.base.settings import plain_settings
from holdall.data.request import TRAIN_ON
from holdall.description import describe
from holdall.description.signature import THRESHOLD
from holdall.optim.base import checked_count
from holdall.runtime import Options
from holdall.system.limits import peak_resident_bytes

P = ParamSpec("P")
T = TypeVar("T")

Path: TypeAlias = str | os.PathLike[str]
ModelName: TypeAlias = Path | Model
NEW_TOKENS, TEXTS_AT_ONCE, CHAT_LENGTH = 128, 8, 4096
_SWITCHES = ("header", "shuffle", "augment", "spill", "checkpoint")  # Their flags begin with --no-.


def job(function: Callable[P, T]) -> Callable[P, T]:
    """Lets a job take `no_header=True` for `header=False`, and notes the keyword of each flag in its errors."""
    code, plain = function.__code__, plain_settings(function)
    keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> T:
        for name in filter(keywords.__contains__, _SWITCHES):
            if named.pop(f"no_{name}", False):
                if named.get(name):
                    raise InputError(f"--no-{name} contradicts --{name}; leave one of them out")
                named[name] = False
        try:
            return plain(*args, **named)
        except HoldallError as error:
            flags = dict.fromkeys(re.findall(r"(?<![\w-])--([a-z-]*[a-z])", str(error)))
            if meanings := [f"--{flag} is {word}" for flag in flags if (word := _keyword(flag, keywords))]:
                error.add_note(f"In Python, {', and '.join(meanings)}")
            raise

    return call


def _keyword(flag: str, keywords: Collection[str]) -> str | None:
    name = "process_budget" if flag == "budget" else flag.removeprefix("no-").replace("-", "_")
    return f"{name}={'False' * flag.startswith('no-')}" if name in keywords else None


def checked_path(name: str, path: object) -> str | None:
    if path is not None and not (isinstance(path, str | os.PathLike) and isinstance(os.fspath(path), str)):
        raise InputError(f"{name} is the path of a file or folder, but got {path!r}")
    return None if path is None else str(os.fspath(path))


def require_choice(name: str, given: object, choices: Collection[str]) -> None:
    if given is not None and not (isinstance(given, str) and given in choices):
        raise InputError(f"{name} is one of {', '.join(map(repr, choices))}, but got {given!r}")


def checked_threshold(threshold: object, model: Model) -> float:
    if threshold is None:
        return THRESHOLD
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise InputError(f"threshold is a probability from 0 up to 1, but got {threshold!r}")
    if not describe(model).is_multi_label:
        raise InputError("--threshold is for a model that gives several labels, and this is none; leave it out")
    return float(threshold)


def checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed.__index__() < 0:
        raise InputError(f"seed must be a whole number from 0 on, but got {seed!r}")
    return int(seed.__index__())


@dataclass
class Settings:
    """A group of a job's keyword arguments."""

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """The group's own settings, picked by name from all that a job was given."""
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    def _check_counts(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                setattr(self, name, checked_count(name, getattr(self, name)))


@dataclass
class Resources(Settings):
    """The memory, threads and disk that a job may use. With neither budget, the process may take what is free."""

    budget: int | str | None = None
    process_budget: int | str | None = None
    threads: int | None = None
    spill: bool = True
    spill_dir: Path | None = None
    # A notebook may have been larger before the job than the job may make it.
    earlier_peak_bytes: int = field(default_factory=peak_resident_bytes)

    def __post_init__(self) -> None:
        if self.budget is not None and self.process_budget is not None:
            raise InputError("budget bounds the model's memory and process_budget the whole process; give one of them")
        if self.budget is None:
            given = Options("auto" if self.process_budget is None else self.process_budget)
            self.process_budget = "auto" if given.is_auto else given.budget_bytes()
        self.spill_dir = checked_path("spill_dir", self.spill_dir)

    @property
    def session_settings(self) -> dict[str, Any]:
        """The options of a session. A budget for the process stands in until `fit_budget` knows the session's share."""
        budget = self.process_budget if self.budget is None else self.budget
        return {"budget": budget, "threads": self.threads, "spill": self.spill, "spill_dir": self.spill_dir}

    @property
    def options(self) -> Options:
        return Options(**self.session_settings)


@dataclass
class Reading(Settings):
    """How data is read, and made into batches."""

    text_column: str | Sequence[str] | None = None
    label_column: str | Sequence[str] | None = None
    classes: int | Sequence[str] | None = None
    encoding: str | None = None
    header: bool = True
    skip_bad_rows: bool = False
    tokenizer: Path | None = None
    max_length: int | None = None
    train_on: str | None = None
    prompt_name: str | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self._check_counts("max_length", "batch_size")
        require_choice("train_on", self.train_on, TRAIN_ON)
        self.tokenizer = checked_path("tokenizer", self.tokenizer)

    @property
    def text_columns(self) -> list[str]:
        return _names(self.text_column)

    @property
    def label_columns(self) -> list[str]:
        return [*dict.fromkeys(_names(self.label_column))]


def _names(given: object) -> list[str]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)  # Such as a data frame's columns.
    return [] if given is None else [*map(str, cast(Iterable[object], given))] if is_several else [str(given)]
