"""The part that each input and output of a model plays, as their names and types tell it."""

from __future__ import annotations

import numpy as np

from holdall.api.model import Model, bound_graph
from holdall.base.errors import InputError
from holdall.ir.graph import Graph
from holdall.ir.sizes import evaluate
from holdall.ir.types import Array
from holdall.models.names import MASK, POSITIONS, SEGMENTS, TOKENS
from holdall.runtime.feeds import Shapes, bindings_of, checked_shapes

LABELS, LOGITS = "labels", "logits"
LOSS_WEIGHT = "loss_weight"  # One number, by which a batch's gradients are scaled.
CONTINUING = ("causal_lm", "dpo")  # The losses under which a model predicts each next token.
THRESHOLD = 0.5  # The probability over which a multi-label model gives a label, unless the user says.
PAIRED = CONTRASTIVE, COSINE = "contrastive", "cosine"  # The losses that compare the embeddings of texts.
MASKS = (MASK, "input_mask")
_ROLES = dict.fromkeys(MASKS, MASK) | {SEGMENTS: SEGMENTS, "segment_ids": SEGMENTS, POSITIONS: POSITIONS}


def prediction_name(graph: Graph) -> str:
    """The output that a named loss judges: `logits`, or else the first that holds floats."""
    floats = [name for name, y in graph.outputs.items() if y.type.dtype.kind == "f"]
    if not floats:
        raise InputError("the model has no float output to put a loss on")
    return LOGITS if LOGITS in floats else floats[0]


def token_input(graph: Graph) -> str | None:
    """The input of token numbers: `input_ids`, or else the first of integers that plays no other part."""
    integers = [name for name, x in graph.inputs.items() if x.type.dtype.kind in "iu" and name not in _ROLES]
    return TOKENS if TOKENS in integers else next(iter(integers), None)


def tokens_name(graph: Graph) -> str:
    """The input that a language model continues."""
    if name := token_input(graph):
        return name
    raise InputError("causal_lm needs a model with an input of token numbers; pick another loss")


def takes_text(model: Model) -> bool:
    """Whether all of a model's inputs can be made from rows of tokens."""
    are_rows = all(each.dtype.kind in "iub" and len(each.shape) == 2 for each in model.inputs.values())
    return are_rows and [name for name in model.inputs if name not in _ROLES] == [token_input(model.graph)]


def text_feed(model: Model, tokens: Array, mask: Array | None = None, types: Array | None = None) -> dict[str, Array]:
    """The inputs of a model that takes text. Positions count from each row's first token that is no padding."""
    mask = np.ones(tokens.shape, bool) if mask is None else mask
    arrays = {
        MASK: mask,
        SEGMENTS: np.zeros_like(tokens) if types is None else types,
        POSITIONS: np.maximum(np.arange(tokens.shape[1]) - mask.argmax(1)[:, None], 0),
    }
    return {
        name: (arrays[_ROLES[name]] if name in _ROLES else tokens).astype(each.dtype, "C")
        for name, each in model.inputs.items()
    }


def output_shapes(model: Model, shapes: Shapes) -> Shapes:
    """The shape of each output for inputs of these shapes."""
    graph = model.graph
    types = {name: x.type for name, x in graph.inputs.items()}
    bindings = bindings_of(checked_shapes(shapes, types), types)
    if not all(assumption.holds(bindings) for assumption in graph.assumptions):
        graph = bound_graph(model, shapes)
    return {name: tuple(evaluate(size, bindings) for size in y.type.shape) for name, y in graph.outputs.items()}
