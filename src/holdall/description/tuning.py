"""The record that a tuned model carries of how it was tuned."""

from __future__ import annotations

import json
from typing import NamedTuple

from holdall.api.model import Model, with_metadata
from holdall.base.errors import ModelError
from holdall.formats.metadata import TUNING_KEY as KEY

VERSION = 1


class Tuning(NamedTuple):
    """What using a model has to repeat of its training, and what that settled about the model."""

    task: str | None = None
    is_causal: bool | None = None
    text_columns: tuple[str, ...] = ()
    max_length: int | None = None


def tuning_of(model: Model) -> Tuning:
    record = model.metadata.settings(KEY)
    if record and record.get("version") != VERSION:
        raise ModelError(f"the model's {KEY} has version {record.get('version')}, not {VERSION}; update Holdall")
    task, is_causal, columns, length = map(record.get, Tuning._fields)
    are_names = columns is None or (isinstance(columns, list) and all(isinstance(each, str) for each in columns))
    is_length = length is None or (isinstance(length, int) and length > 0)
    if not (are_names and is_length and isinstance(task, str | None) and isinstance(is_causal, bool | None)):
        raise ModelError(f"the model's {KEY} is damaged; make or copy the model again")
    return Tuning(task, is_causal, tuple(columns or ()), length)


def with_tuning(model: Model, tuning: Tuning) -> Model:
    return with_metadata(model, {KEY: json.dumps({"version": VERSION, **tuning._asdict()})})
