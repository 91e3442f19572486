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
    """It lies where this input holds this number."""

    input: str
    number: int


def paddings(model: Model) -> list[Padding]:
    """By the masks, or else by the padding token. One serves if its input has the shape of the positions."""
    found = [Padding(name, 0) for name in MASKS if name in model.inputs]
    tokens = None if found else token_input(model.graph)
    return [Padding(tokens, number)] if tokens and (number := describe(model).pad_token) is not None else found


def with_pad_token(model: Model, number: int | None) -> Model:
    """A model with a mask has no need to know it."""
    if number is None or any(name in model.inputs for name in MASKS):
        return model
    config = model.metadata.settings(CONFIG) | {_PAD_TOKEN: number}
    return with_metadata(model, {CONFIG: json.dumps(config)})
