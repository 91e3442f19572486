"""Language models that continue a text, with or without a key-value cache, fed from their tokens alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from holdall import ops
from holdall.api.model import Model, feeding, for_training
from holdall.api.saving import files_of
from holdall.base.errors import InputError
from holdall.formats.source import Source
from holdall.ir.graph import Graph
from holdall.ir.sizes import Dim, Shape, symbol
from holdall.ir.types import ValueType
from holdall.models.names import MASK, PAST, POSITIONS, PRESENT, SEGMENTS, STATES, TOKENS
from holdall.ops.builder import GraphBuilder
from holdall.ops.tensor import Tensor

BRANCH = "use_cache_branch"


class CacheEntry(NamedTuple):
    """An input that holds keys or values. Its output has those of the new tokens after them."""

    declared: tuple[int | str, ...]
    axis: int  # That of the positions. Any other that has a name is the batch.

    def shape(self, batch: Dim, length: Dim) -> Shape:
        sizes = (batch if isinstance(size, str) else size for size in self.declared)
        return tuple(length if axis == self.axis else size for axis, size in enumerate(sizes))


class Decoder:
    """Feeds a language model from its tokens alone.

    Attributes:
        cache: The inputs that hold keys and values.
        states: Those that hold a state of a fixed size, which starts as zeros, with its shape for one text.
        presents: For each input of either kind, the output that it becomes.
        unknown: The inputs that cannot be made from the tokens.
    """

    def __init__(self, model: Model) -> None:
        self.model, inputs, outputs = model, model.inputs, model.outputs
        self.cache, self.states, self.presents = dict[str, CacheEntry](), dict[str, Shape](), dict[str, str]()
        for name, (_, shape) in inputs.items():
            present = name.replace(PAST, PRESENT) if name.startswith(PAST) else name.replace("past", PRESENT)
            named = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
            if present in outputs and name.startswith(STATES) and named in ([], [0]):
                self.states[name], self.presents[name] = model.graph.inputs[name].type.shape[1:], present
            elif present in outputs and present != name and named:
                self.cache[name], self.presents[name] = CacheEntry(shape, named[-1]), present
        others = [name for name in inputs if name not in (*self.presents, MASK, POSITIONS, SEGMENTS, BRANCH)]
        rows = [name for name in others if inputs[name].dtype.kind in "iu" and len(inputs[name].shape) == 2]
        self.tokens = TOKENS if TOKENS in rows or not rows else rows[0]
        self.unknown = [name for name in others if name != self.tokens or not rows]

    def include(
        self,
        builder: GraphBuilder,
        tokens: Tensor,
        mask: Tensor | None = None,
        past: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The model's outputs for tokens that follow `past`, which is empty if it is left out."""
        batch, length = tokens.shape
        before = next((past[name].shape[each.axis] for name, each in self.cache.items()), 0) if past else 0
        made = {
            self.tokens: tokens,
            MASK: ops.ones((batch, before + length), "int64") if mask is None else mask,
            POSITIONS: ops.broadcast_to(ops.arange(before, before + length), (batch, length)),
            SEGMENTS: ops.zeros((batch, length), "int64"),
            BRANCH: ops.full((1,), bool(past), "bool"),
            **{name: ops.zeros(each.shape(batch, 0)) for name, each in self.cache.items()},
            **{name: ops.zeros((batch, *shape)) for name, shape in self.states.items()},
            **(past or {}),
        }
        feed = {name: made[name].astype(x.type.dtype) for name, x in self.model.graph.inputs.items()}
        return builder.include(self._graph({name: x.shape for name, x in feed.items()}, bool(past)), feed=feed)

    def _graph(self, shapes: Mapping[str, Shape], has_past: bool) -> Graph:
        model = self.model
        if BRANCH in shapes:
            if model.source.original is None:
                raise InputError(f"a decoder with {BRANCH!r} generates and trains only from its ONNX file; name that")
            return model.source.original.graph_for(shapes, {BRANCH: np.array([has_past])})
        if model.source.rebuild is None:
            raise InputError("this graph cannot take other sizes; use the model that it came from")
        return model.source.rebuild(shapes)


def with_cache(model: Model) -> Model:
    """The model with its key-value cache as inputs and outputs, if it can have one and has left it out."""
    cache = [name for name in model.source.defaults if name.startswith(PAST)]
    return feeding(model, [*model.inputs, *cache]) if cache else model


def without_cache(model: Model) -> Model:
    """The same weights under a graph that takes only tokens and a mask. A model with no cache is returned as it is."""
    decoder = Decoder(model)
    if decoder.unknown or not decoder.presents:
        return model
    dtypes = {name: x.type.dtype for name, x in model.graph.inputs.items() if name in (decoder.tokens, MASK)}
    presents = {*decoder.presents.values()}

    def rebuild(shapes: Mapping[str, Shape]) -> Graph:
        builder = GraphBuilder()
        with builder.active():
            given = {name: builder.input(name, ValueType(dtype, shapes[name])) for name, dtype in dtypes.items()}
            outputs = decoder.include(builder, given[decoder.tokens], given.get(MASK))
        return builder.finish({name: y for name, y in outputs.items() if name not in presents})

    graph = rebuild(dict.fromkeys(dtypes, (symbol("batch"), symbol("sequence"))))
    return Model(Source(graph, rebuild, files=tuple(files_of(model))), model.store, model.metadata)


def as_trained(model: Model) -> Model:
    """What a training step runs: the model with its dropout on, and with an empty past if it has a cache."""
    return without_cache(for_training(model))
