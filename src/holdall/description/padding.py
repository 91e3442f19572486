"""Which positions of a batch are padding, so that a mean over positions can leave them out."""

from __future__ import annotations

import json
from typing import NamedTuple

from holdall.api.model import Model, with_metadata
from holdall.description import describe
from holdall.description.signature import MASKS, token_input
from holdall.formats.transformers.companions import CONFIG

_PAD_TOKEN = "pad_token_id"  # Where Transformers' classifiers look for it.


class Padding(NamedTuple):
    """A sign of padding: the positions where this input holds this number."""

    input: str
    number: int


def paddings(model: Model) -> list[Padding]:
    """The signs of a model's padding: its masks, or else its padding token."""
    found = [Padding(name, 0) for name in MASKS if name in model.inputs]
    tokens = None if found else token_input(model.graph)
    return [Padding(tokens, number)] if tokens and (number := describe(model).pad_token) is not None else found


def with_pad_token(model: Model, number: int | None) -> Model:
    """The model with a record of its padding token, unless it has a mask and so no need of one."""
    if number is None or any(name in model.inputs for name in MASKS):
        return model
    config = model.metadata.settings(CONFIG) | {_PAD_TOKEN: number}
    return with_metadata(model, {CONFIG: json.dumps(config)})
