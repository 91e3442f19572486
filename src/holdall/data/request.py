"""What the user has said about a data set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall.data.examples import Examples
from holdall.model import Model


@dataclass(frozen=True)
class Request:
    path: str
    model: Model
    is_training: bool  # Evaluation counts, since it needs labels too.
    loss: str | None = None
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    max_length: int | None = None
    scratch_dir: str | None = None
    like: Examples | None = None  # Other examples, whose classes these must have.
    encoding: str | None = None
    header: bool = True
    skip_bad_rows: bool = False
