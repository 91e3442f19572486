"""What the user has said about a data set."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import Examples

TRAIN_ON = ("assistant", "all")
CHAT_VERSION = 2  # Of how chats are read. A job that began under version 1 goes on so.


@dataclass(frozen=True)
class Request:
    """What a job asks of its data: for which model and purpose, and with which settings."""

    path: str
    model: Model
    is_training: bool  # Evaluation counts, since it needs labels too.
    loss: str | None = None
    text_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()  # Several are each a label, which an example has or not.
    classes: int | Sequence[str] | None = None  # Names are also what the data's numbers stand for.
    max_length: int | None = None
    scratch_dir: str | None = None
    like: Examples | None = None  # Other examples, whose classes these must have.
    keeps_head: bool = False  # The model is evaluated as it is, so the labels must be ones that it has.
    most_examples: int | None = None  # How many will be read, if that is known beforehand.
    batch_size: int | None = None  # Over all ranks.
    cuts_texts: bool = False  # A run needs one row of outputs for each text, so a tagger cannot read it in windows.
    train_on: str | None = None
    prompt_name: str | None = None  # One that the model declares, in place of its default.
    keeps_order: bool = False  # Or else batches may be made of examples of like length.
    keeps_captions: bool = False  # Examples will be shown, so those that are kept as tokens need some of their text.
    chat_version: int = CHAT_VERSION
    encoding: str | None = None
    header: bool = True
    skip_bad_rows: bool = False

    @property
    def label_column(self) -> str | None:
        return self.label_columns[0] if self.label_columns else None

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names that the user has given to the classes, if any."""
        is_list = isinstance(self.classes, Collection) and not isinstance(self.classes, str)
        return tuple(map(str, cast(Collection[object], self.classes))) if is_list else ()

    def refuse(self, what: str, *but: str) -> None:
        """Refuses any flag for text that was given, but for these. `what` is the data that has no use for it."""
        given = {
            "--text-column": bool(self.text_columns),
            "--label-column": self.label_column is not None,
            "--max-length": self.max_length is not None,
            "--train-on": self.train_on is not None,
            "--prompt-name": self.prompt_name is not None,
            "--encoding": self.encoding is not None,
            "--no-header": not self.header,
            "--skip-bad-rows": self.skip_bad_rows,
        }
        if flag := next((flag for flag, is_given in given.items() if is_given and flag not in but), None):
            raise InputError(f"{flag} does not apply to {what}; leave it out")
