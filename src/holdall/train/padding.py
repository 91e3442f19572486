"""Which positions of a batch are padding, so that a mean over positions can leave them out."""

from __future__ import annotations

import json
from typing import NamedTuple

from holdall.formats.companions import CONFIG
from holdall.model import Model
from holdall.train.losses import MASK, tokens_name

MASKS = (MASK, "input_mask")
_PAD_TOKEN = "pad_token_id"  # Where Transformers' classifiers look for it.


class Padding(NamedTuple):
    """It lies where this input holds this number."""

    input: str
    number: int


def paddings(model: Model) -> list[Padding]:
    """By the masks, or else by the padding token. One serves if its input has the shape of the positions."""
    found = [Padding(name, 0) for name in MASKS if name in model.inputs]
    has_tokens = not found and any(each.dtype.kind in "iu" for each in model.inputs.values())
    number = model._metadata.settings(CONFIG).get(_PAD_TOKEN) if has_tokens else None
    return [Padding(tokens_name(model.graph), number)] if isinstance(number, int) and 0 <= number < 1 << 31 else found


def with_pad_token(model: Model, number: int | None) -> Model:
    """A model with a mask has no need to know it."""
    if number is None or any(name in model.inputs for name in MASKS):
        return model
    config = model._metadata.settings(CONFIG) | {_PAD_TOKEN: number}
    return model._with_metadata(model._metadata.changed({CONFIG: json.dumps(config)}))
