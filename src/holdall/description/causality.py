"""A probe that runs a language model, to see whether a position's logits depend on the tokens after it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from holdall.api.model import Model, compile_session, transformed
from holdall.description.signature import prediction_name, text_feed
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ops.builder import GraphBuilder
from holdall.runtime import Options

_LENGTH, _COMPARED_LOGITS = 6, 64
_ROUNDING = 1e-5  # As a share of how far the changed tokens move their own logits.


def looks_ahead(model: Model, tokens: str, vocabulary: int, longest: int | None, options: Options) -> bool:
    """Whether changing the second half of a text changes the logits of its first half.

    Both runs hold both texts, in opposite order. So the first row gets the same dropout, and whatever is taken over
    the whole batch, such as the scale of a dynamic quantisation, is the same too.
    """
    rows, length = model.inputs[tokens].shape
    rows = rows if isinstance(rows, int) else 2
    length = length if isinstance(length, int) else min(_LENGTH, longest or _LENGTH)
    text, half = (np.arange(length) + vocabulary // 2) % vocabulary, length // 2
    texts = np.stack([text, np.concatenate([text[:half], (text[half:] + half) % vocabulary])])
    probe = transformed(model, partial(_few_logits, name=prediction_name(model.graph)))
    with closing(compile_session(probe, replace(options, budget="min", rewriter=None, optimize=True))) as session:

        def logits(order: Array) -> Array:
            return session.run(text_feed(model, np.resize(order, (rows, length))))["logits"]

        change = np.abs(logits(texts) - logits(texts[::-1]))
    return bool(change[:half].max(initial=0) > _ROUNDING * change.max(initial=0))


def _few_logits(graph: Graph, name: str) -> Graph:
    builder = GraphBuilder()
    with builder.active():
        logits = builder.include(replace(graph, updates={}))[name][0, :, :_COMPARED_LOGITS]
    return builder.finish({"logits": logits})
