"""The tables that a graph looks its inputs up in, and the limits that those put on tokens and on a text's length."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.description.signature import text_feed
from holdall.ir.graph import Graph, Value
from holdall.ir.primitive import View
from holdall.ir.sizes import TYPICAL_SIZE, symbol_name
from holdall.ops.indexing import Take
from holdall.ops.pointwise import Cast, Copy, Pointwise
from holdall.ops.views import Reshape

_BEYOND_ANY_LENGTH = 1 << 24
_SHORT_LENGTHS = (4, 5)


def _lookups(graph: Graph) -> Iterator[tuple[int, Value]]:
    """The number of rows and the indices of each lookup."""
    for node in graph.nodes:
        if isinstance(node.primitive, Take) and isinstance(rows := node.inputs[0].type.shape[0], int):
            yield rows, node.inputs[1]


def index_limits(graph: Graph) -> dict[str, int]:
    """For each input whose own numbers pick rows of tables, the rows of the shortest."""
    limits: dict[str, int] = {}
    for rows, indices in _lookups(graph):
        while indices.node and isinstance(indices.node.primitive, Reshape | Cast | Copy):
            indices = indices.node.inputs[0]
        if graph.inputs.get(indices.name) is indices:
            limits[indices.name] = min(rows, limits.get(indices.name, rows))
    return limits


def vocabulary_size(graph: Graph, tokens: str) -> int | None:
    """How many different tokens the graph has embeddings for. The tables of positions and types do not count."""
    from_tokens = {graph.inputs[tokens]}
    for node in graph.nodes:
        if isinstance(node.primitive, View | Pointwise | Copy) and not from_tokens.isdisjoint(node.inputs):
            from_tokens.update(y for y in node.outputs if y.type.dtype.kind in "iu")
    return max((rows for rows, indices in _lookups(graph) if indices in from_tokens), default=None)


def longest_input(model: Model, tokens: str, token: int) -> int | None:
    """The most tokens that a model of text can run on. `token` is any that it does not take for padding."""
    graph = model.graph
    length = graph.inputs[tokens].type.shape[1]
    if isinstance(length, int):
        return length
    sizes = {symbol_name(size) or "": TYPICAL_SIZE for x in graph.inputs.values() for size in x.type.shape}
    bounds = [each for each in graph.assumptions if each.relation == ">="]

    def breaks_a_bound(tried: int) -> bool:
        return not all(each.holds(sizes | {symbol_name(length) or "": tried}) for each in bounds)

    limit = bisect.bisect_left(range(_BEYOND_ANY_LENGTH), True, TYPICAL_SIZE, key=breaks_a_bound) - 1
    along_the_text = ((rows, indices) for rows, indices in _lookups(graph) if indices.type.shape.count(length) == 1)
    for rows, indices in dict.fromkeys(along_the_text):
        part = replace(graph, outputs={"indices": indices}, updates={}, assumptions=()).pruned()
        if all(each.value.type.dtype.kind != "f" for each in part.parameters.values()):  # Else it is a router's choice.
            limit = _fitting_length(model, part, tokens, token, rows, limit)
    return limit if limit < _BEYOND_ANY_LENGTH - 1 else None


def _fitting_length(model: Model, part: Graph, tokens: str, token: int, rows: int, limit: int) -> int:
    """The length up to `limit` at which a table still has a row for each index that `part` computes.

    The indices are computed, since only they tell positions, which may start at 2, from token types, which stay 0.
    """
    batch = model.inputs[tokens].shape[0]

    def highest(length: int) -> int:
        feed = text_feed(model, np.full((batch if isinstance(batch, int) else 1, length), token))
        return int(model.with_graph(part)(feed)["indices"].numpy().max(initial=0))

    try:
        first, second = map(highest, _SHORT_LENGTHS)
        fitting = _SHORT_LENGTHS[0] + rows - 1 - first
        return fitting if second == first + 1 and fitting < limit and highest(fitting + 1) >= rows else limit
    except InputError:  # An earlier lookup has run out of rows, and that one sets the limit.
        return limit
